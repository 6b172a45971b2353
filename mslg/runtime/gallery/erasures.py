"""Erasure of tracklets, people and recordings, and the erasure records that prevent re-indexing.

Call the functions that write inside a transaction.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.runtime.gallery import event_erasure, history, pending_spans
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.enrolled_photos import IS_ENROLLED
from mslg.runtime.gallery.identities import collect_person_ids, invalidate_appearances
from mslg.runtime.gallery.masks import mask_tracklets
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.gallery.tracklets import StoredTracklet, delete_tracklets

_MIN_PLAUSIBLE_START_S = 978_307_200  # 2001: a recorder whose clock was never set writes 1970 or 2000
_OVERLAP_TOLERANCE_S = 2  # apparent overlap that is tolerated between a camera's consecutive files
_DURATION_TOLERANCE_S = 0.5  # between two versions of one file
_FOOTAGE_EXPIRED = f"(start > {_MIN_PLAUSIBLE_START_S} AND start + end_s < ?1)"
_IS_LEGACY = "ifnull(added_at <= (SELECT legacy_added_until FROM erasure_state), 0)"
_HAS_TRACKLETS = "EXISTS (SELECT * FROM tracklets WHERE person = people.id)"
_DATED_TRACKLETS = "FROM tracklets t JOIN recordings r ON r.id = recording"


class ErasureKind(StrEnum):
    """The value of the `erasures.kind` column, which formats/4.sql documents."""

    MASKED = "masked"
    UNMASKED = "unmasked"
    EXEMPT = "exempt"


class Erasure(NamedTuple):
    """A time span in seconds from the start of a recording."""

    start_s: float
    end_s: float
    kind: ErasureKind


def get_token(database: Database) -> str | None:
    """Return a value that changes with each erasure, or None if nothing was ever erased."""
    return database.fetch_value("SELECT token FROM erasure_state")


def load_erasures(database: Database, recording_id: int) -> list[Erasure]:
    rows = database.execute("SELECT start_s, end_s, kind FROM erasures WHERE recording = ?", recording_id)
    return [Erasure(start_s, end_s, ErasureKind(kind)) for start_s, end_s, kind in rows]


def load_footage_erasures(database: Database, recording: Recording) -> list[Erasure]:
    """Return the spans, in the seconds of `recording`, in which someone was erased from any version of its footage."""
    query = (
        "SELECT removed.id FROM recordings r JOIN removed_recordings removed USING (head) "
        "WHERE r.id = ? AND (r.named = '' OR removed.named IN (r.named, ''))"
    )
    offsets_s: dict[int, float] = dict.fromkeys([recording.id, *database.fetch_column(query, recording.id)], 0)
    if (start_s := recording.unix_start_s) is not None:
        for id, other_start_s in find_concurrent(database, recording.camera, start_s, recording.duration_s).items():
            offsets_s.setdefault(id, other_start_s - start_s)
    return [
        Erasure(erasure.start_s + offset_s, erasure.end_s + offset_s, erasure.kind)
        for id, offset_s in offsets_s.items()
        for erasure in load_erasures(database, id)
        if erasure.kind != ErasureKind.EXEMPT
    ]


def add_erasures(database: Database, recording_id: int, erasures: Iterable[Erasure]) -> None:
    database.execute_many(
        "INSERT INTO erasures VALUES (?, ?, ?, ?)", ((recording_id, *erasure) for erasure in erasures)
    )


def retime_erasures(database: Database, recording_id: int, old_times: np.ndarray, new_times: np.ndarray) -> None:
    """Keep a recording's erasures on the same frames when those frames' times change, as with another `--fps`."""
    retimed = []
    for erasure in load_erasures(database, recording_id):
        start_s, end_s = np.interp([erasure.start_s, erasure.end_s], old_times, new_times).tolist()
        retimed.append(Erasure(start_s, end_s, erasure.kind))
    database.execute("DELETE FROM erasures WHERE recording = ?", recording_id)
    add_erasures(database, recording_id, retimed)


def find_concurrent(database: Database, camera: str, start_s: float, duration_s: float) -> dict[int, float]:
    """Return the Unix start times, by id, of the recordings of `camera` that overlap `duration_s` from `start_s`.

    Removed recordings are included. The result is empty if the gallery has no erasures.
    """
    query = f"""
        SELECT id, start FROM (
            SELECT id, start, duration_s FROM recordings INDEXED BY recordings_by_camera WHERE camera = ?1
            AND start BETWEEN ?2 - (SELECT max(duration_s) FROM recordings WHERE camera = ?1) AND ?2 + ?3
            UNION ALL SELECT id, start, duration_s FROM removed_recordings WHERE camera = ?1
        )
        WHERE EXISTS (SELECT * FROM erasures) AND start + duration_s > ?2 AND start < ?2 + ?3
        AND min(start + duration_s, ?2 + ?3) - max(start, ?2) > min({_OVERLAP_TOLERANCE_S}, duration_s / 2, ?3 / 2)
    """
    return dict(database.execute(query, camera, start_s, duration_s))


def find_removed(database: Database, head: str, name_timestamp: str) -> list[int]:
    """Return the ids of the removed recordings whose first frame has the hash `head`.

    If `name_timestamp` is not empty, recordings with a different timestamp in their file name are excluded.
    """
    query = "SELECT id FROM removed_recordings WHERE head = ?1 AND (?2 = '' OR named IN (?2, ''))"
    return database.fetch_column(query, head, name_timestamp)


def find_by_duration_or_path(database: Database, duration_s: float, path: Path) -> list[int]:
    """Return the ids of the recordings with erasures that last about `duration_s`, or were indexed from `path`.

    Removed recordings are included, by their duration. The newest is first.
    """
    query = f"""
        SELECT id FROM (SELECT id, duration_s FROM recordings UNION ALL SELECT id, duration_s FROM removed_recordings)
        WHERE id IN (SELECT recording FROM erasures)
        AND (abs(duration_s - ?) < {_DURATION_TOLERANCE_S} OR id IN (SELECT id FROM recordings WHERE path = ?))
        ORDER BY id DESC
    """
    return database.fetch_column(query, duration_s, os.fsencode(path))


def find_person_tracklets(database: Database, identity: int) -> list[int]:
    """Return the ids of a person's tracklets, grouped by recording."""
    return database.fetch_column("SELECT id FROM tracklets WHERE person = ? ORDER BY recording, id", identity)


