"""The tracklet type and the column layout of its rows."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

FRAME, TIME, SCORE, QUALITY = 0, 1, 6, 9
BOX, CAMERA_MOTION = slice(2, 6), slice(7, 9)
COLUMNS = 10

# These are not settings: they define what stored tracklets mean, so whatever reads a gallery relies on them.
SAMPLE_PERIOD_S = 0.2  # the nominal interval between rows
MIN_SAMPLE_PERIOD_FRACTION = 0.85  # the tolerance keeps 29.97 fps video on every sixth frame
MAX_GAP_S = 0.7  # the longest interval between rows, except at a low frame rate
MAX_TRACKLET_S = 30.0  # bounds a live stream's memory, and yields crops from each part of a long sighting
MAX_ABSENCE_S = 3.0  # a longer absence ends a sighting
MAX_STORED_CROPS = 3
SCENE_CUT_PIXELS = 1e6  # the step in CAMERA_MOTION that encodes a scene cut
FOOT_LEVEL_TOLERANCE = 0.03  # in body heights; foot points this close vertically count as the same depth
_OCCLUDED_QUALITY = 1 / 3  # fraction of the tracklet's best quality; below it, the box may be on someone else
_MAX_OCCLUDED_END_S = 0.65


def compute_sample_weights(intervals_s: np.ndarray) -> np.ndarray:
    """Return how much of a sample each row counts as, given the time since the row before it.

    Rows are denser than `SAMPLE_PERIOD_S` while the camera moves, which must not make them stronger evidence.
    """
    return np.minimum(intervals_s / (MIN_SAMPLE_PERIOD_FRACTION * SAMPLE_PERIOD_S), 1)


def compute_row_weights(times_s: np.ndarray) -> np.ndarray:
    """Return the sample weight of each row at the increasing `times_s`. The first is a full sample."""
    return compute_sample_weights(np.diff(times_s, prepend=-np.inf))


class Crop(NamedTuple):
    """A JPEG image of a person, with the time of its frame."""

    time_s: float
    jpeg: bytes


@dataclass(eq=False)
class Tracklet:
    """A continuous, unambiguous sequence of one person's boxes."""

    rows: np.ndarray  # (n, COLUMNS), one row per sampled frame, and more while the camera shakes
    embedding: np.ndarray  # the mean of its crops' embeddings, weighted by their quality
    weight: float  # the sum of those qualities, each multiplied by its sample weight
    crops: list[Crop] = field(default_factory=list)  # the highest-scoring crops, best first
    person: int | None = None
    id: int | None = None  # its row id in a gallery
    recording: int | None = None
    log_odds: float | None = None  # that it belongs to `person`; None if a user assigned it
    is_monochrome: bool = False  # whether its best crop has no colour, as in a camera's night mode

    @property
    def start_s(self) -> float:
        return float(self.rows[0, TIME])

    @property
    def end_s(self) -> float:
        return float(self.rows[-1, TIME])

    def get_unoccluded_span_s(self) -> tuple[float, float]:
        """Return the start and end times without occluded ends, in which the box may be on another person."""
        quality = self.rows[:, QUALITY]
        unoccluded_times_s = self.rows[quality >= _OCCLUDED_QUALITY * quality.max(), TIME]
        max_trim_s = _MAX_OCCLUDED_END_S
        return min(unoccluded_times_s[0], self.start_s + max_trim_s), max(
            unoccluded_times_s[-1], self.end_s - max_trim_s
        )
