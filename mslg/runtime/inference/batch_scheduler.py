"""The owner of the loaded networks, which merges the requests of files, live cameras and tiles into batches."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from threading import Condition, Thread
from typing import NamedTuple

import numpy as np

from mslg.errors import MslgError
from mslg.runtime.inference.backends.interface import Network
from mslg.runtime.inference.backends.registry import BackendValidator, OpenedBackend, open_backend

_IDLE_TIMEOUT_S = 1.0  # after which a queue's thread exits, so that it does not keep an unclosed backend alive


class BatchWait(NamedTuple):
    """Lets a request wait up to `timeout_s` for its batch to reach `expected_count` images."""

    timeout_s: float
    expected_count: int


NO_WAIT = BatchWait(0, 1)


@dataclass(eq=False)
class _Request:
    images: np.ndarray
    deadline_s: float  # on the monotonic clock
    expected_count: int
    future: Future[list[np.ndarray]] = field(default_factory=Future)


class BatchQueue:
    """Runs requests on one opened backend. It is thread-safe.

    Args:
        opened: The backend.
        max_batch_size: The number of images up to which concurrent requests are merged, on a background thread. With
            1, each request runs at once on the thread that submits it.
    """

    def __init__(self, opened: OpenedBackend, max_batch_size: int) -> None:
        self.opened, self.max_batch_size = opened, max_batch_size
        self._requests: list[_Request] = []  # oldest first
        self._condition = Condition()
        self._thread: Thread | None = None
        self._is_closed = False

    def submit(self, images: np.ndarray, wait: BatchWait = NO_WAIT) -> Future[list[np.ndarray]]:
        """Return a future of the network's outputs for the non-empty uint8 (n, height, width, 3) `images`."""
        request = _Request(images, time.monotonic() + wait.timeout_s, min(wait.expected_count, self.max_batch_size))
        if self.max_batch_size == 1:
            self._run_batch([request])
            return request.future
        with self._condition:
            if self._is_closed:
                raise MslgError("This backend has been closed.")
            self._requests.append(request)
            if not (self._thread and self._thread.is_alive()):  # a forked process inherits no threads
                self._thread = Thread(target=self._dispatch_batches, daemon=True)
                self._thread.start()
            self._condition.notify()
        return request.future

    def _dispatch_batches(self) -> None:
        while requests := self._take_batch():
            self._run_batch(requests)

    def _take_batch(self) -> list[_Request]:
        """Wait until a batch is due, and remove its requests. An empty list ends the thread."""
        with self._condition:
            self._condition.wait_for(lambda: self._requests or self._is_closed, _IDLE_TIMEOUT_S)
            while self._requests:
                requests_by_shape: dict[tuple[int, ...], list[_Request]] = {}
                for request in self._requests:
                    requests_by_shape.setdefault(request.images.shape[1:], []).append(request)
                if due_requests := next(filter(self._is_due, requests_by_shape.values()), None):
                    return self._remove_requests(due_requests)
                self._condition.wait(min(request.deadline_s for request in self._requests) - time.monotonic())
            self._thread = None
            return []

    def _is_due(self, requests: Sequence[_Request]) -> bool:
        image_count, now_s = sum(len(request.images) for request in requests), time.monotonic()
        return self._is_closed or any(
            image_count >= request.expected_count or now_s >= request.deadline_s for request in requests
        )

    def _remove_requests(self, requests: Sequence[_Request]) -> list[_Request]:
        """Dequeue as many of `requests` as fit in a batch, and at least one. A backend splits an oversized request."""
        image_counts = np.cumsum([len(request.images) for request in requests])
        batch = list(requests[: max(int(np.count_nonzero(image_counts <= self.max_batch_size)), 1)])
        self._requests = [request for request in self._requests if request not in batch]
        return batch

    def _run_batch(self, requests: Sequence[_Request]) -> None:
        try:
            images = np.concatenate([request.images for request in requests]) if requests[1:] else requests[0].images
            outputs = self.opened.backend.run(images)
        except Exception as error:  # each submitter raises it
            for request in requests:
                request.future.set_exception(error)
            return
        start = 0
        for request in requests:
            end = start + len(request.images)
            request.future.set_result([output[start:end] for output in outputs])
            start = end

    def close(self) -> None:
        """Run the pending requests, and then close the backend."""
        with self._condition:
            self._is_closed, thread = True, self._thread
            self._condition.notify()
        if thread:
            thread.join()
        self.opened.backend.close()


class BatchScheduler:
    """Loads networks on one device, and keeps a `BatchQueue` for each until it is closed.

    Args:
        device_index: The GPU to run on. Any value but 0 requires a GPU backend.
        merge_on_cpu: Whether CPU backends also merge requests. They run a batch as one chunk per core, so merging
            usually adds latency and gains nothing.
    """

    def __init__(self, device_index: int = 0, merge_on_cpu: bool = False) -> None:
        if device_index < 0:
            raise MslgError(f"device_index must be 0 or greater: got {device_index}.")
        self._device_index, self._merge_on_cpu = device_index, merge_on_cpu
        self._queues: list[BatchQueue] = []

    def load_network(self, network: Network, backend_name: str | None, validate: BackendValidator) -> BatchQueue:
        """Open `network` as `open_backend` does. Its batches have at most `network.largest_input[0]` images."""
        opened = open_backend(network, backend_name, validate, self._device_index)
        queue = BatchQueue(opened, network.largest_input[0] if opened.uses_gpu or self._merge_on_cpu else 1)
        self._queues.append(queue)
        return queue

    def close(self) -> None:
        while self._queues:
            self._queues.pop().close()


def validate_batch_size(batch_size: int | None, limit: int) -> None:
    if batch_size is not None and not 1 <= batch_size <= limit:
        raise MslgError(f"batch_size must be from 1 to {limit}: got {batch_size}.")
