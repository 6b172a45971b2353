"""Erasures persist for a camera and period, remove the data from the file's bytes, and work on a nearly full disk."""

import os
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest

import mslg
from harness.video import write_video
from mslg import Gallery, MslgError
from mslg.runtime.gallery import events
from mslg.runtime.gallery.database import Database
from mslg.runtime.video.reader import VideoFile
from tests.support.footage import get_person_crop, make_walk, render_scene, write_scene_video

WALKS = [make_walk(0, 0, 6, 10, 150), make_walk(1, 1, 5, 420, 280), make_walk(2, 3, 7.9, 230, 200, top=120)]
DATED_STEM = "door_2027-01-04_09-00-00"


def run_sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement, values).fetchall()


def record_walks(path, start_s=0, end_s=8, scale=1, crf=23, walks=WALKS):
    """Write the part of `walks` from `start_s` to `end_s`, and return the path of its detections."""
    scenes = [render_scene(walks, time_s) for time_s in np.arange(10 * start_s, 10 * end_s) / 10]
    frames = (cv2.resize(frame, None, fx=scale, fy=scale) for frame, _ in scenes)
    write_video(path, frames, options={"crf": str(crf), "g": "10"})
    rows = [
        [number, -1, scale * left + 1, scale * top + 1, scale * width, scale * height, 1]
        for number, (_, boxes) in enumerate(scenes, 1)
        for _, left, top, width, height in boxes
    ]
    np.savetxt(path.with_suffix(".det"), rows, "%g", ",")
    return path.with_suffix(".det")


def index_file(video):
    mslg.reid(video, detections=[video.with_suffix(".det")], gallery=video.with_name("g.db"))


def list_sightings(directory):
    with Gallery(directory / "g.db") as gallery:
        return {person.identity: [(s.id, s.start_s, s.end_s) for s in person.sightings] for person in gallery.people()}


def count_recordings(directory):
    return run_sql(directory / "g.db", "SELECT count(*) FROM recordings")[0][0]


def index_and_forget(video, *identities):
    record_walks(video)
    index_file(video)
    with Gallery(video.with_name("g.db")) as gallery:
        assert gallery.forget(*identities) == len(identities)
    return list_sightings(video.parent)


@pytest.mark.slow
@pytest.mark.parametrize("stem", [DATED_STEM, "undated"])
def test_erasure_survives_truncation_and_restoration(tmp_path, stem):
    video = tmp_path / f"{stem}.ts"
    expected = index_and_forget(video, 2)
    content, rows = video.read_bytes(), np.loadtxt(video.with_suffix(".det"), delimiter=",")
    for size in (len(content) // 2, len(content) * 3 // 4, len(content)):
        video.write_bytes(content[:size])
        frame_count = sum(1 for _ in VideoFile(video).read_frames())
        np.savetxt(video.with_suffix(".det"), rows[rows[:, 0] <= frame_count], "%g", ",")
        index_file(video)
        assert {key: [s[1:] for s in value] for key, value in list_sightings(tmp_path).items()} == {
            key: [s[1:] for s in value] for key, value in expected.items()
        }
        assert count_recordings(tmp_path) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stem", "new_name", "erased_ids"),
    [
        (DATED_STEM, f"{DATED_STEM}.ts", [2]),
        (DATED_STEM, f"{DATED_STEM}.mp4", [1, 2, 3]),
        ("undated", "undated.ts", [1, 2, 3]),
        ("undated", "renamed.mkv", [2]),
    ],
)
def test_erasure_survives_reencoding(tmp_path, stem, new_name, erased_ids):
    expected = index_and_forget(tmp_path / f"{stem}.ts", *erased_ids)
    (tmp_path / f"{stem}.ts").unlink()
    record_walks(tmp_path / new_name, scale=1.5, crf=30)
    index_file(tmp_path / new_name)
    assert (list_sightings(tmp_path), count_recordings(tmp_path)) == (expected, 1)


STANDING_WALKS = [make_walk(0, 0, 4, 50, 50), make_walk(1, 0, 4, 300, 300)]


def count_tracklets(directory, recording_id):
    return run_sql(directory / "g.db", "SELECT count(*) FROM tracklets WHERE recording = ?", recording_id)[0][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("walks", "original_state"),
    [
        (STANDING_WALKS, "kept"),
        (STANDING_WALKS, "removed"),
        (STANDING_WALKS[:1], "overwritten"),
        ([make_walk(0, 1, 3, 50, 300)], "deleted"),
    ],
)
def test_erasure_applies_to_an_undated_copy_without_matching_motion(tmp_path, walks, original_state, caplog):
    original = tmp_path / "a.mp4"
    record_walks(original, end_s=4, walks=walks)
    index_file(original)
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.forget(1)
        if original_state == "removed":
            gallery.remove(original)
    expected = list_sightings(tmp_path)
    if original_state == "deleted":
        original.unlink()
    copy = original if original_state == "overwritten" else tmp_path / "b.mkv"
    record_walks(copy, end_s=4, scale=1.5, crf=30, walks=walks)
    index_file(copy)
    with Gallery(tmp_path / "g.db") as gallery:
        assert gallery.search(get_person_crop(0)) == []
    assert expected.items() <= list_sightings(tmp_path).items()
    assert "may be a copy of recording 1" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("difference", ["pixels", "times", "start"])
