"""Parity checks: every exported artifact that can run on this machine must match the original model."""

from collections.abc import Callable
from contextlib import closing

import numpy as np
import onnx

from mslg.errors import MslgError
from mslg.export.strict_fp16 import run_strictly
from mslg.progress import track_progress
from mslg.runtime.inference.backends.interface import split_batch
from mslg.runtime.inference.backends.onnx_runtime import create_session
from mslg.runtime.inference.backends.registry import list_backends, open_backend
from mslg.runtime.inference.bundle import MIN_COSINE, NATIVE, Bundle, compute_min_cosine, normalize_outputs
from mslg.runtime.inference.onnx_builder import get_shape

Run = Callable[[np.ndarray], np.ndarray]


def check_parity(name: str, precision: str, run: Run, crops: np.ndarray, expected: np.ndarray, max_batch: int) -> float:
    """Return the minimum cosine similarity to `expected` at batch size 1, an odd size and `max_batch`.

    Raises MslgError, naming the artifact `name`, if `run` fails, gives non-finite values, or scores below
    MIN_COSINE[precision].
    """
    min_cosine = 1.0
    batch_sizes = sorted({1, min(7, max_batch), max_batch})
    with track_progress(f"Checking {name}", len(batch_sizes)) as update_progress:
        for completed_count, batch_size in enumerate(batch_sizes, 1):
            rows = (batch_size + np.arange(batch_size)) % len(crops)
            min_cosine = min(min_cosine, _check_batch(name, precision, run, crops[rows], expected[rows]))
            update_progress(completed_count)
    return min_cosine


def _check_batch(name: str, precision: str, run: Run, crops: np.ndarray, expected: np.ndarray) -> float:
    try:
        outputs = run(crops)
    except Exception as error:  # any failure here would also occur for the bundle's users
        raise MslgError(f"Parity failed: {name} cannot run at batch {len(crops)}: {error}") from error
    if not np.isfinite(outputs).all():
        raise MslgError(f"Parity failed: {name} gives NaN or infinity at batch {len(crops)}.")
    if (cosine := compute_min_cosine(outputs, expected)) < MIN_COSINE[precision]:
        raise MslgError(
            f"Parity failed: {name} has cosine {cosine:.6f} to the original at batch {len(crops)}, "
            f"below {MIN_COSINE[precision]}."
        )
    return cosine


def make_graph_runner(bundle: Bundle, precision: str) -> Run:
    """Return a function that runs a whole batch in one call, which exposes errors at batch sizes above 1."""
    if precision == NATIVE:
        backend = open_backend(bundle, "openvino").backend
        return lambda crops: backend.run(crops)[0]
    return make_onnx_runner(onnx.load_from_string(bundle.read_graph(precision)), strict_fp16=precision == "fp16")


def make_onnx_runner(model: onnx.ModelProto, strict_fp16: bool = False) -> Run:
    """Return a function that gives the graph's first output as `normalize_outputs` does.

    It makes one call for each batch, unless the graph has a fixed batch size of 1. `strict_fp16` detects overflow.
    """
    input_name, fixed_batch_size = model.graph.input[0].name, get_shape(model.graph.input[0])[0]
    session = None if strict_fp16 else create_session(model.SerializeToString())

    def run_batch(batch: np.ndarray) -> np.ndarray:
        outputs = [
            session.run(None, {input_name: chunk})[0] if session else run_strictly(model, chunk)
            for chunk in split_batch(batch, fixed_batch_size or len(batch))
        ]
        return normalize_outputs(np.concatenate(outputs))

    return run_batch


def check_engine(bundle: Bundle, precision: str, crops: np.ndarray, expected: np.ndarray) -> float:
    """Run `check_parity` on the bundle's TensorRT engine for `precision`, and return the minimum cosine."""
    name = next(
        name for name, backend_precision in list_backends(bundle, "tensorrt").items() if backend_precision == precision
    )
    with closing(open_backend(bundle, name).backend) as backend:
        max_batch = bundle.manifest.max_batch
        return check_parity(
            name, precision, lambda batch: normalize_outputs(backend.run(batch)[0]), crops, expected, max_batch
        )
