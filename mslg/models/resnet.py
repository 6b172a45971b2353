"""timm's ResNets, with the modifications that are common in re-identification."""

from typing import Any

import torch
from timm.layers import BlurPool2d
from torch import Tensor, nn

from mslg.errors import MslgError
from mslg.models.config import ModelConfig

STEM_LAYERS = ("conv1", "bn1", "act1", "maxpool")
STAGE_COUNT = 4


class InstanceBatchNorm(nn.Module):
    """IBN-a (Pan et al., ECCV 2018): instance normalisation of half the channels, and BatchNorm of the rest."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.IN = nn.InstanceNorm2d(channels // 2, affine=True)
        self.BN = nn.BatchNorm2d(channels - channels // 2)

    def forward(self, features: Tensor) -> Tensor:
        first, second = features.split([self.IN.num_features, self.BN.num_features], 1)
        return torch.cat([self.IN(first), self.BN(second)], 1)


class NonLocalBlock(nn.Module):
    """A dot-product non-local block (Wang et al., CVPR 2018) with one inner channel, which is fast-reid's width."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(channels, 1, 1) for _ in range(3))
        norm = nn.BatchNorm2d(channels)
        nn.init.zeros_(norm.weight)  # a new block is the identity
        self.W = nn.Sequential(nn.Conv2d(1, channels, 1), norm)

    def forward(self, features: Tensor) -> Tensor:
        # With one channel, the product of the affinity matrix and g reduces to a mean over positions.
        context = (self.phi(features).float() * self.g(features).float()).mean((2, 3), keepdim=True)
        return features + self.W(self.theta(features) * context.to(features.dtype))


def modify_resnet(resnet: Any, config: ModelConfig) -> None:
    """Apply `config` to a timm ResNet in place. Its state dict then has the keys that fast-reid and torchreid use."""
    resnet.reset_classifier(0)
    stages = [resnet.get_submodule(f"layer{number}") for number in range(1, STAGE_COUNT + 1)]
    block_counts = config.blocks or tuple(map(len, stages))
    if any(block_count > len(stage) for block_count, stage in zip(block_counts, stages, strict=False)):
        raise MslgError(
            f"model.blocks = {list(block_counts)} asks for more blocks than {config.backbone} has: "
            f"{list(map(len, stages))}. Lower it, or omit it to keep them all."
        )
    for stage, block_count in zip(stages, (*block_counts, 0), strict=False):
        del stage[block_count:]
    if config.last_stride == 1:
        _remove_stride(stages[len(block_counts) - 1][0])
    if config.ceil_pool:
        resnet.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
    if config.ibn:
        for block in (block for stage in stages[:-1] for block in stage):
            block.bn1 = InstanceBatchNorm(block.conv1.out_channels)
    for number, (stage, count) in enumerate(zip(stages, config.non_local, strict=True), 1):
        if count > len(stage):
            raise MslgError(f"model.non_local = {list(config.non_local)}: stage {number} has {len(stage)} blocks.")
        channels = resnet.feature_info[number]["num_chs"]
        resnet.add_module(f"NL_{number}", nn.ModuleList(NonLocalBlock(channels) for _ in range(count)))


def list_stage_layers(resnet: Any, number: int) -> list[nn.Module]:
    """Return the layers of a modified ResNet's stage `number`, from 1. Non-local blocks follow its last blocks."""
    blocks, non_local_blocks = list(resnet.get_submodule(f"layer{number}")), resnet.get_submodule(f"NL_{number}")
    plain_count = len(blocks) - len(non_local_blocks)
    pairs = zip(blocks[plain_count:], non_local_blocks, strict=True)
    return blocks[:plain_count] + [layer for pair in pairs for layer in pair]


def _remove_stride(block: nn.Module) -> None:
    for layer in block.modules():
        if isinstance(layer, nn.Conv2d):
            layer.stride = (1, 1)
        elif isinstance(layer, nn.AvgPool2d):
            layer.kernel_size = layer.stride = 1
        elif isinstance(layer, BlurPool2d):
            layer.stride = 1
