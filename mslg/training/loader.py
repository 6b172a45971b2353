"""Batch prefetching, so that a GPU does not wait for the host."""

import multiprocessing
from collections.abc import Callable, Generator, Sequence

import cv2
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from mslg.runtime.inference.threads import get_thread_count
from mslg.training.devices import Worker
from mslg.training.task import Task


class _BatchDataset(Dataset[Sequence[Tensor]]):
    def __init__(self, load_batch: Callable[[int], Sequence[Tensor]]) -> None:
        self._load_batch = load_batch

    def __getitem__(self, index: int) -> Sequence[Tensor]:
        return self._load_batch(index)


def _get_process_count(task: Task, worker: Worker) -> int:
    """Return 0 on a CPU, where loader processes would take cores from the training step."""
    if worker.device.type != "cuda" or "fork" not in multiprocessing.get_all_start_methods():
        return 0
    return min(get_thread_count(), task.max_loader_processes)  # torchrun sets each process's thread count


def iterate_batches(
    task: Task, worker: Worker, first_step: int, step_count: int
) -> Generator[Sequence[Tensor | None], None, None]:
    """Yield this worker's augmented batches, on its device, for the steps from `first_step` up to `step_count`.

    For a GPU, forked processes load them. They share the decoded images, which spawned processes would each copy.
    """
    indices = range(first_step * worker.world_size + worker.rank, step_count * worker.world_size, worker.world_size)
    process_count = _get_process_count(task, worker)
    loader = DataLoader(
        _BatchDataset(task.load_batch),
        batch_size=None,
        sampler=indices,
        num_workers=process_count,
        pin_memory=worker.device.type == "cuda",
        worker_init_fn=lambda _: cv2.setNumThreads(0),
        multiprocessing_context="fork" if process_count else None,
        generator=torch.Generator(),  # otherwise the loader would advance the global generator
    )
    for index, batch in zip(indices, loader, strict=True):
        yield task.augment_batch(index, [tensor.to(worker.device, non_blocking=True) for tensor in batch])
