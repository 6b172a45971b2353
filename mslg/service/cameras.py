"""API routes for cameras: their latest frames and their regions."""

from collections import deque
from contextlib import closing
from typing import Annotated, Any

import numpy as np
from fastapi import APIRouter, HTTPException, Query, Response

from mslg.config import load_site
from mslg.errors import ConflictError
from mslg.images import encode_jpeg, resize_image
from mslg.regions import CameraRegions
from mslg.runtime.gallery import erasures, recordings
from mslg.runtime.gallery.database import Database
from mslg.runtime.pipeline.gallery.site_history import record_site_edit
from mslg.runtime.results.redaction import read_redacted_frames
from mslg.service.alerts.rules import require_alert_zones
from mslg.service.requests import GalleryDependency, ServiceDependency
from mslg.service.site_editing import compute_regions_version, describe_region_edit, extract_regions, save_regions
from mslg.service.state import Service

router = APIRouter(prefix="/api", tags=["cameras"])
_LAST_FRAME_COUNT = 25  # the last that can be decoded is shown, since a file's end may be damaged


def list_cameras(service: Service, database: Database) -> list[str]:
    """Return the camera names in the site file, followed by those that are only in the gallery."""
    return list(dict.fromkeys([*service.site.cameras, *recordings.list_cameras(database)]))


def _serialise_regions(camera: CameraRegions) -> dict[str, Any]:
    return extract_regions(camera).model_dump() | {"version": compute_regions_version(camera)}


@router.get("/cameras")
def get_cameras(service: ServiceDependency, gallery: GalleryDependency) -> dict[str, Any]:
    """Return `cameras`, each with its `name`, `ignore`, `zones` and `lines`, and the `version` of those."""
    service.reload_regions_if_changed()
    names = list_cameras(service, gallery.database)
    return {"cameras": [{"name": name, **_serialise_regions(service.site.get_regions(name))} for name in names]}


@router.get("/cameras/{name:path}/frame.jpg", response_class=Response)
def get_frame(
    name: str,
    service: ServiceDependency,
    gallery: GalleryDependency,
    width: Annotated[int | None, Query(ge=16, description="Scale a wider frame down to this many pixels.")] = None,
) -> Response:
    """Return a live camera's latest frame as a JPEG, or else the last indexed frame of the camera's newest file."""
    stream = service.streams.get(name)
    rgb = stream.latest.rgb() if stream and stream.latest else _read_last_frame(service, gallery.database, name)
    if rgb is None:
        raise HTTPException(404, f"Camera {name} has no frame available yet.")
    if width and width < rgb.shape[1]:
        rgb = resize_image(rgb, (max(round(len(rgb) * width / rgb.shape[1]), 1), width))
    return Response(encode_jpeg(rgb), media_type="image/jpeg")


def _read_last_frame(service: Service, database: Database, camera: str) -> np.ndarray | None:
    recording = recordings.find_newest_file(database, camera)
    if not recording or not recordings.has_indexed_content(database, recording):
        return None
    key = recording.id, recording.frames, recording.viewport, erasures.get_token(database)
    cached_key, rgb = service.last_frames.get(camera, (None, None))
    if cached_key != key:
        frame_times, rgb = recordings.load_frame_times(database, recording.id), None
        first_frame = max(len(frame_times) - _LAST_FRAME_COUNT, 1)
        with closing(read_redacted_frames(database, recording, frame_times, first_frame, len(frame_times))) as frames:
            for frame in deque(frames, maxlen=1):
                rgb = frame.rgb()
        service.last_frames[camera] = key, rgb
    return rgb


@router.put("/cameras/{name:path}/places")
def replace_regions(
    name: str, places: CameraRegions, service: ServiceDependency, gallery: GalleryDependency, version: str | None = None
) -> dict[str, Any]:
    """Replace a camera's zones, lines and ignored regions. Only the changed ones are written to the site file.

    It answers 409 if the regions in the file are not those of `version` or, without one, those that the service has.
    The reply has the regions, their new `version`, and the `edit` that undoes it, or null if nothing changed.
    """
    if name not in list_cameras(service, gallery.database):
        raise HTTPException(404, f"There is no camera {name}.")
    edit = None
    with service.site_file_lock:
        expected_version = version or compute_regions_version(service.site.get_regions(name))
        saved_regions = load_site(service.site_file).get_regions(name)
        if compute_regions_version(saved_regions) != expected_version:
            raise ConflictError(
                f"The regions of camera {name} were changed elsewhere, so nothing was saved. Check them, and try again."
            )
        if description := describe_region_edit(name, saved_regions, places):
            require_alert_zones(service.site, {name: places})
            with record_site_edit(gallery.database, service.site_file, description) as site_edit:
                save_regions(service.site_file, name, places)
            edit = site_edit.as_dict()
        service.reload_regions()
    return _serialise_regions(places) | {"edit": edit}
