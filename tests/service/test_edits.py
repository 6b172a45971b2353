"""The JSON API for tags, enrolment, versions and undo."""

import pytest

from mslg import Gallery
from mslg.images import decode_image, encode_jpeg
from mslg.runtime.pipeline.gallery.site_history import record_site_edit
from tests.support.footage import PERSON_SIZE, get_person_crop
from tests.support.serving import run_service

pytestmark = pytest.mark.slow  # each test loads the models


def test_edits_are_previewed_versioned_and_undone(client):
    original_people = client.get("/api/people").json()
    stale_version = client.get("/api/people/3").json()["version"]
    client.put("/api/people/1/name", json={"name": "Ada"})
    named = client.put("/api/people/3/name", json={"name": "Bob", "version": stale_version}).json()
    tagged = client.post("/api/people/3/tag", json={"tag": " Staff ", "version": named["version"]}).json()
    assert client.get("/api/tags").json() == {"tags": [{"tag": "staff", "people": 1}]}
    stale_requests = [
        client.put("/api/people/3/name", json={"name": "Eve", "version": stale_version}),
        client.post("/api/people/3/tag", json={"tag": "watch", "version": stale_version}),
        client.post("/api/people/3/untag", json={"tag": "staff", "version": stale_version}),
        client.post("/api/people/1/merge", json={"others": [3], "versions": {"3": stale_version}}),
        client.post("/api/people/3/split", json={"sightings": [1], "version": stale_version}),
        client.delete("/api/people/3", params={"version": stale_version}),
        client.post("/api/undo", json={"edit": named["edit"]["id"]}),
    ]
    assert [response.status_code for response in stale_requests] == [409] * 7

    preview = client.get("/api/people/1/merge?others=3").json()
    assert (preview["name"], preview["lost_names"], preview["versions"]["3"]) == (
        "Ada",
        {"3": "Bob"},
        tagged["version"],
    )
    assert [person["tags"] for person in preview["people"]] == [[], ["staff"]]
    assert client.post("/api/people/1/merge", json={"others": [3], "versions": preview["versions"]}).is_success
    last_tracklet = client.get("/api/people/1/tracklets").json()["tracklets"][-1]
    assert client.post("/api/people/1/split", json={"from_s": 1}).status_code == 422
    assert client.post("/api/people/1/split", json={"tracklets": [last_tracklet["id"]]}).json()["identity"] == 4

    edits = client.get("/api/history").json()["edits"]
    assert [edit["kind"] for edit in edits] == ["split", "merge", "tag", "name", "name"]
    assert [client.post("/api/undo").json()["edit"] for _ in edits] == edits
    assert client.get("/api/people").json() == original_people
    assert "no edit to undo" in client.post("/api/undo").json()["detail"]


def test_enrolment_lists_the_person_and_reports_stored_matches(client):
    new = client.post("/api/enrolled?name=Dan&tag=watch", content=encode_jpeg(get_person_crop(3))).json()
    client.put("/api/people/2/name", json={"name": "Robert"})
    stored = client.post("/api/enrolled?name=Bob", content=encode_jpeg(get_person_crop(1))).json()
    assert (new["identity"], new["matches"], [match["identity"] for match in stored["matches"]]) == (4, [], [2])
    dan, _ = client.get("/api/enrolled").json()["people"]
    assert (dan["name"], dan["tags"], dan["sightings"]) == ("Dan", ["watch"], [])
    assert decode_image(client.get(dan["photos"][0]).content).shape[:2] == PERSON_SIZE
    assert client.post("/api/enrolled?name=Eve", content=b"text").status_code == 400
    assert client.delete("/api/people/4", params={"version": dan["version"]}).json() == {"forgotten": 1}
    assert client.get(dan["photos"][0]).status_code == 404


def test_undo_of_a_site_edit_reloads_the_regions(site, gallery_file):
    original_text = site.read_text()
    with Gallery(gallery_file) as gallery, record_site_edit(gallery.database, site, "Add a line"):
        site.write_text(original_text + "lines.gate = [[0.5, 0], [0.5, 1]]\n")
    with run_service(site) as client:
        assert list(client.get("/api/cameras").json()["cameras"][0]["lines"]) == ["gate"]
        assert client.post("/api/undo").json()["edit"]["kind"] == "site"
        assert (client.get("/api/cameras").json()["cameras"][0]["lines"], site.read_text()) == ({}, original_text)
