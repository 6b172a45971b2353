"""The tracking state of one live camera: its tracklets and the people assigned to them."""

from collections import deque
from dataclasses import replace
from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np

from mslg.assignment import solve_assignment
from mslg.detections import NO_DETECTIONS, Detections
from mslg.geometry import compute_iou
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.mirrors import Mirror
from mslg.runtime.identity.views import shift_tracklet
from mslg.runtime.tracking.association import Associator
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.frame_features import FrameFeatures
from mslg.runtime.tracking.occlusion import REGION_COLUMNS, expand_detections
from mslg.runtime.tracking.open_tracklet import OpenTracklet
from mslg.runtime.tracking.tracklet import BOX, MAX_TRACKLET_S, TIME, Tracklet

_PROPAGATION_IOU, _SAME_BOX_IOU = 0.3, 0.999
_RECORDING_DURATION_S = 3600
_DETECTION_HISTORY_S = 2 * MAX_TRACKLET_S  # longer than any crop waits to be stored


class Session:
    """Holds one camera's tracklets. Each is stored as soon as it is assigned a person, and again when it ends."""

    def __init__(self, recording: int, tracking_config: TrackingConfig, config: IdentityConfig) -> None:
        self._config = config
        self.recent_tracklets: deque[Tracklet] = deque()  # ended, oldest first
        self.stored_snapshots: dict[OpenTracklet, Tracklet] = {}  # of open tracklets
        self.track_numbers: WeakKeyDictionary[Tracklet, int] = WeakKeyDictionary()
        self.visible_detections = NO_DETECTIONS
        self.visible_tracklets: list[OpenTracklet | None] = []  # one per visible detection
        self.visible_track_numbers: list[int] = []  # one per visible detection, even if it has no tracklet yet
        self.associator = Associator(tracking_config)
        self.is_resolved = False  # whether another camera triggered resolution since the last sampled frame
        self.mirrors: list[Mirror] = []  # kept here, because the reflections that reveal them are discarded
        self.reflection_ids: set[int] = set()  # of stored, open tracklets that the next review is to withdraw
        self.is_flushed = False  # whether all tracklets were ended since the last sampled frame
        self.origin_s = 0.0  # the start of the current recording, in tracker time
        self._last_boxes: dict[OpenTracklet, np.ndarray] = {}  # of open tracklets, visible or not
        self.begin_recording(recording, 0)

    def begin_recording(self, recording: int, origin_s: float) -> None:
        """Switch to a new recording that starts at tracker time `origin_s`. No tracklet may be open.

        Recent tracklets that have a person are kept as evidence, with their times shifted to the new origin.
        """
        self.recent_tracklets = deque(
            shift_tracklet(tracklet, self.origin_s - origin_s) for tracklet in self.recent_tracklets if tracklet.person
        )
        self.recording, self.origin_s = recording, origin_s
        self.frame_count = 0
        self.camera_motion = np.zeros(2)  # at the latest sampled frame
        self._boxes_by_time: dict[float, np.ndarray] = {}  # of recent sampled frames, ignored ones included
        self.time_s = self.reviewed_s = self.calibrated_s = -np.inf

    def update(self, features: FrameFeatures, supplied: Detections | None = None) -> list[OpenTracklet]:
        """Associate a sampled frame's detections with tracklets, and return the tracklets that have ended.

        If the caller `supplied` detections, all of them become visible, including any that `features` dropped.
        Otherwise, the detections that have a tracklet do.
        """
        self.is_flushed, self.camera_motion = False, features.camera_motion
        history = self._boxes_by_time
        history[features.time_s] = np.concatenate([features.detections.xyxy, features.ignored.xyxy])
        while (oldest_s := next(iter(history))) < features.time_s - _DETECTION_HISTORY_S:
            del history[oldest_s]
        ended = self.associator.update(features)
        self._last_boxes = {
            tracklet: box for tracklet, box in self._last_boxes.items() if tracklet in self.associator.open_tracklets
        }
        tracklets = self.associator.detection_tracklets
        if supplied is None:
            indices = [index for index, tracklet in enumerate(tracklets) if tracklet]
            self._set_visible_detections(features.detections[indices], [tracklets[index] for index in indices])
        else:
            assert supplied.source_index is not None and features.detections.source_index is not None
            by_source_index = dict(zip(features.detections.source_index.tolist(), tracklets, strict=True))
            self._set_visible_detections(supplied, list(map(by_source_index.get, supplied.source_index.tolist())))
        return ended

    def find_bystanders(self, tracklet: Tracklet) -> np.ndarray:
        """Return regions for everyone else who was detected in the frames of the tracklet's crops."""
        regions = [np.empty((0, REGION_COLUMNS))]
        for crop in tracklet.crops:
            if (boxes := self._boxes_by_time.get(crop.time_s)) is not None:
                tracklet_box = tracklet.rows[tracklet.rows[:, TIME] == crop.time_s, BOX]
                is_other = compute_iou(boxes, tracklet_box).max(1, initial=0) < _SAME_BOX_IOU
                regions.append(expand_detections(crop.time_s, boxes[is_other]))
        return np.concatenate(regions)

    def propagate_ids(self, detections: Detections) -> None:
        """Match `detections` to open tracklets by track id or else by IoU, on a frame that is not sampled."""
        if detections.track_id is not None:
            tracklets_by_id = self.associator.get_external_tracklets()
            self._set_visible_detections(detections, list(map(tracklets_by_id.get, detections.track_id.tolist())))
            return
        tracklets = list(self._last_boxes)
        ious = compute_iou(detections.xyxy, np.reshape(list(self._last_boxes.values()), (-1, 4)))
        # Tracklets that were visible in the previous frame take priority over those that were missed in it.
        scores = (
            ious
            * (ious > _PROPAGATION_IOU)
            * [1 if tracklet in self.visible_tracklets else 0.5 for tracklet in tracklets]
        )
        matches = _match_rows(scores, 0)
        self._set_visible_detections(
            detections, [tracklets[matches[row]] if row in matches else None for row in range(len(detections))]
        )

    def _set_visible_detections(self, detections: Detections, tracklets: list[OpenTracklet | None]) -> None:
        """Record the current frame's boxes and their tracklets, and give each box a track number.

        A box that first appears between sampled frames has no tracklet. Its track number is propagated by IoU from
        frame to frame, and finally to the tracklet that it starts.
        """
        if detections.track_id is not None:
            self.visible_detections, self.visible_tracklets = detections, tracklets
            self.visible_track_numbers = detections.track_id.tolist()
            return
        boxes, previous_boxes = detections.xyxy, self.visible_detections.xyxy
        untracked_rows = [row for row, tracklet in enumerate(self.visible_tracklets) if not tracklet]
        new_rows = [row for row, tracklet in enumerate(tracklets) if tracklet not in self._last_boxes]
        matches = _match_rows(compute_iou(boxes[new_rows], previous_boxes[untracked_rows]), _PROPAGATION_IOU)
        inherited_numbers = {
            new_rows[row]: self.visible_track_numbers[untracked_rows[column]] for row, column in matches.items()
        }
        self.visible_track_numbers = []
        for row, tracklet in enumerate(tracklets):
            self.visible_track_numbers.append(
                inherited_numbers.get(row) or (tracklet.number if tracklet else next(self.associator.track_numbers))
            )
            if tracklet:
                tracklet.number = self.visible_track_numbers[-1]
                self._last_boxes[tracklet] = boxes[row]
        self.visible_detections, self.visible_tracklets = detections, tracklets

    def get_person_id(self, tracklet: OpenTracklet | None) -> int | None:
        return self.stored_snapshots[tracklet].person if tracklet in self.stored_snapshots and tracklet else None

    def get_visible_ids(self) -> list[int | None]:
        """Return each box's person id. If overlapping boxes have the same person, only the first gets the id."""
        people = [self.get_person_id(tracklet) for tracklet in self.visible_tracklets]
        return [person if people.index(person) == index else None for index, person in enumerate(people)]

    def find_tracklet_id(self, person: int, since_s: float = -np.inf) -> int | None:
        """Return the gallery id of the latest tracklet of `person` that is open or ended at `since_s` or later."""
        open_snapshots = [tracklet for tracklet in self.stored_snapshots.values() if tracklet.person == person]
        ended = (
            tracklet
            for tracklet in reversed(self.recent_tracklets)
            if tracklet.person == person and self.origin_s + tracklet.end_s >= since_s
        )
        return next((tracklet.id for tracklet in chain(reversed(open_snapshots), ended)), None)

    def is_expired(self) -> bool:
        """Return whether to start a new recording. The duration limit is 50% longer while the camera is not idle.

        An unbounded recording would make queries and identity resolution progressively slower.
        """
        is_idle = not self.associator.open_tracklets and not any(map(self.is_revisable, self.recent_tracklets))
        return self.time_s >= _RECORDING_DURATION_S * (1 if is_idle else 1.5)

    def is_revisable(self, tracklet: Tracklet) -> bool:
        """Return whether the tracklet's id may still be corrected. One that was inherited has no log odds."""
        if tracklet.person and tracklet.log_odds is None:
            return False
        is_recent = (
            tracklet.recording == self.recording and self.time_s - tracklet.start_s < self._config.live_revision_s
        )
        return is_recent or tracklet.id in self.reflection_ids

    def has_new_tracklet(self) -> bool:
        """Return whether a visible tracklet without an id started within the last `live_max_wait_s`.

        Older unassigned tracklets, such as those of static objects, wait for the next review.
        """
        start_times_s = [
            tracklet.rows[0][TIME]
            for tracklet in self.visible_tracklets
            if tracklet and tracklet not in self.stored_snapshots
        ]
        return self.time_s - max(start_times_s, default=-np.inf) <= self._config.live_max_wait_s

    def needs_review(self) -> bool:
        """Return whether it is time to revise recent ids, and to search for duplicate ids.

        That is every `live_resolution_period_s` while a visible tracklet is unassigned or any id is revisable, and
        every `live_merge_period_s` while the evidence for an id grows.
        """
        elapsed_s = self.time_s - self.reviewed_s
        if elapsed_s < self._config.live_resolution_period_s:
            return False
        return (
            any(tracklet not in self.stored_snapshots for tracklet in self.visible_tracklets if tracklet)
            or self.has_revisable_id()
            or (elapsed_s >= self._config.live_merge_period_s and bool(self.get_unreviewed_ids()))
        )

    def has_revisable_id(self) -> bool:
        return any(tracklet.person and self.is_revisable(tracklet) for tracklet in self.list_tracklets())

    def get_unreviewed_ids(self) -> set[int]:
        """Return the ids of the people who have been in view since the last review."""
        recent = (tracklet for tracklet in self.recent_tracklets if tracklet.end_s >= self.reviewed_s)
        return {tracklet.person for tracklet in chain(recent, self.stored_snapshots.values()) if tracklet.person}

    def end_superseded_tracklets(self) -> list[OpenTracklet]:
        """End and return lost tracklets whose person is on a visible tracklet, so that they cannot resume."""
        visible_ids = {self.get_person_id(tracklet) for tracklet in self.associator.detection_tracklets} - {None}
        superseded = [
            tracklet
            for tracklet in self.stored_snapshots
            if tracklet not in self.associator.detection_tracklets and self.get_person_id(tracklet) in visible_ids
        ]
        return self.associator.end_tracklets(superseded)

    def list_tracklets(self) -> list[Tracklet]:
        """Return the recent ended tracklets, followed by the stored snapshots of the open ones."""
        return [*self.recent_tracklets, *self.stored_snapshots.values()]

    def take_snapshot(self, tracklet: OpenTracklet, with_crops: bool = True) -> Tracklet:
        """Return the current state of `tracklet`, with its gallery id and person if it has been stored."""
        snapshot = replace(tracklet.take_snapshot(with_crops), recording=self.recording)
        if stored := self.stored_snapshots.get(tracklet):
            snapshot.id, snapshot.person, snapshot.log_odds = stored.id, stored.person, stored.log_odds
        self.track_numbers[snapshot] = tracklet.number
        return snapshot

    def retire_tracklets(self, ended: list[OpenTracklet]) -> list[Tracklet]:
        """Move `ended` to the recent tracklets, and return the snapshots that have a person.

        The others are kept while they are revisable, since they may still be assigned one.
        """
        snapshots = [self.take_snapshot(tracklet) for tracklet in ended]
        if snapshots:
            self.recent_tracklets = deque(
                tracklet
                for tracklet in [*self.recent_tracklets, *snapshots]
                if tracklet.person or self.is_revisable(tracklet)
            )
        for tracklet in ended:
            self.stored_snapshots.pop(tracklet, None)
            self._last_boxes.pop(tracklet, None)
        return [tracklet for tracklet in snapshots if tracklet.person]

    def withdraw_tracklets(self, dropped: list[Tracklet]) -> None:
        """Discard tracklets that were deleted from the gallery. Those still open may be assigned again."""
        self.stored_snapshots = {
            tracklet: snapshot for tracklet, snapshot in self.stored_snapshots.items() if snapshot not in dropped
        }
        self.recent_tracklets = deque(snapshot for snapshot in self.recent_tracklets if snapshot not in dropped)
        for snapshot in dropped:
            snapshot.person = None

    def get_person_ids(self) -> set[int]:
        return {tracklet.person for tracklet in self.list_tracklets() if tracklet.person}

    def reassign_person(self, person: int, successor: int | None) -> None:
        """Replace `person` with `successor`. If that is None, discard their tracklets and unstored crops."""
        if successor is None:
            self.recent_tracklets = deque(tracklet for tracklet in self.recent_tracklets if tracklet.person != person)
            for tracklet in self.associator.end_tracklets(
                [candidate for candidate in self.stored_snapshots if self.get_person_id(candidate) == person]
            ):
                del self.stored_snapshots[tracklet]
        for snapshot in self.list_tracklets():
            if snapshot.person == person:
                snapshot.person = successor


def _match_rows(scores: np.ndarray, threshold: float) -> dict[int, int]:
    """Return the optimal assignment of rows to columns, among the pairs whose score exceeds `threshold`."""
    rows, columns = solve_assignment(scores * (scores > threshold))
    return {
        row: column
        for row, column in zip(rows.tolist(), columns.tolist(), strict=True)
        if scores[row, column] > threshold
    }
