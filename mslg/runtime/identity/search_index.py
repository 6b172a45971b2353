"""Search of stored tracklet embeddings for the person in a query photo."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mslg.rerank import find_top_indices, l2_normalize, sft_rerank
from mslg.runtime.identity.calibration import (
    Calibration,
    compute_contributions,
    compute_reliability,
    remove_camera_offset,
)
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.similarity import (
    blend_threshold_with_prior,
    compute_impostor_likelihood,
    compute_likelihood_ratio,
)

_SHORTLIST_SIZE = 30


class IndexedRecording(NamedTuple):
    """A recording with its assigned tracklets."""

    id: int
    unix_start_s: float  # 0 if undated
    calibration: Calibration
    tracklets: Sequence[tuple[int, float, float, float, bytes]]  # person, weight, start_s, end_s, float32 embedding


class _Table:
    """Named columns of equal length, whose rows are added and removed in place. Row order is arbitrary.

    A column is reallocated when rows are added or removed, so a view of it must not outlive those calls.
    """

    def __init__(self) -> None:
        self._columns: dict[str, np.ndarray] = {}
        self.row_count = 0

    def __getitem__(self, name: str) -> np.ndarray:
        return self._columns[name]

    def append_rows(self, **columns: ArrayLike) -> None:
        for name, values in columns.items():
            if not self.row_count:
                self._columns[name] = np.array(values)
                continue
            column, rows = self._columns[name], np.asarray(values)
            # Unlike concatenation, realloc extends a large array without holding it in memory twice.
            column.resize((self.row_count + len(rows), *column.shape[1:]), refcheck=False)
            column[self.row_count :] = rows
        self.row_count = len(self._columns[name])

    def remove_rows(self, name: str, values: Collection[int]) -> None:
        """Remove the rows whose column `name` is in `values`, by moving the last rows over them."""
        if not self.row_count or not values:
            return
        is_removed = np.isin(self._columns[name], list(values))
        self.row_count -= int(is_removed.sum())
        targets = np.flatnonzero(is_removed[: self.row_count])
        sources = self.row_count + np.flatnonzero(~is_removed[self.row_count :])
        for column in self._columns.values():
            column[targets] = column[sources]
            column.resize((self.row_count, *column.shape[1:]), refcheck=False)


class _ScoredTracklets(NamedTuple):
    """The tracklets that one search covers, in columnar form."""

    rows: np.ndarray  # in the table of tracklets
    recording_rows: np.ndarray  # in the table of recordings
    cosines: np.ndarray  # with the query, after the camera offsets are removed


class SearchIndex:
    """An in-memory index for exact search of tracklet embeddings, which is updated one recording at a time.

    Camera offsets are removed at query time, so no row depends on another recording or on the number of people.
    """

    def __init__(self, config: IdentityConfig) -> None:
        self._config = config
        self._recordings, self._tracklets = _Table(), _Table()

    def __len__(self) -> int:
        """Return the number of tracklets."""
        return self._tracklets.row_count

    def add_recordings(self, recordings: Sequence[IndexedRecording]) -> None:
        """Add `recordings`, none of which may be in the index already."""
        if not (recordings := [recording for recording in recordings if recording.tracklets]):
            return
        ids = np.array([recording.id for recording in recordings])
        offsets = np.array([recording.calibration.offset for recording in recordings])
        thresholds = [recording.calibration.threshold for recording in recordings]
        self._recordings.append_rows(id=ids, offset=offsets, threshold=thresholds)

        owners = np.repeat(np.arange(len(ids)), [len(recording.tracklets) for recording in recordings])
        rows = (row for recording in recordings for row in recording.tracklets)
        people, weights, starts_s, ends_s, blobs = zip(*rows, strict=True)
        embeddings = l2_normalize(np.frombuffer(b"".join(blobs), np.float32).reshape(len(blobs), -1))
        origins_s = np.array([recording.unix_start_s for recording in recordings], float)[owners]
        self._tracklets.append_rows(
            recording=ids[owners],
            person=people,
            weight=weights,
            start_s=origins_s + starts_s,
            end_s=origins_s + ends_s,
            embedding=embeddings,
            offset_projection=np.vecdot(embeddings, offsets[owners]),
        )

    def remove_recordings(self, recording_ids: Collection[int]) -> None:
        """Remove those of `recording_ids` that are in the index, with their tracklets."""
        self._recordings.remove_rows("id", recording_ids)
        self._tracklets.remove_rows("recording", recording_ids)

    def search(
        self,
        query: np.ndarray,
        gallery_identity_count: int,
        recording_ids: Sequence[int],
        period_s: tuple[float, float] | None = None,
    ) -> dict[int, float]:
        """Return the scores of the people who probably match `query`, by id, best first.

        Args:
            query: An L2-normalized (d,) embedding.
            gallery_identity_count: The number of people in the whole gallery.
            recording_ids: The recordings to search.
            period_s: If given, only the tracklets that overlap these Unix times are searched.
        """
        config, tracklets = self._config, self._tracklets
        if not len(self):
            return {}
        since_s, until_s = period_s or (-math.inf, math.inf)
        is_in_period = (tracklets["end_s"] >= since_s) & (tracklets["start_s"] <= until_s)
        if not len(rows := np.flatnonzero(is_in_period & np.isin(tracklets["recording"], recording_ids))):
            return {}
        # With few identities, the estimated offset mostly encodes their appearance, so shrink it toward zero.
        offset_scale = gallery_identity_count / (gallery_identity_count + config.prior_identity_count)
        scored = self._score_tracklets(query, rows, offset_scale)

        # Candidates are selected by their best cosine, regardless of how many tracklets each has.
        all_person_ids, person_indices = np.unique(tracklets["person"][rows], return_inverse=True)
        max_cosines = np.full(len(all_person_ids), -np.inf)
        np.maximum.at(max_cosines, person_indices, scored.cosines)
        shortlist = find_top_indices(max_cosines, _SHORTLIST_SIZE)
        scores, weights, thresholds = np.array(
            [self._score_person(scored, np.flatnonzero(person_indices == index), offset_scale) for index in shortlist]
        ).T
        matches = self._find_matches(scores, weights, float(thresholds.mean()), len(all_person_ids))
        return {int(all_person_ids[shortlist[index]]): float(scores[index]) for index in matches}

    def _score_tracklets(self, query: np.ndarray, rows: np.ndarray, offset_scale: float) -> _ScoredTracklets:
        """Return the cosines of `query` with the tracklets in `rows`, after removing `offset_scale` of each offset."""
        ids, offsets = self._recordings["id"], self._recordings["offset"]
        order = np.argsort(ids)
        recording_rows = order[ids[order].searchsorted(self._tracklets["recording"][rows])]
        # The dot products of the query (q), each tracklet's embedding (e) and its scaled offset (o).
        q_o = offset_scale * (offsets @ query)[recording_rows].astype(float)
        o_o = offset_scale**2 * np.vecdot(offsets, offsets)[recording_rows].astype(float)
        e_o = offset_scale * self._tracklets["offset_projection"][rows]
        e_q = (self._tracklets["embedding"] @ query)[rows]
        # The photo may not come from a recording's camera, so remove only the fraction of each offset that it contains.
        fractions = np.clip(q_o / np.maximum(o_o, 1e-9), 0, 1)
        products = e_q - q_o - fractions * (e_o - o_o)  # of e - o with q - fractions * o
        squared_norms = (1 - 2 * e_o + o_o) * (query @ query - 2 * fractions * q_o + fractions**2 * o_o)
        return _ScoredTracklets(rows, recording_rows, products / np.sqrt(np.maximum(squared_norms, 1e-12)))

    def _score_person(
        self, scored: _ScoredTracklets, indices: np.ndarray, offset_scale: float
    ) -> tuple[float, float, float]:
        """Return the score, weight and mean camera threshold of the person with the tracklets at `indices`."""
        rows, recording_rows, cosines = (column[indices] for column in scored)
        weights, offsets = self._tracklets["weight"][rows], self._recordings["offset"][recording_rows]
        features = remove_camera_offset(self._tracklets["embedding"][rows], offset_scale * offsets)
        # The best single tracklet finds a matching viewpoint; the person's mean is more robust to false matches.
        norm = np.linalg.norm(compute_contributions(features, weights).sum(0))
        mean_score = compute_contributions(cosines[:, None], weights).sum() / max(norm, 1e-12)
        top_indices, reranked = sft_rerank(cosines, features, sigma=self._config.photo_sigma)
        best_score = (reranked * np.sqrt(compute_reliability(weights[top_indices], self._config))).max()
        score = best_score + self._config.identity_mean_fraction * (mean_score - best_score)
        return score, weights.sum(), self._recordings["threshold"][recording_rows].mean()

    def _find_matches(
        self, scores: np.ndarray, weights: np.ndarray, measured_threshold: float, identity_count: int
    ) -> np.ndarray:
        """Return the indices of the candidates that are more likely the query person than an impostor, best first."""
        config = self._config
        photo_reliability = compute_reliability(np.array(config.photo_weight), config)
        reliabilities = np.sqrt(compute_reliability(weights, config) * photo_reliability)
        threshold = blend_threshold_with_prior(identity_count, measured_threshold, config)
        # The impostors of each candidate are the other candidates.
        impostor_weights = compute_reliability(weights, config) ** 2 * (1 - np.eye(len(scores)))
        ratios = compute_likelihood_ratio(scores, reliabilities, threshold, config)
        limits = compute_likelihood_ratio(config.max_impostor_cosine * reliabilities, reliabilities, threshold, config)
        impostor_likelihoods = compute_impostor_likelihood(
            impostor_weights * ratios, impostor_weights * limits, np.zeros(len(scores), bool), identity_count, config
        )
        log_odds = np.log(ratios / (impostor_likelihoods + config.photo_impostor_count))
        matches = np.flatnonzero(log_odds > config.min_photo_match_log_odds)
        return matches[np.argsort(-scores[matches])]
