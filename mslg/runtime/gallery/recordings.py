"""Storage of a gallery's recordings. Each is continuous footage of one camera, from a file or a live session."""

import json
import math
import os
import uuid
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta, timezone
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mslg.directories import make_printable
from mslg.errors import MslgError
from mslg.runtime.gallery import frame_times
from mslg.runtime.gallery.database import Database
from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.tracking.indexing_result import IndexingResult
from mslg.runtime.video.reader import VideoSource, get_file_state, open_recording
from mslg.runtime.video.signature import Signature
from mslg.times import format_iso
from mslg.viewport import Viewport

_COLUMNS = (
    "id, camera, name, path, start, utc_offset_s, duration_s, frames, height, width, complete, losses, resumed_at_s, "
    "options"
)
_FILE_RECORD_COLUMNS = "id, file_state, options, complete, camera"


@dataclass(frozen=True, eq=False)
class Recording:
    """The metadata of an indexed file, image sequence or live session."""

    id: int
    camera: str
    name: str  # base name of its result files
    path: Path | None  # None for a live session
    start: datetime | None  # None if the recording is undated
    duration_s: float
    frames: int
    size: tuple[int, int] = field(repr=False)  # height and width in pixels
    complete: bool = field(repr=False)
    decode_errors: list[str] = field(repr=False)
    resumed_at_s: list[float] = field(repr=False)
    options: str | None = field(default=None, repr=False)  # indexing options, as JSON

    @cached_property
    def label(self) -> str:
        """The printable path, or "live" followed by the session's start time or id."""
        return make_printable(str(self.path)) if self.path else f"live {format_iso(self.start) or self.id}"

    @cached_property
    def unix_start_s(self) -> float | None:
        return self.start.timestamp() if self.start else None

    @cached_property
    def source(self) -> Hashable:
        """A key shared by one camera's recordings. It is unique if undated, as equal names do not imply one camera."""
        return (self.camera, self.size) if self.start else self.id

    @property
    def is_on_disk(self) -> bool:
        return bool(self.path and self.path.exists())

    def open(self) -> VideoSource:
        """Open the file or image sequence with the frame rate and the viewport with which it was indexed."""
        assert self.path
        is_image_sequence = self.duration_s and self.path.is_dir()
        fps = self.frames / self.duration_s if is_image_sequence else self.stated_fps
        return open_recording(self.path, fps, self.viewport)

    @property
    def viewport(self) -> Viewport:
        """The crop and rotation of the file's frames to which `size` and the stored boxes refer."""
        return Viewport.from_options(json.loads(self.options or "{}"))

    @property
    def stated_fps(self) -> float | None:
        """The frame rate that the user specified for indexing, or None."""
        return json.loads(self.options or "{}").get("fps")

    def get_playback_ratio(self) -> float:
        """Return the seconds of playback time in the file per second of real time."""
        with suppress(MslgError):
            return self.open().playback_ratio if self.stated_fps and self.path else 1
        return 1

    def get_datetime(self, time_s: float) -> datetime | None:
        """Return the datetime `time_s` seconds after the start, or None if the recording is undated."""
        return self.start and self.start + timedelta(seconds=time_s)

    def as_dict(self) -> dict[str, Any]:
        times = {
            "start": format_iso(self.start),
            "end": format_iso(self.get_datetime(self.duration_s)),
            "duration_s": round(self.duration_s, 3),
        }
        return {"id": self.id, "camera": self.camera, "recording": self.label, **times, "complete": self.complete}


class RecordingFilter(NamedTuple):
    """Selects recordings by camera and period. The defaults match every recording."""

    cameras: Collection[str] = ()
    period_s: tuple[float, float] | None = None  # Unix times, which may be infinite; excludes undated recordings

    @classmethod
    def from_datetimes(
        cls, cameras: Collection[str], since: datetime | None, until: datetime | None
    ) -> "RecordingFilter":
        period_s = since.timestamp() if since else -math.inf, until.timestamp() if until else math.inf
        return cls(cameras, period_s if since or until else None)

    def build_condition(self) -> tuple[str, list[object]]:
        """Return an SQL condition on the `recordings` table, and the values of its placeholders."""
        conditions = ["1"]
        if self.cameras:
            conditions.append(f"camera IN ({', '.join('?' * len(self.cameras))})")
        if self.period_s:
            conditions.append("start + duration_s >= ? AND start <= ?")
        return " AND ".join(conditions), [*self.cameras, *(self.period_s or ())]


