"""A tracklet under construction, with its motion state, appearance and best crops."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mslg.detections import Detections
from mslg.images import encode_jpeg, resize_image
from mslg.rerank import l2_normalize
from mslg.runtime.tracking.appearance_change import find_appearance_change
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.monochrome import is_monochrome
from mslg.runtime.tracking.tracklet import (
    MAX_STORED_CROPS,
    QUALITY,
    TIME,
    Crop,
    Tracklet,
    compute_sample_weights,
)

_STORED_CROP_PIXELS = 192
_RECENT_POSITION_COUNT = 10  # spans MotionModel.speed_window_s at the highest sampling rate


@dataclass(frozen=True, eq=False)
class _CropCandidate:
    score: float
    time_s: float
    rgb: np.ndarray

    @cached_property
    def is_monochrome(self) -> bool:
        return is_monochrome(self.rgb)


class OpenTracklet:
    """A tracklet that can still be extended, with embeddings of length `embedding_size` and a track `number`.

    If it `is_external`, the caller's own tracker decides which detections extend it, and `number` is that track's id.
    """

    def __init__(self, embedding_size: int, number: int, config: TrackingConfig, is_external: bool = False) -> None:
        self.is_external = is_external
        self._config = config
        self.number = number
        self._best_crops: list[_CropCandidate] = []
        self._clear_rows(embedding_size)

    def _clear_rows(self, embedding_size: int) -> None:
        self.rows: list[np.ndarray] = []
        self._embeddings: list[np.ndarray] = []
        self._positions: list[np.ndarray] = []
        self.embedding_sum = np.zeros(embedding_size, np.float32)
        self.recent_appearance = np.zeros(embedding_size, np.float32)
        self.weight = 0.0

    def add_detection(self, detections: Detections, index: int, row: np.ndarray, position: np.ndarray) -> None:
        """Append the detection at `index`, given its tracklet `row` and its `motion.get_positions` row."""
        assert detections.embedding is not None
        self._add_row(row, position, detections.embedding[index])
        self.add_crop(detections, index)

    def _add_row(self, row: np.ndarray, position: np.ndarray, embedding: np.ndarray) -> None:
        sample_weight = float(compute_sample_weights(row[TIME] - self.rows[-1][TIME])) if self.rows else 1.0
        self.rows.append(row)
        self._embeddings.append(embedding)
        self._positions.append(position)
        self.state = self._config.motion.estimate_state(np.array(self._positions[-_RECENT_POSITION_COUNT:]))
        quality = float(row[QUALITY])
        self.embedding_sum += sample_weight * quality * embedding
        self.weight += sample_weight * quality
        decay = self._config.appearance_decay**sample_weight
        self.recent_appearance = decay * self.recent_appearance + sample_weight * quality**0.5 * embedding

    def add_crop(self, detections: Detections, index: int) -> None:
        """Offer the crop of the detection at `index`, which is the last row's, as one of the best crops."""
        assert detections.sharpness is not None and detections.crop is not None
        score = self.rows[-1][QUALITY] * detections.sharpness[index] ** 0.5
        self._update_best_crops(_CropCandidate(score, float(self.rows[-1][TIME]), detections.crop[index]))

    def find_person_change(self) -> int | None:
        """Return the index of the row from which another person is tracked, if there is one.

        The caller's own tracks are kept whole, and so is a tracklet whose earlier part would be left without a crop.
        """
        if self.is_external or self.weight < self._config.min_weight_before_split:
            return None
        # This cheap test passes over most rows.
        if l2_normalize(self.embedding_sum) @ self._embeddings[-1] > self._config.max_split_trigger_cosine:
            return None
        is_night_mode = self._best_crops[0].is_monochrome
        index = find_appearance_change(np.array(self.rows), np.array(self._embeddings), self._config, is_night_mode)
        return index if index and any(crop.time_s < self.rows[index][TIME] for crop in self._best_crops) else None

    def move_rows(self, first_index: int, successor: "OpenTracklet") -> None:
        """Move the rows from `first_index` on, with their crops, to the empty tracklet `successor`."""
        split_s = self.rows[first_index][TIME]
        successor._best_crops = [crop for crop in self._best_crops if crop.time_s >= split_s]
        self._best_crops = [crop for crop in self._best_crops if crop.time_s < split_s]
        samples = list(zip(self.rows, self._positions, self._embeddings, strict=True))
        self._clear_rows(len(self.embedding_sum))
        for index, sample in enumerate(samples):
            (self if index < first_index else successor)._add_row(*sample)

    def _update_best_crops(self, crop: _CropCandidate) -> None:
        """Keep the `MAX_STORED_CROPS` highest-scoring crops that are at least `crop_spacing_s` apart."""
        near_duplicates = [kept for kept in self._best_crops if crop.time_s - kept.time_s < self._config.crop_spacing_s]
        replaced = near_duplicates or self._best_crops[MAX_STORED_CROPS - 1 :]
        if any(kept.score >= crop.score for kept in replaced):
            return
        others = [kept for kept in self._best_crops if all(kept is not removed for removed in replaced)]
        crop = replace(crop, rgb=shrink_for_storage(crop.rgb))
        self._best_crops = sorted([*others, crop], key=lambda kept: -kept.score)

    def take_snapshot(self, with_crops: bool = True) -> Tracklet:
        """Return the current state as a `Tracklet`. Setting `with_crops` to False skips the JPEG encoding."""
        crops = [Crop(kept.time_s, encode_jpeg(kept.rgb)) for kept in self._best_crops] if with_crops else []
        embedding = self.embedding_sum / self.weight
        return Tracklet(
            np.array(self.rows), embedding, self.weight, crops, is_monochrome=self._best_crops[0].is_monochrome
        )


def shrink_for_storage(crop: np.ndarray) -> np.ndarray:
    """Return a copy of `crop` whose longer side is at most `_STORED_CROP_PIXELS`."""
    scale = min(_STORED_CROP_PIXELS / max(crop.shape), 1)
    return resize_image(crop, (max(round(crop.shape[0] * scale), 1), max(round(crop.shape[1] * scale), 1)))
