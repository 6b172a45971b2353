"""Tests of mirrors, with people who are projected from three dimensions."""

import numpy as np
import pytest

import mslg
from mslg.detections import Detections
from mslg.images import encode_jpeg
from mslg.rerank import l2_normalize
from mslg.runtime.identity.resolver import resolve_identities
from mslg.runtime.identity.view_analysis import View
from mslg.runtime.tracking.frame_features import FrameFeatures
from mslg.runtime.tracking.tracklet import BOX, SCORE, TIME, Crop
from tests.support.tracklets import APPEARANCES, CONFIG, make_tracklet

CAMERA_HEIGHT_M, FOCAL_LENGTH = 3, 900


def project_walk(rng, path_m, visit_index, appearance):
    """Return a tracklet of 4 s along `path_m`, whose two rows hold the lateral position and the depth of its ends."""
    tracklet = make_tracklet(10 * visit_index, 10 * visit_index + 4)
    x_m, depth_m = np.linspace(*path_m, len(tracklet.rows)).T
    corners_m = np.column_stack([x_m - 0.3, 0 * x_m + CAMERA_HEIGHT_M - 1.7, x_m + 0.3, 0 * x_m + CAMERA_HEIGHT_M])
    tracklet.rows[:, BOX] = [960, 100] * 2 + FOCAL_LENGTH * corners_m / depth_m[:, None]
    tracklet.rows[:, BOX] += rng.normal(0, 1.5, corners_m.shape)
    tracklet.embedding = l2_normalize(appearance + 0.03 * rng.normal(size=256)).astype(np.float32)
    return tracklet


def list_accepted_tracklets(tracklets):
    identities = resolve_identities([View("door", tracklets)], CONFIG).identities
    return {tracklet for found in identities if not found.is_false_positive for tracklet in found.tracklets}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("normal_degrees", [0, 40, 75, 180], ids=["right", "oblique", "ahead", "left"])
def test_reflections_are_rejected_and_their_people_are_kept(normal_degrees, seed):
    rng = np.random.default_rng(seed)
    normal = np.array([np.cos(np.radians(normal_degrees)), np.sin(np.radians(normal_degrees))])
    mirror_point_m = np.array([0, 9]) + 3 * normal
    people, reflections = [], []
    for visit_index in range(6):
        distances_m = rng.permutation([rng.uniform(0.7, 1.2), rng.uniform(3, 4.5)])[:, None]
        bases_m = mirror_point_m + rng.uniform(-2, 2, (2, 1)) * [-normal[1], normal[0]]
        people.append(project_walk(rng, bases_m - distances_m * normal, visit_index, APPEARANCES[visit_index]))
        reflections.append(project_walk(rng, bases_m + distances_m * normal, visit_index, APPEARANCES[visit_index]))
        reflections[-1].rows[:, SCORE] = 0.9
    assert list_accepted_tracklets(reflections + people) == set(people)


@pytest.mark.parametrize(
    "paths_m",
    [
        pytest.param(([(-0.6, 14), (-0.6, 5)], [(0.6, 14), (0.6, 5)]), id="abreast"),
        pytest.param(([(-3, 8), (3, 8)], [(3, 8.4), (-3, 8.4)]), id="passing"),
        pytest.param(([(-4, 8), (1, 8)], [(-2, 8), (3, 8)]), id="in file"),
    ],
)
def test_pairs_in_uniform_are_not_reflections(paths_m):
    rng = np.random.default_rng(0)
    tracklets = [project_walk(rng, path, index, APPEARANCES[index]) for index in range(6) for path in paths_m]
    assert list_accepted_tracklets(tracklets) == set(tracklets)


def make_striding_tracklet(stride_phase=0, first_stride_s=0, end_s=5):
    """Return a walk from x = 100 toward x = 400, whose box width oscillates from `first_stride_s` on."""
    tracklet = make_tracklet(0, end_s, left=100, speed=200 / end_s)
    times_s = tracklet.rows[:, TIME]
    half_changes = 4 * np.sin(11 * times_s + stride_phase) * (times_s >= first_stride_s)
    tracklet.rows[:, BOX] += half_changes[:, None] * [-1, 0, 1, 0]
    return tracklet


