"""Tests that results exclude erased people and data outside their period, and have owner-only permissions."""

import csv
import json
import os
import re

import numpy as np
import pytest

import mslg
from mslg import Gallery
from mslg.config import Site
from mslg.images import decode_image, encode_jpeg
from mslg.runtime.results.bystanders import compute_visible_mask
from mslg.runtime.video.reader import VideoFile
from tests.support import programs
from tests.support.footage import get_person_crop, make_walk, render_scene, track_walks, write_scene_video

DATED_FILE_NAME = "door_2027-01-04_09-00-00.mp4"
# The second person is in front, and occludes the first person's lower right from 1 s to 3 s.
OVERLAPPING_WALKS = [make_walk(0, 0, 5, 200, 200, top=40), make_walk(1, 1, 3, 222, 222, top=90)]
OCCLUDED_AREA, VISIBLE_AREA = np.s_[96:146, 226:242], np.s_[46:82, 204:240]


def read_frames(path):
    return [frame.rgb() for frame in VideoFile(path).read_frames()]


def measure_detail(image):
    return np.abs(np.diff(image.astype(int), axis=0)).mean()


def measure_sharpness(frames, time_s, area, walks=OVERLAPPING_WALKS):
    """Return the detail in `area` of a 10 fps clip, as a fraction of the original's."""
    return measure_detail(frames[round(10 * time_s)][area]) / measure_detail(render_scene(walks, time_s)[0][area])


@pytest.mark.slow
@pytest.mark.parametrize(
    "cause", ["stored", "forgotten", "expired", "indexed again", "split", "ignored", "forgotten in format 3"]
)
def test_person_in_front_is_blurred(tmp_path, cause):
    video, detections = write_scene_video(tmp_path / DATED_FILE_NAME, OVERLAPPING_WALKS, 5)
    site = Site(cameras={"door": {"ignore": [[[0, 0.8], [1, 0.8], [1, 1], [0, 1]]] * (cause == "ignored")}})
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db", site=site)
    with Gallery(tmp_path / "g.db") as gallery:
        assert len(gallery.people()) == (1 if cause == "ignored" else 2)
        if cause == "expired":
            gallery.database.execute("UPDATE tracklets SET added_at = 0 WHERE person = 2")
            assert gallery.forget(older_than_days=1e4) == 1
        elif cause not in ("stored", "ignored"):
            gallery.forget(2)
        if cause == "indexed again":
            detections.write_text("\n".join(line for line in detections.read_text().split() if ",0," in line))
            mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
        elif cause == "split":
            gallery.merge(1, gallery.split(1, [gallery.people()[0].sightings[0].id], from_s=0.5))
        elif cause == "forgotten in format 3":
            gallery.database.execute("DELETE FROM masks")
            gallery.database.execute("UPDATE erasures SET kind = 'unmasked'")
        gallery.clip(1, tmp_path / "clip.mp4")
    frames = read_frames(tmp_path / "clip.mp4")
    assert max(measure_sharpness(frames, time_s, OCCLUDED_AREA) for time_s in (1, 2, 3)) < 0.4
    assert measure_sharpness(frames, 4.5, OCCLUDED_AREA) > 0.6
    assert (measure_sharpness(frames, 2, VISIBLE_AREA) > 0.6) == (cause != "forgotten in format 3")


@pytest.mark.slow
def test_masks_store_only_the_overlap_and_are_erased_with_their_tracklet(tmp_path):
    video, detections = write_scene_video(
        tmp_path / DATED_FILE_NAME, [OVERLAPPING_WALKS[0], make_walk(1, 0, 4, 20, 420, top=90)], 5
    )
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    with Gallery(tmp_path / "g.db") as gallery:
        standing, walking = sorted(gallery.people(), key=lambda person: -person.sightings[0].end_s)
        gallery.forget(walking.identity)
        regions = np.frombuffer(b"".join(gallery.database.fetch_column("SELECT regions FROM masks")), "<f4").reshape(
            -1, 7
        )
        assert (regions[:, 2].min(), regions[:, 4].max()) == pytest.approx((200, 244), abs=6)
        gallery.forget(standing.identity)
        assert gallery.database.execute("SELECT * FROM masks") == []


