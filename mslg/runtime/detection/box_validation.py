"""Validation that rejects external boxes that cannot belong to the video, and reports the likely cause."""

import os
from collections import Counter
from collections.abc import Iterator

import numpy as np

from mslg.box_rows import MAX_RELATIVE_COORDINATE
from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.geometry import compute_iou, convert_centres_to_corners, get_centres, get_sizes
from mslg.runtime.detection.detector import DetectorLike
from mslg.runtime.video.frames import Frame

_MAX_INVALID_FRACTION = 0.25  # of boxes that may be empty, or have their centres outside the frame
_COMMON_SIZES = ((288, 352), (360, 640), (480, 640), (540, 960), (720, 1280), (1080, 1920), (1440, 2560), (2160, 3840))
_NETWORK_INPUT_SIDES = (320, 416, 640, 1280)

_CHECK_PERIOD_S, _MAX_CHECKS = 0.5, 12
_MATCH_IOU, _MIN_DETECTABLE_HEIGHT = 0.5, 32  # the height is in pixels of the detector's input
_MIN_MATCHES, _MIN_DETECTIONS, _MIN_CHECKS = 3, 8, 4
_ACCEPT_FRACTION, _REJECT_FRACTION = 0.5, 0.15  # matched fraction of the detected people
_CORNERS_AS_SIZES_MESSAGE = (
    "the boxes seem to have right and bottom where width and height belong. Convert them, or name the columns in a "
    "first row, as in frame,id,x1,y1,x2,y2,score."
)


def find_geometry_error(boxes: np.ndarray, frame_size: tuple[int, int]) -> str | None:
    """Return a message if a whole file's boxes are implausible for the frame size, or else None.

    Args:
        boxes: The (n, 4) corners, converted from columns that were read as left, top, width and height.
        frame_size: Height and width in pixels.
    """
    extent, box_sizes = np.array(frame_size[::-1]), get_sizes(boxes)
    if 0 < box_sizes.max() <= MAX_RELATIVE_COORDINATE:
        return "every box is about a pixel in size. Give pixels, not fractions of the frame."
    if (box_sizes <= 0).any(1).mean() > _MAX_INVALID_FRACTION:
        return "many boxes have no width or height. The columns are frame, id, left, top, width, height and score."
    outside_fraction = ((get_centres(boxes) < 0) | (get_centres(boxes) > extent)).any(1).mean()
    # True sizes do not vary with position, whereas right and bottom coordinates do.
    sizes_follow_position = (box_sizes - boxes[:, :2]).std(0).sum() < 0.5 * box_sizes.std(0).sum()
    if (box_sizes > boxes[:, :2]).all() and (sizes_follow_position or outside_fraction > _MAX_INVALID_FRACTION):
        return _CORNERS_AS_SIZES_MESSAGE
    if outside_fraction > _MAX_INVALID_FRACTION:
        right, bottom = np.quantile(boxes[:, 2:4], 0.99, axis=0)
        return (
            f"{outside_fraction:.0%} of the boxes lie outside the {extent[0]}x{extent[1]} frame, and they reach "
            f"{right:.0f}x{bottom:.0f}. They seem to be for another size or another video: scale them to this one."
        )
    return None


