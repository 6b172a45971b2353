"""CMC, mAP and mINP under the Market-1501 protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mslg.data.dataset import get_view_keys
from mslg.data.layouts import Sample
from mslg.errors import MslgError
from mslg.evaluation.k_reciprocal import compute_k_reciprocal_scores
from mslg.rerank import SIGMA, TOP_K, sft_rerank

Rerank = Literal["none", "sft", "k-reciprocal"]
CMC_LENGTH = 50
_MAX_BLOCK_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Scores:
    """Retrieval metrics in percent, averaged over the queries that have a match. `queries` is their count."""

    cmc: np.ndarray
    mean_ap: float
    trapezoid_ap: float
    mean_inp: float
    queries: int

    def as_dict(self) -> dict[str, float]:
        metrics = {f"rank{rank}": self.cmc[rank - 1] for rank in (1, 5, 10)}
        metrics |= {"mAP": self.mean_ap, "mAP_trapezoid": self.trapezoid_ap, "mINP": self.mean_inp}
        return {name: round(float(value), 2) for name, value in metrics.items()} | {"queries": self.queries}


def compute_similarities(
    query: np.ndarray, gallery: np.ndarray, rerank: Rerank = "none", top: int = TOP_K, sigma: float = SIGMA
) -> Iterator[np.ndarray]:
    """Yield each query's similarity to every gallery row, without holding the whole matrix in memory.

    Args:
        query: L2-normalised embeddings (queries, size).
        gallery: L2-normalised embeddings (n, size).
        rerank: The re-ranking method.
        top: The number of results that SFT reorders.
        sigma: SFT's temperature.
    """
    if rerank == "k-reciprocal":
        yield from compute_k_reciprocal_scores(query, gallery)
        return
    block_size = max(_MAX_BLOCK_ELEMENTS // len(gallery), 1)
    for start in range(0, len(query), block_size):
        for scores in query[start : start + block_size] @ gallery.T:
            if rerank == "sft":
                top_indices, rescored = sft_rerank(scores, gallery, top, sigma)
                scores[top_indices] = rescored + 2  # above every cosine, so only their order changes
            yield scores


def score_rankings(rankings: Iterator[np.ndarray], query: list[Sample], gallery: list[Sample]) -> Scores:
    """Return the metrics for `rankings`, which yields each query's similarities to the gallery.

    Gallery samples of the query's person in the query's view are excluded. Queries without a match are skipped.
    """
    query_views, gallery_views = get_view_keys(query, gallery)
    rows_by_person = _group_rows_by_label([sample.person for sample in gallery])
    first_ranks, metrics = [], []
    for scores, sample, view in zip(rankings, query, query_views, strict=True):
        same_person = rows_by_person.get(sample.person, [])
        if not (matches := [row for row in same_person if gallery_views[row] != view]):
            continue
        positive_scores = np.sort(scores[matches])[::-1]
        # Only negatives that score at least the lowest positive affect a rank. A tie counts against the model.
        is_hard_negative = scores >= positive_scores[-1]
        is_hard_negative[same_person] = False
        negative_scores = np.sort(scores[is_hard_negative])
        hit_counts = np.arange(1, len(positive_scores) + 1)
        ranks = hit_counts + len(negative_scores) - np.searchsorted(negative_scores, positive_scores)
        precision = hit_counts / ranks
        previous_precision = np.where(ranks > 1, (hit_counts - 1) / np.maximum(ranks - 1, 1), 1)
        first_ranks.append(ranks[0])
        metrics.append((precision.mean(), (precision + previous_precision).mean() / 2, precision[-1]))
    if not metrics:
        raise MslgError("No query has a match in the gallery from another camera. Check the person and camera labels.")
    cmc = 100 * (np.array(first_ranks)[:, None] <= np.arange(1, CMC_LENGTH + 1)).mean(0)
    mean_ap, trapezoid_ap, mean_inp = (100 * np.mean(metrics, 0)).tolist()
    return Scores(cmc, mean_ap, trapezoid_ap, mean_inp, len(metrics))


def _group_rows_by_label(labels: Sequence[str]) -> dict[str, list[int]]:
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(labels):
        rows.setdefault(label, []).append(row)
    return rows
