"""Backbones from timm, split in two at the point where attention is applied."""

from collections import OrderedDict
from typing import Any, NamedTuple

import timm
import torch
from timm.models import FeatureListNet, PretrainedCfg
from timm.models.efficientnet import EfficientNetFeatures
from timm.models.mobilenetv3 import MobileNetV3Features
from torch import Tensor, nn

from mslg.errors import MslgError
from mslg.models.config import ModelConfig
from mslg.models.resnet import STAGE_COUNT, STEM_LAYERS, list_stage_layers, modify_resnet

_ATTENTION_STRIDE = 8  # of a ResNet's second stage, where MHN applies its attention
_RESNET_SETTINGS = ("blocks", "ibn", "non_local", "ceil_pool")


class Backbone(NamedTuple):
    """Two modules: `front` maps NCHW images to a feature map, and `back` maps that to a deeper feature map.

    `normalisation` is the mean and standard deviation of its input, for pixels from 0 to 1; None means ImageNet's.
    `is_foldable` promises that a BatchNorm declared straight after a convolution is that convolution's only consumer.
    `block_counts` is the number of blocks in each stage of a ResNet.
    """

    front: nn.Module
    front_channels: int
    back: nn.Module
    back_channels: int
    normalisation: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    is_foldable: bool = False
    block_counts: tuple[int, ...] | None = None


class _Permute(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, features: Tensor) -> Tensor:
        return features.permute(self.axes)


class _LastFeatureMap(nn.Module):
    def __init__(self, extractor: nn.Module) -> None:
        super().__init__()
        self.extractor = extractor

    def forward(self, pixels: Tensor) -> Tensor:
        return self.extractor(pixels)[-1]


def _get_pretrained_config(name: str) -> Any:
    """Return timm's description of the weights `name`, or raise an MslgError if it has none."""
    if not timm.is_model(name):
        similar_names = ", ".join(timm.list_models(f"{name[:5]}*")[:8]) or "resnet50, convnext_tiny"
        raise MslgError(f"model.backbone = {name!r} is not a timm model. Choose one such as {similar_names}.")
    try:
        return timm.get_pretrained_cfg(name) or PretrainedCfg()
    except RuntimeError as error:
        tagged_names = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*"))
        raise MslgError(
            f"model.backbone = {name!r} has an unknown tag. Omit it, or choose from: {tagged_names}."
        ) from error


def create_timm_model(name: str, pretrained: bool, **options: Any) -> Any:
    _get_pretrained_config(name)
    try:
        return timm.create_model(name, pretrained=pretrained, **options)
    except (OSError, RuntimeError) as error:
        if not pretrained:
            raise MslgError(f"timm cannot build model.backbone = {name!r}: {error}") from error
        raise MslgError(
            f"Cannot load the pretrained weights of {name} from huggingface.co: {error} "
            "Check the connection, or give --init random."
        ) from error


def build_backbone(config: ModelConfig, pretrained: bool) -> Backbone:
    """Return the timm model `config.backbone`, split at stride 8 if it is a sequence of stages, or else at its end."""
    if timm.models.is_model_in_modules(config.backbone, ["resnet"]):
        resnet = create_timm_model(config.backbone, pretrained)
        modify_resnet(resnet, config)
        return split_resnet(resnet)
    for key in _RESNET_SETTINGS:
        if getattr(config, key) != ModelConfig.model_fields[key].default:
            raise MslgError(f"model.{key} applies only to ResNets, and model.backbone is {config.backbone}. Omit it.")
    try:
        backbone = _split_extractor(_create_extractor(config, pretrained))
        _validate_channels(backbone, config.input_size)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        raise MslgError(
            f"{config.backbone} gives no feature map at model.input_size = {list(config.input_size)} ({error}). "
            f"Try its own size, {list(_get_pretrained_config(config.backbone).input_size[1:])}."
        ) from error
    return backbone


