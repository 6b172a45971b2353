from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mslg
from mslg.runtime.inference.backends.registry import OpenedBackend
from mslg.runtime.inference.batch_scheduler import BatchQueue, BatchWait

UNTIL_FULL = BatchWait(timeout_s=600, expected_count=1000)


def make_queue(max_batch_size, run=lambda batch: [batch.sum((1, 2, 3)), batch[:, 0, 0]]):
    """Return a queue whose backend calls `run`, and the list of the shapes that it is called with."""
    shapes = []
    backend = SimpleNamespace(run=lambda batch: shapes.append(batch.shape) or run(batch), close=lambda: None)
    return BatchQueue(OpenedBackend(backend, "fake", "fp32", True, True), max_batch_size), shapes


def make_images(count, side=2, seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, side, side, 3), dtype=np.uint8)


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3), st.booleans()), max_size=20), st.integers(1, 9))
def test_each_request_gets_its_own_outputs_whatever_it_is_batched_with(requests, max_batch_size):
    queue, shapes = make_queue(max_batch_size)
    batches = [make_images(count, side, seed) for seed, (count, side, _) in enumerate(requests)]
    futures = [
        queue.submit(batch, UNTIL_FULL) if should_wait else queue.submit(batch)
        for batch, (_, _, should_wait) in zip(batches, requests, strict=True)
    ]
    queue.close()
    for batch, future in zip(batches, futures, strict=True):
        sums, first_pixels = future.result(0)
        assert (sums.tolist(), first_pixels.tolist()) == (batch.sum((1, 2, 3)).tolist(), batch[:, 0, 0].tolist())
    assert sum(shape[0] for shape in shapes) == sum(map(len, batches))
    assert all(shape[0] <= max_batch_size or shape in [batch.shape for batch in batches] for shape in shapes)


def test_batch_runs_once_the_expected_count_is_reached():
    queue, shapes = make_queue(16)
    futures = [queue.submit(make_images(1), BatchWait(600, 3)) for _ in range(3)]
    assert len(futures[0].result(60)[0]) == 1
    assert shapes == [(3, 2, 2, 3)]


def test_incomplete_batch_runs_at_its_deadline_while_another_shape_waits():
    queue, shapes = make_queue(16)
    waiting = queue.submit(make_images(1, side=3), UNTIL_FULL)
    queue.submit(make_images(1), BatchWait(0.01, 16)).result(60)
    assert (shapes, waiting.done()) == ([(1, 2, 2, 3)], False)
    queue.close()


def test_backend_error_reaches_every_request_of_its_batch_and_no_other():
    def fail_on_pairs(batch):
        if len(batch) == 2:
            raise mslg.MslgError("out of memory")
        return [batch]

    queue, _ = make_queue(2, fail_on_pairs)
    futures = [queue.submit(make_images(1), UNTIL_FULL) for _ in range(2)]
    assert [str(future.exception(60)) for future in futures] == ["out of memory"] * 2
    assert len(queue.submit(make_images(1)).result(60)[0]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device_index": 1, "backend": "cpu"}, "device_index=1 requires a GPU backend, but cpu-int8"),
        pytest.param({"device_index": 999}, "device_index=999", marks=pytest.mark.slow),  # imports PyTorch
        ({"device_index": -1}, "device_index must be 0 or greater: got -1"),
        ({"batch_size": 0}, "batch_size must be from 1 to 64: got 0"),
    ],
)
def test_unusable_device_or_batch_size_is_rejected(options, message):
    with pytest.raises(mslg.MslgError, match=message):
        mslg.Embedder(**options)