def find_recording_tracklets(database: Database, recording_id: int) -> list[int]:
    return database.fetch_column("SELECT id FROM tracklets WHERE recording = ? ORDER BY id", recording_id)


def find_expired(database: Database, cutoff_s: float, include_legacy: bool) -> list[int]:
    """Return the ids of the tracklets that were recorded or added before the Unix time `cutoff_s`.

    Without `include_legacy`, tracklets that were stored before format 4 expire only by `added_at`.
    """
    condition = f"added_at < ?1 OR ({_FOOTAGE_EXPIRED} AND (?2 OR NOT {_IS_LEGACY}))"
    query = f"SELECT t.id {_DATED_TRACKLETS} WHERE {condition} ORDER BY recording, t.id"
    return database.fetch_column(query, cutoff_s, include_legacy)


def count_legacy_expired(database: Database, cutoff_s: float) -> int:
    """Count the people with footage from before `cutoff_s` that `find_expired` returns only with `include_legacy`."""
    if database.fetch_value("SELECT legacy_added_until >= ? FROM erasure_state", cutoff_s):
        condition = f"added_at >= ?1 AND {_FOOTAGE_EXPIRED} AND {_IS_LEGACY}"
        return database.fetch_value(f"SELECT count(DISTINCT person) {_DATED_TRACKLETS} WHERE {condition}", cutoff_s)
    return 0


def erase_tracklets(database: Database, tracklets: Sequence[StoredTracklet], pending_ids: Collection[int]) -> None:
    """Delete tracklets with their crops and events, leaving only their time spans and masks.

    The tracklets in `pending_ids` are about to be erased too, so they get no masks.
    """
    database.mark_vacuum_pending()
    invalidate_appearances(database, collect_person_ids(tracklets))
    for tracklet in tracklets:
        add_erasures(database, tracklet.recording, [Erasure(tracklet.start_s, tracklet.end_s, ErasureKind.MASKED)])
    _delete_with_events(database, tracklets)
    mask_tracklets(database, tracklets, pending_ids)


def remove_tracklets(database: Database, tracklets: Sequence[StoredTracklet]) -> None:
    """Delete tracklets of a recording that is being removed. They may be indexed again."""
    database.mark_vacuum_pending()
    database.execute_many(
        "INSERT INTO erasures SELECT ?1, ?2, ?3, ?4 WHERE EXISTS "
        "(SELECT * FROM erasures WHERE recording = ?1 AND kind != ?4 AND start_s <= ?3 AND end_s >= ?2)",
        ((tracklet.recording, tracklet.start_s, tracklet.end_s, ErasureKind.EXEMPT) for tracklet in tracklets),
    )
    _delete_with_events(database, tracklets)


def _delete_with_events(database: Database, tracklets: Sequence[StoredTracklet]) -> None:
    event_erasure.erase_tracklet_events(database, tracklets)
    history.erase_tracklets(database, tracklets)
    with pending_spans.mark_as_backfill(database, tracklets):
        delete_tracklets(database, tracklets)


def delete_recording(database: Database, recording_id: int) -> None:
    """Delete a recording that has no tracklets left. Its erasures are retained."""
    database.mark_vacuum_pending()
    database.execute(
        "INSERT INTO removed_recordings SELECT id, camera, start, duration_s, head, named FROM recordings "
        "WHERE id = ?1 AND EXISTS (SELECT * FROM erasures WHERE recording = ?1)",
        recording_id,
    )
    event_erasure.erase_recording_events(database, recording_id)
    database.execute("DELETE FROM recordings WHERE id = ?", recording_id)


def delete_person(database: Database, identity: int) -> None:
    """Delete a person who has no tracklets left, with their tags and photos, and every mention of them."""
    _erase_movements(database, identity)
    history.erase_person(database, identity)
    database.execute("DELETE FROM people WHERE id = ?", identity)


def _erase_movements(database: Database, identity: int) -> None:
    """Delete the remaining events and pending spans of a person who has no tracklets left."""
    database.mark_vacuum_pending()
    event_erasure.erase_person_events(database, identity)
    pending_spans.delete_person_spans(database, identity)


def delete_people_without_tracklets(database: Database, people: Collection[int]) -> int:
    """Invalidate the appearances of `people`, and delete those without tracklets. Return the number deleted.

    An enrolled person loses their events, but is kept.
    """
    invalidate_appearances(database, people)
    query = f"SELECT id, {IS_ENROLLED} FROM people WHERE id = ? AND NOT {_HAS_TRACKLETS}"
    rows = [row for person in people for row in database.execute(query, person)]
    for identity, is_enrolled in rows:
        if is_enrolled:
            _erase_movements(database, identity)
        else:
            delete_person(database, identity)
    return sum(not is_enrolled for _, is_enrolled in rows)


def find_people_without_tracklets(database: Database) -> list[int]:
    """Return the ids of the people who have no tracklets and are not enrolled."""
    return database.fetch_column(f"SELECT id FROM people WHERE NOT {_HAS_TRACKLETS} AND NOT {IS_ENROLLED}")
