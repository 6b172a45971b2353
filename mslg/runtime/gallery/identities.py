"""Storage of identity assignments, and the queries on existing people that identity resolution needs."""

import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.enrolled_photos import PHOTO_WEIGHT, load_photo_embeddings
from mslg.runtime.gallery.recordings import set_calibrations
from mslg.runtime.gallery.tracklets import discard_tracklets, drop_split_rows, hold_tracklets, load_held, save_tracklets
from mslg.runtime.gallery.weights import require_weights
from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.identity.similarity import Appearance
from mslg.runtime.tracking.tracklet import Tracklet

_HELD_RETENTION_S = 86400


class Assignment(NamedTuple):
    person: int | None  # None creates a new person
    tracklets: Sequence[Tracklet]  # with their log odds; those without an id are inserted


@dataclass
class IdentityUpdate:
    """The changes that result from one run of identity resolution."""

    weights_hash: str  # of the model whose embeddings the update was computed from
    assignments: list[Assignment] = field(default_factory=list)
    dropped: list[Tracklet] = field(default_factory=list)  # to delete
    held: list[Tracklet] = field(default_factory=list)  # suspected false positives, to keep unassigned
    calibrations: dict[int, Calibration | None] = field(default_factory=dict)  # by recording id


def commit_update(database: Database, update: IdentityUpdate) -> None:
    """Store `update` atomically, and set each assigned tracklet's `person`.

    Ids that are left without tracklets are retired, unless they are pinned.
    """
    with database.transaction():
        require_weights(database, update.weights_hash)
        successors: dict[int, int | None] = {t.person: None for t in update.dropped + update.held if t.person}
        changed_ids = set()
        for person, tracklets in update.assignments:
            person = person or database.insert("people", name="")
            changed_ids.add(person)
            for tracklet in sorted(tracklets, key=lambda tracklet: tracklet.weight):
                if tracklet.person and tracklet.person != person:
                    successors[tracklet.person] = person
                tracklet.person = person
                if tracklet.id:
                    database.update("tracklets", tracklet.id, person=person, log_odds=tracklet.log_odds)
            save_tracklets(database, [tracklet for tracklet in tracklets if not tracklet.id])
        discard_tracklets(database, update.dropped + load_held(database, time.time() - _HELD_RETENTION_S))
        hold_tracklets(database, update.held)
        invalidate_appearances(database, changed_ids | successors.keys())
        for person, successor in successors.items():
            has_tracklets = database.fetch_value("SELECT id FROM tracklets WHERE person = ? LIMIT 1", person)
            if not has_tracklets and not filter_pinned(database, [person]):
                retire_id(database, person, successor)
        set_calibrations(database, update.calibrations)


def extend_tracklets(database: Database, tracklets: Sequence[Tracklet], weights_hash: str) -> None:
    """Overwrite the rows, embeddings and crops of live `tracklets`, which were first stored while still open."""
    with database.transaction():
        require_weights(database, weights_hash)
        for tracklet in tracklets:
            [tracklet.id] = save_tracklets(database, [drop_split_rows(database, tracklet)])
        invalidate_appearances(database, collect_person_ids(tracklets))


def collect_person_ids(tracklets: Iterable[Tracklet]) -> set[int]:
    """Return the ids of the people to whom `tracklets` are assigned."""
    return {tracklet.person for tracklet in tracklets if tracklet.person is not None}


def invalidate_appearances(database: Database, people: Collection[int]) -> None:
    """Mark the stored appearances of `people` as stale, so that they are recomputed."""
    database.execute_many("UPDATE people SET appearance = NULL WHERE id = ?", ([person] for person in people))


def retire_id(database: Database, person: int, successor: int | None) -> None:
    """Delete `person`. With a `successor`, redirect that id, and the ids that were merged into it, to the successor."""
    if successor:
        database.execute("UPDATE merges SET new = ? WHERE new = ?", successor, person)
        database.insert("merges", old=person, new=successor)
    database.execute("DELETE FROM people WHERE id = ?", person)