def test_person_behind_is_blurred_beside_the_subject(tmp_path):
    walks = [make_walk(0, 0, 2, 200, 200, top=90), make_walk(1, 0, 2, 225, 225, top=60)]
    video, detections = write_scene_video(tmp_path / DATED_FILE_NAME, walks, 2)
    people = mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db").people
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.clip(max(people, key=lambda person: person.sightings[0].parts[0].y).identity, tmp_path / "clip.mp4")
    frames = read_frames(tmp_path / "clip.mp4")
    assert measure_sharpness(frames, 1, np.s_[96:166, 238:244], walks) < 0.4
    assert measure_sharpness(frames, 1, np.s_[96:166, 212:232], walks) > 0.6


def index_without_person_1(directory, walks, duration_s, is_missed=lambda frame_number: True):
    """Index `walks` into g.db, without the detections of person index 1 in the frames for which `is_missed`."""
    video, detections = write_scene_video(directory / DATED_FILE_NAME, walks, duration_s)
    rows = np.loadtxt(detections, delimiter=",")
    np.savetxt(detections, [row for row in rows if row[1] != 1 or not is_missed(row[0])], "%g", ",")
    mslg.reid(video, detections=[detections], gallery=directory / "g.db")


@pytest.mark.slow
def test_bystander_whom_indexing_missed_is_blurred(tmp_path):
    index_without_person_1(tmp_path, OVERLAPPING_WALKS, 5)
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.clip(1, tmp_path / "clip.mp4")
    frames = read_frames(tmp_path / "clip.mp4")
    assert max(measure_sharpness(frames, time_s, OCCLUDED_AREA) for time_s in np.arange(1, 3, 0.1)) < 0.4
    assert min(measure_sharpness(frames, 2, VISIBLE_AREA), measure_sharpness(frames, 4.5, OCCLUDED_AREA)) > 0.6


@pytest.mark.slow
@pytest.mark.parametrize("is_forgotten", [False, True])
def test_bystander_who_is_lost_while_passing_is_blurred(tmp_path, is_forgotten, monkeypatch):
    walks = [OVERLAPPING_WALKS[0], make_walk(1, 0, 3, 422, 122, top=90)]  # on OCCLUDED_AREA at 2 s
    index_without_person_1(tmp_path, walks, 3, lambda frame_number: frame_number > 14)
    monkeypatch.setattr("mslg.runtime.results.bystanders.detect_bystanders", lambda *arguments: np.empty((0, 7)))
    with Gallery(tmp_path / "g.db") as gallery:
        standing, walking = sorted(gallery.people(), key=lambda person: -person.sightings[0].end_s)
        if is_forgotten:
            gallery.forget(walking.identity)
        gallery.clip(standing.identity, tmp_path / "clip.mp4")
    frames = read_frames(tmp_path / "clip.mp4")
    assert measure_sharpness(frames, 2, OCCLUDED_AREA, walks) < 0.4
    assert measure_sharpness(frames, 0.5, OCCLUDED_AREA, walks) > 0.6


def test_corners_beside_the_head_are_blurred():
    mask = compute_visible_mask((100, 40), np.array([0, 0, 40, 100]), np.empty((0, 7)))
    assert (np.flatnonzero(mask[5]).tolist(), mask[20:].all()) == (list(range(8, 32)), True)


@pytest.mark.slow
def test_forgotten_person_is_blurred_in_annotated_video_and_not_played_by_report(tmp_path):
    video, detections = write_scene_video(tmp_path / DATED_FILE_NAME, OVERLAPPING_WALKS, 5)
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.forget(2)
        gallery.report(tmp_path / "plain")
    sources = re.search(r'id="sources"[^>]*>(.*?)</script>', (tmp_path / "plain/report.html").read_text())[1]
    assert json.loads(sources)["1"]["redacted_spans"] == [pytest.approx([-0.5, 4.5])]
    mslg.reid(video, tmp_path / "out", detections=[detections], gallery=tmp_path / "g.db", annotate=True)
    frames = read_frames(next(tmp_path.glob("out/*.annotated.mp4")))
    assert measure_sharpness(frames, 2, np.s_[156:196, 226:262]) < 0.4
    assert measure_sharpness(frames, 2, VISIBLE_AREA) > 0.6


