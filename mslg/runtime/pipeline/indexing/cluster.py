"""Indexing videos on a Ray cluster. Every worker must have the videos and the model at the same paths."""

import signal
import socket
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import Event, current_thread, main_thread
from typing import Any
from urllib.parse import urlsplit

from mslg.errors import MslgError, import_optional
from mslg.progress import track_progress
from mslg.runtime.pipeline.indexing.indexer import IndexingJob, index_video
from mslg.runtime.pipeline.models import ModelCache, ModelOptions
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.indexing_result import IndexingResult
from mslg.urls import redact_url

_JOBS_PER_GPU = 4  # they share one actor, and so one copy of the models and its batches
_MAX_RETRIES = 3
_POLL_INTERVAL_S = 0.5


class IndexingActor:
    """A Ray actor that keeps its models loaded between videos."""

    def __init__(self, model_options: ModelOptions, weights_hash: str, config: TrackingConfig) -> None:
        self._model_options, self._weights_hash, self._config = model_options, weights_hash, config
        self._model_cache, self._stop = ModelCache(), Event()

    def confirm_ready(self) -> None:
        """Do nothing. A call completes once the cluster has found resources for the actor."""

    def request_stop(self) -> None:
        self._stop.set()

    def run_job(self, job: IndexingJob) -> IndexingResult | MslgError:
        try:
            models = self._model_cache.get_models(self._model_options)
            if models.embedder.weights_hash != self._weights_hash:
                raise MslgError(
                    f"{job.path}: a worker's embedder weights differ from the driver's. "
                    "Install the same mslg version and model on every node."
                )
            return index_video(job, *models, self._config, self._stop)
        except MslgError as error:
            return error


def index_on_cluster(
    address: str,
    jobs: Sequence[IndexingJob],
    model_options: ModelOptions,
    weights_hash: str,
    config: TrackingConfig,
    stop: Event,
) -> Generator[tuple[IndexingJob, IndexingResult | MslgError], None, None]:
    """Yield each job with its result or error, in completion order. A job whose worker dies is retried from the start.

    Args:
        address: The cluster's address. It is ignored if Ray is already initialised.
        jobs: The files to index.
        model_options: The models that each actor loads.
        weights_hash: The hash of the driver's embedder weights. An actor that loads different weights fails its jobs.
        config: The thresholds of tracking.
        stop: Once it is set, no further job starts, and the running ones yield their partial results.
    """
    ray = import_optional("ray", "ray")
    with _connect(ray, address), ExitStack() as cleanup, track_progress("Videos on the cluster", len(jobs)) as update:
        # Ray makes an actor's GPU its only visible one.
        actor_arguments = replace(model_options.make_absolute(), device_index=0), weights_hash, config
        slots = _start_actors(ray, len(jobs), model_options.backend, actor_arguments, cleanup)
        # Each slot has one call in flight: first `confirm_ready`, and then one job after another.
        calls: dict[Any, tuple[Any, IndexingJob | None]] = {
            actor.confirm_ready.remote(): (actor, None) for actor in slots
        }
        queued_jobs, finished_count, error = deque(jobs), 0, None
        while calls and ((queued_jobs and not stop.is_set()) or any(job for _, job in calls.values())):
            if stop.is_set():
                for actor in {actor for actor, job in calls.values() if job}:
                    actor.request_stop.remote()
            for call in ray.wait(list(calls), timeout=_POLL_INTERVAL_S)[0]:
                actor, job = calls.pop(call)
                try:
                    outcome, is_usable = ray.get(call), True
                except ray.exceptions.RayError as ray_error:
                    error, is_usable = ray_error, bool(job) and not isinstance(ray_error, ray.exceptions.ActorDiedError)
                    outcome = job and _describe_failure(job, ray_error)
                if is_usable and queued_jobs and not stop.is_set():
                    next_job = queued_jobs.popleft()
                    calls[actor.run_job.remote(_make_absolute(next_job))] = actor, next_job
                if job:
                    finished_count += 1
                    update(finished_count)
                    yield job, outcome
        if error and not stop.is_set():  # jobs remain only if every actor has died
            yield from ((job, _describe_failure(job, error)) for job in queued_jobs)


@contextmanager
def _connect(ray: Any, address: str) -> Iterator[None]:
    """Connect to the cluster for the duration of the block, unless the caller already has."""
    if ray.is_initialized():
        yield
        return
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    try:
        head_url = urlsplit(address if "://" in address else f"//{address}")
        if head_url.port:  # fail fast: ray.init retries an unreachable address for many minutes
            socket.create_connection((head_url.hostname, head_url.port), timeout=10).close()
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError) as error:
        redacted_address = redact_url(address) if "://" in address else address
        cause = str(error).replace(address, redacted_address)
        raise MslgError(
            f"Cannot join the Ray cluster at {redacted_address} ({cause}). Check it with `ray status`."
        ) from None
    finally:
        if sigterm_handler is not None and current_thread() is main_thread():
            signal.signal(signal.SIGTERM, sigterm_handler)  # ray.init installs one that exits at once
    try:
        yield
    finally:
        ray.shutdown()


def _start_actors(
    ray: Any, job_count: int, backend: str | None, arguments: tuple[object, ...], cleanup: ExitStack
) -> list[Any]:
    """Start an actor for each GPU, or else for each CPU. Return each actor once per job that it can run at a time."""
    resources = ray.cluster_resources()
    uses_gpus = resources.get("GPU", 0) > 0 and not (backend or "").startswith(("cpu", "openvino"))
    jobs_per_actor = _JOBS_PER_GPU if uses_gpus else 1
    actor_class = ray.remote(
        num_cpus=1,
        num_gpus=int(uses_gpus),
        max_concurrency=jobs_per_actor + 1,  # the extra thread serves `request_stop`
        max_restarts=-1,
        max_task_retries=_MAX_RETRIES,
    )(IndexingActor)
    device_count = max(int(resources.get("GPU" if uses_gpus else "CPU", 0)), 1)
    actors = [actor_class.remote(*arguments) for _ in range(min(device_count, job_count))]
    for actor in actors:
        cleanup.callback(ray.kill, actor)
    return actors * jobs_per_actor


def _make_absolute(job: IndexingJob) -> IndexingJob:
    return replace(job, path=job.path.absolute(), detections=job.detections and job.detections.absolute())


def _describe_failure(job: IndexingJob, error: Exception) -> MslgError:
    return MslgError(f"{job.path}: failed on the cluster: {str(error).splitlines()[-1]}")
