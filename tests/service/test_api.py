import re
import shutil
import signal
import subprocess

import httpx
import pytest

import mslg
from harness.servers import wait_until
from mslg.config import load_site
from mslg.images import encode_jpeg
from tests.support import programs
from tests.support.footage import BOXES, get_person_crop, load_sample_frame
from tests.support.serving import TOKEN, run_service

pytestmark = pytest.mark.slow  # each test loads the models


def get_person_ids(client, **filters):
    return [person["identity"] for person in client.get("/api/people", params=filters).json()["people"]]


def test_people_are_paginated_and_filtered(client):
    first_page = client.get("/api/people?limit=2").json()
    assert (
        [person["identity"] for person in first_page["people"]],
        get_person_ids(client, before=first_page["next"]),
    ) == ([3, 2], [1])
    assert (
        get_person_ids(client, camera="monday"),
        get_person_ids(client, doubtful=True),
        get_person_ids(client, text="#2"),
    ) == ([2, 1], [2, 1], [2])
    sightings = client.get("/api/sightings").json()["sightings"]
    assert [sighting["identity"] for sighting in sightings] == [3, 2, 2, 1, 1]
    assert client.get(sightings[0]["thumbnail"]).content[:2] == b"\xff\xd8"
    assert "not a date" in client.get("/api/people?since=soon").json()["detail"]
    assert client.get("/api/people/9").status_code == 404
    assert "/api/people/{identity}/merge" in client.get("/openapi.json").json()["paths"]


def test_search_accepts_crop_or_point_in_frame(client):
    assert client.post("/api/search", content=encode_jpeg(get_person_crop(2))).json()["matches"][0]["identity"] == 3
    result = client.post("/api/search?point=584,240", content=encode_jpeg(load_sample_frame())).json()
    assert (result["box"], result["matches"][0]["identity"]) == (pytest.approx(BOXES[0], abs=8), 1)
    for query, body, cause in (
        ("", b"text", "JPEG"),
        ("", b"", "JPEG"),
        ("?point=5,5", encode_jpeg(load_sample_frame()), "No person was detected at point"),
    ):
        response = client.post(f"/api/search{query}", content=body)
        assert (response.status_code, cause in response.text) == (400, True)


def test_name_split_merge_and_forget_routes(client):
    assert client.put("/api/people/3/name", json={"name": "Zoë"}).is_success
    assert get_person_ids(client, text="ZOE") == [3]
    assert "both in view" in client.post("/api/people/1/merge", json={"others": [2]}).text
    later_sighting = client.get("/api/people/1").json()["sightings"][1]["id"]
    assert client.post("/api/people/1/split", json={"sightings": [later_sighting]}).json()["identity"] == 4
    assert client.post("/api/people/1/merge", json={"others": [4]}).is_success
    assert "merged into person 1" in client.get("/api/people/4").text
    assert client.delete("/api/people/3").json() == {"forgotten": 1}
    assert get_person_ids(client) == [2, 1]


def test_cannot_link_persists_through_merges_and_reindexing(client, gallery_file, monday):
    first, second = (match["sighting"]["id"] for match in client.get("/api/doubts").json()["doubts"])
    assert client.post(f"/api/sightings/{first}/review", json={"same": False}).json()["identity"] == 4
    assert client.post(f"/api/sightings/{second}/review", json={"same": True}).json()["identity"] == 2
    assert client.get("/api/doubts").json() == {"doubts": []}
    other_detections = gallery_file.with_name("other.det")
    other_detections.write_text(monday[1].read_text().replace(",44,", ",45,"))
    assert [
        person.identity for person in mslg.reid(monday[0], gallery=gallery_file, detections=[other_detections]).people
    ] == [
        1,
        2,
        4,
    ]
    assert client.post("/api/people/3/merge", json={"others": [4]}).is_success
    assert "reviewed as different" in client.post("/api/people/1/merge", json={"others": [3]}).text
    assert client.post("/api/people/1/merge", json={"others": [3], "force": True}).is_success


