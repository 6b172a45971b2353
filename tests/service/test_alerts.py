"""Tests of raising and delivering alerts. The footage is synthetic tracklets, and all servers are on loopback."""

import base64
import json
import math
import os
import shutil
import time
from threading import Event

import pytest

from harness.servers import find_free_port, wait_until
from mslg import MslgError
from mslg.config import Alert, SiteCamera, load_site
from mslg.regions import CameraRegions
from mslg.runtime.gallery import alerts
from mslg.runtime.gallery.database import GalleryUnavailableError
from mslg.runtime.gallery.online_vacuum import rebuild_tables
from mslg.runtime.pipeline.events.alerts import AlertMatcher
from mslg.service import integrations
from mslg.service.alerts.routes import list_recent_alerts
from mslg.service.alerts.rules import require_alert_zones
from mslg.service.alerts.webhooks import Webhook
from tests.support.alerts import run_output_jobs, run_webhook
from tests.support.events import REGIONS, START, Walk
from tests.support.serving import run_mosquitto, run_service, subscribe_to_topic
from tests.support.tracklets import APPEARANCES

pytestmark = pytest.mark.slow


def set_rules(shop, **rules):
    """Replace the site's rules, with no age limit unless one is given, and return a new matcher."""
    shop.site.alerts = {name: Alert(**{"max_age_s": math.inf} | keys) for name, keys in rules.items()}
    return AlertMatcher(shop.database, shop.site)


def add_visit(shop, true_id, start_s, camera="door", **options):
    shop.index_file([Walk(true_id, start_s, start_s + 6)], start_s, start_s + 10, camera, **options)
    shop.settle()


def raise_alerts(shop, matcher, *keys):
    """Run `matcher` to the end of the log, and return the values of `keys` in all alerts, oldest first."""
    while matcher.examine_next_events(shop.database):
        pass
    return [tuple(alert[key] for key in keys) for alert in reversed(list_recent_alerts(shop.database, 100))]


def get_states(shop):
    return [state for alert in reversed(list_recent_alerts(shop.database)) for state in alert["deliveries"].values()]


def test_rules_match_name_tag_camera_and_zone(shop):
    shop.gallery.tag(1, "watch")
    matcher = set_rules(
        shop,
        named={"name": " ADA"},
        tagged={"tag": "Watch", "camera": "yard"},
        till={"name": "Ada", "camera": "door", "zone": "till"},
        other={"name": "Ad"},
    )
    assert raise_alerts(shop, matcher) == []  # a new rule ignores the past
    add_visit(shop, 1, 20)
    add_visit(shop, 0, 40)
    add_visit(shop, 0, 60, "yard")
    assert raise_alerts(shop, matcher, "rule", "identity", "camera", "zone", "corrected") == [
        ("named", 1, "door", None, False),
        ("till", 1, "door", "till", False),
        ("named", 1, "yard", None, False),
        ("tagged", 1, "yard", None, False),
    ]


def test_cooldown_reindexing_new_zones_and_restarts_add_no_alert(shop):
    rules = {"ada": {"name": "Ada"}, "till": {"name": "Ada", "zone": "till", "cooldown_s": 0}}
    matcher = set_rules(shop, **rules)
    for start_s in (20, 40, 400):
        add_visit(shop, 0, start_s)
    expected = [("ada",), ("till",), ("till",), ("ada",), ("till",)]
    assert raise_alerts(shop, matcher, "rule") == expected
    add_visit(shop, 0, 400, noise_seed=1)
    for regions in ({}, REGIONS):
        shop.site.cameras["door"] = SiteCamera(**regions)
        shop.settle()
    assert raise_alerts(shop, matcher, "rule") == expected
    assert raise_alerts(shop, set_rules(shop, **rules), "rule") == expected  # as after a crash: no cursor was saved


def test_old_footage_raises_no_alert(shop, caplog):
    matcher, now_s = set_rules(shop, ada={"name": "Ada", "max_age_s": 7200}), round(time.time() - START.timestamp())
    for start_s, age_s in ((20, 86400), (40, 7300), (60, 7000)):
        add_visit(shop, 0, start_s, clock_error_s=now_s - age_s - start_s)
    [(appearance_time,)] = raise_alerts(shop, matcher, "time")
    assert appearance_time.startswith(time.strftime("%FT%T", time.gmtime(START.timestamp() + now_s - 7000)))
    assert caplog.text.count("ignoring appearances older than max_age_s=7200") == 1


