"""The mixed high-order attention network (Chen, Deng and Hu, ICCV 2019)."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, instance_norm, normalize

from mslg.errors import MslgError
from mslg.images import IMAGENET
from mslg.models.backbones import Backbone, build_backbone
from mslg.models.config import ModelConfig
from mslg.models.hoa import HighOrderAttention


class MixedOrderNetwork(nn.Module):
    """Maps uint8 RGB (batch, height, width, 3) to L2-normalised embeddings (batch, descriptor_size).

    Training calls `pool`, `embed` and `concatenate_embeddings` separately.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: ModelConfig, backbone: Backbone | None = None, pretrained: bool = False) -> None:
        super().__init__()
        backbone = backbone or build_backbone(config, pretrained)
        self.config = config.model_copy(update={"blocks": backbone.block_counts})
        self.front, front_channels, self.back, channels, normalisation, self._is_backbone_foldable, _ = backbone
        self.attention = nn.ModuleList(HighOrderAttention(front_channels, r, config.gate) for r in config.orders)
        self.neck = nn.Sequential()
        if width := config.neck_width:
            self.neck = nn.Sequential(nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU())
            channels = width
        channels *= config.stripes // config.parts
        self.heads = nn.ModuleList(_make_head(channels, config) for _ in range(config.parts))
        # A backbone's own statistics are saved with its weights, so that a later timm release cannot change them.
        for name, values in zip(("mean", "deviation"), normalisation or IMAGENET, strict=True):
            self.register_buffer(name, 255 * torch.tensor(values).float().view(3, 1, 1), persistent=bool(normalisation))

    def standardise(self, images: Tensor) -> Tensor:
        """Return normalised NCHW pixels, in the backbone's dtype, for an NHWC batch with values from 0 to 255."""
        # TensorRT accepts a uint8 input only if its first operation is a cast.
        pixels = images.float().permute(0, 3, 1, 2)
        if self.config.input_norm == "instance":
            # Cancels a camera's exposure and white balance. The large eps avoids amplifying noise in uniform crops.
            pixels = instance_norm(pixels, eps=4.0).contiguous(memory_format=torch.channels_last)
        else:
            pixels = (pixels - self.mean) / self.deviation
        return pixels.to(next(self.front.parameters()).dtype)

    def pool(self, images: Tensor) -> Tensor:
        """Return pooled features (branches, parts, batch, channels)."""
        shared = self.front(self.standardise(images))
        # All branches pass through the shared layers as one batch, so that BatchNorm statistics are joint.
        branches = torch.cat([attend(shared) for attend in self.attention]) if self.attention else shared
        stripes = self._pool_stripes(self.neck(self.back(branches)).float())
        channels = stripes.shape[1] * self.config.stripes // self.config.parts
        return stripes.transpose(1, 2).reshape(self.config.branches, -1, self.config.parts, channels).transpose(1, 2)

    def _pool_stripes(self, features: Tensor) -> Tensor:
        """Return each stripe's generalised mean (GeM; Radenovic et al., 2018), as (rows, channels, stripes, 1)."""
        power, size = self.config.gem_power, (self.config.stripes, 1)
        if power == 1:
            return adaptive_avg_pool2d(features, size)
        return adaptive_avg_pool2d(features.clamp_min(1e-6) ** power, size) ** (1 / power)

    def embed(self, pooled: Tensor) -> Tensor:
        """Return embeddings (branches, parts, batch, size) for the result of `pool`."""
        parts = [head(pooled[:, part].flatten(0, 1)) for part, head in enumerate(self.heads)]
        return torch.stack([part.view(self.config.branches, -1, self.config.embedding_size) for part in parts], 1)

    def concatenate_embeddings(self, embeddings: Tensor) -> Tensor:
        """Return L2-normalised rows (batch, descriptor_size) in which every branch and part has equal weight."""
        blocks = normalize(embeddings, dim=-1).permute(2, 0, 1, 3)
        return blocks.reshape(-1, self.config.descriptor_size) / math.sqrt(self.config.branches * self.config.parts)

    def forward(self, images: Tensor) -> Tensor:
        embeddings = self.embed(self.pool(images))
        if self.config.mirror:
            embeddings = embeddings + self.embed(self.pool(images.float().flip(2)))
        return self.concatenate_embeddings(embeddings)

    def get_half_precision_modules(self) -> list[nn.Module]:
        """Return the modules that tolerate FP16: all except the high-order products, which overflow, and the heads."""
        return [self.front, self.back, self.neck, *(attention.get_submodule("project") for attention in self.attention)]

    def get_foldable_modules(self) -> list[nn.Module]:
        """Return the modules in which a BatchNorm that is declared after a layer can be folded into it."""
        return [self] if self._is_backbone_foldable else [self.neck, self.heads]

    def compute_attention_maps(self, images: Tensor) -> Tensor:
        """Return the fraction of each position's activation that each order passes: (batch, orders, height, width)."""
        shared = self.front(self.standardise(images))
        magnitudes = shared.abs().sum(1).clamp_min(1e-6)
        return torch.stack([attend(shared).abs().sum(1) / magnitudes for attend in self.attention], 1)


def _make_head(channels: int, config: ModelConfig) -> nn.Sequential:
    head = nn.Sequential()
    for name in config.head:
        if name == "linear":
            linear = nn.Linear(channels, config.embedding_size, bias=False)
            nn.init.kaiming_normal_(linear.weight, mode="fan_out")
            head.append(linear)
            channels = config.embedding_size
        else:
            head.append(nn.BatchNorm1d(channels) if name == "bn" else nn.ReLU())
    if channels != config.embedding_size:
        raise MslgError(f"model.head = {list(config.head)} has no linear layer. Set model.embedding_size={channels}.")
    return head
