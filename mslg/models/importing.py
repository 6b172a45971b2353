"""Import of torchreid's and fast-reid's ResNet checkpoints. They are loaded with `weights_only`, so no code runs."""

import logging
import re
import shlex
import zipfile
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from pydantic import BaseModel, PositiveInt, ValidationError
from torch import Tensor

from mslg.errors import MslgError, format_validation_error
from mslg.filesystem import get_cache_directory, write_to_cache
from mslg.images import IMAGENET
from mslg.models.backbones import create_timm_model, split_resnet
from mslg.models.checkpoint import serialise_tensors
from mslg.models.config import HeadLayer, ModelConfig
from mslg.models.mhn import MixedOrderNetwork
from mslg.models.resnet import STAGE_COUNT, modify_resnet
from mslg.tables import read_text

log = logging.getLogger(__name__)
Weights = dict[str, Tensor]

# Keyed by the blocks in each stage, the first block's 3 x 3 kernel (outputs, inputs), and whether it is a bottleneck.
_ARCHITECTURES: dict[tuple[tuple[int, ...], tuple[int, int], bool], str] = {
    ((2, 2, 2, 2), (64, 64), False): "resnet18",
    ((3, 4, 6, 3), (64, 64), False): "resnet34",
    ((3, 4, 6, 3), (64, 64), True): "resnet50",
    ((3, 4, 23, 3), (64, 64), True): "resnet101",
    ((3, 8, 36, 3), (64, 64), True): "resnet152",
    ((3, 4, 6, 3), (128, 4), True): "resnext50_32x4d",
    ((3, 4, 23, 3), (256, 8), True): "resnext101_32x8d",
}
_GEM_POWER_BY_POOLING = {
    **dict.fromkeys(("GlobalAvgPool", "FastGlobalAvgPool", "avgpool", "fastavgpool"), 1.0),
    **dict.fromkeys(("GeneralizedMeanPooling", "GeneralizedMeanPoolingP", "gempool", "gempoolP"), 3.0),
}
_ONNX_REMEDY = (
    "mslg imports the ResNet embedders of torchreid and fast-reid. For another model, write an ONNX file with its own "
    "project's exporter, and run: mslg export MODEL.onnx --out DIRECTORY"
)
_RESAVE_PROGRAM = (
    "import sys, torch; c = torch.load(sys.argv[1], 'cpu', weights_only=False, encoding='latin1'); "
    "torch.save(c.get('state_dict', c.get('model', c)), sys.argv[2])"
)


class _FastReidSettings(BaseModel):
    """What inference needs of a fast-reid configuration, since its checkpoints do not record it."""

    SIZE_TEST: tuple[PositiveInt, PositiveInt]
    LAST_STRIDE: int = 1
    POOL_LAYER: str
    PIXEL_MEAN: list[float] = [255 * value for value in IMAGENET[0]]
    PIXEL_STD: list[float] = [255 * value for value in IMAGENET[1]]


def import_checkpoint(path: Path) -> Path:
    """Convert a torchreid or fast-reid checkpoint, and return the path of the mslg checkpoint in the cache."""
    content, weights_hash = _convert_checkpoint(path, *(file.stat().st_mtime_ns for file in _list_input_files(path)))
    converted_path = get_cache_directory() / "imported" / f"{weights_hash[:32]}.safetensors"
    if not converted_path.exists():
        write_to_cache(converted_path, content)
    return converted_path


def import_network(path: Path) -> MixedOrderNetwork:
    """Return the network that reproduces the checkpoint's embeddings, L2-normalised, in eval mode."""
    weights = _read_weights(path)
    try:
        is_fast_reid = any(key.startswith("backbone.") for key in weights)
        config, resnet_weights, head_weights = (_convert_fast_reid if is_fast_reid else _convert_torchreid)(
            path, weights
        )
        resnet = create_timm_model(config.backbone, pretrained=False)
        modify_resnet(resnet, config)
        resnet.load_state_dict(resnet_weights)
        network = MixedOrderNetwork(config, split_resnet(resnet))
        network.heads[0].load_state_dict(head_weights)
    except (KeyError, RuntimeError, ValidationError) as error:
        cause = re.sub(r"\s+", " ", str(error).removeprefix("Error(s) in loading state_dict for "))[:160]
        raise MslgError(f"{path}: its layers are not those of a supported ResNet ({cause}). {_ONNX_REMEDY}") from error
    height, width = config.input_size
    log.info(
        f"{path}: imported {'fast-reid' if is_fast_reid else 'torchreid'}'s {config.backbone} with input "
        f"{height}x{width}, last stride {config.last_stride} and "
        f"{'average pooling' if config.gem_power == 1 else f'GeM pooling (power {config.gem_power:.2f})'}."
    )
    return network.eval()


