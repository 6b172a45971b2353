"""Which pixels of a frame show one person, and none of the people around them."""

import logging
from collections.abc import Sequence

import cv2
import numpy as np

from mslg.geometry import compute_iou, get_centres, get_sizes
from mslg.images import crop_image
from mslg.runtime.detection.detector import DetectorLike
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.erasures import ErasureKind, load_erasures
from mslg.runtime.gallery.masks import PREDICTION_S, load_masks, sweep_people
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.gallery.tracklets import load_tracklets
from mslg.runtime.tracking.occlusion import (
    END,
    IN_FRONT,
    REGION_BOX,
    REGION_COLUMNS,
    expand_detections,
    find_overlaps,
    select_regions,
)
from mslg.runtime.tracking.tracklet import BOX, COLUMNS, SAMPLE_PERIOD_S, TIME, Tracklet

log = logging.getLogger(__name__)

_FRAME_BLUR_CELLS = 24  # along the frame's shorter side; a face that spans a tenth of it covers 2 or 3 cells
_CROP_BLUR_CELLS = 3  # along a crop's shorter side
# Fractions of a person's box. `python -m benchmarks clip_blur` measures their effect.
_HEAD_HEIGHT = 0.17
_HEAD_WIDTH = 0.6  # in which the head may be; beside it, the box shows only the background and other faces
_OPAQUE_HEAD_WIDTH, _OPAQUE_BODY_WIDTH = 0.4, 0.6  # in which the person occludes anyone behind
_WINDOW_SCALE, _WINDOW_PIXELS = 1.5, 256  # the detector's square window around the subject
_SUBJECT_IOU = 0.5  # from which a detection is the subject
_DETECTION_PERIOD_S = SAMPLE_PERIOD_S / 2


def load_unstored_regions(database: Database, recording: Recording, tracklets: Sequence[Tracklet]) -> np.ndarray:
    """Return the regions (n, REGION_COLUMNS) in which someone erased, ignored or discarded overlaps `tracklets`."""
    height, width = recording.size
    full_frame_regions = [
        [erasure.start_s - SAMPLE_PERIOD_S, erasure.end_s + SAMPLE_PERIOD_S, 0, 0, width, height, 1]
        for erasure in load_erasures(database, recording.id)
        if erasure.kind == ErasureKind.UNMASKED
        and any(erasure.start_s <= tracklet.end_s and erasure.end_s >= tracklet.start_s for tracklet in tracklets)
    ]
    if full_frame_regions:
        log.warning(
            f"{recording.label}: an earlier release erased someone without storing where they overlapped others, "
            "so the frames in which they were in view are blurred entirely."
        )
    return np.concatenate([load_masks(database, tracklets), np.reshape(full_frame_regions, (-1, REGION_COLUMNS))])


def load_bystander_regions(database: Database, recording: Recording, subject: Sequence[Tracklet]) -> np.ndarray:
    """Return the regions in which anyone else, stored or not, overlaps the tracklets of one `subject`."""
    start_s, end_s = min(tracklet.start_s for tracklet in subject), max(tracklet.end_s for tracklet in subject)
    nearby_tracklets = load_tracklets(database, recording.id, start_s - PREDICTION_S, end_s + PREDICTION_S)
    swept_regions = sweep_people([tracklet for tracklet in nearby_tracklets if tracklet.person != subject[0].person])
    overlaps = [find_overlaps(tracklet.rows, swept_regions) for tracklet in subject]
    return np.concatenate([load_unstored_regions(database, recording, subject), *overlaps])


def detect_bystanders(detector: DetectorLike, rgb: np.ndarray, box: np.ndarray, time_s: float) -> np.ndarray:
    """Return the regions in which `detector` finds someone else on the subject's `box`, in a magnified window.

    Low-confidence detections count. Each region lasts one sample period before and after `time_s`.
    """
    window_side = _WINDOW_SCALE * max(*get_sizes(box), 1)
    origin, scale = get_centres(box) - window_side / 2, _WINDOW_PIXELS / window_side
    window_size = (_WINDOW_PIXELS, _WINDOW_PIXELS)
    transform = np.column_stack([scale * np.eye(2), -scale * origin])
    window = cv2.warpAffine(rgb, transform, window_size, borderValue=(128, 128, 128))
    [detections] = detector.detect_scaled([window], detector.compute_input_layout(window_size))
    boxes = detections.xyxy / scale + np.tile(origin, 2)
    other_boxes = boxes[compute_iou(boxes, box[None])[:, 0] < _SUBJECT_IOU]
    subject_rows = np.zeros((1, COLUMNS))
    subject_rows[:, TIME], subject_rows[:, BOX] = time_s, box
    return find_overlaps(subject_rows, expand_detections(time_s, other_boxes))


