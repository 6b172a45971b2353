"""A CPU benchmark of OpenVINO against ONNX Runtime. It runs once per machine, and its result is cached."""

import hashlib
import logging
import platform
import time
from contextlib import closing, suppress
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from mslg.errors import MslgError
from mslg.filesystem import get_cache_directory, write_to_cache
from mslg.runtime.inference.backends import onnx_runtime, openvino
from mslg.runtime.inference.bundle import BUNDLED, Bundle
from mslg.runtime.inference.threads import get_thread_count

log = logging.getLogger(__name__)
_MIN_SPEED_RATIO = 1.2  # above 1, because OpenVINO starts more slowly
_ROUND_COUNT, _BATCH_SIZE = 8, 16


def is_openvino_faster() -> bool:
    """Return whether both libraries are installed and OpenVINO is at least `_MIN_SPEED_RATIO` times as fast."""
    if not (find_spec("openvino") and find_spec("onnxruntime")):
        return False
    result_file = get_result_file()
    with suppress(OSError, ValueError, MslgError):
        if not result_file.exists():
            # Writing a placeholder first avoids a benchmark at every start if the cache is not writable.
            write_to_cache(result_file, b"0")
            write_to_cache(result_file, f"{measure_speed_ratio():.2f}".encode())
            log.info(f"OpenVINO has {result_file.read_text()} times ONNX Runtime's speed here.")
        return float(result_file.read_text()) >= _MIN_SPEED_RATIO
    return False


def get_result_file() -> Path:
    """Return the result's cache path, which is specific to the host, thread count and library versions."""
    cache_key = (
        platform.node(),
        platform.machine(),
        get_thread_count(),
        onnx_runtime.import_onnxruntime().__version__,
        version("openvino"),
    )
    return get_cache_directory() / f"openvino-speed-{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:16]}"


def measure_speed_ratio() -> float:
    """Return OpenVINO's speed divided by ONNX Runtime's, on the bundled INT8 embedder.

    The backends alternate and each one's fastest round is used, which limits the effect of other load.
    """
    bundle = Bundle(BUNDLED["embedder"])
    crops = np.resize(bundle.load_reference()[0], (_BATCH_SIZE, *bundle.largest_input[1:]))
    with (
        closing(onnx_runtime.CpuBackend(bundle, "int8")) as onnx_backend,
        closing(openvino.OpenVinoBackend(bundle, "int8")) as openvino_backend,
    ):
        durations_s = []
        for backend in (onnx_backend, openvino_backend) * _ROUND_COUNT:
            start_s = time.perf_counter()
            backend.run(crops)
            durations_s.append(time.perf_counter() - start_s)
    return min(durations_s[::2]) / min(durations_s[1::2])
