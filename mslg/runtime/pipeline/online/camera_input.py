"""The part of online tracking that reads pixels and runs the models."""

from mslg.detections import Detections
from mslg.runtime.detection.box_validation import BoxValidator
from mslg.runtime.detection.scores import RunningScoreScale
from mslg.runtime.features.extraction import FeatureExtractor
from mslg.runtime.features.frame_detection import FrameDetector
from mslg.runtime.inference.batch_scheduler import NO_WAIT, BatchWait
from mslg.runtime.pipeline.models import Models
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.frame_features import FrameFeatures
from mslg.runtime.tracking.sampling import Sampler
from mslg.runtime.video.frames import Frame


class CameraInput:
    """Converts one camera's frames to features. It shares no state with other cameras, so any thread may run it."""

    def __init__(self, models: Models, frame_size: tuple[int, int], config: TrackingConfig) -> None:
        self.sampler = Sampler(config)
        self._models, self._config = models, config
        self._score_scale = RunningScoreScale()
        self.begin_recording(frame_size)

    def begin_recording(self, frame_size: tuple[int, int]) -> None:
        """Reset the state that depends on the recording's clock or on `frame_size` (height, width)."""
        self.frame_size = frame_size
        self.frame_detector = FrameDetector(self._models.detector, frame_size, self._config)
        self.box_validator = BoxValidator(self._models.detector, frame_size, "boxes")
        self._extractor = FeatureExtractor(self._models.embedder, frame_size, self._config)

    def detect_and_extract(self, frame: Frame, wait: BatchWait = NO_WAIT) -> FrameFeatures:
        """Return the features of a sampled frame. `wait` lets its detection be batched with other cameras'."""
        [features] = self._extractor.extract_features(self.frame_detector.detect([frame], wait))
        return features

    def extract_features(self, frame: Frame, detections: Detections) -> FrameFeatures:
        """Return the features of a sampled frame, for the caller's `detections` with scores on any scale."""
        sampled = self.frame_detector.use_detections(frame, self._score_scale.normalize_scores(detections))
        [features] = self._extractor.extract_features([sampled])
        return features
