"""Tests of cameras that deliver monochrome frames, always or from dusk on."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

import mslg
from mslg.rerank import l2_normalize
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import Assignment, IdentityUpdate, commit_update
from mslg.runtime.gallery.recordings import add_recording
from mslg.runtime.gallery.tracklets import load_latest_added
from mslg.runtime.gallery.weights import register_weights
from mslg.runtime.identity.resolver import resolve_identities
from mslg.runtime.identity.view_analysis import View, calibrate_cameras
from mslg.runtime.pipeline.resolution.identity_cache import IdentityCache, update_appearances
from mslg.runtime.tracking.monochrome import is_monochrome
from tests.support import footage
from tests.support.tracklets import CONFIG, make_tracklet

PERSON_COUNT = 20


def make_visits(seed, is_night, start_s=0):
    """Return one tracklet per person, two at a time, with the person's index as its `id`.

    A colour embedding has a shape part and a colour part. A monochrome one has the shape part and a common offset.
    """
    shapes, colours = np.zeros((2, PERSON_COUNT, 256))
    shapes[:, :40], colours[:, 40:80] = l2_normalize(np.random.default_rng(0).normal(size=(2, PERSON_COUNT, 40)))
    noise = l2_normalize(np.random.default_rng(seed).normal(size=(PERSON_COUNT, 256)))
    embeddings = shapes + (1.2 * np.eye(256)[-1] if is_night else 1.1 * colours) + 0.45 * noise
    tracklets = []
    for person, embedding in enumerate(l2_normalize(embeddings).astype(np.float32)):
        visit_s = start_s + 10 * (person // 2)
        tracklet = make_tracklet(visit_s, visit_s + 3, left=200 * (person % 2), speed=20)
        tracklets.append(replace(tracklet, embedding=embedding, id=person, is_monochrome=is_night))
    return tracklets


@pytest.mark.parametrize("camera_count", [1, 2], ids=["dusk", "two cameras"])
def test_people_match_between_colour_and_monochrome(camera_count):
    day, night = make_visits(1, is_night=False), make_visits(2, is_night=True, start_s=1000)
    views = [View("door", day + night)] if camera_count == 1 else [View("door", day), View("yard", night)]
    groups = [[tracklet.id for tracklet in found.tracklets] for found in resolve_identities(views, CONFIG).identities]
    assert sorted(groups) == [[person, person] for person in range(PERSON_COUNT)]


@pytest.mark.parametrize("is_stored_at_night", [False, True])
def test_stored_appearances_match_a_later_run_in_the_other_mode(is_stored_at_night):
    stored, later = make_visits(1, is_stored_at_night), make_visits(2, not is_stored_at_night)
    with closing(Database(None, create=True)) as database:
        register_weights(database, "weights", None)
        recording_id = add_recording(database, (100, 400))
        assignments = [Assignment(None, [replace(tracklet, id=None, recording=recording_id)]) for tracklet in stored]
        calibration = calibrate_cameras([View("door", stored)], CONFIG)["door"]
        commit_update(database, IdentityUpdate("weights", assignments, calibrations={recording_id: calibration}))
        update_appearances(database, CONFIG)
        gallery = IdentityCache(database)
        gallery.refresh()
        identities = resolve_identities([View("door", later)], CONFIG, gallery).identities
    assert [found.person for found in identities] == list(range(1, PERSON_COUNT + 1))


def test_each_mode_of_a_camera_has_its_own_offset():
    day, night = make_visits(1, is_night=False), make_visits(2, is_night=True, start_s=1000)[:12]
    calibration = calibrate_cameras([View("door", day + night)], CONFIG)["door"]
    assert abs(calibration.select_mode(day).offset[-1]) < 0.05
    assert calibration.select_mode(night + day[:3]).offset[-1] > 0.4


@pytest.mark.parametrize("gains", [(0.9, 0.9, 0.9), (0.9, 0.65, 0.9), (0.3, 0.9, 0.3)], ids=["grey", "purple", "green"])
@pytest.mark.parametrize("offsets", [(0, 0, 0), (12, 0, 20)])
def test_grey_crop_is_monochrome_whatever_its_tint(gains, offsets):
    crop = footage.get_person_crop(0)
    grey = (crop.mean(2, keepdims=True) * gains + offsets).astype(np.uint8)
    assert (is_monochrome(crop), is_monochrome(grey)) == (False, True)


@pytest.mark.slow
def test_live_id_persists_when_the_camera_switches_to_night_mode():
    walks = [footage.make_walk(2, start_s, start_s + 3, 10, 200) for start_s in (0, 10)]
    with mslg.Tracker() as tracker:
        for time_s in np.arange(0, 13, 0.2):
            frame, rows = footage.render_scene(walks, time_s)
            if time_s > 5:
                frame = frame.mean(2, keepdims=True).astype(np.uint8).repeat(3, 2)
            people = tracker.update(frame, time_s, [(x, y, x + w, y + h) for _, x, y, w, h in rows])
        tracker.flush()
        stored = load_latest_added(tracker.database, 10)
    assert [person.identity for person in people] == [1]
    assert [tracklet.is_monochrome for tracklet in stored] == [True, False]
