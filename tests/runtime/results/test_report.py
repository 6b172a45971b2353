import csv
import shutil
from contextlib import closing
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from threading import Thread

import pytest

import mslg
from harness.archive import split_clip
from harness.video import write_video
from mslg.images import encode_jpeg
from mslg.runtime.gallery import recordings
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import Assignment, IdentityUpdate, commit_update
from mslg.runtime.gallery.weights import register_weights
from mslg.runtime.tracking.tracklet import Crop
from tests.support.footage import get_person_crop, load_sample_frame, make_walk, write_scene_video
from tests.support.tracklets import make_tracklet

UNSAFE_NAME = '=1+1</script><img src=x onerror="window.ran=1">'


@pytest.fixture
def result_directory(gallery_file, monday, tuesday, tmp_path):
    with mslg.Gallery(gallery_file) as gallery:
        gallery.name(3, UNSAFE_NAME)
    special_character_video = shutil.copy(tuesday[0], tmp_path / "<b>é #1 100%.mp4")
    mslg.reid([monday[0], special_character_video], tmp_path / "out", gallery=gallery_file)
    return tmp_path / "out"


def test_csv_escapes_formula_in_name(result_directory):
    with (result_directory / "sightings.csv").open() as file:
        assert list(csv.DictReader(file))[-1]["name"] == "'" + UNSAFE_NAME


def test_report_shows_crops_while_a_forgotten_person_is_in_view(page, gallery_file, tmp_path):
    with mslg.Gallery(gallery_file) as gallery:
        gallery.forget(3)
        gallery.report(tmp_path / "out")
    page.goto((tmp_path / "out/report.html").as_uri())
    page.locator("#person-2 .sighting").last.click()
    page.wait_for_selector("#player >> text=someone who was erased")
    assert (page.locator("#player img").first.is_visible(), page.get_attribute("video", "src")) == (True, None)
    page.keyboard.press("Escape")
    page.locator("#person-2 .sighting").first.click()
    page.wait_for_selector(".outline.subject:visible")


def test_report_escapes_names_applies_filters_and_plays_sightings(page, result_directory):
    page.goto((result_directory / "report.html").as_uri())
    titles = page.locator("article:visible h2")
    assert titles.all_inner_texts() == ["Person 1", "Person 2", f"Person 3 ({UNSAFE_NAME})"]
    page.select_option("[name=camera]", label="monday")
    assert titles.count() == 2
    page.fill("[name=from]", "0:08")
    assert titles.all_inner_texts() == ["Person 1"]
    page.click("article .sighting:visible")
    page.wait_for_selector(".outline.subject:visible")
    assert 9 <= page.eval_on_selector("video", "video => video.currentTime") < 12.4
    page.reload()
    page.click("#person-3 .sighting")
    page.wait_for_selector(".outline.subject:visible")
    assert page.evaluate("window.ran") is None


def test_low_confidence_filter_with_1000_people(page, tmp_path):
    with closing(Database(tmp_path / "g.db", create=True)) as database:
        register_weights(database, "any", None)
        recording = recordings.add_recording(database, (9, 9))
        recordings.set_camera_and_start(database, recording, "a", "a", None)
        recordings.set_live_duration(database, recording, 1010, 1010)
        crops, assignments = [Crop(0, encode_jpeg(get_person_crop(0)))] * 3, []
        for identity in range(1, 1001):
            tracklet = make_tracklet(
                identity, identity + 9, crops=crops, recording=recording, log_odds=1 if identity == 777 else 9
            )
            assignments.append(Assignment(None, [tracklet]))
        commit_update(database, IdentityUpdate("any", assignments))
    with mslg.Gallery(tmp_path / "g.db") as gallery:
        gallery.report(tmp_path)
    page.goto((tmp_path / "report.html").as_uri())
    page.check("[name=doubtful]")
    assert page.locator("article:visible h2").all_inner_texts() == ["Person 777"]


def test_dated_files_filter_by_datetime_and_play_across_file_boundaries(page, monday, tmp_path):
    segments = split_clip(monday[0], tmp_path / "door", 2, monday[1])
    mslg.reid(segments, tmp_path, detections=[segment.with_suffix(".det.txt") for segment in segments])
    page.goto((tmp_path / "report.html").as_uri())
    assert page.locator(".timeline-axis span").all_inner_texts()[:11:5] == ["09:00:00", "09:00:05", "09:00:10"]
    page.fill("[name=since]", "2027-01-04T09:00:08")
    assert page.locator("article:visible .sighting:visible").all_inner_texts() == ["door\n2027-01-04 09:00:09-09:00:11"]
    page.click("article .sighting:visible")
    page.wait_for_selector("video[src*='09-00-10.mp4']")
    page.wait_for_selector("#player-clock:has-text('Mon 4 Jan 09:00:1')")