@lru_cache(maxsize=1)  # a command locates its model several times
def _convert_checkpoint(path: Path, *modification_times: int) -> tuple[bytes, str]:
    with torch.random.fork_rng(devices=[]):  # a seeded run must not depend on whether this result was cached
        network = import_network(path)
    return serialise_tensors(network.state_dict(), network.config)


def _list_input_files(path: Path) -> list[Path]:
    """Return `path`, then the fast-reid configurations beside it, in decreasing priority."""
    candidates = path.with_suffix(".yaml"), path.with_suffix(".yml"), path.with_name("config.yaml")
    return [path, *filter(Path.is_file, candidates)]


def _read_weights(path: Path) -> Weights:
    # Both projects store their validation score as a NumPy scalar, whose pickled name depends on NumPy's version.
    make_scalar = np.float32(0).__reduce__()[0]
    numpy_globals: list[Any] = [(make_scalar, f"numpy.{module}.multiarray.scalar") for module in ("core", "_core")]
    numpy_globals += [np.dtype, np.dtypes.Float32DType, np.dtypes.Float64DType, np.dtypes.Int64DType]
    try:
        with torch.serialization.safe_globals(numpy_globals):
            stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler raises many types for a damaged file
        cause = "holds Python objects" if zipfile.is_zipfile(path) else "has the format of PyTorch before 1.6"
        command = f'python -c "{_RESAVE_PROGRAM}" {shlex.quote(str(path))} weights.pth'
        raise MslgError(
            f"{path}: is damaged, or {cause}, so it cannot be loaded without the risk of running code. "
            f"If you trust it, save its weights alone, and give weights.pth:\n  {command}\n{_ONNX_REMEDY}"
        ) from error
    if isinstance(stored, dict):
        stored = stored.get("state_dict", stored.get("model", stored))
    if not isinstance(stored, dict) or not all(isinstance(value, Tensor) for value in stored.values()):
        raise MslgError(f"{path}: has no state dict, at its top level or as `state_dict` or `model`. {_ONNX_REMEDY}")
    return {str(key).removeprefix("module."): value for key, value in stored.items()}


def _pop_prefix(weights: Weights, prefix: str) -> Weights:
    """Remove the tensors whose keys start with `prefix`, and return them without it."""
    return {key.removeprefix(prefix): weights.pop(key) for key in list(weights) if key.startswith(prefix)}


def _describe_resnet(path: Path, weights: Weights) -> dict[str, Any]:
    """Return the `ModelConfig` fields that a ResNet's state dict determines."""

    def count_children(name: str) -> tuple[int, ...]:
        prefixes = [f"{name}{number}." for number in range(1, STAGE_COUNT + 1)]
        return tuple(len({key.split(".")[1] for key in weights if key.startswith(prefix)}) for prefix in prefixes)

    blocks, is_bottleneck = count_children("layer"), "layer1.0.conv3.weight" in weights
    kernel = weights.get("layer1.0.conv2.weight", torch.empty(0, 0))
    if not (architecture := _ARCHITECTURES.get((blocks, (kernel.shape[0], kernel.shape[1]), is_bottleneck))):
        raise MslgError(f"{path}: its backbone is not a supported ResNet. {_ONNX_REMEDY}")
    return {
        "backbone": architecture,
        "blocks": blocks,
        "orders": (),
        "ibn": "layer1.0.bn1.IN.weight" in weights,
        "non_local": count_children("NL_"),
        "embedding_size": 2048 if is_bottleneck else 512,
    }


