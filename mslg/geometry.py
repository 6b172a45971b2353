"""Box geometry. A box is (left, top, right, bottom) in pixels."""

from collections.abc import Sequence

import cv2
import numpy as np

MAX_DETECTIONS_PER_FRAME = 1000


def get_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the width and height of each box, shape (..., 2)."""
    return boxes[..., 2:4] - boxes[..., :2]


def get_centres(boxes: np.ndarray) -> np.ndarray:
    """Return the centre x and y of each box, shape (..., 2)."""
    return (boxes[..., :2] + boxes[..., 2:4]) / 2


def get_foot_points(boxes: np.ndarray) -> np.ndarray:
    """Return the x and y of each box's bottom centre, shape (..., 2)."""
    return np.stack([(boxes[..., 0] + boxes[..., 2]) / 2, boxes[..., 3]], -1)


def clip_points(points: np.ndarray, frame_size: Sequence[int]) -> np.ndarray:
    """Return (..., 2) `points` clipped to a frame of `frame_size` (height, width)."""
    return points.clip(0, [frame_size[1], frame_size[0]])


def convert_centres_to_corners(centre_boxes: np.ndarray) -> np.ndarray:
    """Convert (..., 4) boxes from (centre x, centre y, width, height) to (left, top, right, bottom)."""
    return np.concatenate(
        [centre_boxes[..., :2] - centre_boxes[..., 2:4] / 2, centre_boxes[..., :2] + centre_boxes[..., 2:4] / 2], -1
    )


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection areas of the n boxes in `first` with the m boxes in `second`."""
    overlap = np.minimum(first[:, None, 2:4], second[:, 2:4]) - np.maximum(first[:, None, :2], second[:, :2])
    return overlap.clip(0).prod(-1)


def compute_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the (n, m) intersection over union of the n boxes in `first` with the m boxes in `second`."""
    intersections = compute_intersections(first, second)
    return intersections / np.maximum(
        get_sizes(first).prod(-1)[:, None] + get_sizes(second).prod(-1) - intersections, 1e-9
    )


def compute_coverage(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return the largest fraction of each box's area that a single box in `others` covers, shape (n,)."""
    return compute_intersections(boxes, others).max(1, initial=0) / get_sizes(boxes).prod(1)


def is_visible(boxes: np.ndarray, frame_size: tuple[int, ...]) -> np.ndarray:
    """Return an (n,) mask of the boxes that span at least 2 x 2 pixels within `frame_size` (height, width)."""
    return get_sizes(boxes[:, :4].clip(0, [frame_size[1], frame_size[0]] * 2)).min(1) >= 2


def select_nms_indices(boxes: np.ndarray, scores: np.ndarray, iou_threshold: float = 0.55) -> np.ndarray:
    """Return the indices of the boxes with scores above 0 that survive non-maximum suppression, highest score first."""
    corners_and_sizes = np.column_stack([boxes[:, :2], get_sizes(boxes)]).astype(np.float64)
    return np.asarray(cv2.dnn.NMSBoxes(corners_and_sizes, scores.copy(), 0, iou_threshold), int)  # type: ignore[arg-type]
