"""Where other people overlap a tracklet's boxes.

A region is a row of start time, end time, left, top, right, bottom, and a flag that is 1 if the other person is
in front. Times are seconds in the recording, and positions are pixels.
"""

import numpy as np

from mslg.geometry import get_sizes
from mslg.runtime.tracking.tracklet import BOX, FOOT_LEVEL_TOLERANCE, SAMPLE_PERIOD_S, TIME

START, END, IN_FRONT = 0, 1, 6
REGION_BOX = slice(2, 6)
REGION_COLUMNS = 7
_MARGIN = np.array([0.1, 0.03])  # fractions of a box's width and height, for detector jitter and limb motion


def expand_detections(time_s: float, boxes: np.ndarray) -> np.ndarray:
    """Return regions for one sampled frame's (N, 4+) `boxes`. Each lasts until the adjacent sampled frames."""
    span_s = [time_s - SAMPLE_PERIOD_S, time_s + SAMPLE_PERIOD_S]
    return np.column_stack([np.tile(span_s, (len(boxes), 1)), boxes[:, :4], np.zeros(len(boxes))])


def sweep_tracklet(rows: np.ndarray) -> np.ndarray:
    """Return regions that enclose each pair of consecutive `rows`, and extend one sample period beyond both ends."""
    padded = np.concatenate([rows[:1], rows, rows[-1:]])
    times_s, boxes = padded[:, TIME], padded[:, BOX]
    times_s[[0, -1]] += [-SAMPLE_PERIOD_S, SAMPLE_PERIOD_S]
    corners = np.minimum(boxes[:-1, :2], boxes[1:, :2]), np.maximum(boxes[:-1, 2:], boxes[1:, 2:])
    return np.column_stack([times_s[:-1], times_s[1:], *corners, np.zeros(len(rows) + 1)])


def find_overlaps(rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the parts of the `others` regions that overlap the tracklet with these `rows`, in whole pixels."""
    swept = sweep_tracklet(rows)
    others = others[(others[:, END] > swept[0, START]) & (others[:, START] < swept[-1, END])]
    is_concurrent = (swept[:, None, START] < others[:, END]) & (swept[:, None, END] > others[:, START])
    swept_index, other_index = np.nonzero(is_concurrent)
    swept, others = swept[swept_index], others[other_index]
    swept_boxes, other_boxes = swept[:, REGION_BOX], others[:, REGION_BOX]
    # If the foot points are level, or the frame edge truncates both boxes, either person may be in front.
    is_in_front = other_boxes[:, 3] >= swept_boxes[:, 3] - FOOT_LEVEL_TOLERANCE * get_sizes(swept_boxes)[:, 1]
    swept_margin, other_margin = (_MARGIN * get_sizes(boxes) for boxes in (swept_boxes, other_boxes))
    overlaps = np.column_stack(
        [
            np.maximum(swept[:, START], others[:, START]),
            np.minimum(swept[:, END], others[:, END]),
            np.floor(np.maximum(swept_boxes[:, :2] - swept_margin, other_boxes[:, :2] - other_margin)),
            np.ceil(np.minimum(swept_boxes[:, 2:] + swept_margin, other_boxes[:, 2:] + other_margin)),
            is_in_front | (others[:, IN_FRONT] > 0),
        ]
    )
    return overlaps[(get_sizes(overlaps[:, REGION_BOX]) > 0).all(1)]


def select_regions(regions: np.ndarray, time_s: float) -> np.ndarray:
    """Return the regions that apply at `time_s`, within the rounding of stored float32 times."""
    tolerance_s = 1e-3 + 1e-7 * abs(time_s)
    return regions[(regions[:, START] - tolerance_s <= time_s) & (time_s <= regions[:, END] + tolerance_s)]
