"""The spectral feature transformation (Luo et al., ICCV 2019) at inference time."""

import numpy as np

SIGMA = 0.1
TOP_K = 50


def l2_normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)


def compute_transition_matrix(similarity: np.ndarray, sigma: float = SIGMA) -> np.ndarray:
    """Return the row-stochastic transition matrix of a graph with edge weights exp(similarity / sigma).

    A similarity of minus infinity removes an edge.
    """
    weights = np.exp((similarity - similarity.max(-1, keepdims=True)) / sigma)
    return weights / weights.sum(-1, keepdims=True)


def find_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of the `count` highest `scores`, in descending order of score."""
    count = min(count, len(scores))
    if len(scores) > 64 * count:
        # A subsample's top scores give a lower bound on the threshold, which avoids partitioning the whole array.
        candidates = np.flatnonzero(scores >= np.partition(scores[::16], -count)[-count])
    else:
        candidates = np.arange(len(scores))
    return candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


def sft_rerank(
    scores: np.ndarray, gallery: np.ndarray, top: int = TOP_K, sigma: float = SIGMA
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of a query's `top` gallery matches, and their scores after one random-walk step among them.

    Args:
        scores: The query's similarity to each gallery embedding, shape (n,).
        gallery: L2-normalised embeddings, shape (n, dimensions).
        top: The number of matches to rescore. They stay in the order of their original scores.
        sigma: The softmax temperature. A larger value smooths the scores more.
    """
    top_indices = find_top_indices(scores, top)
    top_embeddings = gallery[top_indices]
    return top_indices, compute_transition_matrix(top_embeddings @ top_embeddings.T, sigma) @ scores[top_indices]