def test_erasure_does_not_apply_to_a_distinguishable_file_of_equal_duration(tmp_path, difference):
    record_walks(tmp_path / "a.mp4", end_s=4, walks=STANDING_WALKS[:1])
    index_file(tmp_path / "a.mp4")
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.forget(1)
    if difference != "pixels":
        (tmp_path / "a.mp4").unlink()
    other = tmp_path / (f"{DATED_STEM}.mp4" if difference == "start" else "b.mp4")
    record_walks(other, end_s=4, walks=[make_walk(1, 2 * (difference == "times"), 4, 50, 50)])
    index_file(other)
    assert count_tracklets(tmp_path, 2) == 1


@pytest.mark.slow
def test_erasure_applies_to_the_same_period_with_different_file_boundaries(tmp_path):
    index_and_forget(tmp_path / f"{DATED_STEM}.ts", 2)
    for start_s, end_s in ((2.4, 5), (5, 8)):  # the timestamp in the first file name is 0.4 s early
        video = tmp_path / f"door_2027-01-04_09-00-0{int(start_s)}.mp4"
        record_walks(video, start_s, end_s)
        index_file(video)
    people = run_sql(tmp_path / "g.db", "SELECT DISTINCT recording, person FROM tracklets ORDER BY 1, 2")
    assert people == [(recording, person) for recording in (1, 2, 3) for person in (1, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("stem", [DATED_STEM, "undated"])
def test_erasure_survives_removal_of_its_recording(tmp_path, stem):
    video = tmp_path / f"{stem}.ts"
    expected = index_and_forget(video, 2)
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.remove(video)
    index_file(video)
    actual = list_sightings(tmp_path)
    assert [value[0][1:] for value in actual.values()] == [value[0][1:] for value in expected.values()]


@pytest.mark.slow
def test_erasure_keeps_its_frame_range_when_fps_changes(tmp_path):
    video, detections = write_scene_video(
        tmp_path / "a.mp4", [make_walk(0, 0, 1, 10, 100), make_walk(1, 4, 5, 300, 200)], 5
    )
    index_file(video)
    with Gallery(tmp_path / "g.db") as gallery:
        gallery.forget(2)
    people = mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db", fps=5).people
    assert [person.identity for person in people] == [1]


@pytest.mark.slow
def test_erasure_does_not_apply_to_new_footage_under_a_reused_name(tmp_path):
    video = tmp_path / "0001.mp4"
    index_and_forget(video, 2)
    record_walks(video, walks=[(3, *WALKS[0][1:]), (0, *WALKS[1][1:])])
    index_file(video)
    assert run_sql(tmp_path / "g.db", "SELECT count(DISTINCT person) FROM tracklets WHERE recording = 2") == [(2,)]


@pytest.mark.slow
def test_retention_counts_from_the_footage_time(tmp_path):
    for person_index, age_days in enumerate((365, 2, -365)):
        start = datetime.fromtimestamp(time.time() - 86400 * age_days, UTC)
        video, detections = write_scene_video(
            tmp_path / f"{person_index}.mp4", [make_walk(person_index, 0, 2, 10, 200)], 2
        )
        mslg.reid(video, detections=[detections], gallery=tmp_path / "g.db", start=start)
    with Gallery(tmp_path / "g.db") as gallery:
        assert gallery.forget(older_than_days=30) == 1
        assert [person.identity for person in gallery.people()] == [2, 3]


@pytest.fixture
def format_3_file(tmp_path):
    """Copy a format 3 gallery with one recording from 2026-01-04. Person 2 was erased, and person 1 is named."""
    return Path(shutil.copy(Path(__file__).with_name("format-3.db"), tmp_path))


def test_format_3_migration_preserves_all_rows(format_3_file):
    queries = []
    for table in ("tracklets", "crops", "people", "recordings"):  # later formats add columns
        columns = ", ".join(name for _, name, *_ in run_sql(format_3_file, f"PRAGMA table_info({table})"))
        queries.append(f"SELECT {columns} FROM {table}")
    queries.append("SELECT sequence, tracklet, added_at, body FROM events")
    expected = [run_sql(format_3_file, query) for query in queries]
    with Gallery(format_3_file) as gallery:
        assert [(person.identity, person.name) for person in gallery.people()] == [(1, "Zoë"), (3, "")]
        assert len(events.read_events_after(gallery.database, 0, 10)) == 4
    assert [run_sql(format_3_file, query) for query in queries] == expected
    assert run_sql(format_3_file, "SELECT * FROM erasures") == [(1, 0, 3.8, "unmasked")]


def test_legacy_tracklets_expire_by_added_at_unless_by_footage_time(format_3_file, caplog):
    run_sql(format_3_file, "UPDATE tracklets SET added_at = ?", time.time() - 86400)
    with Gallery(format_3_file) as gallery:
        assert gallery.forget(older_than_days=30) == 0
        assert "2 people have footage past the retention period" in caplog.text
        assert gallery.forget(older_than_days=30, by_footage_time=True) == 2


def test_retention_needs_less_free_space_than_the_gallery(gallery_file):
    with closing(Database(gallery_file)) as database, database.transaction():
        columns = "recording, person, start_s, end_s, first_frame, last_frame, weight, added_at, embedding, boxes"
        for _ in range(6):
            database.execute(f"INSERT INTO tracklets ({columns}) SELECT {columns} FROM tracklets")
        database.execute("INSERT INTO crops SELECT id, 9, randomblob(20000), 0 FROM tracklets")
        database.execute("UPDATE tracklets SET added_at = 0")
    journal, journal_sizes = Path(f"{gallery_file}-journal"), []
    free_bytes = gallery_file.stat().st_size // 50

    class NearlyFullDisk(sqlite3.Connection):
        def execute(self, statement, *values):
            cursor = super().execute(statement, *values)
            journal_sizes.append(journal.stat().st_size if journal.exists() else 0)
            if journal_sizes[-1] > free_bytes and self.in_transaction:
                cursor.close()
                error = sqlite3.OperationalError("database or disk is full")
                error.sqlite_errorcode = sqlite3.SQLITE_FULL
                raise error
            return cursor

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=NearlyFullDisk))
        with Gallery(gallery_file) as gallery:
            assert gallery.forget(older_than_days=30) == 3
    assert max(journal_sizes) > free_bytes  # so the batch size had to shrink
    assert run_sql(gallery_file, "SELECT count(*) FROM crops") == [(0,)]


