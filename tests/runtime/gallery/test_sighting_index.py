"""Tests that the sighting index agrees with `load_people`, and that ignored regions apply to single positions."""

from contextlib import closing
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import mslg
from mslg.config import Site
from mslg.runtime.gallery import recordings
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import Assignment, IdentityUpdate, commit_update
from mslg.runtime.gallery.queries.browsing import Filter
from mslg.runtime.gallery.queries.people import load_people
from mslg.runtime.gallery.queries.selection import select_recordings
from mslg.runtime.gallery.queries.sighting_index import SightingIndex
from mslg.runtime.gallery.weights import register_weights
from mslg.runtime.results.analytics import get_span_s
from mslg.runtime.results.contents import Contents
from mslg.runtime.tracking.tracklet import Tracklet
from tests.support.events import Walk
from tests.support.footage import make_walk, write_scene_video

START = datetime(2027, 1, 4, 9, tzinfo=UTC)
STRIP = [(0.3, 0), (0.7, 0), (0.7, 1), (0.3, 1)]


def add_random_recording(database, rng, person_ids):
    recording = recordings.add_recording(database, (100, 100))
    start = START + timedelta(seconds=20 * int(rng.integers(4))) if rng.random() < 0.8 else None
    camera = str(rng.choice(["door", "yard"]))
    recordings.set_camera_and_start(database, recording, camera, camera, start)
    recordings.set_live_duration(database, recording, 20, 100)
    assignments = []
    for _ in range(6):
        times_s = rng.uniform(0, 10) + np.arange(rng.integers(1, 50)) / 5
        lefts = np.linspace(*rng.uniform(0, 90, 2), len(times_s))
        rows = np.array([[5 * t + 1, t, x, 10, x + 10, 50, 0.9, 0, 0, 1] for t, x in zip(times_s, lefts, strict=True)])
        tracklet = Tracklet(rows, np.ones(4), 1.0, [], recording=recording, log_odds=float(rng.choice([1, 9])))
        assignments.append(Assignment(int(rng.choice(person_ids)), [tracklet]))
    commit_update(database, IdentityUpdate("any", assignments))


def assert_index_matches_queries(index, database, site, criteria):
    selection = select_recordings(database, criteria.cameras, None, None, site)
    dated = {id: recording for id, recording in selection.recordings.items() if recording.start or not criteria.since}
    selection = type(selection)(dated, criteria.since, criteria.until, site)
    sightings = [
        (person.identity, sighting)
        for person in load_people(database, selection, thumbnails=False)
        for sighting in person.sightings
        if sighting.doubtful or not criteria.doubtful
    ]
    expected = sorted(
        (identity, sighting.camera, sighting.doubtful, *get_span_s(sighting)) for identity, sighting in sightings
    )
    rows = index.find_sightings(database, site, criteria)
    actual = sorted(
        (row["person"], index.cameras[row["camera"]], row["log_odds"] < 2, row["start_s"], row["end_s"]) for row in rows
    )
    assert [row[:3] for row in actual] == [row[:3] for row in expected]
    assert np.ravel([row[3:] for row in actual]) == pytest.approx(np.ravel([row[3:] for row in expected]), abs=1e-4)
    assert len(set(rows["id"].tolist())) == len(rows)
    assert criteria.since or sorted(rows["id"].tolist()) == sorted(sighting.id for _, sighting in sightings)
    assert (np.diff(rows["end_s"][rows["source"] >= 0]) <= 0).all()


@pytest.mark.parametrize("seed", range(3))
def test_index_matches_queries_after_writes_reviews_and_region_changes(seed):
    rng, index = np.random.default_rng(seed), SightingIndex()
    period = {"since": START + timedelta(seconds=15), "until": START + timedelta(seconds=45)}
    with closing(Database(None)) as database:
        register_weights(database, "any", None)
        assert not len(index.find_sightings(database, Site(), Filter()))
        person_ids = [database.insert("people", name="", pinned=1) for _ in range(4)]
        for step in range(8):
            add_random_recording(database, rng, person_ids)
            site = Site(cameras={"door": {"ignore": [STRIP] * (step % 3 == 1)}})
            for criteria in (Filter(), Filter(["door"], **period), Filter(doubtful=True)):
                assert_index_matches_queries(index, database, site, criteria)
            database.execute("UPDATE tracklets SET log_odds = NULL WHERE id % 5 = ?", step)
            assert_index_matches_queries(index, database, site, Filter(doubtful=True))
            database.execute("DELETE FROM tracklets WHERE id % 11 = ?", step)


@pytest.mark.slow
def test_region_ignores_the_same_positions_in_stored_and_new_footage(tmp_path):
    video, detections = write_scene_video(tmp_path / "hall.mp4", [make_walk(0, 0, 10, 10, 420)], 10)
    regions = {
        "ignore": [STRIP],
        "zones": {"covered": [(0.4, 0), (0.6, 0), (0.6, 1), (0.4, 1)]},
        "lines": {"exit": [(0.8, 0), (0.8, 1)]},
    }
    site = Site(cameras={"hall": regions})
    for name, indexing_site in (("stored", None), ("new", site)):
        mslg.reid(video, detections=[detections], gallery=tmp_path / name, site=indexing_site)
        with closing(Database(tmp_path / name)) as database:
            selection = select_recordings(database, site=site)
            contents = Contents(database, selection, load_people(database, selection))
            spans_s = [get_span_s(sighting) for person in contents.people for sighting in person.sightings]
            assert np.ravel(spans_s) == pytest.approx([0, 2.6, 7.6, 9.8], abs=0.25)
            assert [(event.event, event.region_name) for event in contents.events] == [("crossed", "exit")]
            tracks = contents.load_tracks(selection.recordings[1])
            assert not ((tracks.rows[:, 0] > 31) & (tracks.rows[:, 0] < 73)).any()


def test_sightings_that_an_ignored_region_cuts_from_one_tracklet_have_distinct_ids(site):
    site.index_file([Walk(0, 0, 10), Walk(0, 20, 21, (50, 60))], 0, 25)
    site.site.cameras["door"].ignore = [STRIP]
    first, second, _ = site.gallery.people()[0].sightings
    assert (first.id, second.id, second.parts[0].tracklet) == (1, 10**12 + 1, 1)
    site.assert_replay_matches_csv()
    site.gallery.review(second.id, same=True)
    assert site.gallery.history()[0].description.startswith(f"Confirm sighting {second.id} ")
    site.gallery.split(1, [second.id])
    assert [[round(sighting.start_s) for sighting in person.sightings] for person in site.gallery.people()] == [
        [0, 20],
        [9],
    ]
