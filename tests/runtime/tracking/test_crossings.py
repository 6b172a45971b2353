from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mslg.regions import CameraRegions
from mslg.runtime.tracking.crossings import CrossingDetector

REGIONS = CameraRegions(
    zones={"till": [[0.6, 0.5], [1, 0.5], [1, 1], [0.6, 1]]}, lines={"door": [[0.3, 0.4], [0.3, 1]]}
)


def detect_crossings(foot_points, regions=REGIONS):
    """Return the crossings of a person 100 pixels tall in a 1000 x 1000 frame, sampled five times per second."""
    foot_points, detector = np.array(foot_points, float), CrossingDetector(regions, (1000, 1000))
    boxes = np.hstack([foot_points - [20, 100], foot_points + np.array([20, 0])])
    return detector.update((np.arange(len(foot_points)) / 5).tolist(), boxes) + detector.finish()


def test_line_crossing_zone_entry_and_final_exit_are_timed():
    events = detect_crossings(np.linspace([100, 800], [900, 800], 41))
    assert [event[:3] for event in events] == [
        ("crossed", "door", "right"),
        ("entered", "till", ""),
        ("left", "till", ""),
    ]
    assert [event.time_s for event in events] == pytest.approx([2, 5, 8], abs=0.01)


def test_jitter_on_line_counts_as_one_crossing():
    jittered_points = np.array([300, 800]) + np.random.default_rng(0).normal(0, 2.5, (600, 2))
    events = detect_crossings(
        [*np.linspace([200, 800], [300, 800], 9), *jittered_points, *np.linspace([300, 800], [400, 800], 9)]
    )
    assert [event[:3] for event in events] == [("crossed", "door", "right")]


def test_path_beyond_line_endpoint_is_not_a_crossing():
    assert not detect_crossings(np.linspace([100, 200], [500, 200], 20))


def test_foot_point_below_frame_is_in_zone_touching_frame_edge():
    assert [event.event for event in detect_crossings(np.linspace([500, 1040], [900, 1040], 20))] == ["entered", "left"]


@pytest.mark.parametrize(
    ("endpoints", "direction"),
    [([[0, 0.5], [1, 0.5]], "down"), ([[1, 0.45], [0, 0.55]], "down"), ([[0.5, 1], [0.5, 0]], "left")],
)
def test_direction_is_independent_of_endpoint_order(endpoints, direction):
    [crossing] = detect_crossings(np.linspace([700, 300], [300, 700], 20), CameraRegions(lines={"line": endpoints}))
    assert crossing.direction == direction


@given(st.lists(st.tuples(st.integers(-50, 1050), st.integers(450, 1050)), min_size=1, max_size=60))
def test_zone_events_and_line_directions_alternate(foot_points):
    events = detect_crossings(foot_points)
    zone_events = [event for event in events if event.region_name == "till"]
    directions = [event.direction for event in events if event.region_name == "door"]
    assert [event.event for event in zone_events] == ["entered", "left"] * (len(zone_events) // 2)
    assert [event.time_s for event in zone_events] == sorted(event.time_s for event in zone_events)
    assert all(first != second for first, second in pairwise(directions))