class FileRecord(NamedTuple):
    """The stored state that determines whether a recording's file must be indexed again."""

    recording: int
    file_state: str | None
    options: str | None  # JSON
    complete: bool
    camera: str


def _query_recordings(database: Database, condition: str, *values: object) -> Iterator[Recording]:
    for row in database.execute(f"SELECT {_COLUMNS} FROM recordings WHERE {condition}", *values):
        id, camera, name, path, start, offset_s, duration_s, frames, height, width, complete, *json_columns = row
        decode_errors, resumed_at_s, options = json_columns
        yield Recording(
            id=id,
            camera=camera,
            name=name,
            path=Path(os.fsdecode(path)) if path else None,
            start=None if start is None else datetime.fromtimestamp(start, timezone(timedelta(seconds=offset_s))),
            duration_s=duration_s,
            frames=frames,
            size=(height, width),
            complete=bool(complete),
            decode_errors=json.loads(decode_errors),
            resumed_at_s=json.loads(resumed_at_s),
            options=options,
        )


def load_recordings(database: Database, ids: Iterable[int]) -> dict[int, Recording]:
    """Return the recordings by id, in the order of `ids`. Removed recordings are omitted."""
    return {id: recording for id in ids for recording in _query_recordings(database, "id = ?", id)}


def find_recordings(database: Database, criteria: RecordingFilter) -> list[Recording]:
    """Return the recordings that match `criteria` in order of start time, with undated ones first."""
    condition, values = criteria.build_condition()
    recordings = _query_recordings(database, condition, *values)  # ORDER BY would defeat the period's index
    return sorted(recordings, key=lambda recording: (bool(recording.start), recording.unix_start_s, recording.id))


def find_recording_ids(database: Database, criteria: RecordingFilter, among: Iterable[int] | None = None) -> list[int]:
    """Return the ids of the recordings that match `criteria`. `among` restricts the search to those ids."""
    condition, values = criteria.build_condition()
    if among is None:
        return database.fetch_column(f"SELECT id FROM recordings WHERE {condition}", *values)
    # NOT INDEXED keeps the lookup by id, instead of a scan of all of a camera's recordings.
    query = f"SELECT id FROM recordings NOT INDEXED WHERE {condition} AND id IN (SELECT value FROM json_each(?))"
    return database.fetch_column(query, *values, json.dumps(list(among)))


def list_recordings(database: Database) -> list[Recording]:
    """Return all recordings in order of start time, with undated ones first."""
    return find_recordings(database, RecordingFilter())


def find_recordings_between(database: Database, since_s: float, until_s: float) -> list[Recording]:
    """Return the recordings that overlap the Unix times `since_s` to `until_s`, in order of start time."""
    return find_recordings(database, RecordingFilter(period_s=(since_s, until_s)))


def find_views_of_file(database: Database, recording_id: int) -> list[Recording]:
    """Return the recordings that were indexed from the same file as this one. A mosaic has one for each camera."""
    condition = "(path, digest) IS (SELECT path, digest FROM recordings WHERE id = ?)"
    return list(_query_recordings(database, condition, recording_id))


def find_newest_file(database: Database, camera: str) -> Recording | None:
    """Return the recording of `camera` with the latest start time, excluding live sessions."""
    return next(
        _query_recordings(database, "camera = ? AND length(path) ORDER BY start DESC, id DESC LIMIT 1", camera), None
    )


def get_last_recorded_s(database: Database) -> float | None:
    """Return the Unix time at which the latest recording ends, or None if no recording is dated."""
    return database.fetch_value("SELECT max(start + duration_s) FROM recordings")


def sort_by_start(database: Database, ids: Collection[int]) -> list[int]:
    return [id for id in database.fetch_column("SELECT id FROM recordings ORDER BY start, id") if id in ids]


def list_cameras(database: Database) -> list[str]:
    return database.fetch_column("SELECT DISTINCT camera FROM recordings ORDER BY 1")


def load_frame_times(database: Database, recording_id: int) -> np.ndarray:
    """Return the time of each frame (n,), in seconds from the start of the recording."""
    return frame_times.unpack_times(
        database.fetch_value("SELECT frame_times FROM recordings WHERE id = ?", recording_id)
    )


