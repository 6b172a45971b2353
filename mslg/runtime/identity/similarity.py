"""Comparison of appearances: nearest neighbours, and the likelihood that two appearances show one person."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from mslg.rerank import compute_transition_matrix, find_top_indices, l2_normalize
from mslg.runtime.identity.calibration import compute_contributions
from mslg.runtime.identity.config import IdentityConfig

_MAX_EXHAUSTIVE_COUNT = 256


class Appearance(NamedTuple):
    """The accumulated features and weight of one person's tracklets."""

    total: np.ndarray  # the sum of the tracklets' `compute_contributions`
    weight: float

    def add_tracklet(self, feature: np.ndarray, weight: float) -> "Appearance":
        """Return a new appearance that also includes a tracklet with this `feature` and `weight`."""
        return Appearance(self.total + compute_contributions(feature, np.array(weight)), self.weight + weight)


class GalleryIdentities:
    """Maps person ids to appearances, stored in one array so that a neighbour search is one matrix product."""

    def __init__(self, appearances: Iterable[tuple[int, Appearance]] = ()) -> None:
        self._rows: dict[int, int] = {}
        self._ids: list[int] = []
        self._weights: list[float] = []
        self._norms: list[float] = []
        self._directions = np.empty((0, 0), np.float32)
        for person, appearance in appearances:
            self[person] = appearance

    def __len__(self) -> int:
        return len(self._ids)

    def __contains__(self, person: object) -> bool:
        return person in self._rows

    def __getitem__(self, person: int) -> Appearance:
        row = self._rows[person]
        return Appearance(self._directions[row] * self._norms[row], self._weights[row])

    def get(self, person: int, dimension: int) -> Appearance:
        """Return the appearance of `person`, or a zero appearance of length `dimension` if the id is absent."""
        return self[person] if person in self else Appearance(np.zeros(dimension, np.float32), 0)

    def __setitem__(self, person: int, appearance: Appearance) -> None:
        self.discard(person)
        row = self._rows[person] = len(self._ids)
        if row == len(self._directions):
            self._directions = np.resize(self._directions, (2 * row + 1, len(appearance.total)))
        norm = max(float(appearance.total @ appearance.total) ** 0.5, 1e-12)
        np.divide(appearance.total, norm, out=self._directions[row])
        self._ids.append(person)
        self._weights.append(appearance.weight)
        self._norms.append(norm)

    def discard(self, person: int) -> None:
        if (row := self._rows.pop(person, None)) is None:
            return
        last_row = len(self._ids) - 1
        if row < last_row:
            self._rows[self._ids[last_row]] = row
            self._directions[row] = self._directions[last_row]
            self._ids[row] = self._ids[last_row]
            self._weights[row] = self._weights[last_row]
            self._norms[row] = self._norms[last_row]
        del self._ids[last_row], self._weights[last_row], self._norms[last_row]

    def merge(self, source: int, target: int) -> None:
        """Add the appearance of `source`, if there is one, to that of `target`, and remove `source`."""
        if source in self:
            moved = self[source]
            kept = self.get(target, len(moved.total))
            self.discard(source)
            self[target] = Appearance(kept.total + moved.total, kept.weight + moved.weight)

    def load_mode_weights(self, person: int) -> tuple[float, float]:
        """Return the weights of the person's tracklets that are known to be colour, and monochrome."""
        return 0, 0

    def sample_ids(self, max_count: int) -> list[int]:
        """Return up to `max_count` evenly spaced ids."""
        return self._ids[:: len(self) // max_count + 1]

    def get_ids(self) -> set[int]:
        return set(self._rows)

    def find_candidates(self, features: np.ndarray, config: IdentityConfig) -> Collection[int]:
        """Return the ids of the nearest neighbours of the (n, d) `features`, or every id if the gallery is small."""
        if len(self) <= _MAX_EXHAUSTIVE_COUNT:
            return self._ids
        return [
            self._ids[row]
            for row in np.unique(find_nearest_neighbours(features, self._directions[: len(self)], config))
        ]


def find_nearest_neighbours(features: np.ndarray, candidates: np.ndarray, config: IdentityConfig) -> np.ndarray:
    """Return, for each row of `features`, the indices of the most similar rows of `candidates`, best first."""
    block_size = max((1 << 23) // len(candidates), 1)
    blocks = (features[start : start + block_size] @ candidates.T for start in range(0, len(features), block_size))
    return np.array([find_top_indices(scores, config.neighbours) for block in blocks for scores in block])


def apply_spectral_transform(
    features: np.ndarray,
    indices: np.ndarray,
    reliabilities: np.ndarray,
    negative_pairs: np.ndarray,
    config: IdentityConfig,
) -> np.ndarray:
    """Return `features[indices]` after the spectral feature transformation (SFT).

    SFT is one random-walk step on the nearest-neighbour graph, which moves each row toward its neighbours.

    Args:
        features: (n, d) L2-normalized features.
        indices: The rows to transform.
        reliabilities: (n,) values in [0, 1]. A row moves in proportion to 1 - reliability, because reliable rows would
            otherwise be pulled toward different people of similar appearance.
        negative_pairs: (m, 2) index pairs whose edges are removed from the graph.
        config: Supplies the number of neighbours.
    """
    node_count, selected = len(features), features[indices]
    neighbours = find_nearest_neighbours(selected, features, config)
    edges = indices[:, None] * node_count + neighbours
    is_negative = np.isin(edges, np.concatenate([negative_pairs @ [node_count, 1], negative_pairs @ [1, node_count]]))
    smoothed = np.empty_like(selected)
    for start in range(0, len(selected), 1024):
        rows = slice(start, start + 1024)
        neighbour_features = features[neighbours[rows]]
        cosines = np.where(is_negative[rows], -9, np.einsum("nkd,nd->nk", neighbour_features, selected[rows]))
        smoothed[rows] = np.einsum(
            "nk,nkd->nd", compute_transition_matrix(cosines) * reliabilities[neighbours[rows]], neighbour_features
        )
    retention = reliabilities[indices, None].astype(np.float32)
    return l2_normalize(retention * selected + (1 - retention) * l2_normalize(smoothed))


def blend_threshold_with_prior(identity_count: int, measured_threshold: float, config: IdentityConfig) -> float:
    """Return the even-odds cosine, weighted toward the prior when `identity_count` is too low for a good estimate."""
    prior_weight = config.prior_identity_count / (config.prior_identity_count + identity_count)
    return prior_weight * config.prior_threshold + (1 - prior_weight) * measured_threshold


def compute_likelihood_ratio(
    cosines: np.ndarray, reliabilities: np.ndarray, threshold: float, config: IdentityConfig
) -> np.ndarray:
    """Return the likelihood ratio of one person against two for each of `cosines`.

    `reliabilities` are in [0, 1], and are low for pairs with low-quality crops. `threshold` is the even-odds cosine of
    a fully reliable pair.
    """
    return np.exp(config.log_odds_slope * reliabilities * (cosines - reliabilities**2 * threshold))


def compute_impostor_likelihood(
    ratios: np.ndarray, limits: np.ndarray, is_negative: np.ndarray, identity_count: int, config: IdentityConfig
) -> np.ndarray:
    """Return the expected sum of the likelihood ratios of unobserved people, which is high for a common appearance.

    The observed neighbours serve as a sample of the unobserved people. A neighbour that is not a confirmed negative may
    be another track of the same person, so such ratios are capped both individually and in total.

    Args:
        ratios: The likelihood ratio of each neighbour, along the last axis.
        limits: The cap on each ratio, with the same shape.
        is_negative: A mask of the neighbours that are confirmed to be other people.
        identity_count: The number of people observed so far.
        config: Supplies the cap on the total and its lower bound.
    """
    unconfirmed_sum = np.minimum(ratios, limits) @ ~is_negative
    max_unconfirmed_sum = config.max_similar_fraction * identity_count * limits.max(-1, initial=0)
    return config.min_candidates + ratios @ is_negative + np.minimum(unconfirmed_sum, max_unconfirmed_sum)
