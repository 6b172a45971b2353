"""Validation of a detector on an image with reference boxes, which it misses if decoded in the wrong format."""

from functools import cache
from itertools import islice

import numpy as np

from mslg.detections import Detections
from mslg.filesystem import ASSETS
from mslg.geometry import compute_iou, get_sizes, is_visible
from mslg.images import crop_image
from mslg.runtime.detection.box_files import convert_mot_to_corners, read_mot
from mslg.runtime.video.reader import VideoFile

_FRAME_NUMBER, _CROP_BOX = 15, np.array([420, 100, 740, 340])  # a sample clip region with large people
_MIN_BOX_SIDE = 4  # pixels
_FALSE_POSITIVE_COST = 0.3  # a matched person adds at most 1


@cache
def load_validation_image() -> np.ndarray:
    """Return a (240, 320, 3) RGB crop of one frame of the sample clip."""
    return crop_image(
        next(islice(VideoFile(ASSETS / "sample.mp4").read_frames(), _FRAME_NUMBER - 1, None)).rgb(), _CROP_BOX
    ).copy()


def filter_plausible(detections: Detections) -> Detections:
    """Return the detections that are finite, visible in the validation image and not tiny."""
    detections = detections[np.isfinite(detections.to_rows()).all(1)].filter_visible(load_validation_image().shape)
    return detections[(get_sizes(detections.xyxy) >= _MIN_BOX_SIDE).all(1)]


def score_detections(detections: Detections) -> float:
    """Return the sum of each reference box's best matching score, minus a cost for each false positive."""
    rows = read_mot(ASSETS / "sample.det.txt")
    boxes = convert_mot_to_corners(rows[rows[:, 0] == _FRAME_NUMBER]) - np.tile(_CROP_BOX[:2], 2)
    is_match = compute_iou(boxes[is_visible(boxes, load_validation_image().shape)], detections.xyxy) >= 0.5
    false_positive_count = np.count_nonzero(~is_match.any(0))
    return float(
        (is_match * detections.confidence).max(1, initial=0).sum() - _FALSE_POSITIVE_COST * false_positive_count
    )
