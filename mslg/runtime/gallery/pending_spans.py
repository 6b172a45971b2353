"""The queue of time spans whose events may differ from the log. Triggers in formats/5.sql add most of them."""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.timelines import find_timeline_recordings
from mslg.runtime.gallery.recordings import Recording, load_recordings
from mslg.runtime.tracking.tracklet import MAX_ABSENCE_S, Tracklet


class PendingSpan(NamedTuple):
    """A row of `pending_spans`. Times are in seconds from the start of the recording."""

    id: int
    recording: int
    person: int
    start_s: float
    end_s: float
    is_backfill: bool  # the footage was published before, so its new events are logged as revisions
    is_deferred: bool  # only the end of a sighting that may continue is unpublished


def _query_spans(database: Database, condition: str, *values: object) -> list[PendingSpan]:
    query = f"SELECT {', '.join(PendingSpan._fields)} FROM pending_spans WHERE {condition}"
    return [PendingSpan(*row) for row in database.execute(query, *values)]


def load_spans(database: Database, recording_ids: Iterable[int], person: int | None = None) -> list[PendingSpan]:
    """Return the pending spans in `recording_ids`, of `person` or else of everyone."""
    condition = "recording IN (SELECT value FROM json_each(?))"
    if person is None:
        return _query_spans(database, condition, json.dumps(list(recording_ids)))
    return _query_spans(database, f"{condition} AND +person = ?", json.dumps(list(recording_ids)), person)


def count_spans_by_recording(database: Database) -> dict[int, int]:
    """Return the number of pending spans by recording id, in order of the recordings' start times."""
    return dict(
        database.execute(
            "SELECT recording, span_count FROM (SELECT recording, count(*) span_count FROM pending_spans GROUP BY 1) "
            "CROSS JOIN recordings ON id = recording ORDER BY start, id"
        )
    )


def delete_spans(database: Database, spans: Iterable[PendingSpan]) -> None:
    database.execute_many("DELETE FROM pending_spans WHERE id = ?", ([span.id] for span in spans))


def defer_departure(database: Database, recording_id: int, person: int, end_s: float) -> None:
    """Keep the end of a person's open sighting pending, at `end_s` seconds from the start of the recording."""
    database.execute(
        "INSERT INTO pending_spans (recording, person, start_s, end_s, is_backfill, is_deferred) "
        "VALUES (?1, ?2, ?3, ?3, 0, 1) ON CONFLICT (recording, person, is_backfill) "
        "DO UPDATE SET start_s = min(start_s, ?3), end_s = max(end_s, ?3) WHERE ?3 NOT BETWEEN start_s AND end_s",
        recording_id,
        person,
        end_s,
    )


def mark_overlapping_files(database: Database, recording: Recording, spans: Collection[PendingSpan]) -> None:
    """If `recording` is live, mark the file tracklets whose events its changed `spans` may supersede or expose."""
    if recording.path or (start_s := recording.unix_start_s) is None or not spans:
        return
    since_s = start_s + min(span.start_s for span in spans) - MAX_ABSENCE_S
    until_s = start_s + max(span.end_s for span in spans) + MAX_ABSENCE_S
    for file in find_timeline_recordings(database, recording, since_s, until_s).values():
        if file.path:
            database.execute(
                "INSERT INTO new_pending_spans SELECT recording, person, start_s, end_s, ?4 FROM tracklets "
                "WHERE recording = ?1 AND person > 0 AND end_s >= ?2 AND start_s <= ?3",
                file.id,
                since_s - (file.unix_start_s or 0),
                until_s - (file.unix_start_s or 0),
                all(span.is_backfill for span in spans),
            )


def delete_person_spans(database: Database, person: int) -> None:
    """Delete the spans of a person who is being erased, since together they are that person's path."""
    for span in _query_spans(database, "person = ?", person):
        recording = load_recordings(database, [span.recording])[span.recording]
        mark_overlapping_files(database, recording, [span])
    database.execute("DELETE FROM pending_spans WHERE person = ?", person)


@contextmanager
def mark_as_backfill(database: Database, tracklets: Sequence[Tracklet]) -> Iterator[None]:
    """Convert the spans that the block's deletion of published `tracklets` adds to backfill.

    What remains of a sighting then has a new start or end, which consumers must not take for an arrival or departure.
    """
    condition = "recording = ? AND person = ? AND NOT is_backfill"
    keys = {(tracklet.recording, tracklet.person) for tracklet in tracklets}
    published_keys = [key for key in keys if not _query_spans(database, condition, *key)]
    yield
    columns = "recording, person, start_s, end_s"
    database.execute_many(
        f"INSERT INTO new_pending_spans SELECT {columns}, 1 FROM pending_spans WHERE {condition}", published_keys
    )
    database.execute_many(f"DELETE FROM pending_spans WHERE {condition}", published_keys)


def load_published_regions(database: Database) -> dict[str, str]:
    """Return, by camera, the JSON of the regions that its logged events were computed with."""
    return dict(database.execute("SELECT camera, regions FROM event_regions"))


def register_regions(database: Database, camera: str, regions_json: str) -> None:
    """Record the regions of a camera whose events are published for the first time."""
    database.execute("INSERT OR IGNORE INTO event_regions VALUES (?, ?)", camera, regions_json)


def replace_regions(database: Database, camera: str, regions_json: str) -> None:
    """Record a camera's changed regions, and mark all of its tracklets as backfill."""
    with database.transaction():
        database.execute("UPDATE event_regions SET regions = ? WHERE camera = ?", regions_json, camera)
        database.execute(
            "INSERT INTO new_pending_spans SELECT recording, person, min(start_s), max(end_s), 1 FROM tracklets "
            "WHERE person > 0 AND recording IN (SELECT id FROM recordings WHERE camera = ?) GROUP BY 1, 2",
            camera,
        )
