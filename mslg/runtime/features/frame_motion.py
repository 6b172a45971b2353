"""Frame-level motion analysis on thumbnails: change detection and camera motion estimation."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from mslg.images import crop_image, resize_image
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.tracklet import SCENE_CUT_PIXELS

_THUMBNAIL_PIXELS = 192 * 144
_EDGE_KERNEL = np.ones((3, 3), np.uint8)


def get_thumbnail_size(frame_size: tuple[int, ...]) -> tuple[int, int]:
    """Return the thumbnail's (height, width), as multiples of 16 with an area of at most about 192 x 144 pixels."""
    scale = min((_THUMBNAIL_PIXELS / (frame_size[0] * frame_size[1])) ** 0.5, 1)
    height, width = (max(round(side * scale / 16), 1) * 16 for side in frame_size[:2])
    return height, width


def make_thumbnail(rgb: np.ndarray, size: tuple[int, int] | None = None) -> np.ndarray:
    """Return a greyscale copy of `rgb` resized to `size`, which defaults to the result of `get_thumbnail_size`."""
    return cv2.cvtColor(resize_image(rgb, size or get_thumbnail_size(rgb.shape)), cv2.COLOR_RGB2GRAY)


class MotionGate:
    """Decides whether the last detections are still valid.

    Each thumbnail is compared with that of the last detected frame, so slow motion accumulates.
    """

    def __init__(self, config: TrackingConfig) -> None:
        self._config = config
        self._reference: np.ndarray | None = None
        self._reference_time_s = 0.0

    def needs_detection(self, thumbnail: np.ndarray, time_s: float) -> bool:
        """Return whether to run the detector on this frame. If so, `thumbnail` becomes the reference."""
        is_recent = time_s - self._reference_time_s < self._config.max_detector_idle_s
        if (
            self._reference is not None
            and is_recent
            and _count_changed_pixels(thumbnail, self._reference, self._config) < self._config.changed_pixels
        ):
            return False
        self._reference, self._reference_time_s = thumbnail, time_s
        return True


class CameraMotionEstimator:
    """Estimates the cumulative displacement of the background since the first frame, in frame pixels.

    A scene cut adds a displacement so large that no later box aligns with an earlier one.
    """

    def __init__(self, config: TrackingConfig) -> None:
        self._config = config
        self._previous: np.ndarray | None = None
        self._background = np.empty(0, np.uint8)
        self._displacement = np.zeros(2)

    def update(self, thumbnail: np.ndarray, frame_size: tuple[int, ...], boxes: np.ndarray) -> np.ndarray:
        """Return the cumulative (x, y) displacement. The (n, 4) `boxes` are masked out of the background."""
        config = self._config
        scale = np.divide(frame_size[1::-1], thumbnail.shape[::-1])
        background = np.full_like(thumbnail, 255)
        for box in boxes:
            crop_image(background, box / np.tile(scale, 2) + [-3, -3, 3, 3])[:] = 0
        previous, self._previous = self._previous, thumbnail
        previous_background, self._background = self._background, background
        if previous is None or not _may_have_moved(previous, thumbnail, config):
            return self._displacement
        _, shift, inlier_fraction = _compute_corner_flow(previous, thumbnail, config, background)
        is_lost = inlier_fraction < config.scene_cut_inlier_fraction
        if is_lost and _is_scene_cut(previous, thumbnail, (background & previous_background) > 0, config):
            self._displacement = np.add(self._displacement, [SCENE_CUT_PIXELS, 0])
        elif np.hypot(*shift) > config.camera_motion_noise_pixels:
            self._displacement = self._displacement + shift * scale
        return self._displacement


