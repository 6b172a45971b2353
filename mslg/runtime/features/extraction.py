"""Extraction of what tracking needs from one camera's sampled frames."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mslg.detections import Detections
from mslg.images import crop_image, resize_image
from mslg.runtime.features.crop_embedding import CropEmbedder, compute_sharpness
from mslg.runtime.features.frame_detection import SampledFrame
from mslg.runtime.features.frame_motion import CameraMotionEstimator
from mslg.runtime.features.quality import compute_crop_quality
from mslg.runtime.inference.embedder import EmbedderLike
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.frame_features import FrameFeatures


class FeatureExtractor:
    """Embeds the detections in one camera's frames, which must be in order and all of `frame_size` (height, width)."""

    def __init__(self, embedder: EmbedderLike, frame_size: tuple[int, int], config: TrackingConfig) -> None:
        self._frame_size, self._crop_size, self._config = frame_size, embedder.input_size, config
        self._motion_estimator = CameraMotionEstimator(config)
        self._crop_embedder = CropEmbedder(embedder, config)

    def extract_features(self, sampled_frames: Sequence[SampledFrame]) -> list[FrameFeatures]:
        """Crop and embed each frame's detections, unless they have embeddings, and estimate its camera motion."""
        cropped = [self._crop_detections(sampled) for sampled in sampled_frames]
        if all(detections.embedding is not None for detections in cropped):
            embedded = [self._add_sharpness(detections) for detections in cropped]
        else:
            embedded = self._crop_embedder.embed_frames([sampled.frame.time_s for sampled in sampled_frames], cropped)
        return [
            FrameFeatures(
                number=sampled.frame.number,
                time_s=sampled.frame.time_s,
                camera_motion=self._motion_estimator.update(sampled.thumbnail, self._frame_size, detections.xyxy),
                detections=detections,
                ignored=sampled.ignored,
            )
            for sampled, detections in zip(sampled_frames, embedded, strict=True)
        ]

    def _crop_detections(self, sampled: SampledFrame) -> Detections:
        """Return the frame's detections with their `crop` and `quality`."""
        detections = sampled.detections
        needs_conversion = len(detections) and sampled.downscaled.shape[:2] != self._frame_size
        image = sampled.frame.rgb() if needs_conversion else sampled.downscaled
        # Copy the crops, so that the frame's memory can be reused.
        crops = np.fromiter((crop_image(image, box).copy() for box in detections.xyxy), object, len(detections))
        return replace(detections, crop=crops, quality=compute_crop_quality(detections, self._frame_size, self._config))

    def _add_sharpness(self, detections: Detections) -> Detections:
        assert detections.crop is not None
        sharpness = [compute_sharpness(resize_image(crop, self._crop_size)) for crop in detections.crop]
        return replace(detections, sharpness=np.array(sharpness))