@pytest.fixture
def named_report_url(gallery_file, tmp_path):
    with mslg.Gallery(gallery_file) as gallery:
        gallery.name(3, "Zoë O'Neil")
        gallery.report(tmp_path)
    return (tmp_path / "report.html").as_uri()


def test_text_filter_normalizes_ids_and_names(page, named_report_url):
    page.goto(named_report_url)
    for text in ("Person 3", "#3", " 3", "zoe", "O\N{RIGHT SINGLE QUOTATION MARK}Neil"):
        page.fill("[name=text]", text)
        assert page.locator("article:visible").evaluate_all("cards => cards.map(card => card.id)") == ["person-3"]
    assert page.locator(".timeline-lane h3:visible").all_inner_texts() == ["tuesday"]
    assert page.locator(".bar:visible").count() == 1
    page.fill("[name=text]", "nobody")
    assert page.inner_text("#nobody:visible") == "Nobody passes these filters."


def test_filters_persist_after_back_reset_on_anchor_and_report_invalid_time(page, named_report_url, tmp_path):
    (tmp_path / "other.html").write_text("elsewhere")
    page.goto(named_report_url)
    page.fill("[name=text]", "zoe")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.wait_for_selector("#person-1", state="hidden")
    page.evaluate("location.hash = '#person-1'")
    page.wait_for_selector("#person-1:visible")
    page.fill("[name=from]", "soon")
    assert "is not a time" in page.inner_text("#filters .note:visible")


def test_query_photo_outlines_the_query_person(page, tuesday, tmp_path):
    (tmp_path / "street.jpg").write_bytes(encode_jpeg(load_sample_frame()))
    mslg.reid(tuesday[0], tmp_path, detections=[tuesday[1]], queries=[tmp_path / "street.jpg"])
    page.goto((tmp_path / "report.html").as_uri())
    photo, outline = (page.locator(f".query {part}").bounding_box() for part in ("img", ".outline"))
    assert photo["width"] / photo["height"] == pytest.approx(768 / 576, abs=0.02)
    assert 0.1 < outline["height"] / photo["height"] < 0.25


def test_player_seeks_without_http_range_support(page, monday, tmp_path):
    mslg.reid(shutil.copy(monday[0], tmp_path), tmp_path, detections=[monday[1]])
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/report.html")
        page.locator("#person-1 .sighting").last.click()
        page.wait_for_selector(".outline.subject:visible")
        assert page.eval_on_selector("video", "video => video.currentTime") >= 9
        server.shutdown()


@pytest.mark.parametrize("viewport_size", [(1280, 800), (390, 844), (844, 390)])
def test_player_preserves_aspect_ratio_and_pauses_at_sighting_end(page, tmp_path, viewport_size):
    video = write_video(tmp_path / "tall.mp4", [load_sample_frame()[:400, 520:720]] * 30)
    (tmp_path / "a.det").write_text("".join(f"{frame},-1,48,198,32,82,1\n" for frame in range(6, 13)))
    mslg.reid(video, tmp_path, detections=[tmp_path / "a.det"])
    page.set_viewport_size(dict(zip(("width", "height"), viewport_size, strict=True)))
    page.goto((tmp_path / "report.html").as_uri())
    page.click("article .sighting")
    page.wait_for_selector(".outline.subject:visible")
    page.wait_for_function("() => document.querySelector('video').paused")
    assert 0.9 <= page.eval_on_selector("video", "video => video.currentTime") <= 1.15
    for _ in ("in the dialog", "on the full screen"):
        box = page.locator("video").bounding_box()
        assert box["width"] / box["height"] == pytest.approx(0.5, abs=0.01)
        assert page.is_visible(".outline.subject")
        if not page.evaluate("Boolean(document.fullscreenElement)"):
            page.click("[name=fullscreen]")
        page.wait_for_function("() => document.fullscreenElement?.contains(document.querySelector('.outline.subject'))")


def test_mobile_viewport_has_no_overflow_or_overlapping_axis_labels(page, tmp_path):
    video, detections = write_scene_video(
        tmp_path / "door_2027-01-04_23-59-55.mp4", [make_walk(0, 0, 0.6, 10, 40), make_walk(1, 2, 9, 9, 400)], 12
    )
    mslg.reid(video, tmp_path, detections=[detections])
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto((tmp_path / "report.html").as_uri())
    labels = [label.bounding_box() for label in page.locator(".timeline-axis span:visible").all()]
    assert len(labels) > 1
    assert all(left["x"] + left["width"] + 6 < right["x"] for left, right in pairwise(labels))
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
