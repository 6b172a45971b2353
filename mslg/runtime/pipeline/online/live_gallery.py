"""The connection between live cameras' tracklets and the gallery."""

from collections import deque

import numpy as np

from mslg.runtime.gallery import identities, masks, recordings, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.identities import Assignment, IdentityUpdate
from mslg.runtime.gallery.weights import require_weights
from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.view_analysis import View, calibrate_cameras
from mslg.runtime.pipeline.online.duplicate_ids import DuplicateIdMerger, Merge
from mslg.runtime.pipeline.online.session import Session
from mslg.runtime.pipeline.resolution.identity_cache import IdentityCache, compute_appearance, update_appearances
from mslg.runtime.pipeline.resolution.live import Correction, resolve_live_identities
from mslg.runtime.tracking.open_tracklet import OpenTracklet
from mslg.runtime.tracking.tracklet import Tracklet

_MAX_PENDING_CORRECTIONS = 10_000  # bounds the queue if the caller never calls `corrections`
_MAX_RECALIBRATION_INTERVAL_S = 60


class LiveGallery:
    """Assigns people to the tracklets of live `sessions`, and keeps the sessions and the gallery consistent."""

    def __init__(self, database: Database, weights_hash: str, config: IdentityConfig | None = None) -> None:
        self.config = config or IdentityConfig()
        self.database = database
        self.sessions: dict[str, Session] = {}  # by camera
        self._weights_hash = weights_hash
        self._corrections: deque[Correction] = deque(maxlen=_MAX_PENDING_CORRECTIONS)
        self._identity_cache = IdentityCache(database, self.config)
        self._merger = DuplicateIdMerger(database, weights_hash)
        self._gallery_version = -1
        self.sync_with_gallery()

    def take_corrections(self) -> list[Correction]:
        """Remove and return the queued id changes, oldest first."""
        corrections = list(self._corrections)
        self._corrections.clear()
        return corrections

    def commit_sampled_frame(self, session: Session, ended_tracklets: list[OpenTracklet]) -> None:
        """Store the tracklets that the session's latest sampled frame ended, and resolve identities if that is due."""
        # Resolution covers all cameras, so `is_resolved` avoids repeating it for each camera in the same round.
        is_resolution_due = session.needs_review() or (session.has_new_tracklet() and not session.is_resolved)
        self._commit_tracklets(session, ended_tracklets, should_resolve=is_resolution_due)
        session.is_resolved = False

    def inherit_person(self, session: Session, tracklet: OpenTracklet, previous_tracklet_id: int) -> None:
        """Give `tracklet` the person of a stored tracklet, unless they are erased or already in view in `session`."""
        with self.database.transaction():
            self.sync_with_gallery()
            person = tracklets.get_person_id(self.database, previous_tracklet_id)
            if person and person not in session.get_visible_ids():
                snapshot = session.stored_snapshots[tracklet] = session.take_snapshot(tracklet)
                update = IdentityUpdate(self._weights_hash, [Assignment(person, [snapshot])])
                identities.commit_update(self.database, update)
                self._mask_bystanders([snapshot])
                self._update_recordings([snapshot])

    def flush_session(self, session: Session) -> None:
        """End and store the open tracklets of `session`, and withdraw its provisional ids."""
        session.calibrated_s = -np.inf
        should_review = not session.is_flushed and (session.has_revisable_id() or bool(session.get_unreviewed_ids()))
        session.is_flushed = True
        self._commit_tracklets(session, session.associator.finish(), should_resolve=should_review)
        recordings.set_live_duration(self.database, session.recording, max(session.time_s, 0), session.frame_count)

    def sync_with_gallery(self) -> None:
        """Apply other connections' changes: added, merged or forgotten people, and removed recordings."""
        if self._gallery_version == (version := self.database.get_version()[0]):
            return
        require_weights(self.database, self._weights_hash)
        self._gallery_version = version
        update_appearances(self.database, self.config)
        changed_ids = self._identity_cache.refresh()
        existing_recordings = recordings.load_recordings(
            self.database, [session.recording for session in self.sessions.values()]
        )
        self.sessions = {
            camera: session for camera, session in self.sessions.items() if session.recording in existing_recordings
        }
        for camera, session in self.sessions.items():
            previous_ids = {tracklet: tracklet.person for tracklet in session.stored_snapshots.values()}
            for person in session.get_person_ids():
                if (successor := identities.get_current_id(self.database, person)) != person:
                    session.reassign_person(person, successor)
            for tracklet in session.list_tracklets():
                if tracklet.id and tracklet.person in changed_ids:  # a user may have split it from this person
                    tracklet.person = tracklets.get_person_id(self.database, tracklet.id) or tracklet.person
                if tracklet.id and tracklet.person and session.is_revisable(tracklet):
                    # A user's merge, split or review clears the stored log odds, which makes the id final.
                    for stored in tracklets.load_tracklets_by_id(self.database, [tracklet.id]):
                        tracklet.log_odds = stored.log_odds
            for tracklet, previous_id in previous_ids.items():
                if previous_id and tracklet.person not in (None, previous_id):
                    since_s = session.origin_s + tracklet.start_s
                    self._corrections.append(
                        Correction(camera, session.track_numbers[tracklet], since_s, previous_id, tracklet.person)
                    )
        # Exclude the stored copies of the sessions' tracklets, which would otherwise be counted twice.
        session_tracklet_owners = {
            tracklet.id: tracklet.person
            for session in self.sessions.values()
            for tracklet in session.list_tracklets()
            if tracklet.id
        }
        for person in changed_ids & set(session_tracklet_owners.values()):
            self._identity_cache.set_appearance(
                person,
                compute_appearance(self.database, person, self.config, excluded_tracklet_ids=session_tracklet_owners),
            )

    def _commit_tracklets(self, session: Session, ended_tracklets: list[OpenTracklet], should_resolve: bool) -> None:
        """Store `ended_tracklets`, resolve identities if `should_resolve`, and evict excess recent tracklets."""
        assigned_tracklets = session.retire_tracklets(ended_tracklets)
        if should_resolve or assigned_tracklets:
            with self.database.transaction():
                self.sync_with_gallery()
                extended = [tracklet for tracklet in assigned_tracklets if tracklet in session.recent_tracklets]
                self._extend_tracklets(extended)
                if should_resolve:
                    self._resolve_identities(extended, should_review=session.is_flushed or session.needs_review())
                else:
                    self._update_recordings(extended)
        while len(session.recent_tracklets) > max(
            self.config.live_tracklets // len(self.sessions), self.config.min_live_tracklets
        ):
            self._evict_oldest_tracklet(session)

    def _resolve_identities(self, extended: list[Tracklet], should_review: bool) -> None:
        """Assign ids on all cameras. With `should_review`, also revise recent ids and merge duplicate ids.

        `extended` have just ended. Their final rows must be stored before they may be dropped.
        """
        sessions = list(self.sessions.values())
        revisable = {
            tracklet: Correction(
                camera,
                session.track_numbers[tracklet],
                session.origin_s + tracklet.start_s,
                tracklet.person,
                tracklet.person,
            )
            for camera, session in self.sessions.items()
            for tracklet in session.list_tracklets()
            if should_review and tracklet.person and session.is_revisable(tracklet)
        }
        revisable_ids = identities.collect_person_ids(revisable)
        # An early match to a pinned person stays revisable if earlier footage or enrolled photos define that person.
        pinned_ids = identities.filter_pinned(self.database, revisable_ids)
        revisable_ids -= {person for person in pinned_ids if person not in self._identity_cache}
        unreviewed_ids = {person for session in sessions if should_review for person in session.get_unreviewed_ids()}
        update, duplicates = resolve_live_identities(
            self.database,
            sessions,
            self._identity_cache,
            revisable_ids,
            self._merger.build_queries(unreviewed_ids) if should_review else {},
            self._weights_hash,
            self.config,
        )
        assigned = [tracklet for assignment in update.assignments for tracklet in assignment.tracklets]
        if assigned or update.dropped:
            identities.commit_update(self.database, update)
        self._mask_bystanders(assigned)
        self._update_recordings(extended + assigned)
        for session in sessions:
            session.withdraw_tracklets(update.dropped)
        for tracklet, correction in revisable.items():
            if tracklet.person != correction.was:
                self._corrections.append(correction._replace(identity=tracklet.person))
        for pair in duplicates:
            if merge := self._merger.merge_ids(pair, established_ids=self._identity_cache):
                self._apply_merge(merge)
        for session in sessions:
            session.is_resolved = True
            if should_review:
                session.reviewed_s = session.time_s
            superseded = session.retire_tracklets(session.end_superseded_tracklets())
            self._extend_tracklets(superseded)
            self._update_recordings(superseded)

    def _apply_merge(self, merge: Merge) -> None:
        """Bring the sessions and the cached appearances up to date with a stored `merge`, and queue its corrections."""
        older_tracklet_ids = set(merge.tracklet_ids)
        for camera, session in self.sessions.items():
            for tracklet in session.list_tracklets():
                if tracklet.person == merge.source and (track := session.track_numbers.get(tracklet)) is not None:
                    since_s = session.origin_s + tracklet.start_s
                    self._corrections.append(Correction(camera, track, since_s, merge.source, merge.target))
                    older_tracklet_ids.discard(tracklet.id or 0)
            session.reassign_person(merge.source, merge.target)
        if older_tracklet_ids:
            camera = max(self.sessions, key=lambda name: merge.target in self.sessions[name].get_person_ids())
            self._corrections.append(Correction(camera, None, 0, merge.source, merge.target))
        self._identity_cache.merge(merge.source, merge.target)

    def _extend_tracklets(self, ended_tracklets: list[Tracklet]) -> None:
        """Store the final rows and crops of tracklets that were stored while they were open."""
        if ended_tracklets:
            identities.extend_tracklets(self.database, ended_tracklets, self._weights_hash)
            self._mask_bystanders(ended_tracklets)

    def _mask_bystanders(self, written_tracklets: list[Tracklet]) -> None:
        """Mask the other people in the frames of the tracklets' newly stored crops, and release those crops."""
        sessions = {session.recording: session for session in self.sessions.values()}
        for tracklet in written_tracklets:
            if tracklet.crops and tracklet.recording in sessions:
                bystanders = sessions[tracklet.recording].find_bystanders(tracklet)
                masks.extend_mask(self.database, tracklet.id, tracklet.rows, bystanders)
            tracklet.crops = []

    def _update_recordings(self, written_tracklets: list[Tracklet]) -> None:
        """Store the duration of the recordings of `written_tracklets`, and their calibration if it is due."""
        for session in self.sessions.values():
            if any(tracklet.recording == session.recording for tracklet in written_tracklets):
                # Rate-limited, because a new calibration invalidates the appearance of everyone in the recording.
                if session.time_s - session.calibrated_s >= min(session.time_s / 4, _MAX_RECALIBRATION_INTERVAL_S):
                    recorded = [tracklet for tracklet in session.list_tracklets() if tracklet.start_s >= 0]
                    calibration = self._compute_calibration(session).select_mode(recorded)
                    recordings.set_calibrations(self.database, {session.recording: calibration})
                    session.calibrated_s = session.time_s
                recordings.set_live_duration(self.database, session.recording, session.time_s, session.frame_count)

    def _compute_calibration(self, session: Session) -> Calibration:
        return calibrate_cameras([View(None, session.list_tracklets())], self.config)[None]

    def _evict_oldest_tracklet(self, session: Session) -> None:
        """Remove the session's oldest recent tracklet, and add it to its person's cached appearance."""
        calibration = self._compute_calibration(session)
        oldest = session.recent_tracklets.popleft()
        if oldest.person:
            [embedding] = calibration.compute_features([oldest])
            self._identity_cache[oldest.person] = self._identity_cache.get(oldest.person, len(embedding)).add_tracklet(
                embedding, oldest.weight
            )
