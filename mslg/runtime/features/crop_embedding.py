"""Embedding of crops, with reuse of the previous embedding where a crop has barely changed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from mslg import geometry
from mslg.detections import Detections
from mslg.images import stack_crops
from mslg.runtime.inference.embedder import EmbedderLike
from mslg.runtime.tracking.config import TrackingConfig
from mslg.stopwatch import time_stage


@dataclass(eq=False)
class _CachedEmbedding:
    time_s: float
    quality: float
    colours: np.ndarray | None  # set only for an isolated detection, whose embedding may be reused
    embedding: np.ndarray | None = None
    sharpness: float = 0.0


class CropEmbedder:
    """Embeds one camera's sampled frames in order. A box that continues an isolated box may reuse its embedding."""

    def __init__(self, embedder: EmbedderLike, config: TrackingConfig) -> None:
        self._embedder, self._config = embedder, config
        self._last_boxes = np.empty((0, 4))
        self._last_entries: list[_CachedEmbedding] = []

    @time_stage("embed")
    def embed_frames(self, times_s: Sequence[float], detections_by_frame: Sequence[Detections]) -> list[Detections]:
        """Add `embedding` and `sharpness` to each frame's detections, which must have `crop` and `quality`.

        All crops that need a new embedding are submitted as one batch.
        """
        frames = list(zip(times_s, detections_by_frame, strict=True))
        pending_crops: dict[_CachedEmbedding, np.ndarray] = {}
        entries_by_frame = [self._assign_entries(time_s, detections, pending_crops) for time_s, detections in frames]
        if pending_crops:
            batch = stack_crops(pending_crops.values(), len(pending_crops), self._embedder.input_size)
            for entry, crop, embedding in zip(pending_crops, batch, self._embedder.embed_resized(batch), strict=True):
                entry.embedding = embedding
                entry.sharpness = compute_sharpness(crop)
        return [
            replace(
                detections,
                embedding=np.array([entry.embedding for entry in entries], np.float32).reshape(-1, self._embedder.size),
                sharpness=np.array([entry.sharpness * (entry.time_s == time_s) for entry in entries]),
            )
            for (time_s, detections), entries in zip(frames, entries_by_frame, strict=True)
        ]

    def _assign_entries(
        self, time_s: float, detections: Detections, pending_crops: dict[_CachedEmbedding, np.ndarray]
    ) -> list[_CachedEmbedding]:
        """Return each detection's cache entry, and add the crops that need a new embedding to `pending_crops`."""
        assert detections.crop is not None and detections.quality is not None
        boxes, max_overlap = detections.xyxy, self._config.max_isolated_overlap
        coverage = geometry.compute_intersections(boxes, boxes) / geometry.get_sizes(boxes).prod(1)[:, None]
        is_isolated = np.count_nonzero(coverage > max_overlap, 1) == 1
        ious = geometry.compute_iou(boxes, self._last_boxes)
        has_one_neighbour = np.count_nonzero(ious > max_overlap, 1) == 1
        is_continuation = has_one_neighbour & (ious.max(1, initial=0) >= self._config.same_box_iou)
        entries = []
        for index, crop in enumerate(detections.crop):
            colours = _compute_colour_summary(crop) if is_isolated[index] else None
            entry = _CachedEmbedding(time_s, detections.quality[index], colours)
            previous = self._last_entries[ious[index].argmax()] if is_continuation[index] else None
            if previous and self._is_reusable(previous, entry):
                entry = previous
            else:
                pending_crops[entry] = crop
            entries.append(entry)
        self._last_boxes, self._last_entries = boxes, entries
        return entries

    def _is_reusable(self, previous: _CachedEmbedding, current: _CachedEmbedding) -> bool:
        if previous.colours is None or current.colours is None:
            return False
        colour_difference = cv2.norm(previous.colours, current.colours, cv2.NORM_L1) / current.colours.size
        return (
            current.time_s - previous.time_s < self._config.embed_period_s
            and colour_difference < self._config.max_colour_difference
            and current.quality < self._config.reembed_quality_ratio * previous.quality
        )


def compute_sharpness(crop: np.ndarray) -> float:
    """Return the mean absolute difference between adjacent rows. It is comparable among crops of one size."""
    return cv2.norm(crop[1:], crop[:-1], cv2.NORM_L1) / crop.size


def _compute_colour_summary(crop: np.ndarray) -> np.ndarray:
    """Return the mean colours of four horizontal bands of `crop`, from top to bottom, with shape (4, 1, 3)."""
    return cv2.resize(cv2.resize(crop, (8, 32)), (1, 4), interpolation=cv2.INTER_AREA)