def split_resnet(resnet: Any) -> Backbone:
    """Split a ResNet from `modify_resnet` after its second stage."""
    stages = [layers for number in range(1, STAGE_COUNT + 1) if (layers := list_stage_layers(resnet, number))]
    stem = nn.Sequential(*map(resnet.get_submodule, STEM_LAYERS))
    front = nn.Sequential(OrderedDict(stem=stem, blocks=nn.Sequential(*stages[0], *stages[1])))
    back = nn.Sequential(*(layer for stage in stages[2:] for layer in stage))
    channels = [int(level["num_chs"]) for level in resnet.feature_info]
    block_counts = tuple(len(resnet.get_submodule(f"layer{index + 1}")) for index in range(len(stages)))
    return Backbone(front, channels[2], back, channels[len(stages)], is_foldable=True, block_counts=block_counts)


def _create_extractor(config: ModelConfig, pretrained: bool) -> Any:
    """Return timm's feature extractor for `config`'s input size and last stride."""
    options: dict[str, Any] = {"features_only": True}
    if _get_pretrained_config(config.backbone).fixed_input_size:
        options["img_size"] = config.input_size
    extractor = create_timm_model(config.backbone, pretrained, **options)
    if config.last_stride == 2 or extractor.feature_info.reduction()[-1] <= 16:
        return extractor
    try:
        return create_timm_model(config.backbone, pretrained, output_stride=16, **options)
    except (AssertionError, TypeError) as error:
        raise MslgError(f"{config.backbone} has a fixed last stride. Set model.last_stride=2.") from error


def _split_extractor(extractor: Any) -> Backbone:
    levels, layers = extractor.feature_info.get_dicts(), _list_sequential_layers(extractor)
    is_nhwc = getattr(extractor, "output_fmt", "NCHW") == "NHWC"
    to_nchw, from_nchw = ([_Permute(0, 3, 1, 2)], [_Permute(0, 2, 3, 1)]) if is_nhwc else ([], [])
    stem, back = [], []
    if layers:
        level = min(reversed(levels[:-1]), key=lambda level: abs(level["reduction"] - _ATTENTION_STRIDE))
        modules = list(layers.values())
        split_index = list(layers).index(level["module"].replace(".", "_")) + 1
        stem, blocks, back = modules[:1], modules[1:split_index], [*from_nchw, *modules[split_index:], *to_nchw]
    else:
        level, blocks = levels[-1], [_LastFeatureMap(extractor)]
    front = nn.Sequential(OrderedDict(stem=nn.Sequential(*stem), blocks=nn.Sequential(*blocks, *to_nchw)))
    normalisation = extractor.pretrained_cfg["mean"], extractor.pretrained_cfg["std"]
    return Backbone(front, level["num_chs"], nn.Sequential(*back), levels[-1]["num_chs"], normalisation)


def _list_sequential_layers(extractor: Any) -> dict[str, nn.Module]:
    """Return the layers that `extractor` applies in turn, by name. It is empty for any other data flow, as in a ViT."""
    if isinstance(extractor, FeatureListNet) and not extractor.concat:
        return dict(extractor.items())
    if isinstance(extractor, EfficientNetFeatures | MobileNetV3Features):
        stem = nn.Sequential(*(layer for layer in extractor.children() if layer is not extractor.blocks))
        return {"stem": stem} | {f"blocks_{index}": stage for index, stage in enumerate(extractor.blocks)}
    return {}


@torch.no_grad()
def _validate_channels(backbone: Backbone, input_size: tuple[int, int]) -> None:
    """Run one image, so that an unsupported `input_size` fails before any data is loaded."""
    network = nn.Sequential(backbone.front, backbone.back).eval()
    shape = network(torch.zeros(1, 3, *input_size)).shape
    network.train()
    if len(shape) != 4 or shape[1] != backbone.back_channels:
        raise ValueError(f"expected {backbone.back_channels} channels, got shape {tuple(shape)}")
