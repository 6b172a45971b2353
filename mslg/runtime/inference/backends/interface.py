"""The protocols of backends and of the networks that they run, and batching helpers."""

from pathlib import Path
from typing import Protocol

import numpy as np

from mslg.runtime.inference.bundle import EngineTarget

_PIXELS_PER_CHUNK = 8 * 128 * 64


class Backend(Protocol):
    """A network that is loaded in an inference library."""

    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        """Return the outputs for a non-empty uint8 RGB (n, height, width, 3) batch. This is thread-safe."""

    def close(self) -> None: ...


class Network(Protocol):
    """The graphs, engines and checkpoint from which a backend can load a model.

    An optional `max_cpu_workers` attribute limits how many chunks ONNX Runtime runs at once on the CPU.
    """

    name: str
    precisions: list[str]
    largest_input: tuple[int, ...]  # (max_batch, height, width, 3)

    def read_graph(self, precision: str) -> bytes: ...

    def list_engines(self) -> dict[EngineTarget, Path]: ...

    def find_checkpoint(self) -> Path | None: ...


def compute_chunk_size(network: Network) -> int:
    """Return the number of images whose activations fit in one core's cache, from 1 to the maximum batch size."""
    max_batch, height, width, _ = network.largest_input
    return min(max(_PIXELS_PER_CHUNK // (height * width), 1), max_batch)


def split_batch(batch: np.ndarray, max_chunk_size: int, worker_count: int = 1) -> list[np.ndarray]:
    """Split `batch` into chunks of at most `max_chunk_size` rows, and smaller ones if a worker would get none."""
    chunk_size = min(max_chunk_size, -(-len(batch) // worker_count))
    return [batch[start : start + chunk_size] for start in range(0, len(batch), chunk_size)]


def concatenate_outputs(chunks: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Concatenate each output of several runs along the batch axis."""
    return [np.concatenate(output) for output in zip(*chunks, strict=True)]


def list_batch_buckets(max_batch: int) -> list[int]:
    """Return the sizes to which batches are padded, since a CUDA graph has a fixed batch size."""
    return [2**power for power in range((max_batch - 1).bit_length())] + [max_batch]
