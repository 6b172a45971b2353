"""Manual edits to a gallery's people. Call each function inside a transaction."""

import json
from collections.abc import Collection, Iterable, Sequence

from mslg.errors import MslgError
from mslg.runtime.gallery import enrolled_photos, events, history, masks, tags
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import get_current_id, invalidate_appearances, retire_id
from mslg.runtime.gallery.tracklets import StoredTracklet, delete_tracklets, save_tracklets
from mslg.runtime.tracking.tracklet import Tracklet


def require_people(database: Database, identities: Sequence[int]) -> None:
    """Raise `MslgError` if any of `identities` does not exist or has been merged into another person."""
    for identity in identities:
        current_id = get_current_id(database, identity) if abs(identity) < 2**63 else None
        if current_id != identity:
            remedy = (
                f"They were merged into person {current_id}."
                if current_id
                else "`mslg gallery list` shows the valid ids."
            )
            raise MslgError(f"{database.name} has no person {identity}. {remedy}")


def set_name(database: Database, identity: int, name: str) -> None:
    """Set a person's name, and pin the person."""
    database.update("people", identity, name=name, pinned=True)


def find_named_people(database: Database, name: str) -> list[int]:
    """Return the ids of the people whose name is exactly `name`, in ascending order."""
    return database.fetch_column("SELECT id FROM people WHERE name = ? AND name != '' ORDER BY id", name)


def pin_people(database: Database, identities: Sequence[int]) -> None:
    """Exclude these people's tracklets from reassignment by identity resolution."""
    for identity in identities:
        database.update("people", identity, pinned=True)


def find_shared_recordings(database: Database, first_id: int, second_id: int) -> list[int]:
    """Return the ids of the recordings in which both people have tracklets."""
    query = "SELECT recording FROM tracklets WHERE person = ?"
    return database.fetch_column(f"{query} INTERSECT {query}", first_id, second_id)


def find_shared_tracklets(database: Database, people: Collection[int]) -> dict[int, list[int]]:
    """Return the tracklet ids of `people`, by recording id, for each recording that has two or more of them."""
    rows = database.execute(
        "SELECT recording, json_group_array(id) FROM tracklets WHERE person IN (SELECT value FROM json_each(?)) "
        "GROUP BY +recording HAVING min(person) != max(person)",
        json.dumps(list(people)),
    )
    return {recording_id: sorted(json.loads(tracklet_ids)) for recording_id, tracklet_ids in rows}


def merge_people(database: Database, target_id: int, source_id: int) -> None:
    """Move the tracklets, tags, photos and cannot-links of `source_id` to `target_id`, and retire `source_id`.

    The target is pinned, and takes the source's name if it has none.
    """
    database.execute("UPDATE tracklets SET person = ?, log_odds = NULL WHERE person = ?", target_id, source_id)
    database.execute(
        "UPDATE people SET name = (SELECT name FROM people WHERE id = ?) WHERE id = ? AND name = ''",
        source_id,
        target_id,
    )
    database.update("people", target_id, pinned=True, appearance=None)
    tags.add_tags(database, target_id, tags.load_tags(database, source_id))
    enrolled_photos.move_photos(database, enrolled_photos.list_photo_ids(database, source_id), target_id)
    database.execute(
        "INSERT OR IGNORE INTO different SELECT ?1, second FROM different WHERE first = ?2 AND second != ?1",
        target_id,
        source_id,
    )
    database.execute(
        "INSERT OR IGNORE INTO different SELECT first, ?1 FROM different WHERE second = ?2 AND first != ?1",
        target_id,
        source_id,
    )
    retire_id(database, source_id, target_id)


def add_cannot_link(database: Database, first_id: int, second_id: int) -> None:
    """Record a user's decision that two ids are different people."""
    database.insert("different", first=first_id, second=second_id)


def has_cannot_link(database: Database, first_id: int, second_id: int) -> bool:
    query = "SELECT 1 FROM different WHERE first IN (?1, ?2) AND second IN (?1, ?2)"
    return bool(database.fetch_value(query, first_id, second_id))


