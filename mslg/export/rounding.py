"""Weight rounding methods that compensate for quantisation error."""

from collections.abc import Iterator

import numpy as np
import onnx

from mslg.progress import track_progress
from mslg.runtime.inference.backends.onnx_runtime import create_session

_DAMPING = 0.01
_PATCHES_PER_IMAGE = 250


def round_balanced(scaled_weights: np.ndarray, max_magnitude: int) -> np.ndarray:
    """Round weights (output channels first) to INT8 within +/- `max_magnitude`, preserving each kernel's sum.

    Neighbouring inputs are correlated and mostly positive, so the errors of round-to-nearest accumulate into a bias.
    """
    kernels = scaled_weights.reshape(
        -1, int(np.prod(scaled_weights.shape[2:])) if scaled_weights[0, 0].size > 1 else scaled_weights.shape[1]
    )
    rounded = np.round(kernels)
    excess = np.round((rounded - kernels).sum(1, keepdims=True))
    # Reverse the rounding of the weights that were closest to the rounding boundary.
    rank = np.argsort(np.argsort(np.sign(excess) * (kernels - rounded), axis=1), axis=1)
    rounded -= np.sign(excess) * (rank < np.abs(excess))
    return rounded.clip(-max_magnitude, max_magnitude).astype(np.int8).reshape(scaled_weights.shape)


def capture_tensors(model: onnx.ModelProto, names: list[str], images: np.ndarray) -> Iterator[dict[str, np.ndarray]]:
    """Yield the values of the tensors in `names` for each image."""
    instrumented = onnx.ModelProto()
    instrumented.CopyFrom(model)
    instrumented.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = create_session(instrumented.SerializeToString())
    with track_progress("Measuring activations", len(images)) as update_progress:
        for completed_count, image in enumerate(images, 1):
            yield dict(zip(names, session.run(names, {"images": image[None]}), strict=True))
            update_progress(completed_count)


def compute_input_moments(model: onnx.ModelProto, images: np.ndarray) -> dict[str, np.ndarray]:
    """Return the second-moment matrix of each non-depthwise convolution's input patches, keyed by weight name."""
    shapes = {tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type == "Conv" and shapes[node.input[1]][1] > 1]
    names = list(dict.fromkeys(node.input[0] for node in layers))
    rng = np.random.default_rng(0)
    moments: dict[str, np.ndarray] = {}
    for features in capture_tensors(model, names, images):
        for node in layers:
            weight_name = node.input[1]
            windows = np.lib.stride_tricks.sliding_window_view(features[node.input[0]][0], shapes[weight_name][1:])[0]
            rows, columns = rng.integers(windows.shape[:2], size=(_PATCHES_PER_IMAGE, 2)).T
            patches = windows[rows, columns].reshape(_PATCHES_PER_IMAGE, -1)
            moments[weight_name] = moments.get(weight_name, 0) + (patches.T @ patches).astype(np.float64)
    return moments


def round_compensated(scaled_weights: np.ndarray, max_magnitude: int, moments: np.ndarray) -> np.ndarray:
    """Round weights to INT8 by column, compensating each error in the later columns (GPTQ, Frantar et al., 2023).

    `moments` is the layer's matrix from `compute_input_moments`. Results are clipped to +/- `max_magnitude`.
    """
    weights = scaled_weights.reshape(len(scaled_weights), -1).astype(np.float64)
    diagonal = moments.diagonal()
    damping = _DAMPING * np.median(diagonal) + 1e-6 * diagonal.max() + 1e-12
    factor = np.linalg.cholesky(np.linalg.inv(moments + damping * np.eye(len(moments)))).T
    for column in range(len(factor)):
        error = weights[:, column] - weights[:, column].round().clip(-max_magnitude, max_magnitude)
        weights[:, column:] -= np.outer(error / factor[column, column], factor[column, column:])
    return weights.round().astype(np.int8).reshape(scaled_weights.shape)
