"""Storage of a gallery's tracklets and their crops."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.masks import mask_tracklets
from mslg.runtime.identity.revision import select_rows
from mslg.runtime.tracking.motion import compute_travel, get_median_foot_point
from mslg.runtime.tracking.tracklet import COLUMNS, FRAME, TIME, Crop, Tracklet

_HELD_LOG_ODDS = -math.inf
_COLUMNS = "boxes, embedding, tracklets.weight, person, tracklets.id, recording, log_odds, monochrome"


class TrackletState(Enum):
    """The stage of identity resolution that a stored tracklet is in."""

    UNRESOLVED = auto()
    HELD = auto()  # classified as a false positive, but later footage may show that it starts a person's track
    MATCHED = auto()  # assigned by identity resolution, which may revise it
    CONFIRMED = auto()  # assigned by a user, or copied from another version of the footage


@dataclass(eq=False)
class StoredTracklet(Tracklet):
    """A tracklet that was loaded from a gallery, and therefore has an id and a recording."""

    id: int = field(kw_only=True)
    recording: int = field(kw_only=True)

    @property
    def state(self) -> TrackletState:
        """The state that the `person` and `log_odds` columns encode."""
        if self.person is None:
            return TrackletState.HELD if self.log_odds == _HELD_LOG_ODDS else TrackletState.UNRESOLVED
        return TrackletState.CONFIRMED if self.log_odds is None else TrackletState.MATCHED


class UnresolvedTracklets(NamedTuple):
    """The count and time span of a recording's unresolved tracklets."""

    tracklet_count: int
    start_s: float
    end_s: float


def _query_tracklets(database: Database, clauses: str, *values: object) -> list[StoredTracklet]:
    """Return the tracklets that the SQL `clauses` select, without their crops."""
    return [
        StoredTracklet(
            np.frombuffer(rows).reshape(-1, COLUMNS),
            np.frombuffer(embedding, np.float32),
            weight,
            person=person,
            log_odds=log_odds,
            is_monochrome=bool(monochrome),
            id=id,
            recording=recording,
        )
        for rows, embedding, weight, person, id, recording, log_odds, monochrome in database.iterate_rows(
            f"SELECT {_COLUMNS} FROM tracklets {clauses}", *values
        )
    ]


def load_tracklets(
    database: Database, recording_id: int, since_s: float = -math.inf, until_s: float = math.inf
) -> list[StoredTracklet]:
    """Return a recording's tracklets that overlap `since_s` to `until_s`, in order of id and without their crops."""
    return _query_tracklets(
        database, "WHERE recording = ? AND end_s >= ? AND start_s <= ? ORDER BY id", recording_id, since_s, until_s
    )


def load_tracklets_by_id(database: Database, ids: Iterable[int]) -> list[StoredTracklet]:
    """Return the tracklets in `ids` that still exist, without their crops."""
    return [tracklet for id in ids for tracklet in _query_tracklets(database, "WHERE id = ?", id)]


def load_held(database: Database, added_before: float = math.inf) -> list[StoredTracklet]:
    """Return the held tracklets that were added before the Unix time `added_before`."""
    return _query_tracklets(
        database, "WHERE person IS NULL AND log_odds = ? AND added_at < ?", _HELD_LOG_ODDS, added_before
    )


def load_tracklet(database: Database, tracklet_id: int) -> StoredTracklet:
    """Return a tracklet with its crops. `time_s` is NaN for crops that were stored in format 1."""
    [tracklet] = _query_tracklets(database, "WHERE id = ?", tracklet_id)
    crops = database.execute("SELECT time_s, jpeg FROM crops WHERE tracklet = ? ORDER BY rank", tracklet_id)
    tracklet.crops = [Crop(math.nan if time_s is None else time_s, jpeg) for time_s, jpeg in crops]
    return tracklet


def load_rows(database: Database, tracklet_id: int) -> np.ndarray:
    """Return a tracklet's rows (n, COLUMNS). The array is empty if the tracklet has been erased."""
    return np.frombuffer(database.fetch_value("SELECT boxes FROM tracklets WHERE id = ?", tracklet_id) or b"").reshape(
        -1, COLUMNS
    )


def get_person_id(database: Database, tracklet_id: int) -> int | None:
    """Return the id of a tracklet's person, or None if the tracklet is unassigned or does not exist."""
    return database.fetch_value("SELECT person FROM tracklets WHERE id = ?", tracklet_id)