def load_file_records(database: Database, cameras: Collection[str] = ()) -> dict[str, FileRecord]:
    """Return, by path, the file record of the most recently added recording at that path, of `cameras` if given."""
    condition, values = RecordingFilter(cameras).build_condition()
    query = f"SELECT path, {_FILE_RECORD_COLUMNS} FROM recordings WHERE {condition} ORDER BY id"
    rows = database.iterate_rows(query, *values)
    return {os.fsdecode(path): FileRecord(*columns) for path, *columns in rows}


def load_file_record(database: Database, recording_id: int) -> FileRecord:
    return FileRecord(*database.execute(f"SELECT {_FILE_RECORD_COLUMNS} FROM recordings WHERE id = ?", recording_id)[0])


def find_similar_signatures(database: Database, head: str, name_timestamp: str) -> dict[int, Signature]:
    """Return the signatures, by id and newest first, of the recordings whose first frame has the hash `head`.

    If `name_timestamp` is not empty, recordings with a different timestamp in their file name are excluded.
    """
    query = "SELECT id, head, pictures, digest FROM recordings WHERE head = ?"
    if name_timestamp:
        rows = database.execute(f"{query} AND named IN (?, '') ORDER BY id DESC", head, name_timestamp)
    else:
        rows = database.execute(f"{query} ORDER BY id DESC", head)
    return {id: Signature(*signature) for id, *signature in rows}


def has_indexed_content(database: Database, recording: Recording) -> bool:
    """Return whether the recording's file still contains the indexed footage. A ring buffer reuses file names.

    A file whose size and modification time are unchanged is not opened.
    """
    query = "SELECT file_state, fingerprint, head, pictures, digest FROM recordings WHERE id = ?"
    rows = database.execute(query, recording.id)
    if not rows or not recording.path or not (state := get_file_state(recording.path)):
        return False
    indexed_state, fingerprint, head, *signature_fields = rows[0]
    if state == indexed_state or head == "":  # a run without a gallery file computes no signature
        return True
    with suppress(MslgError, OSError):
        return _has_content(recording.path, state, fingerprint if head is None else Signature(head, *signature_fields))
    return False


@lru_cache(1024)  # a video player sends many range requests for one file
def _has_content(path: Path, state: str, expected: Signature | str) -> bool:
    """Compare with a signature, or with format 1's SHA-256. `state` invalidates the cache when the file changes."""
    video = open_recording(path)
    if isinstance(expected, str):
        return video.compute_content_hash() == expected
    return video.compute_signature(1).head == expected.head and video.compute_signature(expected.pictures) == expected


class Predecessor(NamedTuple):
    """A stored recording of which an unrecognised file may be a truncated or re-encoded version."""

    recording: Recording
    has_same_origin: bool  # the file may be a prefix of it, or shares its camera and start time or its dated path


def find_predecessors(
    database: Database,
    path: Path,
    *,
    signature: Signature,
    named: str,
    camera: str,
    start: datetime | None,
    duration_s: float,
) -> list[Predecessor]:
    """Return up to 20 predecessors of the file at `path`, the most likely first.

    `named` is the timestamp in the file's name, or empty. A recording with a different timestamp in its name is not
    matched by its first frame or by its duration. The other arguments are the file's metadata.
    """
    same_origin = (
        "(head = ?2 AND pictures > ?7) OR (camera = ?4 AND start = ?5) OR (path = ?1 AND ?3 != '' AND named = ?3)"
    )
    candidate_queries = [
        "SELECT max(id) FROM recordings WHERE path = ?1",
        "SELECT id FROM recordings WHERE head = ?2 AND (?3 = '' OR named IN (?3, ''))",
        "SELECT id FROM recordings WHERE camera = ?4 AND start = ?5",
        # A renamed copy matters only if indexing it would undo an erasure.
        "SELECT id FROM recordings r WHERE EXISTS (SELECT * FROM erasures) "
        "AND abs(duration_s - ?6) < 0.5 AND (?3 = '' OR named IN (?3, '')) "
        "AND EXISTS (SELECT * FROM erasures WHERE recording = r.id) ORDER BY id DESC LIMIT 20",
    ]
    union = " UNION ALL ".join(f"SELECT * FROM ({query})" for query in candidate_queries)
    rows = database.execute(
        f"SELECT id, ifnull({same_origin}, 0) FROM recordings WHERE id IN ({union}) AND length(path) "
        "ORDER BY path = ?1 DESC, 2 DESC, id DESC LIMIT 20",
        *(
            os.fsencode(path),
            signature.head,
            named,
            camera,
            start and start.timestamp(),
            duration_s,
            signature.pictures,
        ),
    )
    recordings = load_recordings(database, [id for id, _ in rows])
    return [Predecessor(recordings[id], bool(has_same_origin)) for id, has_same_origin in rows]


