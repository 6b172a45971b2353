"""Selection of the training device and autocast dtype, and setup of the torchrun process group."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import distributed

from mslg.errors import MslgError
from mslg.training.config import RunConfig


@dataclass(frozen=True)
class Worker:
    """The device, autocast dtype and distributed rank of one training process."""

    device: torch.device
    dtype: torch.dtype
    rank: int
    world_size: int

    def broadcast(self, value: float) -> float:
        """Return the `value` of rank 0 in every process."""
        if self.world_size == 1:
            return value
        tensor = torch.tensor(value, device=self.device)
        distributed.broadcast(tensor, 0)
        return tensor.item()

    def all_reduce(self, value: torch.Tensor) -> np.ndarray:
        """Return the elementwise sum over all processes, on the host."""
        tensor = value.detach().clone()
        if self.world_size > 1:
            distributed.all_reduce(tensor)
        return tensor.cpu().numpy()


@contextmanager
def join_process_group(config: RunConfig) -> Iterator[Worker]:
    """Yield this process's `Worker`. Under torchrun, the process group exists for the duration of the context."""
    if config.device == "cuda" and not torch.cuda.is_available():
        raise MslgError("device = cuda, but PyTorch sees no GPU. Run `mslg doctor`, or set device=cpu.")
    if config.device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        autocast_dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    else:
        device = torch.device("cpu")
        # Emulated bfloat16 is slower than FP32.
        autocast_dtype = torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32
    dtype = autocast_dtype if config.mixed_precision else torch.float32
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Worker(device, dtype, 0, 1)
        return
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Worker(device, dtype, distributed.get_rank(), distributed.get_world_size())
    finally:
        distributed.destroy_process_group()
