import numpy as np
import pytest

from mslg import Tracker
from mslg.runtime.detection.detector import Detector
from tests.support.footage import HEIGHT, WIDTH, make_walk, render_scene

pytestmark = pytest.mark.slow


def render_4k_frame(walks, time_s):
    frame = np.full((2160, 3840, 3), 128, np.uint8)
    frame[700 : 700 + HEIGHT, 2000 : 2000 + WIDTH] = render_scene(walks, time_s)[0]
    return frame


def test_small_people_in_4k_frame_are_detected():
    walks = [make_walk(0, 0, 3, 10, 150), make_walk(1, 0, 3, 420, 280, top=100)]
    with Tracker() as tracker:
        for time_s in np.arange(0, 2.1, 0.2):
            tracked_people = tracker.update(render_4k_frame(walks, time_s), time_s)
    assert sorted(person.identity for person in tracked_people) == [1, 2]
    expected = [[2000 + x, 700 + y, 2000 + x + w, 700 + y + h] for _, x, y, w, h in render_scene(walks, 2)[1]]
    np.testing.assert_allclose(sorted(person.box for person in tracked_people), expected, atol=10)


def test_background_motion_stays_within_tile_budget(monkeypatch):
    detector_inputs, detect = [], Detector.detect_scaled
    monkeypatch.setattr(
        Detector, "detect_scaled", lambda self, *args: detector_inputs.extend(args[0]) or detect(self, *args)
    )
    rng = np.random.default_rng(0)
    with Tracker() as tracker:
        for frame_index in range(100):
            frame = np.full((1080, 1920, 3), 128, np.uint8)
            for top, left in rng.integers(1000, size=(20, 2)):
                frame[top : top + 24, left : left + 24] = (40, 90, 30)
            assert tracker.update(frame, frame_index / 5) == []
    assert 100 < len(detector_inputs) <= 110
