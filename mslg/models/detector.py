"""The person detector: MobileNetV4 (Qin et al., 2024), a top-down neck, and anchor-free heads (FCOS, Tian et al.)."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, conv2d, interpolate

from mslg.images import IMAGENET
from mslg.models.backbones import create_timm_model
from mslg.models.config import DetectorConfig
from mslg.runtime.detection.cells import STRIDES

_INITIAL_SCORE = 0.01
_INITIAL_DISTANCES = (1.0, 2.5, 1.0, 2.5)  # in strides; the proportions of a standing person
_MAX_LOG_DISTANCE = 5.0


class PersonDetector(nn.Module):
    """Maps uint8 RGB (batch, height, width, 3) to predictions (batch, cells, 5).

    The height and width must be multiples of 32. Each prediction holds the distances, in strides, from the cell's
    centre to the left, top, right and bottom of a person's box, and then a score.
    """

    def __init__(self, config: DetectorConfig, pretrained: bool = False) -> None:
        super().__init__()
        self.config = config
        timm_model = create_timm_model(config.backbone, pretrained)
        _fold_input_normalisation(timm_model.conv_stem, timm_model.bn1)
        _optimise_depthwise_layers(timm_model.blocks)
        # The last stage is one wide convolution for the classifier.
        first_stage, *stages, _ = timm_model.blocks
        self.stem = nn.Sequential(OrderedDict(conv=timm_model.conv_stem, norm=timm_model.bn1, stage=first_stage))
        self.stages = nn.ModuleList(stages)
        self.laterals = nn.ModuleList(
            _make_conv_block(_get_output_channels(stage), config.neck_width, 1) for stage in stages
        )
        self.mixers = nn.ModuleList(_make_conv_block(config.neck_width, config.neck_width, 3) for _ in STRIDES)
        self.heads = nn.ModuleList(_make_conv_block(config.neck_width, config.head_width, 3) for _ in STRIDES)
        self.predictors = nn.ModuleList(_make_predictor(config.head_width) for _ in STRIDES)

    def train(self, mode: bool = True) -> "PersonDetector":
        super().train(mode)
        if not next(self.stem.parameters()).requires_grad:
            self.stem.eval()  # a frozen stem keeps its statistics too
        return self

    def predict(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return distances (batch, cells, 4) and score logits (batch, cells)."""
        # TensorRT accepts a uint8 input only if its first operation is a cast.
        features = self.stem(images.float().permute(0, 3, 1, 2).to(next(self.stem.parameters()).dtype))
        pyramid = []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            features = stage(features)
            pyramid.append(lateral(features))
        levels: list[Tensor] = []
        for level in reversed(range(len(STRIDES))):
            features = pyramid[level] + interpolate(features, scale_factor=2.0) if levels else pyramid[level]
            features = self.mixers[level](features)
            hidden = self.heads[level](features).float()
            with torch.autocast(images.device.type, enabled=False):
                levels.insert(0, self.predictors[level](hidden).permute(0, 2, 3, 1).flatten(1, 2))
        predictions = torch.cat(levels, 1)
        return predictions[..., :4].clamp(max=_MAX_LOG_DISTANCE).exp(), predictions[..., 4]

    def forward(self, images: Tensor) -> Tensor:
        distances, logits = self.predict(images)
        return torch.cat([distances, logits.sigmoid()[..., None]], 2)

    def get_foldable_modules(self) -> list[nn.Module]:
        return [self]

    def get_half_precision_modules(self) -> list[nn.Module]:
        """Return all modules except the predictors, where FP16 rounding would shift the boxes."""
        return [self.stem, self.stages, self.laterals, self.mixers, self.heads]


class _StridedDepthwise(nn.Conv2d):
    """Convolves at stride 1 and then subsamples, when training on a CPU.

    On a CPU, the gradient of a strided depthwise convolution takes ten times as long as that of an unstrided one.
    """

    def forward(self, features: Tensor) -> Tensor:
        if not (self.training and features.is_cpu):
            return super().forward(features)
        return avg_pool2d(conv2d(features, self.weight, self.bias, 1, self.padding, groups=self.groups), 1, self.stride)


def _optimise_depthwise_layers(backbone: nn.Module) -> None:
    for layer in backbone.modules():
        if isinstance(layer, nn.Conv2d) and layer.groups > 1:
            if layer.stride != (1, 1):
                layer.__class__ = _StridedDepthwise
            # CPUs have a fast gradient for 3 x 3 kernels only, so the few larger kernels are frozen.
            layer.requires_grad_(layer.kernel_size == (3, 3))


@torch.no_grad()
def _fold_input_normalisation(convolution: nn.Conv2d, norm: nn.BatchNorm2d) -> None:
    """Fold ImageNet's normalisation into the first layer, so that an INT8 graph starts at the pixels."""
    mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in IMAGENET)
    assert norm.running_mean is not None
    convolution.weight /= std
    norm.running_mean += (convolution.weight * mean).sum((1, 2, 3))


def _get_output_channels(stage: nn.Module) -> int:
    return [layer for layer in stage.modules() if isinstance(layer, nn.Conv2d)][-1].out_channels


def _make_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


def _make_predictor(in_channels: int) -> nn.Conv2d:
    layer = nn.Conv2d(in_channels, 5, 1)
    nn.init.normal_(layer.weight, std=0.01)
    initial_bias = [*map(math.log, _INITIAL_DISTANCES), math.log(_INITIAL_SCORE / (1 - _INITIAL_SCORE))]
    layer.bias = nn.Parameter(torch.tensor(initial_bias))
    return layer