def flip_horizontally(tracklet, scale=1):
    """Move `tracklet` to the right of x = 400, reversed and multiplied by `scale`, and return it."""
    left, top, right, bottom = scale * (tracklet.rows[:, BOX] - [400, 0, 400, 0]).T
    tracklet.rows[:, BOX] = np.column_stack([400 - right, top, 400 - left, bottom])
    return tracklet


@pytest.mark.parametrize("scale", [0.95, 0.7])
def test_one_person_reveals_a_mirror_by_their_strides(scale):
    person = make_striding_tracklet()
    assert list_accepted_tracklets([flip_horizontally(make_striding_tracklet(), scale), person]) == {person}


def test_two_mirrors_are_found():
    person, right, left = make_striding_tracklet(), make_striding_tracklet(), make_striding_tracklet()
    flip_horizontally(right, scale=0.9)
    flip_horizontally(left, scale=0.7).rows[:, BOX] -= [700, 0, 700, 0]
    assert list_accepted_tracklets([left, person, right]) == {person}


@pytest.mark.parametrize("stride_phase", [1.5, 3, 4.5])
def test_similar_person_who_approaches_out_of_step_is_kept(stride_phase):
    tracklets = [make_striding_tracklet(), flip_horizontally(make_striding_tracklet(stride_phase))]
    assert list_accepted_tracklets(tracklets) == set(tracklets)


@pytest.mark.parametrize("person_index", [0, 1])
def test_side_with_less_contrast_is_the_reflection(person_index):
    tracklets = [make_striding_tracklet(), flip_horizontally(make_striding_tracklet())]
    image = np.random.default_rng(0).integers(0, 256, (32, 16, 3), np.uint8)
    for index, tracklet in enumerate(tracklets):
        tracklet.crops = [Crop(0, encode_jpeg(image if index == person_index else image // 2))]
    assert list_accepted_tracklets(tracklets) == {tracklets[person_index]}


@pytest.mark.parametrize(
    ("speed", "score", "is_reflection"),
    [(40, 0.75, True), (40, 0.95, False), (0, 0.75, False)],
    ids=["reflection", "abreast", "seated in front"],
)
def test_faint_box_that_moves_directly_below_a_person_is_a_reflection(speed, score, is_reflection):
    upper, lower = make_tracklet(0, 4, speed=speed), make_tracklet(0, 4, true_id=1, speed=speed, score=score)
    lower.rows[:, BOX] += [0, 100, 0, 100]
    assert list_accepted_tracklets([upper, lower]) == ({upper} if is_reflection else {upper, lower})


@pytest.mark.slow
def test_live_id_of_a_reflection_is_withdrawn_after_the_revision_period():
    person, reflection = (make_striding_tracklet(first_stride_s=CONFIG.live_revision_s, end_s=12) for _ in range(2))
    flip_horizontally(reflection, scale=0.8)
    ids_by_frame, ones = [], np.ones(2)
    with mslg.Tracker() as tracker:
        for rows in np.stack([person.rows, reflection.rows], 1):
            crops = np.random.default_rng(0).integers(0, 256, (2, 32, 16, 3), np.uint8)
            detections = Detections(
                rows[:, BOX], ones, ones > 0, embedding=APPEARANCES[[0, 0]], quality=ones, sharpness=ones, crop=crops
            )
            pending = tracker.begin_frame(None, (200, 800), rows[0, TIME], "door")
            features = FrameFeatures(pending.frame.number, pending.frame.time_s, np.zeros(2), detections)
            ids_by_frame.append([tracked.identity for tracked in tracker.finish_frame(pending, features)])
        assert [(correction.was, correction.identity) for correction in tracker.corrections()] == [(2, None)]
    assert ids_by_frame[round(5 * CONFIG.live_revision_s)] == [1, 2]
    assert list(filter(None, ids_by_frame[-1])) == [1]