def test_all_routes_except_healthz_require_token(client):
    paths = client.get("/openapi.json").json()["paths"]
    with httpx.Client(base_url=client.base_url, trust_env=False) as anonymous_client:
        for path, methods in [*paths.items(), ("/", ["get"]), ("/openapi.json", ["get"]), ("/parts/counts", ["get"])]:
            for method in methods:
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    response = anonymous_client.request(method, re.sub("{.*?}", "1", path), headers=headers)
                    assert response.status_code == (200 if path == "/healthz" else 401)
        assert anonymous_client.get(f"/api/people?token={TOKEN}").status_code == 401


def test_cross_origin_requests_are_rejected(client):
    with httpx.Client(base_url=client.base_url, trust_env=False, follow_redirects=True) as browser:
        page = browser.get(f"/?token={TOKEN}")
        assert (page.url.query, TOKEN in page.text + str(dict(browser.cookies))) == (b"", False)
        assert page.headers["content-security-policy"] == "frame-ancestors 'none'"
        for headers in ({}, {"Origin": "http://127.0.0.1:1"}, {"Origin": "null"}):
            assert browser.delete("/api/people/1", headers=headers).status_code == 403
        assert browser.delete("/api/people/1", headers={"Origin": str(client.base_url)}).is_success


def test_healthz_names_cameras_only_locally_or_with_the_token(site):
    site.write_text("[cameras.safe]\nfolder = 'missing'")
    with run_service(site) as client, httpx.Client(base_url=client.base_url, trust_env=False) as anonymous_client:
        wait_until(lambda: anonymous_client.get("/healthz").json()["failing"] == ["Camera safe"])
        for headers in ({"Host": "shop.example"}, {"X-Forwarded-For": "192.0.2.1"}):  # as a proxy sends them
            assert client.get("/healthz", headers=headers).json()["failing"] == ["Camera safe"]
            expected = {"status": "degraded", "failing": ["Camera"], "cameras": {}}
            assert anonymous_client.get("/healthz", headers=headers).json() == expected


def test_healthz_answers_head_without_token(client):
    response = httpx.head(client.base_url.join("/healthz"), trust_env=False)
    assert (response.status_code, response.content) == (200, b"")


def test_origin_check_behind_proxy_that_removes_port_from_host(client):
    login_response = client.get(f"/?token={TOKEN}")
    del client.headers["Authorization"]
    client.headers.update({"Host": "shop.test", "Cookie": login_response.headers["set-cookie"].partition(";")[0]})

    def post_merge(origin, headers):
        return client.post("/api/people/1/merge", content='{"others": [1]}', headers={"Origin": origin} | headers)

    json_type = {"Content-Type": "application/json"}
    # Over HTTPS, browsers send Sec-Fetch-Site.
    assert post_merge("https://shop.test:8443", json_type | {"Sec-Fetch-Site": "same-origin"}).status_code == 200
    for origin in ("https://shop.test", "https://shop.test:9000"):
        assert post_merge(origin, json_type | {"Sec-Fetch-Site": "same-site"}).status_code == 403
    # Over HTTP they do not. A page on another port can send only the requests that need no preflight.
    assert post_merge("http://shop.test:8080", json_type).status_code == 200
    assert client.delete("/api/people/2", headers={"Origin": "http://shop.test:8080"}).status_code == 200
    for origin in ("http://shop.test", "http://shop.test:9000"):
        for headers in ({}, {"Content-Type": "text/plain; application/json"}, {"Content-Type": "multipart/form-data"}):
            assert post_merge(origin, headers).status_code == 403
        preflight = client.options("/api/people/1", headers={"Origin": origin, "Access-Control-Request-Method": "PUT"})
        assert (preflight.is_success, "access-control-allow-origin" in preflight.headers) == (False, False)
    for origin in ("http://other.test:8080", "null", "http://["):
        assert post_merge(origin, json_type).status_code == 403


def test_oversized_and_chunked_uploads_are_rejected(client):
    assert client.post("/api/search", content=bytes(21 << 20)).status_code == 413
    assert client.post("/api/search", content=iter([b"in", b"pieces"])).status_code == 411


