"""High-order attention (Chen, Deng and Hu, "Mixed High-Order Attention Network", ICCV 2019)."""

import operator
from functools import reduce

import torch
from torch import Tensor, nn

from mslg.models.config import Gate


class HighOrderAttention(nn.Module):
    """Gates a (batch, channels, height, width) map by a polynomial of each position's own features."""

    def __init__(self, channels: int, order: int, gate: Gate = "released") -> None:
        super().__init__()
        self.order, self.gate, self.width = order, gate, max(channels // 4, 1)
        # Term r multiplies r projections. All of them are one convolution.
        self.project = nn.Conv2d(channels, self.width * order * (order + 1) // 2, 1, bias=False)
        self.expand = nn.ModuleList(nn.Conv2d(self.width, channels, 1, bias=False) for _ in range(order))

    def compute_terms(self, x: Tensor) -> list[Tensor]:
        """Return the terms z_1 to z_R in at least FP32, since a product of six FP16 values overflows easily."""
        projected = self.project(x)
        factors = projected.to(torch.promote_types(projected.dtype, torch.float32)).split(self.width, dim=1)
        return [reduce(operator.mul, factors[r * (r - 1) // 2 : r * (r + 1) // 2]) for r in range(1, self.order + 1)]

    def forward(self, x: Tensor) -> Tensor:
        terms = self.compute_terms(x)
        with torch.autocast(x.device.type, enabled=False):
            logits = [expand(term.relu()) for expand, term in zip(self.expand, terms, strict=True)]
            if self.gate == "paper":
                attention = reduce(operator.add, logits).sigmoid()
            else:
                attention = reduce(operator.add, map(torch.sigmoid, logits)) / self.order
        return attention.to(x.dtype) * x
