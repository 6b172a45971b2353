"""Identity resolution for the tracklets stored in a gallery.

New tracklets are resolved together with those close to them in time, on any camera, so that the result does not depend
on how a recorder segmented its files or on the order of indexing. All other tracklets keep their ids.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from mslg.intervals import merge_intervals
from mslg.runtime.gallery import identities, recordings, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.gallery.tracklets import StoredTracklet, TrackletState, UnresolvedTracklets
from mslg.runtime.gallery.weights import get_weights_hash
from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.view_analysis import calibrate_cameras
from mslg.runtime.identity.views import JoinedViews, join_views
from mslg.runtime.pipeline.resolution.assignment import assign_identities, load_stored_crop
from mslg.runtime.pipeline.resolution.identity_cache import IdentityCache, compute_appearance, update_appearances
from mslg.runtime.tracking.tracklet import MAX_GAP_S, Tracklet
from mslg.stopwatch import time_stage

Span = tuple[float, float]  # start and end, in seconds from the start of a recording


class _StoredSource(NamedTuple):
    """A stored tracklet, as a `TrackletSource`."""

    tracklet: StoredTracklet
    recording: Recording

    @property
    def can_be_held(self) -> bool:
        """Whether the tracklet is within `MAX_GAP_S` of a boundary at which other footage could continue it."""
        is_at_start = self.recording.start is not None and self.tracklet.start_s < MAX_GAP_S
        return is_at_start or self.tracklet.end_s > self.recording.duration_s - MAX_GAP_S

    def prepare_assignment(self, person: int | None, log_odds: float) -> Tracklet:
        return replace(self.tracklet, log_odds=log_odds)

    def get_stored_record(self) -> Tracklet:
        return self.tracklet


@dataclass
class _Context:
    """The recordings and tracklets that are loaded to resolve one batch."""

    config: IdentityConfig
    recordings: dict[int, Recording] = field(default_factory=dict)
    tracklets: dict[int, StoredTracklet] = field(default_factory=dict)  # by id
    revisable_ids: set[int] = field(default_factory=set)  # tracklets within revision_s of the batch

    def add_span(self, database: Database, recording: Recording, span_s: Span) -> None:
        """Add the tracklets within `revision_s` of `span_s` as revisable, and `context_s` more as context."""
        self.recordings.setdefault(recording.id, recording)
        since_s, until_s = span_s[0] - self.config.revision_s, span_s[1] + self.config.revision_s
        loaded_tracklets = tracklets.load_tracklets(
            database, recording.id, since_s - self.config.context_s, until_s + self.config.context_s
        )
        for tracklet in loaded_tracklets:
            self.tracklets.setdefault(tracklet.id, tracklet)
            if tracklet.end_s >= since_s and tracklet.start_s <= until_s:
                self.revisable_ids.add(tracklet.id)

    def add_fixed_tracklets(self, database: Database, fixed_tracklets: Sequence[StoredTracklet]) -> None:
        """Add tracklets, and their recordings, as context only: they are not marked as revisable."""
        missing_ids = {tracklet.recording for tracklet in fixed_tracklets} - self.recordings.keys()
        self.recordings |= recordings.load_recordings(database, sorted(missing_ids))
        for tracklet in fixed_tracklets:
            self.tracklets.setdefault(tracklet.id, tracklet)

    def build_views(self, selected_tracklets: Iterable[StoredTracklet]) -> JoinedViews:
        """Group `selected_tracklets` by recording, and join consecutive recordings into views."""
        by_recording: dict[Recording, list[Tracklet]] = {recording: [] for recording in self.recordings.values()}
        for tracklet in sorted(selected_tracklets, key=lambda tracklet: tracklet.id):
            by_recording[self.recordings[tracklet.recording]].append(tracklet)
        return join_views(by_recording, self.config)

    def select_calibrations(
        self, by_camera: Mapping[Hashable, Calibration], selected: Iterable[Recording]
    ) -> dict[int, Calibration | None]:
        """Return, by recording id, its camera's calibration for the mode (colour or monochrome) of its tracklets."""
        by_recording = defaultdict(list)
        for tracklet in self.tracklets.values():
            by_recording[tracklet.recording].append(tracklet)
        return {
            recording.id: by_camera[recording.source].select_mode(by_recording[recording.id]) for recording in selected
        }


@time_stage("identify")
def resolve_stored_tracklets(
    database: Database, order: Sequence[int] = (), sft: bool = True, config: IdentityConfig | None = None
) -> None:
    """Assign every unresolved tracklet to a person, or reject it as a false positive.

    Args:
        database: The gallery.
        order: The run's recording ids. New person ids follow this order, and the provisional recordings among them
            are resolved again in full.
        sft: Whether to apply SFT to the tracklet graph.
        config: The thresholds and priors. Defaults to `IdentityConfig()`.
    """
    config = config or IdentityConfig()
    if not (unresolved := tracklets.find_unresolved(database)):
        return
    for id in set(recordings.list_provisional(database)) & set(order):
        unresolved[id] = _select_all_tracklets(database, id)
    index_by_id = {id: index for index, id in enumerate(order)}
    ordered_recordings = recordings.load_recordings(
        database, sorted(unresolved, key=lambda id: (index_by_id.get(id, math.inf), id))
    )
    identity_cache = IdentityCache(database, config)
    for batch in _iterate_batches(ordered_recordings.values(), unresolved, config):
        with database.transaction():
            update_appearances(database, config)
            identity_cache.refresh()
            context = _load_context(database, batch, config)
            context.add_fixed_tracklets(
                database, tracklets.load_latest_added(database, config.transition_prior_tracklets)
            )
            _resolve_batch(database, context, identity_cache, sft)
    update_appearances(database, config)


