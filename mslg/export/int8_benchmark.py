"""A comparison of a bundle's INT8 and FP32 speed. INT8 is slower for some networks with many small layers."""

import time

import numpy as np

from mslg.runtime.inference.backends.interface import compute_chunk_size
from mslg.runtime.inference.backends.onnx_runtime import create_session
from mslg.runtime.inference.bundle import Bundle

_ROUND_COUNT = 10


def measure_int8_speedup(bundle: Bundle, crops: np.ndarray) -> float:
    """Return INT8's speed divided by FP32's on uint8 `crops`, with one thread and the `cpu` backend's chunk size.

    The graphs alternate and each one's fastest round is used, which limits the effect of other load.
    """
    feed = {"images": crops[: compute_chunk_size(bundle)]}
    sessions = [create_session(bundle.read_graph(precision), thread_count=1) for precision in ("fp32", "int8")]
    durations_s = []
    for session in sessions * _ROUND_COUNT:
        start_s = time.perf_counter()
        session.run(None, feed)
        durations_s.append(time.perf_counter() - start_s)
    return round(min(durations_s[::2]) / min(durations_s[1::2]), 2)
