"""Conversion of PyTorch networks to ONNX."""

import logging
import warnings
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from mslg.models.checkpoint import AnyNetwork
from mslg.models.deploy import prepare_for_inference
from mslg.models.detector import PersonDetector
from mslg.runtime.detection.cells import STRIDES
from mslg.runtime.inference.onnx_builder import IR_VERSION, OPSET


def export_to_onnx(module: torch.nn.Module, example: torch.Tensor, **options: Any) -> onnx.ModelProto:
    """Return `module` traced on `example`, without exporter metadata. `options` are passed to torch.onnx.export."""
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(module, (example,), opset_version=OPSET, dynamo=True, verbose=False, **options)
    assert program is not None
    model = program.model_proto
    model.ir_version = IR_VERSION
    # The exporter's metadata contains stack traces with local paths.
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.initializer, *graph.input, *graph.output, *graph.value_info]
    for part in parts:
        part.ClearField("metadata_props")
    return model


def trace_network(network: AnyNetwork, half: bool = False) -> onnx.ModelProto:
    """Return a graph with a uint8 NHWC input and an FP32 output. With `half`, it computes mostly in FP16.

    The batch size is dynamic, and so are a detector's height and width.
    """
    dynamic_axes: dict[int, Any] = {0: "batch"}
    if isinstance(network, PersonDetector):
        size, output_name = (128, 192), "cells"
        dynamic_axes |= {axis: STRIDES[-1] * torch.export.Dim(name) for axis, name in ((1, "rows"), (2, "columns"))}
    else:
        size, output_name = network.config.input_size, "descriptors"
    example = torch.zeros((2, *size, 3), dtype=torch.uint8)
    return export_to_onnx(
        prepare_for_inference(network, half).to(memory_format=torch.contiguous_format),  # type: ignore[call-overload]
        example,
        input_names=["images"],
        output_names=[output_name],
        dynamic_shapes=(dynamic_axes,),
    )


def strip_weights(model: onnx.ModelProto, network: AnyNetwork) -> onnx.ModelProto:
    """Return a copy whose large weights are empty. Each one's `doc_string` names the checkpoint tensor to load."""
    stripped = onnx.ModelProto()
    stripped.CopyFrom(model)
    state_dict = network.state_dict()
    for tensor in list(stripped.graph.initializer):
        if tensor.name not in state_dict or len(tensor.dims) < 2:
            continue
        # Folding a BatchNorm scaled each output channel.
        name, folded = tensor.name, numpy_helper.to_array(tensor)
        rows = state_dict[name].flatten(1).double().numpy()
        scale = (folded.reshape(rows.shape) * rows).sum(1) / np.maximum(np.square(rows).sum(1), 1e-30)
        per_channel = scale.astype(folded.dtype).reshape(-1, *[1] * (folded.ndim - 1))
        tensor.ClearField("raw_data")
        tensor.name, tensor.doc_string = f"{name}.stored", name
        stripped.graph.initializer.append(numpy_helper.from_array(per_channel, f"{name}.scale"))
        stripped.graph.node.insert(0, helper.make_node("Mul", [tensor.name, f"{name}.scale"], [name]))
    return stripped