def find_single_frame_recording(database: Database, path: Path) -> int | None:
    """Return the id of a one-frame recording of `path`, whose frame may have been incomplete when it was indexed."""
    return database.fetch_value(
        "SELECT id FROM recordings WHERE path = ? AND frames = 1 AND length(head)", os.fsencode(path)
    )


def has_recordings_without_signature(database: Database) -> bool:
    """Return whether any file has only a content hash and no signature, as in format 1."""
    return database.fetch_value("SELECT id FROM recordings WHERE head IS NULL AND length(path) LIMIT 1") is not None


def find_by_hash(database: Database, content_hash: str) -> int | None:
    return database.fetch_value("SELECT id FROM recordings WHERE fingerprint = ?", content_hash)


def add_recording(database: Database, size: tuple[int, int]) -> int:
    """Insert an empty recording of `size` (height, width) and return its id. The `set_*` functions populate it."""
    return database.insert(
        "recordings",
        fingerprint=str(uuid.uuid4()),
        camera="",
        path=b"",
        height=size[0],
        width=size[1],
        complete=True,
        losses="[]",
        frame_times=frame_times.pack_times(np.empty(0)),
    )


def set_camera_and_start(database: Database, recording_id: int, camera: str, name: str, start: datetime | None) -> None:
    utc_offset = start.utcoffset() if start else None
    time_columns = {
        "start": start and start.timestamp(),
        "utc_offset_s": None if utc_offset is None else utc_offset.total_seconds(),
    }
    database.update("recordings", recording_id, camera=camera, name=name, **time_columns)


def set_size(database: Database, recording_id: int, size: tuple[int, int]) -> None:
    database.update("recordings", recording_id, height=size[0], width=size[1])


def rename_cameras(database: Database, cameras_by_recording_id: Mapping[int, str]) -> None:
    database.execute_many("UPDATE recordings SET camera = ?2 WHERE id = ?1", cameras_by_recording_id.items())


def set_file_record(
    database: Database,
    recording_id: int,
    path: Path,
    signature: Signature,
    *,
    file_state: str,
    options: str,
    named: str,
) -> None:
    """Store the values that identify a recording's file. `named` is the timestamp in the file's name, or empty."""
    values = {"file_state": file_state, "options": options, "named": named, **signature._asdict()}
    database.update("recordings", recording_id, path=os.fsencode(path), **values)


def set_indexing_result(
    database: Database, recording_id: int, result: IndexingResult, resumed_at_s: list[float]
) -> None:
    """Store a recording's frame times and decode status, and mark it provisional until `confirm_recordings`."""
    database.update(
        "recordings",
        recording_id,
        frame_times=frame_times.pack_times(result.frame_times),
        frames=len(result.frame_times),
        duration_s=frame_times.compute_duration(result.frame_times),
        complete=result.complete,
        losses=json.dumps(result.decode_errors),
        resumed_at_s=json.dumps(resumed_at_s),
        provisional=True,
    )


def set_live_duration(database: Database, recording_id: int, duration_s: float, frames: int) -> None:
    database.update("recordings", recording_id, duration_s=duration_s, frames=frames)


def list_provisional(database: Database) -> list[int]:
    """Return the ids of the recordings whose run has not finished, so that their person ids may still change."""
    return database.fetch_column("SELECT id FROM recordings WHERE provisional")


def confirm_recordings(database: Database, recording_ids: Iterable[int]) -> None:
    """Clear the provisional flag of `recording_ids`."""
    database.execute_many("UPDATE recordings SET provisional = 0 WHERE id = ?", ([id] for id in recording_ids))


def set_calibrations(database: Database, calibrations: Mapping[int, Calibration | None]) -> None:
    """Store `calibrations`, keyed by recording id, and invalidate the appearances of those recordings' people."""
    for recording_id, calibration in calibrations.items():
        offset, threshold = (calibration.offset.tobytes(), calibration.threshold) if calibration else (None, None)
        database.update("recordings", recording_id, camera_offset=offset, threshold=threshold)
        invalidation_query = (
            "UPDATE people SET appearance = NULL WHERE id IN (SELECT person FROM tracklets WHERE recording = ?)"
        )
        database.execute(invalidation_query, recording_id)