def recalibrate_recordings(
    database: Database, recording_ids: Collection[int], config: IdentityConfig | None = None
) -> None:
    """Recompute calibrations after tracklets are deleted or changed, since each averages over a camera's people."""
    config = config or IdentityConfig()
    extents = {id: _select_all_tracklets(database, id) for id in recording_ids}
    recordings.set_calibrations(database, {id: None for id in recording_ids if not extents[id].tracklet_count})
    non_empty_recordings = recordings.load_recordings(
        database, [id for id in recording_ids if extents[id].tracklet_count]
    )
    for batch in _iterate_batches(non_empty_recordings.values(), extents, config):
        context = _load_context(database, batch, config)
        calibration_by_camera = calibrate_cameras(context.build_views(context.tracklets.values()).views, config)
        recordings.set_calibrations(database, context.select_calibrations(calibration_by_camera, batch))


def _select_all_tracklets(database: Database, recording_id: int) -> UnresolvedTracklets:
    """Return a count and time span that treat all of the recording's tracklets as unresolved."""
    return UnresolvedTracklets(tracklets.count_tracklets(database, recording_id), -math.inf, math.inf)


def _iterate_batches(
    new_recordings: Iterable[Recording], unresolved: dict[int, UnresolvedTracklets], config: IdentityConfig
) -> Iterator[dict[Recording, Span]]:
    """Yield batches of recordings in chronological order, each recording with its unresolved span.

    A batch has at most `max_batch_tracklets` tracklets, unless a single recording has more.
    """
    batch: dict[Recording, Span] = {}
    tracklet_count = 0
    for recording in sorted(new_recordings, key=lambda recording: recording.unix_start_s or 0):
        extent = unresolved[recording.id]
        if batch and tracklet_count + extent.tracklet_count > config.max_batch_tracklets:
            yield batch
            batch, tracklet_count = {}, 0
        batch[recording] = max(extent.start_s, 0), min(extent.end_s, recording.duration_s)
        tracklet_count += extent.tracklet_count
    if batch:
        yield batch


def _load_context(database: Database, batch: dict[Recording, Span], config: IdentityConfig) -> _Context:
    """Load the tracklets around the spans of `batch`: from all cameras, except for recordings with no start time."""
    context = _Context(config, {recording.id: recording for recording in batch})
    periods = []
    for recording, span_s in batch.items():
        if (start_s := recording.unix_start_s) is None:
            context.add_span(database, recording, span_s)
        else:
            periods.append((start_s + span_s[0], start_s + span_s[1]))
    margin_s = config.revision_s + config.context_s
    for since_s, until_s in merge_intervals(periods, config.revision_s):
        for recording in recordings.find_recordings_between(database, since_s - margin_s, until_s + margin_s):
            start_s = recording.unix_start_s or 0
            context.add_span(database, recording, (since_s - start_s, until_s - start_s))
    # A camera with fewer than recent_tracklets tracklets is also calibrated on its earlier ones.
    for camera in {recording.camera for recording in batch if recording.start}:
        camera_tracklets = [
            tracklet
            for tracklet in context.tracklets.values()
            if context.recordings[tracklet.recording].camera == camera
        ]
        missing_count = max(config.recent_tracklets - len(camera_tracklets), 0)
        before_s = min(
            recording.unix_start_s or math.inf
            for recording in context.recordings.values()
            if recording.camera == camera
        )
        context.add_fixed_tracklets(
            database, tracklets.load_latest_of_camera(database, camera, before_s, missing_count)
        )
    return context


def _resolve_batch(database: Database, context: _Context, identity_cache: IdentityCache, sft: bool) -> None:
    """Resolve the revisable tracklets of `context`, and commit their assignments and calibrations."""
    person_ids = identities.collect_person_ids(context.tracklets.values())
    pinned_ids = identities.filter_pinned(database, person_ids)

    def is_revisable(tracklet: StoredTracklet) -> bool:
        is_published = not context.recordings[tracklet.recording].path  # as the ids of a live recording are
        is_fixed = tracklet.state is TrackletState.CONFIRMED or tracklet.person in pinned_ids or is_published
        return tracklet.id in context.revisable_ids and (tracklet.person is None or not is_fixed)

    fixed = [tracklet for tracklet in context.tracklets.values() if tracklet.person and not is_revisable(tracklet)]
    revisable: dict[Tracklet, _StoredSource] = {}
    unassigned_copies = []
    for tracklet in filter(is_revisable, context.tracklets.values()):
        unassigned_copies.append(replace(tracklet, person=None))
        revisable[unassigned_copies[-1]] = _StoredSource(tracklet, context.recordings[tracklet.recording])
    for person in person_ids:
        appearance = compute_appearance(database, person, context.config, excluded_tracklet_ids=context.tracklets)
        identity_cache.set_appearance(person, appearance)
    identities.invalidate_appearances(database, person_ids)  # the next batch reloads them from all tracklets
    views, pieces_by_tracklet = context.build_views(fixed + unassigned_copies)
    views = [view._replace(load_crop=partial(load_stored_crop, database)) for view in views]
    sources = {
        tracklet: [revisable[piece] for piece in pieces]
        for tracklet, pieces in pieces_by_tracklet.items()
        if tracklet.person is None
    }
    weights_hash = get_weights_hash(database) or ""
    update, calibrations = assign_identities(views, sources, identity_cache, weights_hash, context.config, sft)
    update.calibrations = context.select_calibrations(calibrations, {source.recording for source in revisable.values()})
    identities.commit_update(database, update)
