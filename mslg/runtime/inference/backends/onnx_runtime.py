"""ONNX Runtime backends for the CPU and for CUDA."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from threading import current_thread, main_thread
from types import ModuleType
from typing import Any

import numpy as np

from mslg.errors import MslgError, import_optional
from mslg.runtime.inference.backends.cuda import format_driver_advice
from mslg.runtime.inference.backends.interface import Network, compute_chunk_size, concatenate_outputs, split_batch
from mslg.runtime.inference.threads import get_thread_count

_CUDA_PROVIDER = "CUDAExecutionProvider"


def import_onnxruntime(extra: str = "cpu") -> ModuleType:
    return import_optional("onnxruntime", extra)


def create_session(graph: bytes | str, thread_count: int | None = None, provider: Any = "CPUExecutionProvider") -> Any:
    """Return an inference session with provider fallback disabled.

    Args:
        graph: A serialised ONNX model, or its path.
        thread_count: The number of intra-op threads. The default is `get_thread_count()`.
        provider: An execution provider's name, or a tuple of its name and options.
    """
    ort = import_onnxruntime()
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count or get_thread_count()
    options.log_severity_level = 4
    # A spin-waiting thread would take a core from the video decoder.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return ort.InferenceSession(graph, options, providers=[provider], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class
        raise MslgError(f"ONNX Runtime cannot load the graph: {error}") from error


def _run_session(session: Any, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return session.run(None, feed)
    except Exception as error:  # ONNX Runtime's exceptions have no narrower common base class
        raise MslgError(f"ONNX Runtime failed on {session.get_providers()[0]}: {error}") from error


def describe_cpu() -> str:
    """Return the library version and thread count. Raise MslgError if ONNX Runtime is not installed."""
    return f"ONNX Runtime {import_onnxruntime().__version__} on {get_thread_count()} threads"


def describe_cuda() -> str:
    """Return the library version. Raise MslgError if ONNX Runtime or its CUDA provider is not installed."""
    if _CUDA_PROVIDER not in import_onnxruntime("gpu").get_available_providers():
        raise MslgError('this ONNX Runtime has no CUDA. Run: pip uninstall onnxruntime && pip install ".[gpu]"')
    return f"ONNX Runtime {import_onnxruntime().__version__} with CUDA"


class CpuBackend:
    """Runs chunks of a batch on separate cores, which is faster than parallelising each layer across cores."""

    def __init__(self, network: Network, precision: str) -> None:
        self._max_chunk_size = compute_chunk_size(network)
        self._worker_count = min(get_thread_count(), getattr(network, "max_cpu_workers", network.largest_input[0]))
        self._session = create_session(
            network.read_graph(precision), thread_count=get_thread_count() // self._worker_count
        )
        self._input_name = self._session.get_inputs()[0].name
        self._pool = ThreadPoolExecutor(self._worker_count)
        self._get_multithreaded_session = cache(lambda: create_session(network.read_graph(precision)))

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        chunks = [{self._input_name: chunk} for chunk in split_batch(batch, self._max_chunk_size, self._worker_count)]
        if len(chunks) == 1:
            # A single large image would leave the other cores idle, which justifies a second copy of the weights.
            # A caller outside the main thread is assumed to keep those cores busy with its own threads.
            use_all_cores = self._max_chunk_size == 1 and self._worker_count > 1 and current_thread() is main_thread()
            return _run_session(self._get_multithreaded_session() if use_all_cores else self._session, chunks[0])
        return concatenate_outputs(list(self._pool.map(lambda feed: _run_session(self._session, feed), chunks)))

    def close(self) -> None:
        self._pool.shutdown()


class CudaBackend:
    """Runs a network with ONNX Runtime's CUDA execution provider."""

    def __init__(self, network: Network, precision: str, device_index: int = 0) -> None:
        with redirect_stdout(sys.stderr):  # preload_dlls prints missing libraries, and stdout is for results
            import_onnxruntime().preload_dlls()
        # cuDNN's exhaustive algorithm search would be repeated for each new batch size.
        options = {"device_id": device_index, "cudnn_conv_algo_search": "HEURISTIC"}
        self._session = create_session(network.read_graph(precision), provider=(_CUDA_PROVIDER, options))
        if _CUDA_PROVIDER not in self._session.get_providers():  # ONNX Runtime only logs its fallback to the CPU
            cuda_major = str(getattr(import_onnxruntime(), "cuda_version", "")).partition(".")[0]
            advice = (
                format_driver_advice(int(cuda_major)) if cuda_major.isdigit() else "Check the driver with `nvidia-smi`."
            )
            raise MslgError(f'ONNX Runtime could not start CUDA. {advice} For its libraries, run: pip install ".[gpu]"')
        self._input_name, self._max_chunk_size = self._session.get_inputs()[0].name, network.largest_input[0]

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        chunks = split_batch(batch, self._max_chunk_size)
        return concatenate_outputs([_run_session(self._session, {self._input_name: chunk}) for chunk in chunks])

    def close(self) -> None:
        self._session = None
