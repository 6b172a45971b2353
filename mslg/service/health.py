"""The /healthz and /metrics routes."""

import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import replace
from datetime import datetime, time, tzinfo
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mslg.runtime.gallery.database import Database, GalleryUnavailableError
from mslg.runtime.gallery.queries.browsing import Filter
from mslg.runtime.video.streams import Stream
from mslg.service.count_metrics import build_count_gauges, build_occupancy_gauges
from mslg.service.counts import compute_counts
from mslg.service.occupancy import compute_occupancy
from mslg.service.requests import FilterDependency, ServiceDependency
from mslg.service.state import Service

router = APIRouter(tags=["health"])
_CAMERA_JOB = re.compile(r"^(Camera|Files of camera) .*", re.DOTALL)
_CAMERA_METRICS = (
    (GaugeMetricFamily, "connected", "Whether frames are arriving."),
    (GaugeMetricFamily, "looks_per_second", "Sampled frames per second, over the last ten seconds."),
    (GaugeMetricFamily, "lag_seconds", "Latency from the last frame's arrival to its id assignment."),
    (CounterMetricFamily, "looks", "Sampled frames that were processed."),
    (CounterMetricFamily, "dropped_frames", "Sampled frames that a newer frame replaced before processing."),
)


def _get_camera_metrics(stream: Stream) -> dict[str, Any]:
    health = stream.health
    values = (
        stream.connected,
        health.get_samples_per_second(),
        round(health.lag_s, 3),
        health.sample_count,
        health.dropped_count,
    )
    return {name: value for (_, name, _), value in zip(_CAMERA_METRICS, values, strict=True)}


@router.head("/healthz", include_in_schema=False)
@router.get("/healthz")
async def healthz(service: ServiceDependency, request: Request) -> Response:
    """Return the service's status. Without the token, only a local request gets the cameras' names and figures.

    The status is `failing`, with HTTP 503, while the gallery's disk cannot be written, or while live tracking,
    directory indexing or retention fails. It is `degraded` while a camera is down, a file cannot be indexed, the
    broker is down or refuses messages, a webhook fails, or a vacuum is pending.
    """
    cameras = {
        # The error begins with the camera's address, which this route must not disclose.
        name: _get_camera_metrics(stream) | {"error": stream.health.error.partition(": ")[2]}
        for name, stream in service.streams.items()
    }
    failing_jobs = sorted(service.errors)
    is_down = bool({"Live cameras", "Folders", "Retention", "Disk"} & set(failing_jobs))
    is_healthy = not failing_jobs and all(camera["connected"] for camera in cameras.values())
    status = "failing" if is_down else "ok" if is_healthy else "degraded"
    if not request.state.may_see_cameras:
        cameras, failing_jobs = {}, sorted({_CAMERA_JOB.sub(r"\1", job) for job in failing_jobs})
    return JSONResponse({"status": status, "failing": failing_jobs, "cameras": cameras}, 503 if is_down else 200)


class _ServiceCollector(Collector):
    def __init__(self, service: Service, criteria: Filter) -> None:
        self._service, self._criteria = service, criteria

    def collect(self) -> Iterator[Metric]:
        cameras = {name: _get_camera_metrics(stream) for name, stream in self._service.streams.items()}
        for family_class, name, description in _CAMERA_METRICS:
            family = family_class(f"mslg_camera_{name}", description, labels=["camera"])
            for camera, values in cameras.items():
                family.add_metric([camera], values[name])
            yield family
        yield GaugeMetricFamily(
            "mslg_failing_jobs", "Number of failing jobs that /healthz lists.", len(self._service.errors)
        )
        # The cameras' health must stay observable while the gallery is not.
        with suppress(GalleryUnavailableError), closing(Database(self._service.site.gallery)) as database:
            yield from build_count_gauges(compute_counts(self._service, database, self._criteria))
            yield from build_occupancy_gauges(compute_occupancy(database, self._service.site))


def _get_last_midnight(timezone: tzinfo | None) -> datetime:
    return datetime.combine(datetime.now(timezone).date(), time(), timezone).astimezone(timezone)


@router.get("/metrics", response_class=Response)
def metrics(service: ServiceDependency, criteria: FilterDependency) -> Response:
    """Return counts, and camera, job and process metrics, in the Prometheus text format.

    The counts are those within the filter. Without `since` and `until`, they are today's.
    """
    if not criteria.since and not criteria.until:
        criteria = replace(criteria, since=_get_last_midnight(service.site.timezone))
    registry = CollectorRegistry()
    registry.register(_ServiceCollector(service, criteria))
    ProcessCollector(registry=registry)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
