"""The interface between the training loop and the network that it trains."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor, nn

from mslg.models.checkpoint import AnyNetwork

Infer = Callable[[np.ndarray], np.ndarray]


class Layers(NamedTuple):
    """The groups of layers that the optimisers treat differently."""

    stem: nn.Module
    backbone: Sequence[nn.Module]
    hidden: Sequence[nn.Module]  # layers whose weight scale is cancelled by normalisation, as Muon requires
    adversary: nn.Module | None = None


class Task(Protocol):
    """A network with its objective, training data and validation metric."""

    layers: Layers
    batches_per_epoch: float
    fingerprint: str  # a hash of the training data, which prevents resuming on different data
    data_summary: str  # the sizes of the training and held-out data
    has_validation_set: bool
    score_name: str
    max_loader_processes: int

    @property
    def network(self) -> AnyNetwork: ...

    @property
    def objective(self) -> nn.Module:
        """The module that maps a batch to named loss terms, whose sum is the loss."""

    def load_batch(self, index: int) -> Sequence[Tensor]:
        """Return host tensors that depend only on the seed and `index`. It may run in a loader process."""

    def augment_batch(self, index: int, batch: Sequence[Tensor]) -> Sequence[Tensor | None]:
        """Return the objective's arguments, from the result of `load_batch` on the training device."""

    def compute_validation_score(self, infer: Infer) -> float: ...
