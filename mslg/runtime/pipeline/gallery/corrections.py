"""Splits and reviews of sightings. Call each inside a transaction; it records its own history entry."""

from collections.abc import Collection, Sequence

from mslg.config import Site
from mslg.errors import MslgError
from mslg.runtime.gallery import editing, erasures, history, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.history import EditKind
from mslg.runtime.gallery.person_versions import group_tracklet_ids, require_versions
from mslg.runtime.gallery.queries.ignored import get_first_tracklet_id
from mslg.runtime.gallery.queries.people import Person, Sighting, get_name, load_person
from mslg.runtime.gallery.queries.selection import Selection
from mslg.runtime.gallery.recordings import Recording, load_recordings
from mslg.runtime.pipeline.gallery.tracklet_cuts import cut_tracklet
from mslg.runtime.pipeline.gallery.undo import record_edit


def describe_person(database: Database, identity: int) -> str:
    """Return a label for use within a sentence, such as "person 3 (Ada)"."""
    return Person(identity, get_name(database, identity) or "", []).label.replace("Person", "person", 1)


def split_sightings(
    database: Database,
    site: Site,
    identity: int,
    sighting_ids: Sequence[int],
    from_s: float,
    tracklet_ids: Collection[int],
) -> int:
    """Move the parts of `sighting_ids` from `from_s` on, and all of `tracklet_ids`, to a new person. Return the new id.

    `from_s` is in seconds from the start of each sighting's first recording. A tracklet that spans it is cut.
    """
    moved_ids, cuts = set(tracklet_ids), []
    if missing_ids := moved_ids - set(erasures.find_person_tracklets(database, identity)):
        raise MslgError(
            f"Person {identity} has no tracklet {min(missing_ids)}. `mslg gallery list --tracklets` shows their ids."
        )
    split_points = _find_split_points(database, site, identity, sighting_ids, from_s) if sighting_ids else {}
    for tracklet in tracklets.load_tracklets_by_id(database, split_points.keys() - moved_ids):
        recording, split_s = split_points[tracklet.id]
        if tracklet.start_s >= split_s:
            moved_ids.add(tracklet.id)
        elif tracklet.end_s >= split_s:
            cuts.append(cut_tracklet(database, tracklet.id, split_s, recording))
            moved_ids.add(cuts[-1].later_id)
    description = f"Split {describe_person(database, identity)}"
    edit_id = record_edit(database, EditKind.SPLIT, description, [identity], moved_ids, cuts)
    new_id = editing.split_person(database, identity, moved_ids)
    history.add_people(database, edit_id, [new_id])
    return new_id


def _find_split_points(
    database: Database, site: Site, identity: int, sighting_ids: Sequence[int], from_s: float
) -> dict[int, tuple[Recording, float]]:
    """Return, by the id of each tracklet of the sightings, its recording and `from_s` in that recording's seconds."""
    sightings, recordings = _load_sightings_near(database, site, identity, sighting_ids)
    if missing_ids := set(sighting_ids) - {sighting.id for sighting in sightings}:
        raise MslgError(
            f"Person {identity} has no sighting {min(missing_ids)}. `mslg gallery list` shows the valid ids."
        )
    split_points: dict[int, tuple[Recording, float]] = {}
    for sighting in (sighting for sighting in sightings if sighting.id in sighting_ids):
        first_start_s = recordings[sighting.parts[0].recording].unix_start_s or 0
        # If an ignored region has cut its first tracklet, the earlier runs belong to another sighting.
        start_s = max(from_s, sighting.start_s) if sighting.parts[0].run_index else from_s
        for part in sighting.parts:
            recording = recordings[part.recording]
            split_s = start_s + first_start_s - (recording.unix_start_s or 0) - 1e-6
            split_points.setdefault(part.tracklet, (recording, split_s))
    return split_points


def _load_sightings_near(
    database: Database, site: Site, identity: int, sighting_ids: Collection[int]
) -> tuple[list[Sighting], dict[int, Recording]]:
    """Return the person's sightings that have any of `sighting_ids` or such a tracklet, and their recordings by id.

    Other sightings in those recordings are included, but may be incomplete.
    """
    tracklet_ids = set(map(get_first_tracklet_id, sighting_ids))
    groups = [group for group in group_tracklet_ids(database, identity) if not set(group).isdisjoint(tracklet_ids)]
    members = tracklets.load_tracklets_by_id(database, [id for group in groups for id in group])
    recordings = load_recordings(database, sorted({tracklet.recording for tracklet in members}))
    return load_person(database, identity, Selection(recordings, site=site)).sightings, recordings


def review_sighting(database: Database, site: Site, sighting_id: int, same: bool, version: str | None) -> int:
    """Confirm a sighting if `same`, or else move it to a new person with a cannot-link. Return its person id.

    `sighting_id` may be the id of any tracklet in the sighting. `version` is the expected version of its person.
    """
    identity = tracklets.get_person_id(database, get_first_tracklet_id(sighting_id))
    sightings = _load_sightings_near(database, site, identity, [sighting_id])[0] if identity else []
    sightings_by_id = {part.tracklet: sighting for sighting in sightings for part in sighting.parts}
    reviewed = (sightings_by_id | {sighting.id: sighting for sighting in sightings}).get(sighting_id)
    if not identity or not reviewed:
        raise MslgError(f"{database.name} has no sighting {sighting_id}. `mslg gallery list` shows the valid ids.")
    require_versions(database, {identity: version})
    tracklet_ids = {part.tracklet for part in reviewed.parts}
    description = f"{'Confirm' if same else 'Reject'} sighting {reviewed.id} as {describe_person(database, identity)}"
    edit_id = record_edit(database, EditKind.REVIEW, description, [identity], tracklet_ids)
    if same:
        editing.confirm_tracklets(database, identity, tracklet_ids)
        return identity
    new_id = editing.split_person(database, identity, tracklet_ids)
    editing.add_cannot_link(database, identity, new_id)
    history.add_people(database, edit_id, [new_id])
    return new_id
