"""Conversion of a caller's boxes for one frame, in any library's form, to validated rows."""

from typing import Any

import numpy as np

from mslg.arrays import convert_to_table
from mslg.errors import MslgError
from mslg.geometry import MAX_DETECTIONS_PER_FRAME, get_sizes

MAX_RELATIVE_COORDINATE = 2  # above 1, because a relative box may extend past the frame
_COLUMN_COUNTS = range(4, 9)
_FORMAT_ADVICE = "Give finite rows of left, top, right, bottom and optionally a score and a class."


def parse_box_rows(boxes: Any) -> np.ndarray:
    """Return `boxes` as float64 rows of 4 to 8 columns, which start with left, top, right and bottom in pixels.

    Args:
        boxes: An array or tensor of such rows; supervision's `Detections`; Ultralytics' `Results` or `Boxes`; or
            another object with corners as `xyxy`.
    """
    if hasattr(boxes, "orig_shape"):  # Ultralytics
        boxes = getattr(boxes, "boxes", boxes).data
    elif hasattr(boxes, "tracker_id"):
        boxes = _convert_supervision_detections(boxes)
    rows = convert_to_table(getattr(boxes, "xyxy", boxes), "boxes")
    if not rows.size:
        return np.empty((0, 4))
    if rows.ndim != 2 or rows.shape[1] not in _COLUMN_COUNTS or not np.isfinite(rows).all():
        raise MslgError(f"boxes has shape {rows.shape}. {_FORMAT_ADVICE}")
    if len(rows) > MAX_DETECTIONS_PER_FRAME:
        raise MslgError(f"{len(rows):,} boxes in a frame; the limit is {MAX_DETECTIONS_PER_FRAME:,}. Filter them.")
    if format_error := _find_box_format_error(rows):
        raise MslgError(format_error)
    return rows


def _convert_supervision_detections(detections: Any) -> np.ndarray:
    """Return rows of 6 columns, or of 7 with track ids. Class names take priority, since class ids vary by model."""
    box_count = len(detections.xyxy)
    scores = np.ones(box_count) if detections.confidence is None else detections.confidence
    if (class_names := detections.data.get("class_name")) is not None:
        class_ids = np.array([str(name).lower() not in ("person", "people", "pedestrian") for name in class_names])
    else:
        class_ids = np.zeros(box_count) if detections.class_id is None else detections.class_id
    track_columns = [] if detections.tracker_id is None else [detections.tracker_id]
    return np.column_stack([detections.xyxy.astype(np.float64), *track_columns, scores, class_ids])


def _find_box_format_error(boxes: np.ndarray) -> str | None:
    """Return a message if one frame's (n, 4 or more) boxes are not corners in pixels, or else None."""
    if get_sizes(boxes).max() > 0 and np.abs(boxes[:, :4]).max() <= MAX_RELATIVE_COORDINATE:
        return "The boxes are fractions of the frame. Give pixels."
    if (get_sizes(boxes) < 0).any(1).mean() > 0.5:
        return "The boxes end before they begin. Give left, top, right and bottom, and not a width and a height."
    return None
