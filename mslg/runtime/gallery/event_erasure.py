"""Erasure from the event log. Call each function in the transaction that deletes the subject, before the deletion.

An `erased` event lists the sequence numbers that were deleted, so that consumers can delete their copies.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.events import append_event
from mslg.runtime.tracking.tracklet import Tracklet

_IN_LIST = "IN (SELECT value FROM json_each(?1))"
_SET_REDACTED = "state = CASE WHEN state IS NOT NULL THEN 'redacted' END"


def erase_tracklet_events(database: Database, tracklets: Sequence[Tracklet]) -> None:
    """Delete the events of `tracklets`, and remove their ids from other events.

    Events whose own tracklet is gone may show the same people, so they are deleted too: those of the same person in
    the recording, and those of a retired id in the same time span.
    """
    ids = json.dumps([tracklet.id for tracklet in tracklets])
    sequences = database.fetch_column(f"SELECT sequence FROM events WHERE tracklet {_IN_LIST}", ids)
    for tracklet in tracklets:
        sequences += database.fetch_column(
            "SELECT sequence FROM events INDEXED BY detached_events WHERE tracklet IS NULL AND recording = ? AND "
            "(person = ? OR (offset_s BETWEEN ? AND ? AND NOT EXISTS (SELECT * FROM people WHERE id = person)))",
            tracklet.recording,
            tracklet.person,
            tracklet.start_s,
            tracklet.end_s,
        )
    _delete_events(database, f"sequence {_IN_LIST}", json.dumps(sequences))
    database.execute(
        f"UPDATE events SET sighting = tracklet, body = json_set(body, '$.sighting', tracklet), {_SET_REDACTED} "
        f"WHERE sighting IS NOT tracklet AND sighting {_IN_LIST}",
        ids,
    )


def erase_person_events(database: Database, person: int) -> None:
    """Delete a person's events, and remove their id and the ids that were merged into it from other events."""
    _delete_events(database, "person = ?", person)
    ids = json.dumps([person, *database.fetch_column("SELECT old FROM merges WHERE new = ?", person)])
    database.execute(
        f"UPDATE events SET identity = person, body = json_set(body, '$.identity', person), {_SET_REDACTED} "
        f"WHERE identity != person AND identity {_IN_LIST}",
        ids,
    )
    database.execute(
        f"UPDATE events SET was = NULL, body = json_set(body, '$.was', NULL) WHERE was IS NOT NULL AND was {_IN_LIST}",
        ids,
    )


def erase_recording_events(database: Database, recording_id: int) -> None:
    """Delete the remaining events of a recording that has no tracklets."""
    _delete_events(database, "tracklet IS NULL AND recording = ?", recording_id)


def delete_logged_before(database: Database, cutoff_s: float, max_count: int) -> int:
    """Delete up to `max_count` events that were logged before the Unix time `cutoff_s`, and return the count.

    An event that has a tracklet is not deleted here, since it expires with the tracklet.
    """
    sequences = database.fetch_column(
        "SELECT sequence FROM events WHERE tracklet IS NULL AND added_at < ? LIMIT ?", cutoff_s, max_count
    )
    with database.transaction():
        _delete_events(database, f"sequence {_IN_LIST} OR original {_IN_LIST}", json.dumps(sequences))
    return len(sequences)


def _delete_events(database: Database, condition: str, value: object) -> None:
    """Delete the rows that match the SQL `condition`, and log one `erased` event for each camera."""
    originals_by_camera = defaultdict(set)
    for original, camera, person in database.execute(
        f"DELETE FROM events WHERE {condition} "
        "RETURNING ifnull(original, sequence), json_extract(body, '$.camera'), person",
        value,
    ):
        if person:
            originals_by_camera[camera].add(original)
    now = datetime.now(UTC).isoformat(timespec="milliseconds")
    for camera, originals in originals_by_camera.items():
        append_event(
            database, {"event": "erased", "camera": camera, "time": now, "time_s": 0.0, "originals": sorted(originals)}
        )
