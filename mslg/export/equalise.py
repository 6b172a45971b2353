"""Channel equalisation, which scales down outlier channels that would dominate a tensor's INT8 range."""

from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from mslg.export.rounding import capture_tensors

_SCALE_EQUIVARIANT_OPS = ("Add", "Relu", "Resize")
_PEAK_QUANTILE = 0.8  # of the channels' peaks; higher peaks are scaled down to this quantile


def equalise_channels(model: onnx.ModelProto, images: np.ndarray) -> onnx.ModelProto:
    """Return an equalised copy of `model`, using activations measured on `images`.

    The convolutions that consume a scaled channel apply the inverse factor, so the outputs are unchanged.
    """
    equalised = onnx.ModelProto()
    equalised.CopyFrom(model)
    weights = {tensor.name: tensor for tensor in equalised.graph.initializer}

    def scale_initializer(name: str, factors: np.ndarray, axis: int) -> None:
        values = numpy_helper.to_array(weights[name])
        scaled = np.moveaxis(np.moveaxis(values, axis, -1) * factors, -1, axis)
        weights[name].CopyFrom(numpy_helper.from_array(scaled.astype(values.dtype), name))

    groups = _find_scale_groups(model)
    names = [name for group in groups for name in group]
    peaks_by_image = [
        [np.abs(tensors[name]).max((0, 2, 3)) for name in names] for tensors in capture_tensors(model, names, images)
    ]
    peaks = {
        name: np.mean(image_peaks, 0)
        for name, image_peaks in zip(names, zip(*peaks_by_image, strict=True), strict=True)
    }
    for group in groups:
        group_peaks = np.max([peaks[name] for name in group], 0)
        factors = np.minimum((np.quantile(group_peaks, _PEAK_QUANTILE) + 1e-6) / (group_peaks + 1e-6), 1)
        for node in (node for node in model.graph.node if node.op_type == "Conv"):
            if node.output[0] in group:
                for name in node.input[1:]:
                    scale_initializer(name, factors, 0)
            if node.input[0] in group:
                is_depthwise = weights[node.input[1]].dims[1] == 1
                scale_initializer(node.input[1], 1 / factors, 0 if is_depthwise else 1)
    return equalised


def _find_scale_groups(model: onnx.ModelProto) -> list[set[str]]:
    """Return the groups of tensors that must be scaled together, and that only convolutions produce and consume."""
    group_by_tensor: dict[str, set[str]] = {}
    for node in model.graph.node:
        inputs = node.input[: 2 if node.op_type == "Add" else 1]
        if node.op_type == "Conv":
            group_by_tensor[node.output[0]] = {node.output[0]}
        elif node.op_type in _SCALE_EQUIVARIANT_OPS and all(name in group_by_tensor for name in inputs):
            merged_group = {node.output[0]}.union(*(group_by_tensor[name] for name in inputs))
            group_by_tensor |= dict.fromkeys(merged_group, merged_group)
    consumers = defaultdict(list)
    for node in model.graph.node:
        for name in node.input:
            consumers[name].append(node)
    return [
        group
        for group in {id(group): group for group in group_by_tensor.values()}.values()
        if all(node.op_type == "Conv" or node.output[0] in group for name in group for node in consumers[name])
    ]