def load_crop(database: Database, tracklet_id: int, rank: int = 0) -> bytes | None:
    """Return a tracklet's JPEG crop of this `rank`, where 0 is the best, or None if there is none."""
    return database.fetch_value("SELECT jpeg FROM crops WHERE tracklet = ? AND rank = ?", tracklet_id, rank)


def load_crop_between(database: Database, tracklet_id: int, rank: int, start_s: float, end_s: float) -> bytes | None:
    """Return the tracklet's `rank`-th best crop among those taken from `start_s` to `end_s`."""
    query = "SELECT jpeg FROM crops WHERE tracklet = ? AND time_s BETWEEN ? AND ? ORDER BY rank LIMIT 1 OFFSET ?"
    return database.fetch_value(query, tracklet_id, start_s, end_s, rank)


def replace_crop(database: Database, tracklet_id: int, rank: int, jpeg: bytes) -> None:
    database.execute("UPDATE crops SET jpeg = ? WHERE tracklet = ? AND rank = ?", jpeg, tracklet_id, rank)


def has_crop(database: Database, person: int | None, jpeg: bytes) -> bool:
    query = "SELECT 1 FROM tracklets JOIN crops ON tracklet = id WHERE person = ? AND jpeg = ?"
    return bool(database.fetch_value(query, person, jpeg))


def load_latest_of_camera(database: Database, camera: str, before_s: float, max_count: int) -> list[StoredTracklet]:
    """Return up to `max_count` assigned tracklets from the latest recordings of `camera`.

    Only recordings that start before the Unix time `before_s` are included.
    """
    clauses = (
        "JOIN recordings r ON r.id = recording WHERE camera = ? AND start < ? AND +person ORDER BY start DESC LIMIT ?"
    )
    return _query_tracklets(database, clauses, camera, before_s, max_count)


def load_latest_added(database: Database, max_count: int) -> list[StoredTracklet]:
    """Return up to `max_count` assigned tracklets, the most recently added first."""
    return _query_tracklets(database, "WHERE +person ORDER BY id DESC LIMIT ?", max_count)


def find_unresolved(database: Database) -> dict[int, UnresolvedTracklets]:
    """Return a summary of the unresolved tracklets of each recording that has any, by recording id."""
    rows = database.execute(
        "SELECT recording, count(*), min(start_s), max(end_s) FROM tracklets "
        "WHERE person IS NULL AND log_odds IS NULL GROUP BY +recording"
    )
    return {recording_id: UnresolvedTracklets(*columns) for recording_id, *columns in rows}


def count_tracklets(database: Database, recording_id: int | None = None) -> int:
    if recording_id is None:
        return database.fetch_value("SELECT count(*) FROM tracklets")
    return database.fetch_value("SELECT count(*) FROM tracklets WHERE recording = ?", recording_id)


def get_last_id(database: Database) -> int:
    """Return the highest id of a stored tracklet, or 0 if there is none. Tracklets that are added get higher ids."""
    return database.fetch_value("SELECT ifnull(max(id), 0) FROM tracklets")


def list_recording_ids(database: Database, people: Iterable[int]) -> set[int]:
    """Return the ids of the recordings in which any of `people` has a tracklet."""
    query = "SELECT DISTINCT recording FROM tracklets WHERE person = ?"
    return {recording_id for person in people for recording_id in database.fetch_column(query, person)}


def save_tracklets(database: Database, tracklets: Iterable[Tracklet]) -> list[int]:
    """Insert `tracklets` with their crops, and set and return their ids.

    A tracklet that is already stored is overwritten, except for its stored recording, person and log odds.
    """
    ids = []
    for tracklet in tracklets:
        x, y = get_median_foot_point(tracklet.rows)
        columns = {
            "start_s": tracklet.start_s,
            "end_s": tracklet.end_s,
            "first_frame": int(tracklet.rows[0, FRAME]),
            "last_frame": int(tracklet.rows[-1, FRAME]),
            "weight": tracklet.weight,
            "travel": compute_travel(tracklet.rows),
            "x": x,
            "y": y,
            "embedding": tracklet.embedding.astype(np.float32).tobytes(),
            "boxes": tracklet.rows.tobytes(),
            "monochrome": tracklet.is_monochrome,
        }
        if tracklet.id and database.fetch_value("SELECT id FROM tracklets WHERE id = ?", tracklet.id):
            database.update("tracklets", tracklet.id, **columns)
            database.execute("DELETE FROM crops WHERE tracklet = ?", tracklet.id)
        else:
            assignment_columns = {
                "recording": tracklet.recording,
                "person": tracklet.person,
                "log_odds": tracklet.log_odds,
            }
            tracklet.id = database.insert("tracklets", added_at=time.time(), **assignment_columns, **columns)
        for rank, crop in enumerate(tracklet.crops):
            database.insert("crops", tracklet=tracklet.id, rank=rank, jpeg=crop.jpeg, time_s=crop.time_s)
        ids.append(tracklet.id)
    return ids


