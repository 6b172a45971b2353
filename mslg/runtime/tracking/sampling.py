"""Selection of the frames to process, at about five per second."""

import math

from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.tracklet import SAMPLE_PERIOD_S


class Sampler:
    """Samples frames of an unknown rate by enforcing a minimum interval between samples."""

    def __init__(self, config: TrackingConfig) -> None:
        self._min_period_s = config.min_sample_period_fraction * SAMPLE_PERIOD_S
        self._last_s = -math.inf

    def should_sample(self, time_s: float) -> bool:
        if time_s - self._last_s < self._min_period_s:
            return False
        self._last_s = time_s
        return True


class GridSampler:
    """Samples a file's first frame in each fixed time slot, so the decoder can predict which frames are needed.

    When indexing resumes, `last_indexed_s` is the time of the last indexed frame, and sampling starts in the next slot.
    """

    def __init__(self, fps: float, config: TrackingConfig, last_indexed_s: float | None = None) -> None:
        self._frame_period_s = min(1 / fps, SAMPLE_PERIOD_S)
        self._period_s = self._frame_period_s * math.ceil(
            config.min_sample_period_fraction * SAMPLE_PERIOD_S / self._frame_period_s
        )
        self._last_slot = -1 if last_indexed_s is None else self._get_slot(last_indexed_s)

    def _get_slot(self, time_s: float) -> int:
        return math.floor((time_s + self._frame_period_s / 2) / self._period_s)

    def should_decode(self, time_s: float) -> bool:
        """Return whether the frame at `time_s` will be sampled, assuming a constant frame rate."""
        return self._get_slot(time_s) > self._get_slot(time_s - self._frame_period_s)

    def should_sample(self, time_s: float) -> bool:
        if self._get_slot(time_s) <= self._last_slot:
            return False
        self._last_slot = self._get_slot(time_s)
        return True
