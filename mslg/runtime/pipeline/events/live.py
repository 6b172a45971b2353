"""Publishing the events of live cameras, frame by frame."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import takewhile

import numpy as np

from mslg.runtime.gallery import events, pending_spans, recordings, tracklets
from mslg.runtime.gallery.events import EventLocation, EventMessage
from mslg.runtime.gallery.identities import get_current_id
from mslg.runtime.gallery.pending_spans import PendingSpan
from mslg.runtime.gallery.queries.timelines import list_latest_live_recordings
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.pipeline.events.messages import build_message, make_message
from mslg.runtime.pipeline.events.publisher import Publisher
from mslg.runtime.pipeline.events.scopes import Scope
from mslg.runtime.pipeline.online.camera_loop import CameraUpdate, ConnectionChange
from mslg.runtime.pipeline.online.tracker import Tracker
from mslg.runtime.pipeline.resolution.live import Correction
from mslg.runtime.results.events import PresenceInterval
from mslg.runtime.tracking.crossings import CrossingDetector
from mslg.runtime.tracking.interpolation import select_best_rows
from mslg.runtime.tracking.open_tracklet import OpenTracklet
from mslg.runtime.tracking.tracklet import BOX, MAX_ABSENCE_S, TIME

_READ_BATCH_SIZE = 200
_WATCHED_RECORDING_COUNT = 2  # per camera; a sighting's end can lie in the recording before the current one


@dataclass
class _IntervalMonitor:
    """Follows an open presence interval between publications, to tell when the next one is due."""

    tracklet_ids: set[int]
    detector: CrossingDetector
    last_seen_s: float  # in tracker time

    def update(self, open_tracklets: Collection[OpenTracklet], origin_s: float) -> bool:
        """Return whether the tracklets' new boxes cause a crossing. Their recording starts at `origin_s`."""
        new_rows = [
            row
            for tracklet in open_tracklets
            for row in takewhile(lambda row: origin_s + row[TIME] > self.last_seen_s, reversed(tracklet.rows))
        ]
        if not new_rows:
            return False
        rows = select_best_rows(np.array(new_rows))
        self.last_seen_s = origin_s + rows[-1, TIME]
        return bool(self.detector.update(rows[:, TIME].tolist(), rows[:, BOX]))


