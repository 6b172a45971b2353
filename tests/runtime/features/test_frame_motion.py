import numpy as np
import pytest

from mslg.runtime.features.frame_motion import CameraMotionEstimator, MotionGate, make_thumbnail
from mslg.runtime.tracking.config import TrackingConfig
from tests.support import footage
from tests.support.footage import make_walk


def test_detection_is_skipped_only_in_static_scene():
    gate, walks = MotionGate(TrackingConfig()), [make_walk(0, 0, 9, 50, 50), make_walk(1, 3, 9, 300, 400)]
    decisions = [
        gate.needs_detection(make_thumbnail(footage.render_scene(walks, t)[0]), t) for t in np.arange(0, 4, 0.5)
    ]
    assert decisions == [True, False, False, False, True, False, True, True]


@pytest.mark.parametrize("pan", [0, 100])
def test_camera_motion_estimate_ignores_moving_people(pan):
    estimator, walks = (
        CameraMotionEstimator(TrackingConfig()),
        [make_walk(true_id, 0, 2, 100 * true_id, 100 * true_id + 120) for true_id in range(4)],
    )
    for time_s in np.arange(11) / 5:
        frame, rows = footage.render_scene(walks, time_s, pan)
        displacement = estimator.update(
            make_thumbnail(frame), frame.shape, np.array([(x, y, x + w, y + h) for _, x, y, w, h in rows])
        )
    np.testing.assert_allclose(displacement, [-2 * pan, 0], atol=10)
