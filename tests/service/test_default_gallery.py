"""Tests of the gallery that is used when the site file has no `gallery` key."""

import json

import pytest

import mslg
from tests.support.programs import run_mslg
from tests.support.serving import run_service

pytestmark = pytest.mark.slow


def test_service_report_and_gallery_share_default_gallery(site, tmp_path):
    with run_service(site) as client:
        client.put("/api/people/1/name", json={"name": "Ada"})
    with mslg.Gallery(site=site) as gallery:
        assert (gallery.database.path, gallery.people()[0].name) == (site.with_name("people.db"), "Ada")
    (working_directory := tmp_path / "elsewhere").mkdir()
    report = run_mslg("report", "--site", site, "--json", cwd=working_directory)
    assert json.loads(report.stdout)["people"][0]["name"] == "Ada"


def test_reid_and_tracker_do_not_use_default_gallery(site, gallery_file, tuesday, tmp_path):
    original_bytes = gallery_file.read_bytes()
    assert mslg.reid(tuesday[0], detections=[tuesday[1]], site=site).people
    assert gallery_file.read_bytes() == original_bytes
    gallery_file.unlink()
    with mslg.Tracker(site=site) as tracker:
        assert tracker.database.path is None
    assert list(tmp_path.glob("*.db")) == []
