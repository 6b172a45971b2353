"""The check that a tracker never compares embeddings from different models."""

import numpy as np

from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.images import crop_image
from mslg.runtime.inference.embedder import Embedder

# Mean cosine between two pipelines' embeddings of the same crops. Resizing and precision cost up to about 0.1, and
# different models score about 0.
_MIN_SAME_MODEL_COSINE = 0.7


class EmbeddingSpace:
    """Records whether a tracker's embeddings come from `embedder` or from another model, and rejects a mixture.

    Another model is allowed only if not `is_persistent`, because a gallery file could not identify it in a later run.
    """

    def __init__(self, embedder: Embedder, is_persistent: bool) -> None:
        self._embedder = embedder
        self._requires_embedder = is_persistent
        self._supplied_size: int | None = None  # None until the caller's embeddings have been checked
        self._is_other_model = False

    def validate_frame(self, rgb: np.ndarray, detections: Detections | None) -> None:
        """Raise MslgError unless the frame's embeddings, supplied or still to be computed, match the earlier ones."""
        if detections is not None and not len(detections):
            return
        if detections is None or detections.embedding is None:
            if self._is_other_model:
                raise MslgError("Earlier frames had embeddings from another model, so every frame needs embeddings.")
            self._requires_embedder = True
            return
        size = detections.embedding.shape[1]
        if self._supplied_size is None:
            is_other_model = not self._matches_embedder(rgb, detections.xyxy, detections.embedding)
            if is_other_model and self._requires_embedder:
                raise MslgError(
                    "embeddings are not from this tracker's model, so they cannot be compared with its gallery or its "
                    "earlier frames. Wrap your model with `mslg export` and pass it as `model`, or omit embeddings."
                )
            self._supplied_size, self._is_other_model = size, is_other_model
        if size != self._supplied_size:
            raise MslgError(f"embeddings has {size} columns, but earlier frames had {self._supplied_size}.")

    def _matches_embedder(self, rgb: np.ndarray, boxes: np.ndarray, embeddings: np.ndarray) -> bool:
        if embeddings.shape[1] != self._embedder.size:
            return False
        expected = self._embedder.embed(crop_image(rgb, box) for box in boxes)
        return bool((expected * embeddings).sum(1).mean() >= _MIN_SAME_MODEL_COSINE)
