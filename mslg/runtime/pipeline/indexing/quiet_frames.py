"""Selection of the sampled frames to process where a video is quiet."""

import math
from collections.abc import Callable, Sequence

from mslg.runtime.features.frame_detection import SampledFrame
from mslg.runtime.tracking.tracklet import MAX_ABSENCE_S
from mslg.runtime.video.frames import Frame, QuietFrame

# A probe is a quiet frame on which the detector runs, to find a stationary person whom it has missed so far.
_PROBE_PERIOD_S, _FREQUENT_PROBE_PERIOD_S = 16.0, 2.0
_FREQUENT_AFTER_ACTIVITY_S = 8.0
_FREQUENT_AFTER_STATIONARY_PERSON_S = 300.0
_MIN_STEADY_S = 3.0  # furniture scores high only now and then, and that detection is repeated for 2 s


class QuietFrameFilter:
    """Drops one video's quiet frames while nobody is in view, so that they are never decoded.

    Each decision depends on the detections in all earlier frames, and on nothing else.

    Args:
        detect: Returns the detections in a list of frames.
        has_stored_boxes: Returns whether a frame has stored detections.
    """

    def __init__(
        self, detect: Callable[[list[Frame]], list[SampledFrame]], has_stored_boxes: Callable[[Frame], bool]
    ) -> None:
        self._detect, self._has_stored_boxes = detect, has_stored_boxes
        self._last_person_s = self._frequent_probes_end_s = -math.inf
        self._last_confident_s = self._confident_since_s = -math.inf
        self._last_processed_s = -_PROBE_PERIOD_S

    def detect_batch(self, frames: Sequence[Frame]) -> list[SampledFrame]:
        """Return the detections in those of the next sampled `frames` that can matter."""
        sampled_frames: list[SampledFrame] = []
        pending: list[Frame] = []
        for frame in frames:
            if pending and not self._is_needed(frame):  # the pending frames' detections may change that
                sampled_frames += self._detect_and_record(pending)
                pending = []
            if self._is_needed(frame):
                pending.append(frame)
                self._last_processed_s = frame.time_s
        return sampled_frames + self._detect_and_record(pending) if pending else sampled_frames

    def _is_needed(self, frame: Frame) -> bool:
        if not isinstance(frame, QuietFrame) or frame.time_s - self._last_person_s <= MAX_ABSENCE_S:
            return True
        probe_period_s = _FREQUENT_PROBE_PERIOD_S if frame.time_s < self._frequent_probes_end_s else _PROBE_PERIOD_S
        # Probes are at multiples of the period, where a recorder's key frames usually are, which are already decoded.
        is_probe = frame.time_s // probe_period_s > self._last_processed_s // probe_period_s
        return is_probe or self._has_stored_boxes(frame)

    def _detect_and_record(self, frames: list[Frame]) -> list[SampledFrame]:
        sampled_frames = self._detect(frames)
        for sampled in sampled_frames:
            time_s = sampled.frame.time_s
            if len(sampled.detections) or len(sampled.ignored):
                self._last_person_s = time_s
            is_steady = self._record_confidence(sampled)
            if not isinstance(sampled.frame, QuietFrame):
                self._frequent_probes_end_s = max(self._frequent_probes_end_s, time_s + _FREQUENT_AFTER_ACTIVITY_S)
            elif is_steady:
                self._frequent_probes_end_s = time_s + _FREQUENT_AFTER_STATIONARY_PERSON_S
        return sampled_frames

    def _record_confidence(self, sampled: SampledFrame) -> bool:
        """Return whether `sampled` continues a run of high-confidence detections that is too long for furniture."""
        if not (sampled.detections.is_high_confidence.any() or len(sampled.ignored)):
            return False
        time_s = sampled.frame.time_s
        if time_s - self._last_confident_s > MAX_ABSENCE_S:
            self._confident_since_s = time_s
        self._last_confident_s = time_s
        return time_s - self._confident_since_s >= _MIN_STEADY_S