@pytest.mark.parametrize(("age_s", "expected_alerts"), [(60, [(None,)]), (8000, [])])
def test_undated_file_ages_from_its_modification_time(shop, age_s, expected_alerts):
    matcher = set_rules(shop, ada={"name": "Ada", "max_age_s": 7200})
    shop.database.update("recordings", shop.index_file([Walk(0, 20, 26)], 20, 30), start=None)
    os.utime(shop.path.with_name("door_20.mp4"), (0, time.time() - age_s))
    shop.publish()
    assert raise_alerts(shop, matcher, "time") == expected_alerts


def test_correction_raises_one_alert_and_a_split_withdraws_it(shop):
    matcher = set_rules(shop, ada={"name": "Ada", "cooldown_s": 0})
    add_visit(shop, 1, 20)
    assert raise_alerts(shop, matcher) == []
    [sighting] = shop.gallery.people()[1].sightings
    shop.gallery.merge(1, 2)
    assert "corrected" in [event["event"] for event in shop.settle()]
    assert raise_alerts(shop, matcher, "name", "corrected", "withdrawn") == [("Ada", True, False)]
    new_id = shop.gallery.split(1, [sighting.id])
    shop.settle()
    assert raise_alerts(shop, matcher, "identity", "withdrawn") == [(new_id, True)]
    shop.gallery.merge(1, new_id)
    shop.settle()
    assert raise_alerts(shop, matcher, "identity", "withdrawn") == [(1, False)]


def test_live_appearance_raises_an_alert_while_the_person_is_in_view(shop):
    matcher = set_rules(shop, ada={"name": "Ada"})
    with shop.watch(100) as process_frame:
        for step in range(15):
            process_frame([Walk(0, 100, 110)], 100 + step / 5)
        assert raise_alerts(shop, matcher, "name") == [("Ada",)]


@pytest.mark.parametrize(("cosine", "expected_alerts"), [(0.6, []), (0.75, [("Ada", True)])])
def test_live_alert_needs_more_than_a_similar_first_crop(shop, monkeypatch, cosine, expected_alerts):
    appearances = APPEARANCES.copy()
    appearances[1] = cosine * APPEARANCES[0] + math.sqrt(1 - cosine**2) * APPEARANCES[1]
    monkeypatch.setattr("tests.support.events.APPEARANCES", appearances)
    matcher = set_rules(shop, ada={"name": "Ada"})
    with shop.watch(100) as process_frame:
        process_frame([Walk(1, 100, 110)], 100)
        assert raise_alerts(shop, matcher, "name") == []
        for step in range(1, 12):
            process_frame([Walk(1, 100, 110)], 100 + step / 5)
        assert raise_alerts(shop, matcher, "name", "corrected") == expected_alerts


def test_webhook_is_retried_with_backoff_across_a_restart(shop, monkeypatch, caplog):
    monkeypatch.setenv("KEY", "s3cret/x")
    statuses, attempt_times_s = iter([500, 302, 404, 204]), []
    with run_webhook(lambda request: attempt_times_s.append(time.time()) or next(statuses)) as receiver:
        set_rules(shop, ada={"name": "Ada", "webhook": receiver.url.replace("//", "//me:${KEY}@") + "/hook/${KEY}?a=é"})
        monkeypatch.setattr("mslg.service.alerts.sending._MIN_RETRY_DELAY_S", 0.2)
        with run_output_jobs(shop) as service:
            add_visit(shop, 0, 20)
            wait_until(lambda: len(receiver.requests) >= 2)
            assert list(service.errors) == ["Webhook 1"]
        with run_output_jobs(shop) as service:
            wait_until(lambda: get_states(shop) == ["sent"] and not service.errors)
    assert [(request.path, request.body["id"]) for request in receiver.requests] == [("/hook/s3cret/x?a=%C3%A9", 1)] * 4
    assert all(attempt_times_s[index + 1] - attempt_times_s[index] >= 0.2 * 2**index for index in range(3))
    assert receiver.requests[0].headers["Authorization"] == "Basic " + base64.b64encode(b"me:s3cret/x").decode()
    assert "image" not in receiver.requests[0].body
    assert "status 302. Redirects are not followed" in caplog.text
    assert "s3cret" not in caplog.text


