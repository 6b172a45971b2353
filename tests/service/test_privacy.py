"""Tests of erasure, retention and period filters through the service."""

import shutil
import sqlite3
from contextlib import closing, suppress

import numpy as np
import pytest

import mslg
from harness.servers import wait_until
from mslg.images import decode_image
from mslg.runtime.video.reader import VideoFile
from tests.support.footage import make_walk, render_scene, write_scene_video
from tests.support.serving import read_events, run_service

pytestmark = pytest.mark.slow


def test_backlog_past_retention_is_erased_before_it_is_published(tmp_path):
    (tmp_path / "nvr").mkdir()
    (tmp_path / "site.toml").write_text("gallery = 'nvr/g.db'\nretention_days = 30\n[cameras.door]\nfolder = 'nvr'")
    video = write_scene_video(tmp_path / "a.mp4", [make_walk(0, 0.5, 3, 100, 350)], 4)[0]
    with run_service(tmp_path / "site.toml") as client, mslg.Gallery(tmp_path / "nvr/g.db") as gallery:
        video.rename(tmp_path / "nvr/2025-01-04_09-00-00.mp4")
        wait_until(lambda: gallery.database.fetch_value("SELECT count(*) FROM erasures"))
        wait_until(lambda: client.get("/api/people").json()["people"] == [])
        assert read_events(client) == []


def try_enable_wal(connection):
    """SQLite ignores the busy timeout for this change, so it fails while the service has a transaction open."""
    with suppress(sqlite3.OperationalError):
        return connection.execute("PRAGMA journal_mode = WAL").fetchone() == ("wal",)
    return False


def test_pending_vacuum_is_reported_and_retried(client, gallery_file, monkeypatch):
    monkeypatch.setattr("mslg.runtime.gallery.database._CHECKPOINT_TIMEOUT_MS", 10)
    with closing(sqlite3.connect(gallery_file, isolation_level=None, timeout=60)) as reader:
        wait_until(lambda: try_enable_wal(reader))
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM people").fetchall()
        response = client.delete("/api/people/1")
        assert (response.status_code, "scrub is pending" in response.text) == (503, True)
        assert client.get("/healthz").json()["failing"] == ["Scrub"]
        reader.execute("COMMIT")
        wait_until(lambda: client.get("/healthz").json()["status"] == "ok")
        assert reader.execute("SELECT * FROM scrub_owed").fetchall() == []


def test_forget_in_a_large_gallery_is_reported_until_the_online_vacuum_ends(client, gallery_file, monkeypatch):
    monkeypatch.setattr("mslg.runtime.gallery.database._MAX_QUICK_VACUUM_BYTES", 0)
    monkeypatch.setattr("mslg.runtime.gallery.database.Database._vacuum", None)
    assert client.delete("/api/people/1").json() == {"forgotten": 1}
    assert client.get("/healthz").json()["failing"] == ["Scrub"]
    wait_until(lambda: client.get("/healthz").json()["status"] == "ok")
    assert [person["identity"] for person in client.get("/api/people").json()["people"]] == [3, 2]
    with mslg.Gallery(gallery_file) as gallery:
        assert not gallery.database.is_vacuum_pending()


def test_period_limits_thumbnails_and_overwritten_file_has_no_video(tmp_path, tuesday):
    video, detections = write_scene_video(tmp_path / "door_2027-01-04_09-00-00.mp4", [make_walk(0, 0, 6, 10, 300)], 6)
    mslg.reid(video, detections=[detections], gallery=tmp_path / "people.db")
    with mslg.Gallery(tmp_path / "people.db") as gallery:
        gallery.database.execute("UPDATE crops SET time_s = 2 * rank")
        expected = gallery.database.fetch_value("SELECT jpeg FROM crops WHERE rank = 2")
    (tmp_path / "site.toml").touch()
    with run_service(tmp_path / "site.toml") as client:
        [sighting] = client.get("/api/sightings", params={"since": "2027-01-04T09:00:03"}).json()["sightings"]
        assert (sighting["start_s"], client.get(sighting["thumbnail"]).content) == (3, expected)
        assert client.get("/api/recordings/1/outlines/1").json()
        shutil.copy(tuesday[0], video)
        assert client.get("/api/recordings/1/outlines/1").json() == []
        assert client.get("/api/recordings/1/video").status_code == 404


@pytest.mark.parametrize("recording_id", [1, 2], ids=["original", "copy indexed after the erasure"])
def test_forgotten_person_is_blurred_in_playback_and_camera_image(tmp_path, recording_id):
    walks = [make_walk(0, 0, 6, 50, 50), make_walk(1, 3, 6, 300, 300)]
    kept_area, forgotten_area = np.s_[85:165, 54:90], np.s_[65:165, 304:340]

    def measure_sharpness(rgb, time_s, area):
        actual, expected = (image[area].astype(int) for image in (rgb, render_scene(walks, time_s)[0]))
        return np.abs(np.diff(actual, axis=0)).mean() / np.abs(np.diff(expected, axis=0)).mean()

    def index_scene(suffix, fps):
        video, detections = write_scene_video(tmp_path / f"door_2027-01-04_09-00-00{suffix}", walks, 6, fps)
        mslg.reid(video, detections=[detections], gallery=tmp_path / "people.db")

    index_scene(".mp4", 10)
    (tmp_path / "site.toml").touch()
    url, span = f"/api/recordings/{recording_id}", {"start_s": 0, "end_s": 6}
    with run_service(tmp_path / "site.toml") as client:
        assert client.get("/api/recordings/1/video").is_success
        assert (
            measure_sharpness(decode_image(client.get("/api/cameras/door/frame.jpg").content), 5, forgotten_area) > 0.6
        )
        client.delete("/api/people/2")
        if recording_id == 2:
            index_scene(".mkv", 5)
        assert client.get(f"{url}/video").status_code == 409
        assert client.get(f"{url}/source", params=span).json()["url"] is None
        (tmp_path / "clip.mp4").write_bytes(client.get(f"{url}/clip.mp4", params=span).content)
        camera_image = decode_image(client.get("/api/cameras/door/frame.jpg").content)
    frames = {round(frame.time_s, 1): frame.rgb() for frame in VideoFile(tmp_path / "clip.mp4").read_frames()}
    assert measure_sharpness(frames[0], 0, forgotten_area) > 0.6  # the background, long before they come
    for rgb in (frames[3], frames[5], camera_image):
        assert measure_sharpness(rgb, 5, forgotten_area) < 0.4
        assert measure_sharpness(rgb, 5, kept_area) > 0.6
