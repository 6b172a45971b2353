"""k-reciprocal re-ranking (Zhong et al., CVPR 2017), on sparse matrices."""

from collections.abc import Iterator

import numpy as np
from scipy import sparse

from mslg.rerank import find_top_indices


def compute_k_reciprocal_scores(
    query: np.ndarray, gallery: np.ndarray, k1: int = 20, k2: int = 6, original_weight: float = 0.3
) -> Iterator[np.ndarray]:
    """Yield each query's negated re-ranked distances to all gallery rows.

    Args:
        query: L2-normalised embeddings (queries, size).
        gallery: L2-normalised embeddings (n, size).
        k1: The neighbour count of the reciprocal sets.
        k2: The neighbour count of local query expansion.
        original_weight: The weight of the original distance, against the Jaccard distance. It is the paper's lambda.
    """
    rows = np.concatenate([query, gallery])
    nearest, max_distances = [], []
    for start in range(0, len(rows), 256):
        block = rows[start : start + 256] @ rows.T
        nearest += [find_top_indices(scores, k1 + 1) for scores in block]
        max_distances += np.maximum(1 - block.min(1), 1e-6).tolist()
    neighbours, scale = np.array(nearest), np.array(max_distances)

    def build_adjacency(count: int) -> sparse.csr_array:
        columns = neighbours[:, :count]
        starts = np.arange(len(rows) + 1) * columns.shape[1]
        return sparse.csr_array((np.ones(columns.size), columns.flatten(), starts), shape=(len(rows), len(rows)))

    reciprocal, half_reciprocal = (
        adjacency.multiply(adjacency.T).tocsr()
        for adjacency in (build_adjacency(k1 + 1), build_adjacency(round(k1 / 2) + 1))
    )
    # A neighbour's k1/2-reciprocal set is added if more than two thirds of it is in the k1-reciprocal set.
    expansion = (reciprocal @ half_reciprocal).multiply(reciprocal).tocsr()
    expansion.data = (expansion.data > 2 / 3 * half_reciprocal.sum(1)[expansion.indices]).astype(float)
    expansion.eliminate_zeros()
    weights = (reciprocal + expansion @ half_reciprocal).tocsr()
    for row in range(len(rows)):
        span = slice(weights.indptr[row], weights.indptr[row + 1])
        affinities = np.exp((rows[weights.indices[span]] @ rows[row] - 1) / scale[row])
        weights.data[span] = affinities / affinities.sum()
    weights = (build_adjacency(k2) @ weights / min(k2, len(rows))).tocsr()
    inverted_index = weights[len(query) :].T.tocsr()
    for row in range(len(query)):
        span = slice(weights.indptr[row], weights.indptr[row + 1])
        gallery_weights = inverted_index[weights.indices[span]]
        minima = np.minimum(gallery_weights.data, np.repeat(weights.data[span], np.diff(gallery_weights.indptr)))
        intersection = np.bincount(gallery_weights.indices, minima, len(gallery))
        jaccard = 1 - intersection / (2 - intersection)
        yield -((1 - original_weight) * jaccard + original_weight * (1 - gallery @ query[row]) / scale[row])
