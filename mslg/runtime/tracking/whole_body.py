"""Extension of boxes past the frame's top and bottom to the whole body, which is how MOTChallenge defines a box."""

import numpy as np

from mslg.geometry import get_sizes

_EDGE_MARGIN = 0.03  # in box heights; an edge this close to the frame's is where the frame truncates the person
_MIN_FIT_BOXES = 50
_MAX_HEIGHT_FACTOR = 4
_MAX_SLOPE = 0.6  # near 1, as for a camera at eye level, the head's position says little about the person's height


def extend_truncated_boxes(boxes: np.ndarray, frame_height: int) -> np.ndarray:
    """Return one camera's (n, 4) `boxes`, with those that the frame truncates extended to the expected height.

    People stand on a plane, so their height is linear in the y of their feet. That line is fitted to the untruncated
    boxes. Only the parts outside the frame change.
    """
    tops, bottoms, heights = boxes[:, 1], boxes[:, 3], get_sizes(boxes)[:, 1]
    margins = np.maximum(_EDGE_MARGIN * heights, 2)
    is_at_top, is_at_bottom = tops < margins, bottoms > frame_height - margins
    is_whole = ~is_at_top & ~is_at_bottom
    if is_whole.sum() < _MIN_FIT_BOXES or np.ptp(bottoms[is_whole]) < np.median(heights[is_whole]) / 2:
        return boxes
    slope, intercept = np.polyfit(bottoms[is_whole], heights[is_whole], 1)

    def limit_heights(expected_heights: np.ndarray) -> np.ndarray:
        return expected_heights.clip(heights, _MAX_HEIGHT_FACTOR * heights)

    extended = boxes.copy()
    extended[:, 1] = np.where(is_at_top & ~is_at_bottom, bottoms - limit_heights(slope * bottoms + intercept), tops)
    if slope < _MAX_SLOPE:
        heights_from_top = limit_heights((slope * tops + intercept) / (1 - slope))
        extended[:, 3] = np.where(is_at_bottom & ~is_at_top, tops + heights_from_top, bottoms)
    return extended
