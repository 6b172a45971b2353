"""Keeps one person on each track of the caller's own tracker, however many tracklets store that track."""

from typing import NamedTuple

from mslg.detections import Detections
from mslg.runtime.pipeline.online.live_gallery import LiveGallery
from mslg.runtime.pipeline.online.session import Session

_MAX_ABSENCE_S = 60  # a track id that returns later may have been reused, so appearance decides


class _LastSighting(NamedTuple):
    tracklet_id: int  # in the gallery, where it follows every merge, split and erasure
    time_s: float  # in tracker time


class ExternalTracks:
    """Remembers the latest stored tracklet of each of one camera's external tracks."""

    def __init__(self, session: Session, live_gallery: LiveGallery) -> None:
        self._session, self._live_gallery = session, live_gallery
        self._last_sightings: dict[int, _LastSighting] = {}  # by track id

    def has_returning_track(self, detections: Detections) -> bool:
        """Return whether one of `detections` continues a track that has a person, but no open tracklet."""
        if detections.track_id is None:
            return False
        open_track_ids = self._session.associator.get_external_tracklets().keys()
        return not self._last_sightings.keys().isdisjoint(set(detections.track_id.tolist()) - open_track_ids)

    def continue_tracks(self) -> None:
        """Give each tracklet that the latest sampled frame started the person of its track's previous tracklet."""
        session = self._session
        oldest_s = session.origin_s + session.time_s - _MAX_ABSENCE_S
        self._last_sightings = {id: last for id, last in self._last_sightings.items() if last.time_s >= oldest_s}
        for track_id, tracklet in session.associator.get_external_tracklets().items():
            if tracklet not in session.stored_snapshots and (last := self._last_sightings.pop(track_id, None)):
                self._live_gallery.inherit_person(session, tracklet, last.tracklet_id)

    def record_sightings(self) -> None:
        """Remember the stored tracklets of the tracks that are visible in the latest sampled frame."""
        session = self._session
        for track_id, tracklet in session.associator.get_external_tracklets().items():
            if (
                tracklet in session.visible_tracklets
                and (stored := session.stored_snapshots.get(tracklet))
                and stored.id
            ):
                self._last_sightings[track_id] = _LastSighting(stored.id, session.origin_s + session.time_s)

    def clear(self) -> None:
        self._last_sightings.clear()
