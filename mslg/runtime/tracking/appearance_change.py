"""Detection of the row at which a tracklet's boxes move from one person to another."""

import numpy as np

from mslg.rerank import l2_normalize
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.tracklet import QUALITY, TIME, compute_row_weights


def find_appearance_change(
    rows: np.ndarray, embeddings: np.ndarray, config: TrackingConfig, is_monochrome: bool = False
) -> int | None:
    """Return the index of the first of a tracklet's `rows` that shows another person, or None if all show one.

    Args:
        rows: Two or more rows, of shape (n, COLUMNS).
        embeddings: The (n, d) L2-normalized embedding of each row.
        config: Supplies the largest cosine between the two parts, and the least weight of each.
        is_monochrome: Whether the camera is in night mode, in which different people are more similar.
    """
    weights = rows[:, QUALITY] * compute_row_weights(rows[:, TIME])
    cumulative_sums, cumulative_weights = np.cumsum(weights[:, None] * embeddings, 0), np.cumsum(weights)
    sums_before, sums_after = cumulative_sums[:-1], cumulative_sums[-1] - cumulative_sums[:-1]
    # The sum of the two norms is largest where each part is most consistent in itself.
    index = int((np.linalg.norm(sums_before, axis=1) + np.linalg.norm(sums_after, axis=1)).argmax())
    weight_before, weight_after = cumulative_weights[index], cumulative_weights[-1] - cumulative_weights[index]
    if weight_before < config.min_weight_before_split or weight_after < config.min_weight_after_split:
        return None
    cosine = l2_normalize(sums_before[index]) @ l2_normalize(sums_after[index])
    max_cosine = config.max_monochrome_split_cosine if is_monochrome else config.max_split_cosine
    return index + 1 if cosine < max_cosine else None