def get_current_id(database: Database, person: int) -> int | None:
    """Return `person` if it exists, the id that it was merged into, or None if it was erased or never existed."""
    return database.fetch_value(
        "SELECT id FROM people WHERE id = ?1 UNION ALL SELECT new FROM merges WHERE old = ?1", person
    )


def filter_pinned(database: Database, people: Collection[int]) -> set[int]:
    """Return the subset of `people` who are pinned."""
    return {person for person in people if database.fetch_value("SELECT pinned FROM people WHERE id = ?", person)}


def list_stale_appearances(database: Database) -> list[int]:
    """Return the ids of the people whose appearance must be recomputed."""
    return database.fetch_column("SELECT id FROM people WHERE appearance IS NULL")


def load_recent_embeddings(
    database: Database, person: int, max_count: int, excluded_ids: Collection[int]
) -> list[tuple[bytes, bytes, float]]:
    """Return (embedding, camera offset, weight) for up to `max_count` of the person's tracklets, newest first.

    Both vectors are float32 bytes, and the offset is zero for an uncalibrated recording. Tracklets in
    `excluded_ids` are skipped. The person's enrolled photos follow, with a zero offset.
    """
    rows = database.iterate_rows(
        "SELECT t.id, embedding, camera_offset, weight FROM tracklets t JOIN recordings r ON r.id = recording "
        "WHERE person = ? ORDER BY t.id DESC",
        person,
    )
    samples = (
        (embedding, offset or bytes(len(embedding)), weight)
        for id, embedding, offset, weight in rows
        if id not in excluded_ids
    )
    with closing(rows):
        tracklet_samples = list(islice(samples, max_count))
    photo_embeddings = load_photo_embeddings(database, person)
    return tracklet_samples + [(embedding, bytes(len(embedding)), PHOTO_WEIGHT) for embedding in photo_embeddings]


def load_match_inputs(database: Database, tracklet_ids: Iterable[int]) -> tuple[np.ndarray, ...]:
    """Return the (n, d) embeddings and camera offsets, and the (n,) weights and log odds, of existing tracklets.

    The log odds of a confirmed tracklet are infinite.
    """
    query = (
        "SELECT embedding, ifnull(camera_offset, zeroblob(length(embedding))), weight, ifnull(log_odds, ?) "
        "FROM tracklets t JOIN recordings r ON r.id = recording WHERE t.id = ?"
    )
    rows = [row for id in tracklet_ids for row in database.execute(query, math.inf, id)]
    *blobs, weights, log_odds = zip(*rows, strict=True)
    embeddings, offsets = (np.frombuffer(b"".join(column), np.float32).reshape(len(rows), -1) for column in blobs)
    return embeddings, offsets, np.array(weights), np.array(log_odds)


def set_appearances(database: Database, appearances: Mapping[int, Appearance | None]) -> None:
    """Store `appearances`, which are keyed by person id, under a new revision number."""
    revision = database.fetch_value("SELECT ifnull(max(revision), 0) + 1 FROM people")
    for person, appearance in appearances.items():
        total, weight = (appearance.total.tobytes(), appearance.weight) if appearance else (b"", 0)
        database.update("people", person, appearance=total, weight=weight, revision=revision)


def load_appearance_revisions(database: Database) -> dict[int, int]:
    """Return the revision number of each person's appearance, by person id. It rises each time that one is written."""
    return dict(database.execute("SELECT id, revision FROM people INDEXED BY people_by_revision"))


def read_appearances_since(database: Database, revision: int) -> Iterator[tuple[int, int, Appearance | None]]:
    """Yield (person id, revision, appearance) for each appearance that was written after `revision`.

    The appearance is None for a person without tracklets.
    """
    query = "SELECT id, revision, appearance, weight FROM people WHERE revision > ? AND appearance IS NOT NULL"
    for person, person_revision, total, weight in database.iterate_rows(query, revision):
        yield person, person_revision, Appearance(np.frombuffer(total, np.float32), weight) if total else None


def list_person_ids(database: Database) -> list[int]:
    return database.fetch_column("SELECT id FROM people INDEXED BY people_by_revision")
