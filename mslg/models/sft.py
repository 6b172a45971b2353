"""The spectral feature transformation (Luo et al., ICCV 2019) at training time."""

from torch import Tensor
from torch.nn.functional import normalize

from mslg.rerank import SIGMA


def compute_transition_matrix(features: Tensor, sigma: float = SIGMA) -> Tensor:
    """Return T = D^-1 W for features (..., n, channels) at temperature `sigma`, with one graph per leading index."""
    directions = normalize(features, dim=-1)
    return (directions @ directions.mT / sigma).softmax(-1)


def spectral_transform(features: Tensor, sigma: float = SIGMA) -> Tensor:
    """Return T @ `features`, which replaces each row by a similarity-weighted mean of all rows."""
    return compute_transition_matrix(features, sigma) @ features
