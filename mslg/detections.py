"""The one type that holds a frame's detections, from the detector to the tracker."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mslg import geometry


@dataclass(frozen=True, eq=False)
class Detections:
    """The n detections of one image, as parallel arrays. Index it with a mask, a slice or an array of indices.

    Attributes:
        xyxy: (n, 4) left, top, right and bottom, in pixels.
        confidence: (n,) scores.
        is_high_confidence: (n,) mask of the detections that may start a track. The others may only continue one.
        source_index: (n,) row numbers in the array that the caller supplied.
        track_id: (n,) track numbers from the caller's own tracker.
        embedding: (n, d) L2-normalised appearance embeddings.
        quality: (n,) values in (0, 1], highest for a large, whole and unoccluded person.
        sharpness: (n,) mean differences between a crop's adjacent rows, or 0 where an earlier embedding is reused.
        crop: (n,) object array of RGB uint8 images.
    """

    xyxy: np.ndarray
    confidence: np.ndarray
    is_high_confidence: np.ndarray
    source_index: np.ndarray | None = None
    track_id: np.ndarray | None = None
    embedding: np.ndarray | None = None
    quality: np.ndarray | None = None
    sharpness: np.ndarray | None = None
    crop: np.ndarray | None = None

    @classmethod
    def from_rows(cls, rows: np.ndarray, high_threshold: float = -np.inf) -> "Detections":
        """Convert (n, 5) rows of a box and a score. Scores from `high_threshold` up have high confidence."""
        return cls(rows[:, :4], rows[:, 4], rows[:, 4] >= high_threshold)

    @classmethod
    def concatenate(cls, parts: Sequence["Detections"]) -> "Detections":
        """Join one or more `parts`, which must all have the same optional arrays."""
        names = parts[0]._get_arrays()
        return cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in names})

    def __len__(self) -> int:
        return len(self.xyxy)

    def __getitem__(self, selection: np.ndarray | slice | list[int]) -> "Detections":
        return Detections(**{name: array[selection] for name, array in self._get_arrays().items()})

    def _get_arrays(self) -> dict[str, np.ndarray]:
        return {name: array for name, array in vars(self).items() if array is not None}

    def to_rows(self) -> np.ndarray:
        """Return (n, 5) rows of a box and a score, as files and other libraries hold them."""
        return np.column_stack([self.xyxy, self.confidence])

    @property
    def heights(self) -> np.ndarray:
        return geometry.get_sizes(self.xyxy)[:, 1]

    def translate(self, offset: np.ndarray) -> "Detections":
        """Return a copy whose boxes are moved by the (x, y) `offset`, in pixels."""
        return replace(self, xyxy=(self.xyxy + np.tile(offset, 2)).astype(self.xyxy.dtype))

    def filter_visible(self, frame_size: tuple[int, ...]) -> "Detections":
        """Return the detections that span at least 2 x 2 pixels within `frame_size` (height, width)."""
        return self[geometry.is_visible(self.xyxy, frame_size)]

    def apply_nms(self) -> "Detections":
        """Return the detections that survive non-maximum suppression, by descending confidence."""
        return self[geometry.select_nms_indices(self.xyxy, self.confidence)]


NO_DETECTIONS = Detections.from_rows(np.empty((0, 5), np.float32))
