"""Queries on one timeline: a camera's dated recordings, or one undated recording.

Timeline times are Unix times, or else seconds from the start of the undated recording. No query's cost depends on how
much footage lies outside its period.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.people import PART_COLUMNS, SightingPart
from mslg.runtime.gallery.recordings import Recording, load_recordings


class TrackletSpan(NamedTuple):
    start_s: float  # in timeline time
    end_s: float
    added_at: float  # the Unix time at which the tracklet was first stored


def find_timeline_recordings(
    database: Database, member: Recording, since_s: float, until_s: float
) -> dict[int, Recording]:
    """Return `member` and the recordings on its timeline that overlap `since_s` to `until_s`, by id.

    They are in order of start time, as for a report, since that order breaks ties between a sighting's tracklets.
    """
    if not member.start:
        return {member.id: member}
    ids = database.fetch_column(
        "SELECT id FROM recordings INDEXED BY recordings_by_camera WHERE camera = ?1 AND start + duration_s >= ?2 "
        "AND start BETWEEN ?2 - (SELECT max(duration_s) FROM recordings WHERE camera = ?1) AND ?3 AND id != ?4",
        member.camera,
        since_s,
        until_s,
        member.id,
    )
    recordings = [member, *load_recordings(database, ids).values()]
    recordings.sort(key=lambda recording: (recording.unix_start_s, recording.id))
    return {recording.id: recording for recording in recordings}


def list_latest_live_recordings(database: Database, camera: str, max_count: int) -> list[int]:
    query = "SELECT id FROM recordings WHERE camera = ? AND NOT length(path) ORDER BY start DESC LIMIT ?"
    return database.fetch_column(query, camera, max_count)


def load_parts(database: Database, person: int, recording_ids: Iterable[int]) -> list[SightingPart]:
    """Return the person's tracklets in `recording_ids`."""
    query = (
        f"SELECT {PART_COLUMNS} FROM tracklets INDEXED BY tracklet_spans "
        "WHERE recording = ? AND person = ? AND person > 0 ORDER BY id"
    )
    return [SightingPart(*row) for id in recording_ids for row in database.execute(query, id, person)]


def load_live_spans(
    database: Database, recordings: Iterable[Recording], since_s: float = -math.inf, until_s: float = math.inf
) -> list[TrackletSpan]:
    """Return the spans of the assigned tracklets in the live sessions among `recordings` that overlap the period."""
    query = (
        "SELECT ?2 + start_s, ?2 + end_s, added_at FROM tracklets "
        "WHERE recording = ?1 AND person > 0 AND ?2 + end_s >= ?3 AND ?2 + start_s <= ?4"
    )
    return [
        TrackletSpan(*row)
        for recording in recordings
        if not recording.path
        for row in database.execute(query, recording.id, recording.unix_start_s or 0, since_s, until_s)
    ]
