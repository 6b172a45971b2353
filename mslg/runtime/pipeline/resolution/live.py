"""Online identity resolution. Ids are assigned immediately, and revised for a short period as evidence grows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import IdentityUpdate, collect_person_ids, filter_pinned
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.pinned_ids import PinnedIds
from mslg.runtime.identity.resolver import DuplicateIds, resolve_identities
from mslg.runtime.identity.sighting_flags import is_low_confidence_match
from mslg.runtime.identity.similarity import GalleryIdentities
from mslg.runtime.identity.view_analysis import View
from mslg.runtime.pipeline.online.session import Session
from mslg.runtime.pipeline.resolution.assignment import build_update, load_stored_crop
from mslg.runtime.tracking.open_tracklet import OpenTracklet
from mslg.runtime.tracking.tracklet import Tracklet


class Correction(NamedTuple):
    """A change of id, from `was` to `identity`, for the track that started on `camera` at `since_s`.

    If `identity` is None, the track has been reclassified as a false positive. If `track` is None, the id `was` has
    been merged into `identity`, and the change applies to all its tracks that are too old to have a correction of
    their own, on any camera.
    """

    camera: str
    track: int | None
    since_s: float
    was: int
    identity: int | None


class _LiveSource(NamedTuple):
    """A session's tracklet, as a `TrackletSource`. `open_tracklet` is None if it has ended."""

    session: Session
    tracklet: Tracklet
    open_tracklet: OpenTracklet | None
    can_be_held: bool = False

    def prepare_assignment(self, person: int | None, log_odds: float) -> Tracklet | None:
        """Return the record, unless it already has `person` and the same confidence flag."""
        record = self._get_or_create_record()
        has_same_flag = is_low_confidence_match([record.log_odds]) == is_low_confidence_match([log_odds])
        if person is not None and record.person == person and has_same_flag:
            return None
        record.log_odds = log_odds
        return record

    def get_stored_record(self) -> Tracklet | None:
        return self._get_or_create_record() if self.tracklet.person else None

    def _get_or_create_record(self) -> Tracklet:
        """Return the tracklet object that is stored in the gallery, or is about to be."""
        if not self.open_tracklet:
            return self.tracklet
        if self.open_tracklet not in self.session.stored_snapshots:
            self.session.stored_snapshots[self.open_tracklet] = self.session.take_snapshot(self.open_tracklet)
        return self.session.stored_snapshots[self.open_tracklet]


def resolve_live_identities(
    database: Database,
    sessions: Sequence[Session],
    gallery_identities: GalleryIdentities,
    revisable_ids: Collection[int],
    duplicate_queries: Mapping[int, Collection[int]],
    weights_hash: str,
    config: IdentityConfig,
) -> tuple[IdentityUpdate, Sequence[DuplicateIds]]:
    """Resolve the sessions' unassigned tracklets. Return the new, changed and dropped assignments, and duplicate ids.

    Args:
        database: The gallery, which is only read.
        sessions: The sessions of all cameras, which are resolved together.
        gallery_identities: The appearances of the people in the gallery.
        revisable_ids: The people whose revisable tracklets are resolved again.
        duplicate_queries: As for `resolve_identities`.
        weights_hash: The hash of the embedder's weights.
        config: The thresholds and priors.
    """
    sources: dict[Tracklet, list[_LiveSource]] = {}
    open_tracklets: dict[Tracklet, OpenTracklet | None] = {}

    def load_crop(tracklet: Tracklet) -> bytes | None:
        open_tracklet = open_tracklets[tracklet]
        return load_stored_crop(database, open_tracklet.take_snapshot() if open_tracklet else tracklet)

    views = []
    for session in sessions:
        session_sources = [_LiveSource(session, ended, None) for ended in session.recent_tracklets]
        session_sources += [
            _LiveSource(session, session.take_snapshot(open_tracklet, with_crops=False), open_tracklet)
            for open_tracklet in session.associator.open_tracklets
        ]
        tracklets = []
        for source in session_sources:
            tracklet = source.tracklet
            if tracklet.person is None or (session.is_revisable(tracklet) and tracklet.person in revisable_ids):
                tracklet = replace(tracklet, person=None)
                sources[tracklet] = [source]
            tracklets.append(tracklet)
            open_tracklets[tracklet] = source.open_tracklet
        now_s = None if session.is_flushed else session.time_s
        views.append(
            View(
                session.recording,
                tracklets,
                start_s=session.origin_s,
                now_s=now_s,
                mirrors=session.mirrors,
                load_crop=load_crop,
            )
        )
    previous_ids = {tracklet: source.tracklet.person for tracklet, [source] in sources.items()}
    resolution = resolve_identities(
        views,
        config,
        gallery_identities,
        duplicate_queries=duplicate_queries,
        pinned_ids=PinnedIds(lambda person: bool(filter_pinned(database, [person])), previous_ids),
    )
    reflection_ids = {
        tracklet.id
        for tracklet in resolution.assigned_reflections
        if tracklet.id and open_tracklets[tracklet] and not filter_pinned(database, collect_person_ids([tracklet]))
    }
    for session in sessions:
        session.mirrors = resolution.mirrors.get(session.recording, session.mirrors)
        session.reflection_ids = reflection_ids
    return build_update(resolution, views, sources, gallery_identities, weights_hash), resolution.duplicates