@pytest.mark.parametrize("is_reading", [False, True])
def test_forget_in_wal_mode_is_complete_or_reported(gallery_file, is_reading, monkeypatch, caplog):
    def has_traces():
        """Read in another process, since closing the file here would release SQLite's locks."""
        return subprocess.run(["grep", "-rq", "Ada Secret", gallery_file.parent]).returncode == 0

    monkeypatch.setattr("mslg.runtime.gallery.database._CHECKPOINT_TIMEOUT_MS", 10)
    with Gallery(gallery_file) as gallery:
        gallery.name(1, "Ada Secret")
    with (
        closing(sqlite3.connect(gallery_file, isolation_level=None)) as reader_connection,
        Gallery(gallery_file) as gallery,
    ):
        reader_connection.execute("PRAGMA journal_mode = WAL")
        reader_connection.execute("BEGIN")
        reader_connection.execute("SELECT * FROM people").fetchall()
        if is_reading:
            with pytest.raises(MslgError, match="scrub is pending"):
                gallery.forget(1)
            Gallery(gallery_file).close()
            assert has_traces() and "scrub is pending" in caplog.text
            reader_connection.execute("COMMIT")
            Gallery(gallery_file).close()
        else:
            reader_connection.execute("COMMIT")
            gallery.forget(1)
        assert not has_traces()


@pytest.mark.slow
@pytest.mark.parametrize(
    "input_kind", ["directory", "hard link", "symbolic link", "video", "url", "detections", "query"]
)
def test_gallery_locks_survive_when_its_file_is_an_input(gallery_file, monday, tmp_path, input_kind):
    video, options = shutil.copy(monday[0], tmp_path), {"gallery": gallery_file}
    if "link" in input_kind:
        (os.link if input_kind == "hard link" else os.symlink)(gallery_file, tmp_path / "link.mp4")
    inputs = {"video": gallery_file, "url": f"file://{gallery_file}", "detections": video}.get(input_kind, tmp_path)
    options |= {"detections": {"detections": [gallery_file]}, "query": {"queries": [gallery_file]}}.get(input_kind, {})
    writer_program = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN EXCLUSIVE')"
    with closing(Database(gallery_file)) as database, database.transaction(write=False):
        database.execute("SELECT * FROM people")
        try:
            messages = mslg.reid(inputs, **options).failures
        except MslgError as error:
            messages = [str(error)]
        result = subprocess.run([sys.executable, "-c", writer_program, gallery_file], capture_output=True, text=True)
    assert "database is locked" in result.stderr
    assert len(messages) == (input_kind not in ("directory", "symbolic link"))  # a listing dedupes real paths
