"""The PyTorch backend: FP32 on the CPU; FP16 or FP32 with CUDA graphs on a GPU."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mslg.errors import MslgError
from mslg.images import read_batch, stack_crops
from mslg.models.checkpoint import load_embedder, load_network
from mslg.models.deploy import prepare_for_inference, run_eagerly
from mslg.models.importing import import_checkpoint as import_checkpoint  # the runtime reaches it through this module
from mslg.runtime.inference.backends.interface import Network, list_batch_buckets
from mslg.runtime.inference.backends.registry import Family

log = logging.getLogger(__name__)
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TorchBackend:
    """Runs a checkpoint in PyTorch. On a GPU it captures one CUDA graph per batch size bucket."""

    def __init__(self, network: Network, precision: str, device_index: int = 0) -> None:
        if DEVICE == "cuda" and device_index >= (device_count := torch.cuda.device_count()):
            raise MslgError(f"device_index={device_index}, but PyTorch finds {device_count} GPU(s), numbered from 0.")
        self._device = torch.device("cuda", device_index) if DEVICE == "cuda" else torch.device("cpu")
        checkpoint = network.find_checkpoint()
        assert checkpoint is not None
        self._network = prepare_for_inference(load_network(checkpoint), half=precision == "fp16").to(self._device)
        self._buckets = list_batch_buckets(network.largest_input[0] if DEVICE == "cuda" else 16)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        self._use_cuda_graphs = DEVICE == "cuda"
        self._lock = threading.Lock()

    @torch.no_grad()
    def run(self, batch: np.ndarray) -> list[np.ndarray]:
        """Return a list with the network's output for a uint8 RGB batch (batch, height, width, 3)."""
        # TF32 would put FP32 results outside their parity limit.
        with (
            self._lock,
            torch.accelerator.device_index(self._device.index),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            try:
                chunks = torch.tensor(batch).split(self._buckets[-1])
                return [torch.cat([self._forward(chunk) for chunk in chunks]).cpu().numpy()]
            except RuntimeError as error:
                raise MslgError(f"PyTorch failed on {DEVICE}: {error}") from error

    def _forward(self, chunk: Tensor) -> Tensor:
        if self._use_cuda_graphs:
            try:
                return self._replay_graph(chunk)
            except RuntimeError as error:
                log.warning(f"CUDA graphs do not work here, so small batches will be a little slower: {error}")
                self._use_cuda_graphs = False
        return self._network(chunk.to(self._device))

    def _replay_graph(self, chunk: Tensor) -> Tensor:
        bucket_size = next(bucket_size for bucket_size in self._buckets if bucket_size >= len(chunk))
        if bucket_size not in self._graphs:
            images = torch.zeros((bucket_size, *chunk.shape[1:]), dtype=torch.uint8, device=self._device)
            self._network(images)  # the first run may allocate, which a capture forbids
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=torch.cuda.Stream(self._device), capture_error_mode="thread_local"):
                self._graphs[bucket_size] = graph, images, self._network(images)
        graph, images, outputs = self._graphs[bucket_size]
        images[: len(chunk)].copy_(chunk)
        graph.replay()
        return outputs[: len(chunk)].clone()

    def close(self) -> None:
        self._graphs.clear()


def make_eager_embedder(checkpoint: Path) -> Callable[[list[np.ndarray]], np.ndarray]:
    """Return a function that embeds crops with the unfused FP32 network, the baseline of `mslg bench`."""
    network = load_embedder(checkpoint).to(DEVICE)
    return lambda crops: run_eagerly(network, stack_crops(crops, len(crops), network.config.input_size))


@torch.no_grad()
def compute_attention_maps(checkpoint: Path, image_paths: list[Path]) -> np.ndarray:
    """Return attention maps (images, orders, height, width) for the images at `image_paths`."""
    network = load_embedder(checkpoint)
    if not network.attention:
        raise MslgError(f"{checkpoint} has no attention modules.")
    return network.compute_attention_maps(torch.from_numpy(read_batch(image_paths, network.config.input_size))).numpy()


def describe_runtime() -> str:
    return f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the CPU'}"


FAMILY = Family(
    describe_runtime, TorchBackend, ("fp16", "fp32") if DEVICE == "cuda" else ("fp32",), uses_gpu=DEVICE == "cuda"
)
