"""Which quiet frames reach the detector."""

import numpy as np
import pytest

from mslg.detections import NO_DETECTIONS, Detections
from mslg.runtime.features.frame_detection import SampledFrame
from mslg.runtime.pipeline.indexing.quiet_frames import QuietFrameFilter
from mslg.runtime.video.frames import QuietFrame


@pytest.mark.parametrize(
    ("presence_s", "score", "expected_probe_times_s"),
    [
        pytest.param(2, 0.9, [32, 48], id="brief"),
        pytest.param(4, 0.3, [32, 48], id="low confidence"),
        pytest.param(4, 0.9, list(range(30, 60, 2)), id="stationary person"),
    ],
)
def test_only_a_steady_detection_makes_probes_frequent(presence_s, score, expected_probe_times_s):
    person = Detections.from_rows(np.array([[10, 10, 50, 110, score]]), 0.4)

    def detect_people(frames):
        detections = [person if 16 <= frame.time_s < 16 + presence_s else NO_DETECTIONS for frame in frames]
        return [
            SampledFrame(frame, None, None, people, NO_DETECTIONS)
            for frame, people in zip(frames, detections, strict=True)
        ]

    frames = [QuietFrame(index + 1, index / 5, None) for index in range(300)]
    sampled_frames = QuietFrameFilter(detect_people, lambda frame: False).detect_batch(frames)
    assert sum(len(sampled.detections) for sampled in sampled_frames) == 5 * presence_s
    assert [sampled.frame.time_s for sampled in sampled_frames if sampled.frame.time_s >= 30] == expected_probe_times_s
