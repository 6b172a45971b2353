"""Applying a camera's ignored regions to stored tracklets, one position at a time, as indexing does to new footage."""

from collections.abc import Sequence

import numpy as np

from mslg.geometry import clip_points, get_foot_points
from mslg.regions import Region, is_ignored, scale_to_pixels
from mslg.runtime.tracking.tracklet import BOX

RUN_ID_STEP = 10**12  # exceeds every tracklet id


def make_sighting_id(tracklet_id: int, run_index: int) -> int:
    """Return the id of a sighting that begins with a tracklet's monitored run. For run 0, it is the tracklet's id."""
    return tracklet_id + run_index * RUN_ID_STEP


def get_first_tracklet_id(sighting_id: int) -> int:
    """Reverse `make_sighting_id`."""
    return sighting_id % RUN_ID_STEP


def find_monitored_runs(rows: np.ndarray, regions: Sequence[Region], frame_size: Sequence[int]) -> list[slice]:
    """Return the maximal runs of a tracklet's `rows` whose foot points are outside all the ignored `regions`.

    `frame_size` is (height, width).
    """
    positions = clip_points(get_foot_points(rows[:, BOX]), frame_size)
    is_monitored = np.ones(len(rows), bool)
    for region in regions:
        # The exact test is slow, so it runs only within the region's bounding box.
        polygon = scale_to_pixels(region, frame_size)
        is_candidate = ((positions >= polygon.min(0) - 1) & (positions <= polygon.max(0) + 1)).all(1)
        if is_candidate.any():
            is_monitored[is_candidate] &= ~is_ignored(positions[is_candidate], [region], frame_size)
    if len(rows) and is_monitored.all():
        return [slice(0, len(rows))]
    edges = np.flatnonzero(np.diff(is_monitored, prepend=False, append=False))
    return [slice(start, end) for start, end in edges.reshape(-1, 2).tolist()]