class BoxValidator:
    """Compares the first external boxes of one camera with the detections of `detector` in the same frames.

    Setting MSLG_CHECK_BOXES=0 disables the comparison.

    Args:
        detector: The reference detector.
        frame_size: Height and width in pixels.
        name: The source of the boxes, which prefixes error messages.
    """

    def __init__(self, detector: DetectorLike, frame_size: tuple[int, int], name: str) -> None:
        self._detector, self._name = detector, name
        self._layout = detector.compute_input_layout(frame_size)
        self._next_check_s = np.inf if os.environ.get("MSLG_CHECK_BOXES") == "0" else -np.inf
        self._check_count = self._detected_count = self._detectable_count = self._match_count = 0
        self._alternative_match_counts: Counter[str] = Counter()

    def validate_boxes(self, frame: Frame, boxes: np.ndarray) -> None:
        """Accumulate matches for a frame's (n, 4) boxes, and raise MslgError once they indicate a mismatch.

        At most one frame per `_CHECK_PERIOD_S` is checked, until enough boxes match or `_MAX_CHECKS` is reached.
        """
        if frame.time_s < self._next_check_s or not len(boxes):
            return
        self._check_count += 1
        self._next_check_s = frame.time_s + _CHECK_PERIOD_S if self._check_count < _MAX_CHECKS else np.inf
        layout = self._layout
        [detections] = self._detector.detect_scaled([frame.rgb(layout.scaled_size)], layout)
        is_detectable = get_sizes(boxes)[:, 1] * layout.scaled_size[0] / layout.frame_size[0] >= _MIN_DETECTABLE_HEIGHT
        self._detected_count += min(int(detections.is_high_confidence.sum()), len(boxes))
        self._detectable_count += int(is_detectable.sum())
        self._match_count += _count_matches(boxes, detections)
        if self._match_count >= max(_MIN_MATCHES, _ACCEPT_FRACTION * self._detected_count):
            self._next_check_s = np.inf
            return
        for cause, corrected_boxes in _generate_alternatives(boxes, layout.frame_size):
            self._alternative_match_counts[cause] += _count_matches(corrected_boxes, detections)
        if (
            self._check_count >= _MIN_CHECKS
            and self._detected_count >= _MIN_DETECTIONS
            and (error := self._find_mismatch_error())
        ):
            self._next_check_s = -np.inf
            raise MslgError(f"{self._name}: {error} If they are correct, set MSLG_CHECK_BOXES=0.")

    def _find_mismatch_error(self) -> str | None:
        [(cause, match_count)] = self._alternative_match_counts.most_common(1)
        if match_count >= _ACCEPT_FRACTION * self._detected_count and self._match_count < match_count / 3:
            return f"the boxes do not match the detected people. They seem to {cause}."
        if self._check_count >= 2 * _MIN_CHECKS and self._match_count < _REJECT_FRACTION * min(
            self._detected_count, self._detectable_count
        ):
            return "the boxes do not match the detected people. Check that they are this video's, and of whole bodies."
        return None


def _count_matches(boxes: np.ndarray, detections: Detections) -> int:
    """Return the number of `detections` that overlap any of `boxes` by at least `_MATCH_IOU`."""
    return int(np.count_nonzero(compute_iou(boxes, detections.xyxy).max(0, initial=0) >= _MATCH_IOU))


def _generate_alternatives(boxes: np.ndarray, frame_size: tuple[int, int]) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each common coordinate error as a description and the (n, 4) boxes corrected for it."""
    first_pair, second_pair = boxes[:, :2], boxes[:, 2:]
    yield (
        "have right and bottom where width and height belong: convert them",
        np.hstack([first_pair, second_pair - first_pair]),
    )
    yield (
        "have width and height where right and bottom belong: convert them",
        np.hstack([first_pair, first_pair + second_pair]),
    )
    for centred in (boxes, np.hstack([first_pair, second_pair - first_pair])):
        yield "begin with their centres, and not their left and top: convert them", convert_centres_to_corners(centred)
    yield "have x and y swapped: convert them", boxes[:, [1, 0, 3, 2]]
    extent = np.array(frame_size[::-1])
    rescaled_sizes = [tuple(round(side * factor) for side in frame_size) for factor in (1 / 4, 1 / 3, 1 / 2, 2)]
    for height, width in dict.fromkeys(
        [*rescaled_sizes, *_COMMON_SIZES, *((side, side) for side in _NETWORK_INPUT_SIDES)]
    ):
        cause = f"be for frames of about {width}x{height}: scale them to {extent[0]}x{extent[1]}"
        yield cause, boxes * np.tile(extent / (width, height), 2)