def test_unresponsive_webhook_delays_no_other_rule(shop):
    release = Event()
    with run_webhook(lambda request: release.wait() and 200) as stalled, run_webhook() as working:
        set_rules(
            shop,
            first={"name": "Ada", "webhook": stalled.url},
            second={"name": "Ada", "webhook": working.url, "image": True},
        )
        with run_output_jobs(shop):
            try:
                add_visit(shop, 0, 20)
                wait_until(lambda: stalled.requests and get_states(shop) == ["pending", "sent"])
            finally:
                release.set()
    assert base64.b64decode(working.requests[0].body["image"]).startswith(b"\xff\xd8")


@pytest.mark.parametrize(
    ("change", "expected_states"),
    [
        (lambda shop: shop.gallery.forget(1), []),
        (lambda shop: shop.gallery.split(1, [shop.gallery.people()[0].sightings[1].id]), ["cancelled"]),
        (lambda shop: shop.gallery.name(1, "Bob"), ["cancelled"]),
        (lambda shop: shop.site.alerts.clear(), ["cancelled"]),
        (lambda shop: shop.database.execute("UPDATE alerts SET raised_at = raised_at - 86401"), ["expired"]),
        (lambda shop: list(rebuild_tables(shop.database)), ["sent"]),
    ],
    ids=["forget", "split", "rename", "remove rule", "expire", "vacuum"],
)
def test_pending_alert_is_sent_only_if_it_still_holds(shop, change, expected_states):
    with run_webhook() as receiver:
        matcher = set_rules(shop, ada={"name": "Ada", "webhook": receiver.url})
        add_visit(shop, 0, 20)
        assert raise_alerts(shop, matcher, "deliveries") == [({"webhook": "pending"},)]
        matcher.save_cursors(shop.database)
        change(shop)
        with run_output_jobs(shop):
            wait_until(lambda: "pending" not in get_states(shop))
        assert (get_states(shop), len(receiver.requests)) == (expected_states, expected_states.count("sent"))


def test_failed_write_after_sending_causes_no_duplicate(shop, monkeypatch):
    failures, set_state = [GalleryUnavailableError("disk full")] * 3, alerts.set_delivery_state

    def fail_three_times(*arguments):
        if failures:
            raise failures.pop()
        set_state(*arguments)

    monkeypatch.setattr(alerts, "set_delivery_state", fail_three_times)
    with run_webhook() as receiver:
        set_rules(shop, ada={"name": "Ada", "webhook": receiver.url})
        with run_output_jobs(shop):
            add_visit(shop, 0, 20)
            wait_until(lambda: get_states(shop) == ["sent"])
        assert len(receiver.requests) == 1


@pytest.mark.skipif(not shutil.which("mosquitto"), reason="mosquitto is not on PATH")
def test_mqtt_alert_waits_until_the_broker_is_up(shop, tmp_path):
    shop.site.mqtt = f"mqtt://127.0.0.1:{(port := find_free_port())}/shop"
    set_rules(shop, ada={"name": "Ada"})
    with run_output_jobs(shop) as service:
        add_visit(shop, 0, 20)
        wait_until(lambda: get_states(shop) == ["pending"] and "MQTT alerts" in service.errors)
    with run_mosquitto(port, tmp_path), subscribe_to_topic(port, "shop/alerts") as payloads, run_output_jobs(shop):
        wait_until(lambda: payloads and get_states(shop) == ["sent"])
    [message] = map(json.loads, payloads)
    assert (message["rule"], message["name"], message["time"]) == ("ada", "Ada", "2027-01-04T09:00:20.000+00:00")


