"""Normalisation of external detectors' scores, which may be on any scale."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mslg.detections import Detections

_TOP_QUANTILE = 0.9  # the top score is this quantile of the per-frame maximum scores
_HIGH_FRACTION, _LOW_FRACTION = 0.35, 0.17  # thresholds as fractions of the top score
_MIN_TOP_SCORE = 0.5  # for probabilities; otherwise noise in an empty scene would count as people
_HIGH_MARGIN_FRACTION = 0.1
_MAX_MARGIN = 20  # higher scores are scaled probabilities, such as percentages
_FULL_SCALES = (1, 100, 255, 1000)
_HISTORY_FRAMES = 2000


class ScoreScale(NamedTuple):
    """The scale of a detector's raw scores, and the confidence thresholds on that scale.

    Scores are probabilities multiplied by `max_score` or, if that is None, margins around 0 such as logits.
    """

    max_score: float | None
    high_threshold: float
    low_threshold: float

    @classmethod
    def from_scores(cls, frame_maxima: np.ndarray, observed_min: float) -> "ScoreScale":
        """Infer the scale from each frame's maximum score and the minimum score over all frames."""
        observed_max = float(frame_maxima.max())
        top_score = float(np.quantile(frame_maxima, _TOP_QUANTILE, method="higher"))
        if observed_max <= 0:  # log probabilities, or no scores at all
            return cls(None, top_score + np.log(_HIGH_FRACTION), top_score + np.log(_LOW_FRACTION))
        if observed_min < 0 or 1 < observed_max <= _MAX_MARGIN:
            return cls(None, _HIGH_MARGIN_FRACTION * max(top_score, 0), 0)
        max_score = next((scale for scale in _FULL_SCALES if observed_max <= scale), observed_max)
        top_score = max(top_score, _MIN_TOP_SCORE) if max_score == 1 else top_score
        return cls(max_score, _HIGH_FRACTION * top_score, _LOW_FRACTION * top_score)

    def normalize_scores(self, detections: Detections) -> Detections:
        """Drop the detections below `low_threshold`, mark the high-confidence ones, and map the scores to 0 to 1.

        A detection on an external track has high confidence whatever its score.
        """
        is_tracked = np.zeros(len(detections), bool) if detections.track_id is None else detections.track_id >= 0
        marked = replace(detections, is_high_confidence=is_tracked | (detections.confidence >= self.high_threshold))
        kept = marked[is_tracked | (detections.confidence >= self.low_threshold)]
        scores = kept.confidence / self.max_score if self.max_score else 0.5 + 0.5 * np.tanh(kept.confidence / 2)
        return replace(kept, confidence=scores)


class RunningScoreScale:
    """A score scale that is re-estimated on each frame, for scores that arrive incrementally."""

    def __init__(self) -> None:
        self._frame_maxima: deque[float] = deque(maxlen=_HISTORY_FRAMES)
        self._observed_min = np.inf

    def normalize_scores(self, detections: Detections) -> Detections:
        """Update the scale with one frame's detections, then filter and normalise them."""
        if not len(detections):
            return detections
        self._frame_maxima.append(detections.confidence.max())
        self._observed_min = min(self._observed_min, detections.confidence.min())
        return ScoreScale.from_scores(np.array(self._frame_maxima), self._observed_min).normalize_scores(detections)