def _convert_torchreid(path: Path, weights: Weights) -> tuple[ModelConfig, Weights, Weights]:
    """Return the configuration, the ResNet's state dict and the head's state dict."""
    fields = _describe_resnet(path, weights) | {"input_size": (256, 128), "head": ()}
    if "fc.weight" in weights:
        raise MslgError(
            f"{path}: an image classifier, not an embedder. To train from ImageNet weights, omit it and give "
            f"--set model.backbone={fields['backbone']}."
        )
    _pop_prefix(weights, "classifier.")
    if head := _pop_prefix(weights, "fc."):
        head["1.running_mean"] = head["1.running_mean"] - head.pop("0.bias")  # mslg's linear layer has no bias
        fields |= {"head": ("linear", "bn", "relu"), "embedding_size": len(head["0.weight"])}
    # resnet50_fc512 is torchreid's only ResNet with a last stride of 1.
    return ModelConfig(**fields, last_stride=1 if head and not fields["ibn"] else 2), weights, head


def _convert_fast_reid(path: Path, weights: Weights) -> tuple[ModelConfig, Weights, Weights]:
    """Return the configuration, the ResNet's state dict and the head's state dict."""
    resnet = _pop_prefix(weights, "backbone.")
    fields = _describe_resnet(path, resnet)
    # Releases that named the layer `bnneck` also padded the stem's pooling, as torchvision does.
    old_neck = {f"0.{key}": value for key, value in _pop_prefix(weights, "heads.bnneck.").items()}
    head = old_neck or _pop_prefix(weights, "heads.bottleneck.")
    layers: list[HeadLayer] = []
    if "0.weight" in head and head["0.weight"].ndim == 4:
        head["0.weight"] = head["0.weight"].flatten(1)
        layers.append("linear")
        fields["embedding_size"] = len(head["0.weight"])
    if f"{len(layers)}.running_mean" in head:
        layers.append("bn")
    learned_power = weights.pop("heads.pool_layer.p", None)
    settings = _load_fast_reid_settings(path, any(fields["non_local"]), learned_power is not None)
    statistics = [
        weights.pop(key).flatten().tolist() if key in weights else configured
        for key, configured in (("pixel_mean", settings.PIXEL_MEAN), ("pixel_std", settings.PIXEL_STD))
    ]
    if [len(values) for values in statistics] != [3, 3] or not np.allclose(
        statistics, np.multiply(IMAGENET, 255), 1e-3
    ):
        raise MslgError(f"{path}: its PIXEL_MEAN and PIXEL_STD are not ImageNet's: {statistics}. {_ONNX_REMEDY}")
    if settings.POOL_LAYER not in _GEM_POWER_BY_POOLING:
        raise MslgError(f"{path}: POOL_LAYER {settings.POOL_LAYER} is neither average nor GeM pooling. {_ONNX_REMEDY}")
    if unknown_keys := [key for key in weights if not key.startswith(("heads.weight", "heads.classifier."))]:
        raise KeyError(f"unexpected key {unknown_keys[0]}")
    fields |= {
        "input_size": settings.SIZE_TEST,
        "last_stride": settings.LAST_STRIDE,
        "gem_power": _GEM_POWER_BY_POOLING[settings.POOL_LAYER] if learned_power is None else learned_power.item(),
    }
    return ModelConfig(**fields, head=tuple(layers), ceil_pool=not old_neck), resnet, head


def _load_fast_reid_settings(path: Path, has_non_local: bool, has_learned_pooling: bool) -> _FastReidSettings:
    """Read the configuration beside `path`. What it lacks comes from the published recipe that the layers indicate."""
    recipe = (
        "AGW" if "agw" in path.name.lower() else "SBS" if has_learned_pooling else "AGW" if has_non_local else "BoT"
    )
    values: dict[str, Any] = {
        "SIZE_TEST": (384, 128) if recipe == "SBS" else (256, 128),
        "POOL_LAYER": "GlobalAvgPool" if recipe == "BoT" else "GeneralizedMeanPooling",
    }
    if not (files := _list_input_files(path)[1:]):
        log.warning(
            f"{path} has no config.yaml beside it, so the input size, last stride and pooling of fast-reid's {recipe} "
            "recipe are assumed. If it was trained otherwise, copy its run's config.yaml there."
        )
        return _FastReidSettings(**values)
    log.info(f"{path}: reading its settings from {files[0]}.")
    try:
        document = yaml.load(read_text(files[0]), yaml.BaseLoader)  # this loader builds only strings, lists and dicts
        model = document.get("MODEL", {})
        for section in (document.get("INPUT", {}), model, model.get("BACKBONE", {}), model.get("HEADS", {})):
            values |= section
        return _FastReidSettings(**values)
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else error
        raise MslgError(f"{files[0]}: not a fast-reid configuration ({cause}). Correct or remove it.") from error
