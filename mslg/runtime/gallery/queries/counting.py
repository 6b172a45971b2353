"""The queries that load a count index.

Times are timeline times: Unix times, or else seconds from the start of an undated recording.
"""

import json
from collections.abc import Collection, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.people import PART_COLUMNS, SightingPart
from mslg.runtime.tracking.tracklet import COLUMNS

_IN_LIST = "IN (SELECT value FROM json_each(?))"
_RECORDING_BATCH_SIZE = 500  # per statement; a long-running one would block writers

# The columns of `iterate_tracklet_summaries`, after the camera's name.
TRACKLET_SUMMARY_FIELDS = [
    ("tracklet", "i8"),
    ("person", "i8"),
    ("recording", "i8"),
    ("undated_recording", "i8"),  # equals `recording` if that is undated, and is otherwise 0
    ("is_dated", "?"),
    ("is_live", "?"),
    ("height", "i4"),  # of the frame, in pixels
    ("width", "i4"),
    ("origin_s", "f8"),  # the start of the recording
    ("start_s", "f8"),
    ("end_s", "f8"),
    ("checksum", "f8"),  # of its position and travel, to detect new boxes in an unchanged span
]


class FootageExtent(NamedTuple):
    """The time that some recordings cover. A field is None if there is no such recording."""

    dated_span_s: tuple[float, float] | None
    max_undated_s: float | None  # the duration of the longest undated recording


def iterate_tracklet_summaries(database: Database, recording_ids: Collection[int] | None) -> Iterator[list[Any]]:
    """Yield batches of the assigned tracklets in `recording_ids`, or in all recordings if it is None.

    Each row has the camera's name, followed by `TRACKLET_SUMMARY_FIELDS`.
    """
    # Only the checksum is not in the index. Files rarely change, so the first load skips theirs, at the cost that
    # a file's first change replaces all of its rows.
    checksum = "iif(length(path), 0, x + y + travel)" if recording_ids is None else "x + y + travel"
    query = (
        "SELECT camera, t.id, person, r.id, (start IS NULL) * r.id, start NOT NULL, NOT length(path), height, width, "
        f"ifnull(start, 0), ifnull(start, 0) + start_s, ifnull(start, 0) + end_s, {checksum} "
        "FROM recordings r CROSS JOIN tracklets t INDEXED BY tracklet_spans ON r.id = recording "
        f"WHERE r.id {_IN_LIST} AND person > 0"
    )
    ids = database.fetch_column("SELECT id FROM recordings") if recording_ids is None else recording_ids
    for batch in batched(sorted(ids), _RECORDING_BATCH_SIZE):
        yield database.execute(query, json.dumps(batch))


def load_parts_by_id(database: Database, tracklet_ids: Sequence[int]) -> dict[int, SightingPart]:
    """Return the tracklets in `tracklet_ids` that still exist, by id."""
    query = f"SELECT {PART_COLUMNS} FROM tracklets WHERE id {_IN_LIST}"
    return {row[0]: SightingPart(*row) for row in database.execute(query, json.dumps(tracklet_ids))}


def load_rows_by_id(database: Database, tracklet_ids: Sequence[int]) -> dict[int, np.ndarray]:
    """Return the rows (n, COLUMNS) of the tracklets in `tracklet_ids` that still exist, by id."""
    rows = database.execute(f"SELECT id, boxes FROM tracklets WHERE id {_IN_LIST}", json.dumps(tracklet_ids))
    return {id: np.frombuffer(boxes).reshape(-1, COLUMNS) for id, boxes in rows}


def find_footage_extent(database: Database, cameras: Collection[str]) -> FootageExtent:
    """Return the extent of the recordings of `cameras`."""
    by_camera = "recordings INDEXED BY recordings_by_camera WHERE camera = ?1"
    query = f"""
        SELECT
            (SELECT min(start) FROM {by_camera} AND start NOT NULL),
            (SELECT max(start + duration_s) FROM {by_camera} AND start >=
                (SELECT max(start) FROM {by_camera}) - (SELECT max(duration_s) FROM recordings WHERE camera = ?1)),
            (SELECT max(duration_s) FROM {by_camera} AND start IS NULL)
    """
    rows = [database.execute(query, camera)[0] for camera in cameras]
    starts_s, ends_s, durations_s = ([row[column] for row in rows if row[column] is not None] for column in range(3))
    return FootageExtent((min(starts_s), max(ends_s)) if starts_s else None, max(durations_s, default=None))