def test_service_alerts_on_an_undated_file_and_reports_a_dead_webhook(site):
    webhook = f"http://127.0.0.1:{find_free_port()}/"
    site.write_text(f"[alerts.ada]\nname = 'Ada'\nwebhook = '{webhook}'\ncooldown_s = 0\nmax_age_s = inf")
    with run_service(site) as client:
        client.put("/api/people/1/name", json={"name": "Ada"})
        wait_until(lambda: '"sighting": 5' in client.get("/api/events?after=0&follow=false").text)
        client.post("/api/people/1/merge", json={"others": [3]}).raise_for_status()
        wait_until(
            lambda: client.get("/api/alerts?limit=1").json()["alerts"] and client.get("/healthz").json()["failing"]
        )
        assert client.get("/healthz").json() == {"status": "degraded", "failing": ["Webhook 1"], "cameras": {}}
        alert = wait_until(
            lambda: next((a for a in client.get("/api/alerts").json()["alerts"] if a["camera"] == "tuesday"), None)
        )
        assert (alert["time"], alert["corrected"], alert["deliveries"]) == (None, True, {"webhook": "pending"})
        assert client.get(alert["thumbnail"]).headers["content-type"] == "image/jpeg"
        client.delete("/api/people/1").raise_for_status()
        assert client.get("/api/alerts").json() == {"alerts": [], "next": None}
        wait_until(lambda: client.get("/healthz").json()["status"] == "ok")


@pytest.mark.parametrize(
    ("keys", "expected_error"),
    [
        ("name = 'A'\ncamera = 'gate'", "alerts.a names the unknown camera 'gate'. The cameras are: door, yard"),
        ("name = 'A'\nzone = 'exit'", "unknown zone 'exit'. The zones of the site are: till"),
        ("name = 'A'\ncamera = 'yard'\nzone = 'till'", "The zones of camera yard are: none"),
        ("name = 'A'\ntag = 'b'", "exactly one of name and tag"),
        ("name = ' '", "must not be blank"),
        ("tag = 'b'\nwebhook = 'http://127.0.0.1/${MSLG_UNSET}'", "alerts.a.webhook needs MSLG_UNSET"),
        *(
            (f"tag = 'b'\nwebhook = '{url}'", "alerts.a.webhook must have the form")
            for url in (
                "",
                "s3cret/a",
                "ftp://localhost/s3cret",
                "http://localhost:s3cret/",
                "http://localhost/a#s3cret",
            )
        ),
    ],
)
def test_invalid_rule_is_refused(tmp_path, keys, expected_error):
    (file := tmp_path / "site.toml").write_text(
        f"cameras.door.zones.till = [[0, 0], [1, 0], [1, 1]]\n[cameras.yard]\n[alerts.a]\n{keys}"
    )
    with pytest.raises(MslgError, match=expected_error) as exception_info:
        integrations.validate_site(load_site(file))
    assert "s3cret" not in str(exception_info.value)


def test_zone_of_a_rule_cannot_be_removed(shop):
    set_rules(shop, till={"name": "Ada", "camera": "door", "zone": "till"})
    require_alert_zones(shop.site, {"yard": CameraRegions()})
    with pytest.raises(MslgError, match=r"'till' is needed by alerts\.till"):
        require_alert_zones(shop.site, {"door": CameraRegions()})


def test_connection_error_omits_the_url():
    with pytest.raises(MslgError, match=r"^hook did not answer \(Connection refused\)\.$"):
        Webhook.from_url(f"http://127.0.0.1:{find_free_port()}/s3cret", "hook").post("{}")


def test_zone_that_is_removed_from_the_file_stays_while_a_rule_needs_it(site, caplog):
    rule, zone = "[alerts.ada]\nname = 'Ada'\nzone = 'till'\n", "zones.till = [[0, 0], [1, 0], [1, 1]]\n"
    site.write_text(f"{rule}[cameras.monday]\n{zone}")
    with run_service(site) as client:
        for text, expected_jobs in ((rule, ["Site file"]), (f"{rule}[cameras.monday]\n{zone}\n", [])):
            site.write_text(text)
            assert list(client.get("/api/cameras").json()["cameras"][0]["zones"]) == ["till"]
            assert client.get("/healthz").json()["failing"] == expected_jobs
    assert "The zone 'till' is needed by alerts.ada" in caplog.text
