"""Tiled inference on the moving regions of a large frame, for people too small to detect in the downscaled frame."""

from collections import deque
from collections.abc import Sequence

import cv2
import numpy as np

from mslg import geometry
from mslg.detections import NO_DETECTIONS, Detections
from mslg.regions import Region, is_ignored
from mslg.runtime.detection.detector import DetectorLike
from mslg.runtime.detection.tiling import detect_in_tiles, drop_body_parts, make_tile_grid, merge_tile_detections
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.tracklet import MAX_GAP_S
from mslg.runtime.video.frames import Frame

_NO_BOXES = NO_DETECTIONS.xyxy


class TiledInference:
    """Adds detections from tiles to one camera's sampled frames, which must be in order.

    A tile costs as much as the whole frame, so tiles that yield no detections are limited by a budget.
    """

    def __init__(self, detector: DetectorLike, frame_size: tuple[int, int], config: TrackingConfig) -> None:
        self._detector, self._frame_size, self._config = detector, frame_size, config
        self._layout = detector.compute_input_layout(frame_size)
        self._extent = np.array(frame_size[::-1])
        self._scales = np.array(self._layout.scaled_size[::-1]) / self._extent
        tile_scale = min(config.tile_scale, 1 / self._scales.max())
        self._is_enabled = tile_scale >= config.min_tile_scale
        tile_size = np.minimum(np.round(self._extent / tile_scale).astype(int), self._extent)
        tile_counts = np.ceil(2 * (self._extent - tile_size) / tile_size).astype(int) + 1  # to overlap by half
        self._tiles = make_tile_grid(self._extent, tile_size, tile_counts)
        self._small_person_height = config.small_person_pixels / self._scales[1]
        self._max_tile_box_height = config.max_tile_box_height * self._small_person_height
        self._last_run_s = np.full(len(self._tiles), -np.inf)
        self._previous: np.ndarray | None = None
        self._recent_boxes: deque[tuple[float, np.ndarray]] = deque()  # those found only in a tile
        self._last_hit_s = self._time_s = -np.inf
        self._budget = config.max_tile_budget

    def add_small_detections(
        self, frame: Frame, downscaled: np.ndarray, detections: Detections, ignore: Sequence[Region]
    ) -> Detections:
        """Return `detections` merged with the small people detected in tiles.

        Args:
            frame: The frame. It is converted at full resolution only if a tile is selected.
            downscaled: The whole frame at the detector's input scale.
            detections: The detections in `downscaled`, in full-frame coordinates.
            ignore: The regions in which motion selects no tile.
        """
        if not self._is_enabled:
            return detections
        confident = detections[detections.is_high_confidence]
        motion_regions = self._find_motion_regions(downscaled, confident.xyxy)
        motion_regions = motion_regions[~is_ignored(geometry.get_foot_points(motion_regions), ignore, self._frame_size)]
        tile_indices = self._select_tiles(frame.time_s, motion_regions, self._compute_max_tiles(len(confident)))
        if not tile_indices:
            return detections
        tiles = self._tiles[tile_indices]
        tiled = detect_in_tiles(self._detector, frame.rgb(), tiles, self._layout, self._config.tile_border)
        tiled = tiled[tiled.heights <= self._max_tile_box_height].apply_nms()
        tiled = drop_body_parts(tiled, confident, self._max_tile_box_height, self._config.low_confidence_coverage)
        is_new = geometry.compute_iou(tiled.xyxy, confident.xyxy).max(1, initial=0) < self._config.same_box_iou
        missed_boxes = tiled.xyxy[tiled.is_high_confidence & is_new & (tiled.heights <= self._small_person_height)]
        if geometry.compute_intersections(missed_boxes, motion_regions).any():
            self._last_hit_s = frame.time_s
        if not self._has_recent_hit(frame.time_s):  # a static detection in a tile may be an object, such as a post
            return detections
        self._recent_boxes.append((frame.time_s, missed_boxes))
        return merge_tile_detections(detections, tiled, self._config.low_confidence_iou)

    def has_recent_detections(self) -> bool:
        """Return whether a recent frame had a person who was detected only in a tile."""
        return any(len(boxes) for _, boxes in self._recent_boxes)

    def _has_recent_hit(self, time_s: float) -> bool:
        return time_s - self._last_hit_s < self._config.tile_timeout_s or bool(self._get_tracked_boxes(time_s).size)

    def _get_tracked_boxes(self, time_s: float) -> np.ndarray:
        while len(self._recent_boxes) > 1 and time_s - self._recent_boxes[0][0] > MAX_GAP_S:
            self._recent_boxes.popleft()
        return np.concatenate([_NO_BOXES, *(boxes for _, boxes in self._recent_boxes)])

    def _find_motion_regions(self, downscaled: np.ndarray, person_boxes: np.ndarray) -> np.ndarray:
        """Return (n, 4) boxes around changes since the last sample that could be a small, undetected person."""
        grey = cv2.blur(cv2.cvtColor(downscaled, cv2.COLOR_RGB2GRAY), (3, 3))
        previous, self._previous = self._previous, grey
        if previous is None:
            return _NO_BOXES
        changed = cv2.threshold(cv2.absdiff(grey, previous), self._config.changed_levels, 1, cv2.THRESH_BINARY)[1]
        contours, _ = cv2.findContours(changed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        rectangles = np.array([cv2.boundingRect(contour) for contour in contours], float).reshape(-1, 4)
        width, height = rectangles[:, 2:].T
        rectangles = rectangles[
            (height >= self._config.min_motion_region_pixels)
            & (np.maximum(width, height) <= self._config.small_person_pixels)
        ]
        motion_regions = np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]]) / np.tile(
            self._scales, 2
        )
        # A detected person's previous position and shadow also change pixels.
        margins = geometry.get_sizes(person_boxes)[:, 1:] * self._config.motion_region_margin
        return motion_regions[
            ~geometry.compute_intersections(motion_regions, person_boxes + margins * [-1, -1, 1, 1]).any(1)
        ]

    def _compute_max_tiles(self, detection_count: int) -> int:
        """Return the tile limit, scaled by the fraction of people who are small so that a few do not dominate cost."""
        small_count = max([1, *(len(boxes) for _, boxes in self._recent_boxes)])
        count_by_area = self._config.tiles_per_megapixel * self._extent.prod() / 1e6
        return max(round(min(count_by_area, self._config.max_tiles) * small_count / (small_count + detection_count)), 1)

    def _select_tiles(self, time_s: float, motion_regions: np.ndarray, max_tiles: int) -> list[int]:
        """Return up to `max_tiles` tile indices that cover tracked people, then other motion within the budget."""
        refill = (time_s - self._time_s) * self._config.tile_budget_per_s
        self._budget, self._time_s = min(self._budget + refill, self._config.max_tile_budget), time_s
        has_tracked = self._compute_containment(self._get_tracked_boxes(time_s))
        has_motion = self._compute_containment(motion_regions)
        selected: list[int] = []
        while len(selected) < max_tiles:
            if has_tracked.any():
                tile_index = int((has_tracked.sum(1) + has_motion.sum(1) / (has_motion.size + 1)).argmax())
            elif has_motion.any() and (self._budget >= 1 or time_s - self._last_hit_s < self._config.tile_timeout_s):
                # Selecting the least recently run tile stops persistent motion, such as foliage, from using the whole
                # budget.
                tile_index = int(np.lexsort((-has_motion.sum(1), self._last_run_s, ~has_motion.any(1)))[0])
                self._budget = max(self._budget - 1, 0)
            else:
                break
            selected.append(tile_index)
            self._last_run_s[
                geometry.compute_iou(self._tiles, self._tiles[tile_index : tile_index + 1])[:, 0] > 0.3
            ] = time_s
            has_tracked, has_motion = has_tracked[:, ~has_tracked[tile_index]], has_motion[:, ~has_motion[tile_index]]
        return selected

    def _compute_containment(self, targets: np.ndarray) -> np.ndarray:
        """Return a (tiles, targets) mask of which tile contains which of `targets`, with a margin for motion."""
        margin = self._small_person_height * self._config.motion_region_margin
        padded = (targets + margin * np.array([-1, -1, 1, 1])).clip(0, np.tile(self._extent, 2))
        tiles = self._tiles[:, None]
        return ((tiles[..., :2] <= padded[:, :2]) & (tiles[..., 2:] >= padded[:, 2:])).all(2)