def drop_split_rows[AnyTracklet: Tracklet](database: Database, tracklet: AnyTracklet) -> AnyTracklet:
    """Return a live camera's `tracklet` without the rows that a user has split off from its stored copy."""
    start_s = database.fetch_value("SELECT start_s FROM tracklets WHERE id = ?", tracklet.id)
    if start_s is None or start_s <= tracklet.start_s:
        return tracklet
    remainder = select_rows(tracklet, tracklet.rows[:, TIME] >= start_s)
    return replace(remainder, crops=remainder.crops or load_tracklet(database, tracklet.id or 0).crops)


def replace_rows(database: Database, tracklet: StoredTracklet) -> None:
    """Store a tracklet's changed rows. It keeps its id, person, crops and events."""
    save_tracklets(database, [replace(load_tracklet(database, tracklet.id), rows=tracklet.rows)])


def hold_tracklets(database: Database, tracklets: Iterable[Tracklet]) -> None:
    """Unassign stored `tracklets`, and set their state to `HELD`."""
    rows = ((_HELD_LOG_ODDS, tracklet.id) for tracklet in tracklets)
    database.execute_many("UPDATE tracklets SET person = NULL, log_odds = ? WHERE id = ?", rows)


def get_first_added_at(database: Database, recording_id: int) -> float | None:
    return database.fetch_value("SELECT min(added_at) FROM tracklets WHERE recording = ?", recording_id)


def set_added_at(database: Database, recording_id: int, added_at: float) -> None:
    database.execute("UPDATE tracklets SET added_at = ? WHERE recording = ?", added_at, recording_id)


def delete_tracklets(database: Database, tracklets: Iterable[Tracklet]) -> None:
    database.execute_many("DELETE FROM tracklets WHERE id = ?", ([tracklet.id] for tracklet in tracklets))


def discard_tracklets(database: Database, tracklets: Sequence[Tracklet]) -> None:
    """Delete `tracklets` and mask them in the remaining ones, since they may show people."""
    delete_tracklets(database, tracklets)
    mask_tracklets(database, tracklets)


def iterate_crops(database: Database, batch_size: int) -> Iterator[dict[int, list[bytes]]]:
    """Yield the JPEG crops of all tracklets, by tracklet id, for `batch_size` tracklets at a time."""
    ids = database.fetch_column("SELECT id FROM tracklets ORDER BY id")
    for start in range(0, len(ids), batch_size):
        batch: dict[int, list[bytes]] = {id: [] for id in ids[start : start + batch_size]}
        query = "SELECT tracklet, jpeg FROM crops WHERE tracklet BETWEEN ? AND ? ORDER BY tracklet, rank"
        for tracklet_id, jpeg in database.execute(query, min(batch), max(batch)):
            batch[tracklet_id].append(jpeg)
        yield batch


def set_embeddings(database: Database, embeddings: Mapping[int, np.ndarray]) -> None:
    rows = ((embedding.astype(np.float32).tobytes(), id) for id, embedding in embeddings.items())
    database.execute_many("UPDATE tracklets SET embedding = ? WHERE id = ?", rows)


def count_training_people(database: Database, min_weight: float) -> int:
    """Count the people who have a tracklet with a weight of at least `min_weight`."""
    return database.fetch_value("SELECT count(DISTINCT person) FROM tracklets WHERE weight >= ?", min_weight)


def iterate_training_crops(database: Database, min_weight: float) -> Iterator[tuple[int, str, int, int, bytes]]:
    """Yield (person id, camera, tracklet id, rank, JPEG) for each crop of an assigned tracklet.

    Tracklets with a weight below `min_weight` are skipped.
    """
    return database.iterate_rows(
        "SELECT person, camera, tracklet, rank, jpeg FROM crops JOIN tracklets t ON t.id = tracklet "
        "JOIN recordings r ON r.id = recording WHERE person AND weight >= ?",
        min_weight,
    )
