"""Unsupervised calibration of each camera's embeddings.

It rests on negative pairs: tracklets that show two people in one view at the same time.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from mslg.rerank import l2_normalize
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.tracking.tracklet import Tracklet

_MAX_SAMPLED_PAIRS = 20_000
_MAX_SAMPLED_FEATURES = 200
# Below 1, because the crops of one tracklet are correlated. It is not a setting: stored appearances depend on it.
_WEIGHT_POWER = 0.75


def compute_reliability(weight: np.ndarray, config: IdentityConfig) -> np.ndarray:
    """Map tracklet weights to reliabilities in [0, 1). A few low-quality crops are weak evidence of identity."""
    return weight / (weight + config.half_reliable_weight)


def compute_contributions(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted (..., d) `features`, whose sum over a person's tracklets is that person's appearance."""
    return features * (np.asarray(weights)[..., None] ** _WEIGHT_POWER).astype(np.float32)


def _compute_pair_cosines(
    features: np.ndarray, weights: np.ndarray, pairs: np.ndarray, config: IdentityConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cosine and a reliability weight of each pair in an evenly spaced sample of `pairs`."""
    pairs = pairs[:: len(pairs) // _MAX_SAMPLED_PAIRS + 1]
    return (features[pairs[:, 0]] * features[pairs[:, 1]]).sum(1), compute_reliability(weights, config)[pairs].prod(
        1
    ) ** 2


def remove_camera_offset(embeddings: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Subtract a camera's `offset` from the L2-normalized `embeddings`, and normalize the result again."""
    return l2_normalize(l2_normalize(embeddings) - offset)


def fit_threshold(features: np.ndarray, weights: np.ndarray, pairs: np.ndarray, config: IdentityConfig) -> float:
    """Return the cosine at which a match and a non-match are equally likely, estimated from the negative `pairs`."""
    cosines, pair_weights = _compute_pair_cosines(features, weights, pairs, config)
    effective_count = pair_weights.sum() + config.prior_pairs
    mean = cosines @ pair_weights / effective_count
    variance = ((cosines - mean) ** 2 @ pair_weights + config.prior_std**2 * config.prior_pairs) / effective_count
    return float(mean + config.threshold_std_count * np.sqrt(variance))


class Calibration(NamedTuple):
    """The embedding offset and the even-odds cosine threshold of one camera, in colour or in monochrome."""

    offset: np.ndarray  # the component that the camera adds to every embedding
    threshold: float
    is_monochrome: bool = False
    other_mode: "Calibration | None" = None  # of a camera that switches to night mode, for its less frequent mode

    @classmethod
    def fit(cls, tracklets: Sequence[Tracklet], pairs: np.ndarray, config: IdentityConfig) -> "Calibration":
        """Fit a calibration to one camera's `tracklets` and their (n, 2) negative `pairs`, for each mode separately."""
        is_monochrome = np.array([tracklet.is_monochrome for tracklet in tracklets])
        if is_monochrome.all() or not is_monochrome.any():
            return cls._fit_mode(tracklets, pairs, config)
        calibrations = []
        for is_selected in sorted((~is_monochrome, is_monochrome), key=np.count_nonzero):
            new_indices = np.cumsum(is_selected) - 1
            mode_pairs = new_indices[pairs[is_selected[pairs].all(1)]]
            calibrations.append(cls._fit_mode(list(compress(tracklets, is_selected)), mode_pairs, config))
        less_frequent, more_frequent = calibrations
        return more_frequent._replace(other_mode=less_frequent)

    @classmethod
    def _fit_mode(cls, tracklets: Sequence[Tracklet], pairs: np.ndarray, config: IdentityConfig) -> "Calibration":
        """Fit `tracklets` of one mode.

        With few people, the mean embedding mostly encodes their appearance. The offset is therefore only the fraction
        of the mean that negative pairs have in common.
        """
        is_monochrome = tracklets[0].is_monochrome
        features = l2_normalize(np.array([tracklet.embedding for tracklet in tracklets]))
        weights = np.array([tracklet.weight for tracklet in tracklets])
        mean = np.average(features, 0, np.sqrt(weights))
        cosines, pair_weights = _compute_pair_cosines(features, weights, pairs, config)
        prior_cosine = config.prior_monochrome_shared_cosine if is_monochrome else config.prior_shared_cosine
        cosine_sum = cosines @ pair_weights + prior_cosine * config.prior_pairs
        shared_cosine = cosine_sum / (pair_weights.sum() + config.prior_pairs)
        offset_fraction = np.clip(shared_cosine / max(mean @ mean, 1e-6), 0, config.max_offset_fraction)
        offset = (offset_fraction * mean).astype(np.float32)
        threshold = fit_threshold(remove_camera_offset(features, offset), weights, pairs, config)
        return cls(offset, threshold, is_monochrome)

    def select_mode(self, tracklets: Sequence[Tracklet]) -> "Calibration":
        """Return the calibration for the mode that most of `tracklets` are in."""
        mismatch_count = sum(tracklet.is_monochrome != self.is_monochrome for tracklet in tracklets)
        return self.other_mode if self.other_mode and 2 * mismatch_count > len(tracklets) else self

    def compute_features(self, tracklets: Sequence[Tracklet]) -> np.ndarray:
        """Return the (n, d) embeddings of `tracklets`, each without the offset of its mode."""
        offsets = [self.select_mode([tracklet]).offset for tracklet in tracklets] if self.other_mode else self.offset
        return remove_camera_offset(np.array([tracklet.embedding for tracklet in tracklets]), np.array(offsets))


def fit_cross_mode_scale(features: np.ndarray, is_monochrome: np.ndarray, config: IdentityConfig) -> float:
    """Return the scale of cosines between a colour and a monochrome feature, relative to two monochrome ones.

    A colour feature spends part of its length on colours, which a monochrome one cannot match. The scale is estimated
    from the median absolute cosine, since most pairs of the (n, d) `features` show two people.
    """
    colour, monochrome = (
        mode_features[:: len(mode_features) // _MAX_SAMPLED_FEATURES + 1]
        for mode_features in (features[~is_monochrome], features[is_monochrome])
    )
    if not len(colour) or len(monochrome) < 2:
        return config.min_cross_mode_scale
    within_mode = np.median(np.abs(monochrome @ monochrome.T)[np.triu_indices(len(monochrome), 1)])
    scale = np.median(np.abs(colour @ monochrome.T)) / max(within_mode, 1e-6)
    sample_count = min(len(colour), len(monochrome))
    confidence = sample_count / (sample_count + config.prior_cross_mode_count)
    excess = np.clip(scale, config.min_cross_mode_scale, 1) - config.min_cross_mode_scale
    return float(config.min_cross_mode_scale + confidence * excess)
