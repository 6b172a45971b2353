"""Rejection of false positives: transient detections, and static objects such as furniture."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mslg.geometry import get_sizes
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.tracking.motion import compute_travel
from mslg.runtime.tracking.tracklet import BOX, QUALITY, SCORE, TIME, Tracklet, compute_row_weights

_MIN_UPRIGHT_SCORE = 0.7  # as a fraction of the view's median score
_MAX_UPRIGHT_OBJECT_TRAVEL = 0.5  # in body heights


class ViewStatistics(NamedTuple):
    """The minimum track length and the typical detection score of one view."""

    min_sample_count: float  # lower at a low frame rate, or in a very short video
    median_score: float

    @classmethod
    def from_tracklets(
        cls, tracklets: Sequence[Tracklet], sample_period_s: float, duration_s: float, config: IdentityConfig
    ) -> "ViewStatistics":
        min_duration_s = min(config.min_visible_s, (duration_s + sample_period_s) / config.occluded_duration_factor)
        return cls(min_duration_s / sample_period_s, _estimate_person_score(tracklets, config))


def _estimate_person_score(tracklets: Sequence[Tracklet], config: IdentityConfig) -> float:
    """Return the median score of the unoccluded boxes, or more in a quiet scene, where most are of static objects."""
    rows = np.concatenate([tracklet.rows for tracklet in tracklets])
    scores = rows[rows[:, QUALITY] >= config.low_quality, SCORE]
    moving_scores = [tracklet.rows[:, SCORE] for tracklet in tracklets if compute_travel(tracklet.rows) >= 1]
    moving_score = float(np.median(np.concatenate(moving_scores or [np.ones(1)])))
    if not len(scores):
        return moving_score
    if moving_scores:
        min_score = config.min_moving_score_fraction * moving_score
    else:  # at first, people have had no time to move, and their scores may be on any scale
        min_score = config.min_static_scene_score if np.ptp(rows[:, TIME]) >= config.max_flicker_s else -np.inf
    return max(float(np.median(scores)), min_score)


def is_false_positive(tracklets: Sequence[Tracklet], statistics: ViewStatistics, config: IdentityConfig) -> bool:
    """Return whether `tracklets` are too brief for a person, or show a static object with a low score."""
    rows = np.concatenate([tracklet.rows for tracklet in tracklets])
    sample_weights = np.concatenate([compute_row_weights(tracklet.rows[:, TIME]) for tracklet in tracklets])
    if (
        sample_weights @ rows[:, QUALITY] < statistics.min_sample_count
        and sample_weights.sum() < config.occluded_duration_factor * statistics.min_sample_count
    ):
        return True
    if not 0 <= statistics.median_score <= 1:
        return False
    if rows[:, QUALITY].mean() >= config.low_quality:
        # A person who is upright and in full view scores about as high as the others, unlike a sign or a post.
        is_low_confidence = np.median(rows[:, SCORE]) < _MIN_UPRIGHT_SCORE * statistics.median_score
        return bool(is_low_confidence and _compute_max_travel(tracklets) < _MAX_UPRIGHT_OBJECT_TRAVEL)
    # A seated person is as stationary and as low in quality as furniture, but is larger and is detected steadily.
    is_small = np.median(get_sizes(rows[:, BOX])[:, 1]) <= config.max_static_object_pixels
    is_brief = max(tracklet.end_s - tracklet.start_s for tracklet in tracklets) < config.max_flicker_s
    if not (is_small or is_brief):
        return False
    # Score scales differ between detectors, so the deficit below 1 is compared with the view's typical deficit.
    score_quantile = np.quantile(rows[:, SCORE], 0.5 if is_brief else 0.9)
    max_deficit = max(config.min_score_deficit, config.score_deficit_factor * (1 - statistics.median_score))
    is_low_confidence = score_quantile < max(1 - max_deficit, config.low_score_fraction * statistics.median_score)
    return bool(is_low_confidence and _compute_max_travel(tracklets) < 1)


def _compute_max_travel(tracklets: Sequence[Tracklet]) -> float:
    return max(compute_travel(tracklet.rows) for tracklet in tracklets)