@pytest.mark.slow
def test_forget_blurs_the_person_in_the_stored_crops_of_others(tmp_path):
    walks = [OVERLAPPING_WALKS[0], make_walk(1, 0, 5, 222, 222, top=90), make_walk(2, 0, 5, 400, 400)]
    video, detections = write_scene_video(tmp_path / DATED_FILE_NAME, walks, 3)
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    with Gallery(tmp_path / "g.db") as gallery:
        behind, in_front, apart = sorted(gallery.people(), key=lambda person: person.sightings[0].parts[0].x)
        gallery.forget(in_front.identity)
        thumbnails = {person.identity: person.sightings[0].thumbnail for person in gallery.people()}
    assert thumbnails[apart.identity] == apart.sightings[0].thumbnail
    assert behind.sightings[0].thumbnail[-200:] not in (tmp_path / "g.db").read_bytes()
    before, after = map(decode_image, (behind.sightings[0].thumbnail, thumbnails[behind.identity]))
    assert measure_detail(after[56:106, 26:42]) < 0.4 * measure_detail(before[56:106, 26:42])
    assert measure_detail(after[20:42]) > 0.8 * measure_detail(before[20:42])


def test_forgotten_person_is_blurred_in_live_crops(tmp_path):
    walks = [make_walk(0, 0, 4, 200, 200, top=40), make_walk(1, 0, 4, 222, 222, top=90)]
    with mslg.Tracker(tmp_path / "g.db") as tracker, Gallery(tmp_path / "g.db") as gallery:
        identities = track_walks(tracker, walks, np.arange(0, 3, 0.2))
        gallery.forget(identities[1][-1])
        tracker.flush()
        for blur in (False, True):
            gallery.clip(identities[0][-1], tmp_path / f"{blur}.mp4", blur=blur)
    sharp, blurred = (read_frames(tmp_path / f"{blur}.mp4") for blur in (False, True))
    occluded_area, visible_area = np.s_[125:235, 246:284], np.s_[30:90, 196:284]  # the crop fills the frame's height
    for before, after in zip(sharp, blurred, strict=True):
        assert measure_detail(after[occluded_area]) < 0.5 * measure_detail(before[occluded_area])
        assert measure_detail(after[visible_area]) > 0.8 * measure_detail(before[visible_area])


@pytest.mark.slow
def test_period_limits_clip_totals_and_thumbnails(tmp_path):
    video, detections = write_scene_video(tmp_path / DATED_FILE_NAME, [make_walk(0, 0, 10, 10, 400)], 10)
    mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    period = {"since": "2027-01-04T09:00:04", "until": "2027-01-04T09:00:06"}
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.database.execute("UPDATE crops SET time_s = CASE rank WHEN 2 THEN 5 ELSE rank END")
        assert gallery.clip(1, tmp_path / "clip.mp4", **period) == pytest.approx(2)
        [sighting] = gallery.report(tmp_path, **period)[0].sightings
        assert (sighting.start_s, sighting.end_s, sighting.first_frame, sighting.last_frame) == (4, 6, 41, 61)
        assert sighting.thumbnail == gallery.database.fetch_value("SELECT jpeg FROM crops WHERE rank = 2")
        video.unlink()
        assert gallery.clip(1, tmp_path / "crops.mp4", **period) == 1
    [row] = csv.DictReader((tmp_path / "people.csv").read_text().splitlines())
    assert (row["seconds_in_view"], row["first_seen"][11:19], row["last_seen"][11:19]) == (
        "2.0",
        "09:00:04",
        "09:00:06",
    )
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 1


def read_tree(directory):
    files = (file for file in directory.rglob("*") if file.is_file() and not file.name.startswith("."))
    return {re.sub(r"earlier-[\d-]+", "earlier", str(file.relative_to(directory))): file.read_bytes() for file in files}


