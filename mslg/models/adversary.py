"""The order adversary (Chen, Deng and Hu, ICCV 2019), which keeps branches from collapsing onto one order."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


def reverse_gradient(x: Tensor) -> Tensor:
    """Return the value of `x`, with its gradient negated in the backward pass."""
    return 2 * x.detach() - x


class OrderAdversary(nn.Module):
    """Minimising its loss trains `encoder` to reduce the distance between branches, and the network to increase it."""

    def __init__(self, embedding_size: int, width: int = 128) -> None:
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Linear(embedding_size, width, bias=False),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.BatchNorm1d(width),
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return the mean distance between encoded branches, for embeddings (branches, parts, batch, size)."""
        rows = reverse_gradient(normalize(embeddings, dim=-1)).flatten(0, -2)
        codes = normalize(self.encoder(rows), dim=-1).unflatten(0, embeddings.shape[:-1])
        first, second = torch.triu_indices(len(codes), len(codes), offset=1, device=codes.device)
        return (codes[first] - codes[second]).norm(dim=-1).mean()