def test_video_route_serves_only_the_indexed_file(tuesday, tmp_path):
    video = shutil.copy(tuesday[0], tmp_path / "a.mp4")
    mslg.reid(video, detections=[tuesday[1]], gallery=tmp_path / "people.db")
    (tmp_path / "site.toml").write_text("")
    with run_service(tmp_path / "site.toml") as client:
        range_response = client.get("/api/recordings/1/video", headers={"Range": "bytes=4-11"})
        assert (range_response.status_code, range_response.content) == (206, video.read_bytes()[4:12])
        video.unlink()
        video.symlink_to(tmp_path / "people.db")
        assert [client.get(f"/api/recordings/{id}/video").status_code for id in (1, 2)] == [404, 404]


@pytest.mark.parametrize(
    "text",
    [
        "# Ours\n[cameras.monday]\nzones.old = [[0, 0], [1, 0], [1, 1]]\nfolder = 'nvr'\n[cameras.b]\nfolder = 'b'\n",
        "# Ours\ncameras.monday.folder = 'nvr'\n",
        "# Ours\n[cameras]\nmonday = {folder = 'nvr'}\n",
        "\ufeff# Ours\r\n[cameras.monday]\r\nfolder = 'nvr'\r\n[cameras.monday.zones]\r\nz = [[0,0],[1,0],[1,1]]",
    ],
)
def test_saving_regions_preserves_rest_of_site_file(site, text):
    site.write_bytes(text.encode())
    regions = {"ignore": [], "zones": {'a "b".c': [[0, 0], [0.5, 0], [0.5, 1]]}, "lines": {}}
    with run_service(site) as client:
        for camera in ("monday", "tuesday"):
            assert client.put(f"/api/cameras/{camera}/places", json=regions).json().items() >= regions.items()
        assert client.put("/api/cameras/monday/places", json={"lines": {"x": [[0, 0]]}}).status_code == 422
        assert client.get("/api/cameras").json()["cameras"][0].items() >= {"name": "monday", **regions}.items()
    saved_cameras = load_site(site).cameras
    assert (list(saved_cameras["monday"].zones), list(saved_cameras["tuesday"].zones)) == (['a "b".c'],) * 2
    first_line = text.encode().splitlines(keepends=True)[0]  # with any byte order mark and CRLF
    assert (saved_cameras["monday"].folder.name, site.read_bytes().startswith(first_line)) == ("nvr", True)


def test_serve_generates_token_binds_loopback_and_locks_gallery(site, monkeypatch):
    monkeypatch.delenv("MSLG_TOKEN", raising=False)
    with programs.start_mslg("serve", site, "--port", 0, stdout=subprocess.PIPE) as process:
        try:
            url = process.stdout.readline().split()[1]
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=[\w-]{32}", url)
            assert "Person 3" in httpx.get(url, follow_redirects=True, trust_env=False).text
            assert "already being served" in programs.run_mslg("serve", site, "--port", 0, status=1).stderr
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("people/1/name", '{"name": "\\ud83d"}'),
        ("cameras/monday/places", '{"lines": {"a": [[0.5, 0.5], [0.5, 0.500000001]]}}'),
        ("cameras/monday/places", '{"lines": {"a": [[NaN, 0], [1, 1]]}}'),
    ],
)
def test_invalid_body_returns_422_with_field_path(client, path, body):
    response = client.put(f"/api/{path}", content=body, headers={"Content-Type": "application/json"})
    assert (response.status_code, response.json()["detail"][:5]) == (422, "body.")


def test_people_are_filtered_by_period(monday, tmp_path):
    mslg.reid(monday[0], detections=[monday[1]], gallery=tmp_path / "people.db", start="2027-01-04T09:00Z")
    (tmp_path / "site.toml").write_text('timezone = "UTC"')
    with run_service(tmp_path / "site.toml") as client:
        assert (
            get_person_ids(client, since="2027-01-04T09:00:08")
            == get_person_ids(client, since="2027-01-04T09:00:08", until="2027-01-04")
            == [1]
        )
        assert (get_person_ids(client, until="2027-01-04T09:00:02"), get_person_ids(client, until="2027-01-03")) == (
            [2, 1],
            [],
        )