@pytest.mark.parametrize("has_manifest", [True, False], ids=["this release", "an earlier release"])
def test_rerun_deletes_generated_results_that_predate_an_erasure(gallery_file, tuesday, tmp_path, has_manifest):
    output_directory = tmp_path / "out"
    with Gallery(gallery_file) as gallery:
        gallery.name(3, "Ada Secret")
        mslg.reid(tuesday[0], output_directory, detections=[tuesday[1]], gallery=gallery_file, annotate=True)
        gallery.report(output_directory)
        assert b"Ada Secret" in read_tree(output_directory)["earlier/report.html"]
        user_files = {"notes.txt": b"mine", "other.annotated.mp4": b"mine"}
        user_files["copy.txt"] = (output_directory / "tuesday.txt").read_bytes()
        edited = (output_directory / "events.csv").read_bytes() + b"checked by Bo\n"
        for name, content in (user_files | {"events.csv": edited}).items():
            (output_directory / name).write_bytes(content)
        if not has_manifest:
            (output_directory / ".mslg-written.json").unlink()
        gallery.forget(3)
        for _ in range(2):
            gallery.report(output_directory, camera="monday")
    actual = read_tree(output_directory)
    expected = user_files | {"earlier/events.csv": edited}
    assert actual.keys() - expected.keys() == {"monday.txt", "report.html", "sightings.csv", "people.csv", "events.csv"}
    assert {name: actual[name] for name in expected} == expected
    assert not any(b"Ada Secret" in content for content in actual.values())


@pytest.mark.parametrize("has_manifest", [True, False], ids=["this release", "an earlier release"])
def test_edited_cell_is_never_deleted(gallery_file, tmp_path, has_manifest):
    with Gallery(gallery_file) as gallery:
        gallery.report(tmp_path / "out")
        table = tmp_path / "out/people.csv"
        table.write_text(edited := table.read_text().replace("1,,", "1,Bo,", 1))
        if not has_manifest:
            (tmp_path / "out/.mslg-written.json").unlink()
            os.utime(table, (table.stat().st_mtime + 1,) * 2)
        for identity in (2, 3):
            gallery.forget(identity)
            gallery.report(tmp_path / "out")
    assert [file.read_text() for file in tmp_path.glob("out/earlier-*/*")] == [edited]


@pytest.mark.slow
def test_outputs_are_owner_only_and_a_search_deletes_forgotten_thumbnails(gallery_file, tuesday, tmp_path):
    output_directory = tmp_path / "new/out"
    (tmp_path / "who.jpg").write_bytes(encode_jpeg(get_person_crop(2)))
    search_arguments = (
        "search",
        tmp_path / "who.jpg",
        "--gallery",
        gallery_file,
        "--out",
        output_directory / "thumbnails",
    )
    previous_umask = os.umask(0o022)
    try:
        programs.run_mslg(*search_arguments)
        mslg.reid(f"file://{tuesday[0]}", output_directory, detections=[tuesday[1]], annotate=True)
        with Gallery(gallery_file) as gallery:
            gallery.report(output_directory)
            gallery.clip(3, output_directory / "clips/3.mp4")
            gallery.export(output_directory / "set")
    finally:
        os.umask(previous_umask)
    paths = [output_directory.parent, *output_directory.parent.rglob("*")]
    assert {path.suffix for path in paths} >= {".jpg", ".mp4", ".html", ".csv", ".txt"}
    assert [path for path in paths if path.stat().st_mode & 0o077] == []
    (output_directory / "thumbnails/person-3-00000000.jpg").write_text("mine")
    with Gallery(gallery_file) as gallery:
        gallery.forget(3)
    programs.run_mslg(*search_arguments)
    assert [file.name for file in (output_directory / "thumbnails").iterdir()] == ["person-3-00000000.jpg"]


@pytest.mark.slow
def test_overwritten_recording_is_not_playable_and_removal_by_path_is_ambiguous(tmp_path):
    for person_index in (0, 1):  # both begin with the same empty frames
        video, detections = write_scene_video(tmp_path / "0001.mp4", [make_walk(person_index, 3, 6, 10, 300)], 6)
        mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db")
    with Gallery(tmp_path / "g.db") as gallery:
        first_person = gallery.report(tmp_path / "out")[0]
        sources = re.search(r'id="sources"[^>]*>(.*?)</script>', (tmp_path / "out/report.html").read_text())[1]
        assert {id: bool(source["url"]) for id, source in json.loads(sources).items()} == {"1": False, "2": True}
        gallery.database.execute("UPDATE crops SET time_s = 3")
        identity = gallery.split(first_person.identity, [first_person.sightings[0].id], from_s=5)
        assert [person.sightings[0].thumbnail for person in gallery.people() if person.identity == identity] == [b""]
        with pytest.raises(mslg.MslgError, match=r"Which one\?.*\n  1: .*overwritten.*\n  2: "):
            gallery.remove(video)
        assert len(gallery.recordings()) == 2