def estimate_camera_shift(
    previous: np.ndarray, thumbnail: np.ndarray, frame_size: tuple[int, int], config: TrackingConfig
) -> np.ndarray | None:
    """Return the (x, y) shift between two thumbnails in frame pixels, or None if the camera has not moved.

    This needs no detections: people may move most of the corners, but only the camera moves nearly all of them.
    """
    if not _may_have_moved(previous, thumbnail, config):
        return None
    vectors, shift, _ = _compute_corner_flow(previous, thumbnail, config)
    is_static = np.hypot(*vectors.T) < config.static_corner_pixels
    if len(vectors) < config.camera_motion_min_corners or is_static.mean() > config.max_static_corner_fraction:
        return None
    return np.asarray(shift * np.divide(frame_size[::-1], thumbnail.shape[::-1]))


def _may_have_moved(previous: np.ndarray, thumbnail: np.ndarray, config: TrackingConfig) -> bool:
    """Return False where cheap tests show that the camera is static, which saves computing the optical flow."""
    changed_fraction = _count_changed_pixels(previous, thumbnail, config) / thumbnail.size
    if changed_fraction < config.camera_motion_changed_fraction:
        return False
    if changed_fraction >= config.scene_cut_changed_fraction:  # the only strong edges may be those of an overlay
        return True
    is_edge = cv2.morphologyEx(previous, cv2.MORPH_GRADIENT, _EDGE_KERNEL) > config.edge_levels
    is_unchanged = cv2.absdiff(previous, thumbnail)[is_edge] < config.unchanged_edge_levels
    return bool(np.count_nonzero(is_unchanged) <= config.max_unchanged_edge_fraction * len(is_unchanged))


class _CornerFlow(NamedTuple):
    vectors: np.ndarray  # (n, 2), of the corners that could be tracked
    shift: np.ndarray  # their median, or zero if they are too few
    inlier_fraction: float  # of all corners; an inlier's vector is close to `shift`


def _compute_corner_flow(
    previous: np.ndarray, thumbnail: np.ndarray, config: TrackingConfig, mask: np.ndarray | None = None
) -> _CornerFlow:
    """Return the optical flow from `previous` to the corners of `thumbnail` that are in `mask`."""
    corners = cv2.goodFeaturesToTrack(thumbnail, 40, 0.02, 10, mask=mask)
    if corners is None:
        return _CornerFlow(np.empty((0, 2)), np.zeros(2), 1)

    def track_corners(initial_shift: Sequence[float]) -> _CornerFlow:
        guesses = corners - np.array(initial_shift, np.float32)
        previous_corners, status, _ = cv2.calcOpticalFlowPyrLK(
            thumbnail, previous, corners, guesses, winSize=(11, 11), flags=cv2.OPTFLOW_USE_INITIAL_FLOW
        )
        vectors = (corners - previous_corners).reshape(-1, 2)[status.ravel() == 1]
        shift = np.median(vectors, 0) if len(vectors) >= config.camera_motion_min_corners else np.zeros(2)
        inlier_count = np.count_nonzero(np.hypot(*(vectors - shift).T) < config.inlier_pixels)
        return _CornerFlow(vectors, shift, inlier_count / len(corners))

    flow = track_corners((0, 0))
    if flow.inlier_fraction >= config.scene_cut_inlier_fraction:
        return flow
    # A fast pan exceeds the range of the optical flow, which then needs an initial estimate.
    coarse_shift, _ = cv2.phaseCorrelate(previous.astype(np.float32), thumbnail.astype(np.float32))
    return max(flow, track_corners(coarse_shift), key=lambda candidate: candidate.inlier_fraction)


def _count_changed_pixels(first: np.ndarray, second: np.ndarray, config: TrackingConfig) -> int:
    return int(np.count_nonzero(cv2.absdiff(first, second) > config.changed_levels))


def _is_scene_cut(first: np.ndarray, second: np.ndarray, background: np.ndarray, config: TrackingConfig) -> bool:
    """Return whether a large part of the `background` mask has changed by more than exposure."""
    before, after = (cv2.blur(image, (9, 9))[background][None] for image in (first, second))
    if (
        not background.any()
        or _count_changed_pixels(before, after, config) < config.scene_cut_changed_fraction * first.size
    ):
        return False
    return bool(cv2.matchTemplate(before, after, cv2.TM_CCOEFF_NORMED)[0, 0] < config.scene_cut_correlation)