class LivePublisher(Publisher):
    """Publishes the events of `tracker`, which must have a `start`, on `cameras`.

    Events come from the gallery alone, as for files. When the new boxes of an open tracklet cause a crossing, they are
    stored first. A frame in which nothing happens therefore costs no write, and a crash loses no published crossing.
    """

    def __init__(self, tracker: Tracker, cameras: Collection[str]) -> None:
        assert tracker.start
        super().__init__(tracker.database, tracker.site)
        self._tracker, self._start = tracker, tracker.start
        self._camera_times_s = dict.fromkeys(cameras, math.inf)  # in tracker time; nothing from before is open
        self._monitors: dict[str, dict[int, list[_IntervalMonitor]]] = defaultdict(dict)  # by camera and person
        self._watched_ids: dict[str, list[int]] = defaultdict(list)  # the latest recordings, by camera
        self._recent_corrections: set[tuple[str, int, int | None]] = set()  # camera, old id and new id
        self._last_update_s = 0.0
        for camera in cameras:  # close the sightings that a failed run left open
            self._publish_recordings(list_latest_live_recordings(self._database, camera, _WATCHED_RECORDING_COUNT))
        self._read_sequence = events.get_last_sequence(self._database)
        self._gallery_version = self._database.get_version()

    def handle_update(self, update: CameraUpdate) -> list[EventMessage]:
        """Log the events that `update` causes, and return all new events of the cameras."""
        if isinstance(update, ConnectionChange):
            kind = "connected" if update.connected else "disconnected"
            events.append_event(self._database, self._make_message(kind, update.camera, update.time_s))
            return list(self._read_new_messages())
        self._camera_times_s[update.camera] = self._last_update_s = update.time_s
        for camera, session in self._tracker.sessions.items():
            if session.recording not in (watched_ids := self._watched_ids[camera]):
                self._watched_ids[camera] = [*watched_ids, session.recording][-_WATCHED_RECORDING_COUNT:]
        crossing_tracklets, departed_ids = self._update_monitors(update.camera, update.time_s)
        version = self._database.get_version()
        if not crossing_tracklets and not departed_ids and version == self._gallery_version:
            return []
        self._publish_changes(update, crossing_tracklets, departed_ids)
        # Only this connection's counter is read again, so that another's write in the meantime is noticed next time.
        self._gallery_version = version[0], self._database.get_version()[1]
        return list(self._read_new_messages())

    def finish(self) -> list[EventMessage]:
        """Flush the tracker, close all sightings, and return the new events."""
        self._tracker.flush()
        with self._database.transaction():
            self._log_corrections(self._tracker.corrections(), self._last_update_s)
        self._camera_times_s = dict.fromkeys(self._camera_times_s, math.inf)
        self._publish_recordings(self._tracker.recordings)
        return list(self._read_new_messages())

    def _update_monitors(self, camera: str, now_s: float) -> tuple[list[OpenTracklet], set[int]]:
        """Feed new boxes to the camera's monitors. Return the tracklets that crossed, and the people who departed."""
        open_tracklets = self._get_open_tracklets(camera)
        crossing_tracklets, departed_ids = [], set()
        for person, monitors in self._monitors[camera].items():
            for monitor in monitors:
                if monitored := [tracklet for id, tracklet in open_tracklets.items() if id in monitor.tracklet_ids]:
                    if monitor.update(monitored, self._tracker.sessions[camera].origin_s):
                        crossing_tracklets += monitored
                elif now_s - monitor.last_seen_s > MAX_ABSENCE_S:
                    departed_ids.add(person)
        return crossing_tracklets, departed_ids

    def _get_open_tracklets(self, camera: str) -> dict[int | None, OpenTracklet]:
        """Return the camera's open tracklets that have been stored, by gallery id."""
        session = self._tracker.sessions.get(camera)
        return {stored.id: tracklet for tracklet, stored in session.stored_snapshots.items()} if session else {}

    def _publish_changes(
        self, update: CameraUpdate, crossing_tracklets: list[OpenTracklet], departed_ids: set[int]
    ) -> None:
        for person in departed_ids:
            del self._monitors[update.camera][person]
        corrections = self._tracker.corrections()
        if not (corrections or crossing_tracklets or self._load_due_spans(departed_ids)):
            return  # without waiting for the write lock
        with self._database.transaction():
            self._log_corrections(corrections, update.time_s)
            for tracklet in crossing_tracklets:
                self._store_rows(update.camera, tracklet)
            spans = self._load_due_spans(departed_ids)
            for (camera, person), intervals in self._publish_spans(spans).items():
                if intervals:
                    self._monitors[camera][person] = list(map(self._create_monitor, intervals))

    def _load_due_spans(self, departed_ids: Collection[int]) -> list[PendingSpan]:
        """Return the watched recordings' pending spans that have changed, or whose person has just departed."""
        watched_ids = [id for ids in self._watched_ids.values() for id in ids]
        return [
            span
            for span in pending_spans.load_spans(self._database, watched_ids)
            if not span.is_backfill and (not span.is_deferred or span.person in departed_ids)
        ]

    def _publish_recordings(self, recording_ids: Collection[int]) -> None:
        with self._database.transaction():
            spans = pending_spans.load_spans(self._database, recording_ids)
            self._publish_spans([span for span in spans if not span.is_backfill])

    def _store_rows(self, camera: str, tracklet: OpenTracklet) -> None:
        """Store the boxes that an open tracklet has so far, unless it has just been erased."""
        session = self._tracker.sessions[camera]
        for stored in tracklets.load_tracklets_by_id(self._database, [session.stored_snapshots[tracklet].id or 0]):
            extended = tracklets.drop_split_rows(self._database, replace(stored, rows=np.array(tracklet.rows)))
            tracklets.replace_rows(self._database, extended)
            recordings.set_live_duration(self._database, session.recording, session.time_s, session.frame_count)

    def _create_monitor(self, interval: PresenceInterval) -> _IntervalMonitor:
        tracklet_ids = {segment.part.tracklet for segment in interval.segments}
        return _IntervalMonitor(tracklet_ids, interval.detector.copy(), self._get_end_s(interval))

    def _log_corrections(self, corrections: Collection[Correction], time_s: float) -> None:
        """Log a `corrected` event at the tracker time `time_s` for each track whose id has changed."""
        self._recent_corrections = {(camera, was, identity) for camera, _, _, was, identity in corrections}
        for correction in corrections:
            was = None if self._is_erased(correction.was) else correction.was
            if not (location := self._locate_correction(correction)) or not (was or correction.identity):
                continue
            details = {"was": was, "track": correction.track, "since_s": round(correction.since_s, 3)}
            body = self._make_message("corrected", correction.camera, time_s)
            body |= {"identity": correction.identity, **details, "sighting": location.tracklet}
            if location.tracklet:
                body["returning"] = events.is_returning_person(self._database, location.tracklet)
            if not location.tracklet or not super()._is_correction_published(body, location):
                events.append_event(self._database, body, location)

    def _is_erased(self, person: int) -> bool:
        return not get_current_id(self._database, person) and not events.has_events(self._database, person)

    def _locate_correction(self, correction: Correction) -> EventLocation | None:
        """Return the location of the corrected track, or None if it has been erased in the meantime."""
        if not (session := self._tracker.sessions.get(correction.camera)):
            return None
        offset_s = correction.since_s - session.origin_s
        if correction.track is None:  # a merge of two ids, which is located at the current time
            person_id = get_current_id(self._database, correction.identity or 0)
            return EventLocation(person_id, None, session.recording, session.time_s) if person_id else None
        if not correction.identity:
            person = get_current_id(self._database, correction.was) or correction.was
            return EventLocation(person, None, session.recording, offset_s)
        for tracklet in session.list_tracklets():
            if session.track_numbers.get(tracklet) == correction.track:
                person_id = tracklets.get_person_id(self._database, tracklet.id or 0)
                return EventLocation(person_id, tracklet.id, tracklet.recording, offset_s) if person_id else None
        return None

    def _make_message(self, kind: str, camera: str, time_s: float) -> EventMessage:
        return make_message(kind, camera, self._start + timedelta(seconds=time_s), time_s)

    def _read_new_messages(self) -> Iterator[EventMessage]:
        """Yield the cameras' live events since the previous call, including those that other processes logged."""
        while batch := events.read_events_after(self._database, self._read_sequence, _READ_BATCH_SIZE):
            self._read_sequence = batch[-1].sequence
            for event in batch:
                if event.body["camera"] in self._camera_times_s and "recording" not in event.body:
                    yield build_message(self._database, event)

    def _get_end_s(self, interval: PresenceInterval) -> float:
        segment = interval.last_segment
        return self._get_time_s(segment.recording, segment.end_s - segment.origin_s)

    def _is_open(self, interval: PresenceInterval) -> bool:
        recording = interval.last_segment.recording
        if recording.id not in self._watched_ids[recording.camera]:
            return False
        open_ids = self._get_open_tracklets(recording.camera).keys()
        return self._camera_times_s[recording.camera] - self._get_end_s(interval) <= MAX_ABSENCE_S or any(
            segment.part.tracklet in open_ids for segment in interval.segments
        )

    def _should_postpone(self, scope: Scope) -> bool:
        return False

    def _get_time_s(self, recording: Recording, offset_s: float) -> float:
        """Return seconds since the tracker's start, if `recording` is the tracker's own."""
        if recording.start and recording.id in self._tracker.recordings:
            return (recording.start - self._start).total_seconds() + offset_s
        return offset_s

    def _get_track_number(self, location: EventLocation) -> int | None:
        for session in self._tracker.sessions.values():
            for tracklet in reversed(session.list_tracklets()):
                if tracklet.id == location.tracklet:
                    return session.track_numbers.get(tracklet)
        return None

    def _is_correction_published(self, body: EventMessage, location: EventLocation) -> bool:
        is_recent = (body["camera"], body["was"], body["identity"]) in self._recent_corrections
        return is_recent or super()._is_correction_published(body, location)
