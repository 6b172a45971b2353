"""Preparation of a network for inference, and eager execution."""

import copy
from collections.abc import Callable
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

from mslg.models.checkpoint import AnyNetwork

_MAX_CPU_BATCH_PIXELS = 16 * 128 * 64


def prepare_for_inference(network: AnyNetwork, half: bool = False) -> AnyNetwork:
    """Return a copy with BatchNorm folded. With `half`, the modules that tolerate FP16 are converted to it."""
    network = copy.deepcopy(network).eval()
    for parent in [parent for module in network.get_foldable_modules() for parent in module.modules()]:
        for (name, layer), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(layer, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, name, fuse_conv_bn_eval(layer, norm))
            elif isinstance(layer, nn.Linear) and type(norm) is nn.BatchNorm1d:
                setattr(parent, name, fuse_linear_bn_eval(layer, norm))
            else:
                continue
            setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))  # timm's norm includes the activation
    if half:
        for module in network.get_half_precision_modules():
            module.to(torch.float16)
    return network.requires_grad_(False)


@torch.no_grad()
def run_eagerly(
    network: AnyNetwork, crops: np.ndarray, update_progress: Callable[[int], None] = lambda completed_count: None
) -> np.ndarray:
    """Return the unmodified network's outputs, which are the reference for every exported artifact.

    `crops` is uint8 RGB (n, height, width, 3). `update_progress` is called with the end index of each batch.
    """
    device = next(network.parameters()).device
    # On a CPU, a large batch's activations do not fit in the cache.
    batch_size = 32 if device.type == "cuda" else min(max(_MAX_CPU_BATCH_PIXELS // crops[0, ..., 0].size, 1), 32)
    outputs = []
    for start in range(0, len(crops), batch_size):
        outputs.append(network(torch.from_numpy(crops[start : start + batch_size]).to(device)).float().cpu())
        update_progress(start + batch_size)
    return torch.cat(outputs).numpy()
