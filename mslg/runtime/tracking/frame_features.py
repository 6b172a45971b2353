"""The input to tracking: all that it needs of a sampled frame."""

from typing import NamedTuple

import numpy as np

from mslg.detections import NO_DETECTIONS, Detections
from mslg.runtime.tracking.tracklet import BOX, CAMERA_MOTION, COLUMNS, FRAME, QUALITY, SCORE, TIME


class FrameFeatures(NamedTuple):
    """One sampled frame, without its pixels."""

    number: int
    time_s: float
    camera_motion: np.ndarray  # the cumulative (x, y) displacement of the background, in pixels
    detections: Detections  # with `embedding`, `quality`, `sharpness` and `crop`
    ignored: Detections = NO_DETECTIONS  # the people in ignored regions, whom clips blur

    def to_tracklet_rows(self) -> np.ndarray:
        """Return the detections as (n, COLUMNS) rows in the layout of `Tracklet.rows`."""
        rows = np.empty((len(self.detections), COLUMNS))
        rows[:, FRAME] = self.number
        rows[:, TIME] = self.time_s
        rows[:, BOX] = self.detections.xyxy
        rows[:, SCORE] = self.detections.confidence
        rows[:, CAMERA_MOTION] = self.camera_motion
        rows[:, QUALITY] = self.detections.quality
        return rows
