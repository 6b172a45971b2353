"""INT8 quantisation with Q/DQ nodes, calibrated on real images."""

import contextlib
import io
import logging
import tempfile
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import quantization

from mslg.errors import MslgError
from mslg.export.equalise import equalise_channels
from mslg.export.parity import make_onnx_runner
from mslg.export.rounding import compute_input_moments, round_balanced, round_compensated
from mslg.progress import track_progress
from mslg.runtime.inference.bundle import compute_min_cosine
from mslg.runtime.inference.onnx_builder import get_shape

log = logging.getLogger(__name__)
_QUANTISED_OP_TYPES = ["Conv", "Gemm", "Add", "Relu", "MaxPool", "Resize"]
_ATTENTION_WEIGHTS, _PROJECTION_WEIGHTS, _PREDICTOR_WEIGHTS = "attention.", ".project.", "predictors."
_TARGET_COSINE = 0.99  # above the parity threshold, since the parity check uses different crops
_SENSITIVE_TARGET_COSINE = 0.985  # the detector's first layers are its slowest, and gain little accuracy in float
_FLOAT_LAYER_COUNTS, _MAX_VALIDATION_CROPS = (0, 3, 10), 16
_CALIBRATION_BATCH_SIZE = 4


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, crops: np.ndarray, batch_size: int) -> None:
        self._feeds = self._iterate_feeds(crops, batch_size)

    @staticmethod
    def _iterate_feeds(crops: np.ndarray, batch_size: int) -> Iterator[dict[str, np.ndarray]]:
        with track_progress("Calibrating INT8", len(crops)) as update_progress:
            for start in range(0, len(crops), batch_size):
                yield {"images": crops[start : start + batch_size]}
                update_progress(start + batch_size)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantise_graph(
    model: onnx.ModelProto, crops: np.ndarray, symmetric: bool = False, is_sensitive: bool = False
) -> onnx.ModelProto:
    """Return an INT8 copy of `model`.

    The first layers lose the most accuracy in INT8, so as few of them as the target cosine requires stay in float.

    Args:
        model: An FP32 graph.
        crops: uint8 RGB calibration images (n, height, width, 3).
        symmetric: Whether to target TensorRT, which supports neither zero points nor INT32 biases, instead of the CPU.
        is_sensitive: Whether the network is sensitive to quantisation, as the narrow detector is. This enables channel
            equalisation, the slower GPTQ rounding, and activation ranges that exclude rare peaks.
    """
    model = equalise_channels(model, crops[::3]) if is_sensitive else model
    moments = compute_input_moments(model, crops) if is_sensitive else {}
    target_cosine = _SENSITIVE_TARGET_COSINE if is_sensitive else _TARGET_COSINE
    validation_crops = crops[:: -(-len(crops) // _MAX_VALIDATION_CROPS)]
    expected = make_onnx_runner(model)(validation_crops)
    ranges = _calibrate_ranges(model, crops, clip=is_sensitive)
    conv_indices = [index for index, node in enumerate(model.graph.node) if node.op_type == "Conv"]
    for float_layer_count in [count for count in _FLOAT_LAYER_COUNTS if not count or count < len(conv_indices)]:
        float_nodes = (
            [node.name for node in model.graph.node[: conv_indices[float_layer_count]]] if float_layer_count else []
        )
        quantised = _insert_qdq_nodes(
            model, ranges, symmetric, float_nodes + _find_high_order_nodes(model) + _find_predictor_nodes(model)
        )
        _requantise_kernels(quantised, model, 127 if symmetric else 64, moments)
        cosine = compute_min_cosine(make_onnx_runner(quantised)(validation_crops), expected)
        log.info(
            f"With the first {float_layer_count} of {len(conv_indices)} convolutions in float: cosine {cosine:.4f}"
        )
        if cosine >= target_cosine:
            break
    return quantised


def _find_predictor_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the names of a detector's predictor nodes, whose distances and scores cannot share one INT8 range."""
    return [node.name for node in model.graph.node if any(name.startswith(_PREDICTOR_WEIGHTS) for name in node.input)]


def _calibrate_ranges(model: onnx.ModelProto, crops: np.ndarray, clip: bool) -> Any:
    """Return the range of every quantisable tensor. With `clip`, ranges are averaged over batches."""
    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        model_path, augmented_path = Path(directory, "fp32.onnx"), Path(directory, "tapped.onnx")
        onnx.save(model, model_path)
        calibrator = quantization.create_calibrator(
            model_path, _QUANTISED_OP_TYPES, str(augmented_path), extra_options={"moving_average": clip}
        )
        calibrator.collect_data(
            _CalibrationReader(crops, get_shape(model.graph.input[0])[0] or _CALIBRATION_BATCH_SIZE)
        )
        return calibrator.compute_data()


def _insert_qdq_nodes(
    model: onnx.ModelProto, ranges: Any, symmetric: bool, excluded_nodes: list[str]
) -> onnx.ModelProto:
    quant_types = quantization.QuantType
    quantiser = quantization.QDQQuantizer(
        onnx.shape_inference.infer_shapes(model),
        per_channel=True,
        # Without VNNI, x86 sums pairs of products in 16 bits, and 8-bit weights saturate that.
        reduce_range=not symmetric,
        weight_qType=quant_types.QInt8,
        activation_qType=quant_types.QInt8 if symmetric else quant_types.QUInt8,
        tensors_range=deepcopy(ranges),  # the quantiser mutates the ranges
        nodes_to_quantize=[],
        nodes_to_exclude=excluded_nodes,
        op_types_to_quantize=_QUANTISED_OP_TYPES,
        extra_options={"ActivationSymmetric": symmetric, "QuantizeBias": not symmetric},
    )
    quantiser.quantize_model()
    quantiser.model.topological_sort()
    return quantiser.model.model


def _requantise_kernels(
    quantised: onnx.ModelProto, model: onnx.ModelProto, max_magnitude: int, moments: dict[str, np.ndarray]
) -> None:
    """Replace the INT8 kernels of `quantised`, in place, by rounding those of `model` with error compensation."""
    initializers = {tensor.name: tensor for tensor in quantised.graph.initializer}
    kernels = {
        tensor.name for tensor in initializers.values() if len(tensor.dims) == 4 and tensor.data_type == tensor.INT8
    }
    if unexpected_names := kernels - {f"{tensor.name}_quantized" for tensor in model.graph.initializer}:
        raise MslgError(
            f"ONNX Runtime gave an INT8 weight the unexpected name {min(unexpected_names)!r}. "
            "Export with an older ONNX Runtime."
        )
    for tensor in model.graph.initializer:
        if len(tensor.dims) == 4 and (stored := initializers.get(f"{tensor.name}_quantized")):
            scale = numpy_helper.to_array(initializers[f"{tensor.name}_scale"]).reshape(-1, 1, 1, 1)
            scaled_weights = numpy_helper.to_array(tensor) / scale
            if tensor.name in moments:
                rounded = round_compensated(scaled_weights, max_magnitude, moments[tensor.name])
            else:
                rounded = round_balanced(scaled_weights, max_magnitude)
            stored.CopyFrom(numpy_helper.from_array(rounded, stored.name))


def _find_high_order_nodes(model: onnx.ModelProto) -> list[str]:
    """Return the names of the nodes from each attention module's factors to its gate, which stay in float.

    High-order products are too heavy-tailed for INT8.
    """
    high_order_tensors: set[str] = set()
    node_names = []
    for node in model.graph.node:
        weights = [name for name in node.input if name.startswith(_ATTENTION_WEIGHTS)]
        if any(_PROJECTION_WEIGHTS in name for name in weights):
            high_order_tensors.update(node.output)
        elif weights or not high_order_tensors.isdisjoint(node.input):
            node_names.append(node.name)
            is_gating = node.op_type == "Mul" and not high_order_tensors.issuperset(node.input)
            if not is_gating:
                high_order_tensors.update(node.output)
    return node_names