def confirm_tracklets(database: Database, identity: int, tracklet_ids: Collection[int]) -> None:
    """Record a user's confirmation that the tracklets show `identity`: clear their log odds and pin the person."""
    database.execute_many("UPDATE tracklets SET log_odds = NULL WHERE id = ?", ([id] for id in tracklet_ids))
    pin_people(database, [identity])


def store_split_tracklet(database: Database, kept_part: StoredTracklet, new_part: Tracklet) -> int:
    """Store both parts of a split tracklet, and return the id of `new_part`.

    `kept_part` keeps the row, and `new_part` inherits its `added_at` and mask.
    """
    _, new_id = save_tracklets(database, [kept_part, new_part])
    events.reattach_events(database, kept_part.recording, kept_part.id)
    added_at = database.fetch_value("SELECT added_at FROM tracklets WHERE id = ?", kept_part.id)
    database.update("tracklets", new_id, added_at=added_at)
    masks.extend_mask(database, new_id, new_part.rows, masks.load_mask(database, kept_part.id))
    return new_id


def store_joined_tracklet(database: Database, whole: StoredTracklet, new_part: StoredTracklet) -> None:
    """Reverse `store_split_tracklet`. `whole` has the kept part's id, and takes over the events of `new_part`."""
    save_tracklets(database, [whole])
    database.execute("UPDATE events SET tracklet = ? WHERE tracklet = ?", whole.id, new_part.id)
    delete_tracklets(database, [new_part])


def assign_tracklets(database: Database, assignments: Iterable[tuple[int | None, int, float | None]]) -> None:
    """Apply (tracklet id, person, log odds) `assignments`. Those whose tracklet does not exist are skipped."""
    database.execute_many(
        "UPDATE tracklets SET person = ?2, log_odds = ?3 WHERE id = ?1 AND (person, log_odds) IS NOT (?2, ?3)",
        assignments,
    )


def withdraw_person(database: Database, identity: int, successor: int) -> None:
    """Give the tracklets of `identity` to `successor` with their log odds unchanged, and redirect the id."""
    database.execute("UPDATE tracklets SET person = ? WHERE person = ?", successor, identity)
    retire_id(database, identity, successor)


def split_person(database: Database, identity: int, tracklet_ids: Collection[int]) -> int:
    """Move `tracklet_ids` from `identity` to a new person, pin both people, and return the new id.

    Only an enrolled person may be left without tracklets.
    """
    new_id = database.insert("people", pinned=True)
    database.execute_many(
        "UPDATE tracklets SET person = ?, log_odds = NULL WHERE id = ?", ((new_id, id) for id in tracklet_ids)
    )
    database.update("people", identity, pinned=True, appearance=None)
    has_tracklets = database.fetch_value("SELECT 1 FROM tracklets WHERE person = ? LIMIT 1", identity)
    if not tracklet_ids or not (has_tracklets or enrolled_photos.list_photo_ids(database, identity)):
        raise MslgError(
            f"The split would move all or none of person {identity}'s tracklets. Choose other sightings or --from."
        )
    return new_id


def count_people(database: Database) -> int:
    return database.fetch_value("SELECT count(*) FROM people")


def retire_people_without_tracklets(database: Database, people: Collection[int]) -> None:
    """Invalidate the appearances of `people`, and delete those who have no tracklet, name, tag or photo."""
    invalidate_appearances(database, people)
    statement = (
        "DELETE FROM people WHERE id = ?1 AND name = '' AND NOT EXISTS (SELECT * FROM tracklets WHERE person = ?1) "
        f"AND NOT EXISTS (SELECT * FROM tags WHERE person = ?1) AND NOT {enrolled_photos.IS_ENROLLED} RETURNING id"
    )
    for person in people:
        if database.fetch_value(statement, person):
            history.erase_person(database, person)
