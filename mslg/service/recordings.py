"""API routes that play recordings: their files, their people's outlines, and transcoded clips."""

import threading
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import FileResponse

from mslg.errors import MslgError
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.selection import Selection
from mslg.runtime.gallery.recordings import Recording, find_views_of_file, has_indexed_content, load_recordings
from mslg.runtime.results.contents import Contents
from mslg.runtime.results.playback import MISSING_SOURCE, build_outlines, build_source, is_browser_playable
from mslg.runtime.results.redaction import find_redacted_spans
from mslg.runtime.results.transcoding import transcode_span, transcode_subject_span
from mslg.service.requests import (
    ID_LIMIT,
    BrowserDependency,
    ExistingIdentity,
    GalleryDependency,
    Id,
    Seconds,
    ServiceDependency,
)
from mslg.viewport import FULL_VIEWPORT

router = APIRouter(prefix="/api/recordings", tags=["recordings"])
_MEDIA_TYPES = {".webm": "video/webm", ".mkv": "video/x-matroska", ".ts": "video/mp2t"}
_MAX_CLIP_S = 30
_transcoding_slots = threading.Semaphore(2)  # leaves CPU time for the cameras


def _find_playable_recording(database: Database, id: int) -> Recording | None:
    """Return the recording, unless it was seen live, or its file is gone or has changed since it was indexed."""
    recording = load_recordings(database, [id]).get(id)
    return recording if recording and has_indexed_content(database, recording) else None


def _require_playable_recording(database: Database, id: int) -> Recording:
    if not (recording := _find_playable_recording(database, id)):
        raise HTTPException(404, f"Recording {id} has no file, or its file is no longer the one that was indexed.")
    return recording


def _shows_erased_people(database: Database, recording_id: int) -> bool:
    """Return whether the recording's file shows anyone who was erased, even in another camera's part of a mosaic."""
    return any(find_redacted_spans(database, view) for view in find_views_of_file(database, recording_id))


@router.get("/{recording}/video", response_class=FileResponse)
def get_video(recording: Id, gallery: GalleryDependency) -> Response:
    """Return the recording's video file, unless it has changed since it was indexed, or shows someone erased."""
    path = _require_playable_recording(gallery.database, recording).path
    if not path or not path.is_file():
        raise HTTPException(404, f"Recording {recording} is a directory of frames. Request clip.mp4 instead.")
    if _shows_erased_people(gallery.database, recording):
        raise HTTPException(409, f"Recording {recording} shows someone who was erased. Request clip.mp4 instead.")
    return FileResponse(path, media_type=_MEDIA_TYPES.get(path.suffix.lower(), "video/mp4"))


@router.get("/{recording}/clip.mp4", response_class=Response)
def get_clip(
    recording: Id,
    gallery: GalleryDependency,
    start_s: Seconds,
    end_s: Seconds,
    subject: Annotated[int | None, Query(ge=1, lt=ID_LIMIT, description="Blur everyone but this person.")] = None,
) -> Response:
    """Return up to 30 seconds of any recording as H.264, at up to 720p and without sound. Erased people are blurred."""
    if not 0 <= end_s - start_s <= _MAX_CLIP_S:
        raise MslgError(f"end_s must be 0 to {_MAX_CLIP_S} s after start_s: got start_s={start_s}, end_s={end_s}.")
    stored_recording = _require_playable_recording(gallery.database, recording)
    with _transcoding_slots:
        if subject is None:
            video = transcode_span(gallery.database, stored_recording, start_s, end_s)
        else:
            detector = gallery.load_detector()
            video = transcode_subject_span(gallery.database, stored_recording, start_s, end_s, subject, detector)
    if not video:
        raise HTTPException(404, f"Recording {recording} has no frame to show from {start_s:g} s to {end_s:g} s.")
    return Response(video, media_type="video/mp4")


@router.get("/{recording}/source", include_in_schema=False)
def get_source(
    recording: Id, service: ServiceDependency, gallery: GalleryDependency, start_s: Seconds, end_s: Seconds
) -> dict[str, Any]:
    """Return the player's source, with everyone's outlines from `start_s` to `end_s`."""
    if not (stored_recording := _find_playable_recording(gallery.database, recording)):
        return MISSING_SOURCE
    contents = Contents(gallery.database, Selection({recording: stored_recording}, site=service.site), [])
    tracks = contents.load_tracks(stored_recording, span_s=(start_s, end_s))
    assert stored_recording.path
    is_file_playable = (
        stored_recording.viewport == FULL_VIEWPORT
        and is_browser_playable(stored_recording.path)
        and not _shows_erased_people(gallery.database, recording)
    )
    return build_source(stored_recording, tracks, f"api/recordings/{recording}/video" if is_file_playable else None)


@router.get("/{recording}/outlines/{identity}")
def get_outlines(
    recording: Id, identity: ExistingIdentity, browser: BrowserDependency, gallery: GalleryDependency
) -> list[list[float]]:
    """Return the person's boxes as rows of time, left, top, right and bottom.

    Times are in seconds, and coordinates are in thousandths of the frame size.
    """
    person = browser.load_person(identity)
    stored_recording = browser.selection.recordings.get(recording)
    if not stored_recording or not has_indexed_content(gallery.database, stored_recording):
        return []
    tracks = Contents(gallery.database, browser.selection, [person]).load_tracks(stored_recording, identity)
    return build_outlines(tracks, stored_recording.size).get(identity, [])
