"""The sequence-numbered event log, and each consumer's delivery offset. formats/5.sql documents the columns.

Bodies are never changed or deleted here. Only `event_erasure` does that.
"""

import json
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from mslg.runtime.gallery.database import Database
from mslg.runtime.tracking.tracklet import MAX_ABSENCE_S

EventMessage = dict[str, Any]


class EventLocation(NamedTuple):
    """The tracklet in which an event happened, and its person. The field names are SQL columns."""

    person: int | None = None
    tracklet: int | None = None  # None once the tracklet has been deleted
    recording: int | None = None
    offset_s: float | None = None  # from the start of the recording, and within the tracklet's span


NO_LOCATION = EventLocation()


class LoggedEvent(NamedTuple):
    sequence: int
    original: int  # the sequence number of the event's first version
    body: EventMessage
    location: EventLocation
    is_redacted: bool  # an erasure changed `body` after consumers may have read it


def _query_events(database: Database, clauses: str, *values: object) -> list[LoggedEvent]:
    columns = f"sequence, ifnull(original, sequence), body, state, {', '.join(EventLocation._fields)}"
    return [
        LoggedEvent(sequence, original, json.loads(body), EventLocation(*location), state == "redacted")
        for sequence, original, body, state, *location in database.execute(
            f"SELECT {columns} FROM events {clauses}", *values
        )
    ]


def append_event(
    database: Database,
    body: EventMessage,
    location: EventLocation = NO_LOCATION,
    *,
    is_current: bool = False,
    replaces: LoggedEvent | None = None,
) -> None:
    """Append `body` to the log.

    Args:
        database: The gallery.
        body: The message, without `sequence` and `original`.
        location: Where it happened. The row is erased with that tracklet or person.
        is_current: Whether `load_current_events` returns it, until another row replaces it.
        replaces: The version that it revises or withdraws.
    """
    if replaces:
        database.execute("UPDATE events SET state = NULL WHERE sequence = ?", replaces.sequence)
    database.insert(
        "events",
        added_at=time.time(),
        body=json.dumps(body),
        original=replaces and replaces.original,
        state="current" if is_current else None,
        **location._asdict(),
        **{key: body.get(key) for key in ("identity", "was", "sighting")},
    )


def move_event(database: Database, original: int, location: EventLocation) -> None:
    """Set the location of all versions of the event whose first sequence number is `original`."""
    database.execute(
        "UPDATE events SET person = ?2, tracklet = ?3, recording = ?4, offset_s = ?5 "
        "WHERE sequence = ?1 OR original = ?1",
        original,
        *location,
    )


def reattach_events(database: Database, recording_id: int, tracklet_id: int | None) -> None:
    """Attach the events of a tracklet that was split to their person's nearest tracklet in the recording.

    With `tracklet_id=None`, this applies to the events whose tracklets were deleted, as by re-indexing.
    """
    nearest_query = """
        SELECT id, max(start_s, min(?3, end_s)) AS clamped_s FROM tracklets
        WHERE recording = ?1 AND person = ?2 AND person > 0 ORDER BY abs(clamped_s - ?3), id LIMIT 1
    """
    condition = "tracklet = ?2" if tracklet_id else "tracklet IS NULL AND ?2 IS NULL"
    for event in _query_events(database, f"WHERE recording = ?1 AND {condition}", recording_id, tracklet_id):
        location = event.location
        for nearest_id, offset_s in database.execute(nearest_query, recording_id, location.person, location.offset_s):
            move_event(database, event.original, location._replace(tracklet=nearest_id, offset_s=offset_s))


def load_current_events(database: Database, person: int, recording_ids: Iterable[int]) -> list[LoggedEvent]:
    """Return the latest version of each of a person's events in `recording_ids`, except withdrawn events."""
    clauses = "WHERE person = ? AND recording = ? AND state IS NOT NULL ORDER BY sequence"
    return [event for recording_id in recording_ids for event in _query_events(database, clauses, person, recording_id)]


def has_events(database: Database, person: int) -> bool:
    """Return whether any event belongs to `person`. An id that was retired keeps its events, unlike an erased one."""
    return bool(database.fetch_value("SELECT 1 FROM events WHERE person = ? LIMIT 1", person))


def get_corrected_id(database: Database, tracklet_id: int | None) -> int | None:
    """Return the `identity` of the tracklet's latest `corrected` event, or None if it has none."""
    return database.fetch_value(
        "SELECT identity FROM events WHERE tracklet = ? AND json_extract(body, '$.event') = 'corrected' "
        "ORDER BY sequence DESC LIMIT 1",
        tracklet_id,
    )


def read_events_after(database: Database, sequence: int, max_count: int) -> list[LoggedEvent]:
    """Return up to `max_count` events with sequence numbers above `sequence`, in ascending order."""
    return _query_events(database, "WHERE sequence > ? ORDER BY sequence LIMIT ?", sequence, max_count)


def get_last_sequence(database: Database) -> int:
    """Return the highest sequence number ever assigned, or 0 if no event has been logged."""
    return database.fetch_value("SELECT seq FROM sqlite_sequence WHERE name = 'events'") or 0


def get_delivered_sequence(database: Database, consumer: str) -> int | None:
    """Return the last sequence number that was delivered to `consumer`, or None for a new consumer."""
    return database.fetch_value("SELECT sequence FROM deliveries WHERE consumer = ?", consumer)


def set_delivered_sequence(database: Database, consumer: str, sequence: int) -> None:
    database.execute("INSERT OR REPLACE INTO deliveries VALUES (?, ?)", consumer, sequence)


def get_legacy_until_s(database: Database, recording_id: int) -> float:
    """Return the offset in seconds up to which the recording was published in gallery format 4 or earlier."""
    return database.fetch_value("SELECT announced_s FROM recordings WHERE id = ?", recording_id)


def is_returning_person(database: Database, tracklet_id: int) -> bool:
    """Return whether the tracklet's person appeared before the sighting that the tracklet begins."""
    query = """
        SELECT 1 FROM tracklets now JOIN recordings here ON here.id = now.recording
        JOIN tracklets past ON past.person = now.person JOIN recordings there ON there.id = past.recording
        WHERE now.id = ?1 AND {} AND CASE
            WHEN there.id = here.id THEN past.end_s < now.start_s - ?2
            WHEN there.start IS NULL OR here.start IS NULL THEN there.id < here.id
            WHEN there.camera = here.camera THEN there.start + past.end_s < here.start + now.start_s - ?2
            ELSE there.start + past.start_s < here.start + now.start_s
        END LIMIT 1
    """
    # The scan is in order of id, so it would be long for each sighting if older footage was indexed later.
    conditions = ("past.id = (SELECT max(id) FROM tracklets WHERE person = now.person)", "1")
    return any(database.fetch_value(query.format(condition), tracklet_id, MAX_ABSENCE_S) for condition in conditions)