class SubjectMasker:
    """Computes the visible pixels of one person in consecutive frames.

    Args:
        regions: The result of `load_bystander_regions`.
        detector: Finds the bystanders whom indexing missed.
    """

    def __init__(self, regions: np.ndarray, detector: DetectorLike) -> None:
        self._stored_regions, self._detector = regions, detector
        self._detected_regions = np.empty((0, REGION_COLUMNS))
        self._next_detection_s = -np.inf

    def compute_mask(self, rgb: np.ndarray, box: np.ndarray, time_s: float) -> np.ndarray:
        """Return `compute_visible_mask` for the person's `box` in the frame at `time_s`."""
        if time_s >= self._next_detection_s:
            self._next_detection_s = time_s + _DETECTION_PERIOD_S - 1e-3
            unexpired_regions = self._detected_regions[self._detected_regions[:, END] >= time_s]
            new_regions = detect_bystanders(self._detector, rgb, box, time_s)
            self._detected_regions = np.concatenate([unexpired_regions, new_regions])
        regions = [select_regions(regions, time_s) for regions in (self._stored_regions, self._detected_regions)]
        return compute_visible_mask(rgb.shape[:2], box, np.concatenate(regions))


def compute_visible_mask(size: tuple[int, ...], box: np.ndarray, bystanders: np.ndarray) -> np.ndarray:
    """Return a uint8 mask of `size` that is 1 on the person in `box`, except where `bystanders` regions may show."""
    mask = np.zeros(size, np.uint8)
    _draw_silhouette(mask, box, _HEAD_WIDTH, 1)
    for region in bystanders[bystanders[:, IN_FRONT] == 0]:
        crop_image(mask, region[REGION_BOX])[:] = 0
    _draw_silhouette(mask, box, _OPAQUE_HEAD_WIDTH, _OPAQUE_BODY_WIDTH)
    for region in bystanders[bystanders[:, IN_FRONT] > 0]:
        crop_image(mask, region[REGION_BOX])[:] = 0
    return mask


def _draw_silhouette(mask: np.ndarray, box: np.ndarray, head_width: float, body_width: float) -> None:
    """Set `mask` to 1 in a head and a body rectangle, whose widths are central fractions of `box`."""
    for width, top, bottom in ((head_width, 0, _HEAD_HEIGHT), (body_width, _HEAD_HEIGHT, 1)):
        fractions = np.array([[(1 - width) / 2, top], [(1 + width) / 2, bottom]])
        crop_image(mask, (box[:2] + fractions * get_sizes(box)).ravel())[:] = 1


def blur_outside_mask(rgb: np.ndarray, mask: np.ndarray, cell_size: int | None = None) -> np.ndarray:
    """Return a copy of `rgb` that is blurred wherever `mask` is 0.

    No detail smaller than `cell_size` pixels remains there. The default suits a whole frame.
    """
    height, width, _ = rgb.shape
    cell_size = cell_size or max(min(height, width) // _FRAME_BLUR_CELLS, 8)
    cell_counts = max(width // cell_size, 1), max(height // cell_size, 1)
    downscaled = cv2.resize(rgb, cell_counts, interpolation=cv2.INTER_AREA)
    return cv2.copyTo(rgb, mask, cv2.resize(cv2.blur(downscaled, (3, 3)), (width, height)))


def project_onto_crop(
    regions: np.ndarray, tracklet: Tracklet, time_s: float, crop_size: tuple[int, ...], recording: Recording
) -> np.ndarray:
    """Return the `regions` that apply to the tracklet's crop from `time_s`, in the pixels of that crop.

    `crop_size` begins with its height and width. `time_s` is NaN in gallery format 1, and then every row applies.
    """
    rows = tracklet.rows if np.isnan(time_s) else tracklet.rows[[np.abs(tracklet.rows[:, TIME] - time_s).argmin()]]
    projections = []
    for row in rows:
        visible_box = row[BOX].clip(0, 2 * recording.size[::-1])
        scale = np.tile(crop_size[1::-1] / np.maximum(get_sizes(visible_box), 1), 2)
        selected = select_regions(regions, row[TIME])
        selected[:, REGION_BOX] = (selected[:, REGION_BOX] - np.tile(visible_box[:2], 2)) * scale
        projections.append(selected)
    return np.concatenate(projections)


def blur_crop(rgb: np.ndarray, bystanders: np.ndarray) -> np.ndarray:
    """Return a person's crop, blurred wherever the `bystanders` regions, which are in its pixels, may show."""
    height, width, _ = rgb.shape
    mask = compute_visible_mask((height, width), np.array([0, 0, width, height]), bystanders)
    return blur_outside_mask(rgb, mask, max(min(height, width) // _CROP_BLUR_CELLS, 1))
