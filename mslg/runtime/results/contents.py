"""The input to the result writers: a selection from a gallery, and the matches for query photos."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.ignored import find_monitored_runs
from mslg.runtime.gallery.queries.people import Match, Person
from mslg.runtime.gallery.queries.selection import Selection
from mslg.runtime.gallery.recordings import Recording, load_frame_times
from mslg.runtime.gallery.tracklets import load_tracklets
from mslg.runtime.identity.views import group_consecutive_recordings, shift_tracklet
from mslg.runtime.results.events import Event, compute_events
from mslg.runtime.tracking.interpolation import build_frame_rows
from mslg.runtime.tracking.tracklet import MAX_ABSENCE_S

_MAX_CACHED_TRACK_BYTES = 100_000_000  # the tracks of a week of recordings would not fit in memory


class Tracks(NamedTuple):
    """The per-frame boxes of one recording."""

    frame_times: np.ndarray  # seconds, one for each frame
    rows: np.ndarray  # (n, 7): frame number from 1, identity, left, top, right, bottom, score


class Photo(NamedTuple):
    """A query photo."""

    rgb: np.ndarray
    box: np.ndarray  # left, top, right and bottom of the query person, in pixels


@dataclass
class Contents:
    """The data for one result directory. Derived data is computed on first use."""

    database: Database
    selection: Selection
    people: Sequence[Person]
    matches: Mapping[str, list[Match]] = field(default_factory=dict)  # by query photo name
    notes: Sequence[str] = ()
    photos: Mapping[str, Photo] = field(default_factory=dict)  # by query photo name
    annotated_videos: dict[int, Path] = field(default_factory=dict)  # by recording id
    _cached_tracks: dict[int, Tracks] = field(default_factory=dict, init=False)  # by recording id
    _loaded_track_bytes: int = field(default=0, init=False)

    @cached_property
    def files(self) -> list[Recording]:
        """Return the selected recordings that have a path, which excludes live sessions."""
        return [recording for recording in self.selection.recordings.values() if recording.path]

    @cached_property
    def all_events(self) -> list[Event]:
        """Return the events of the people's complete sightings, including events outside the selected period."""
        return list(compute_events(self.database, self.selection, self.people))

    @cached_property
    def events(self) -> list[Event]:
        """Return the undated events, then the dated events within the selected period in chronological order."""
        since, until = self.selection.since, self.selection.until
        undated = [event for event in self.all_events if not event.time]
        dated = [(event.time, event) for event in self.all_events if event.time]
        in_period = [(time, event) for time, event in dated if (since or time) <= time <= (until or time)]
        undated.sort(key=lambda event: (event.sighting.parts[0].recording, event.time_s))
        return undated + [event for _, event in sorted(in_period, key=lambda pair: pair[0])]

    @cached_property
    def _neighbour_offsets_s(self) -> dict[Recording, dict[Recording, float]]:
        """Map each file to its camera's files that a track can extend into, with their relative starts in seconds."""
        neighbours = {}
        for group in group_consecutive_recordings(self.files):
            members, starts_s = list(group), np.array(list(group.values()))
            for recording, start_s in group.items():
                span_s = (
                    start_s - MAX_ABSENCE_S,
                    start_s + recording.duration_s + MAX_ABSENCE_S,
                )
                first, end = starts_s.searchsorted(span_s)
                neighbours[recording] = {other: group[other] - start_s for other in members[max(first - 1, 0) : end]}
        return neighbours

    def get_tracks(self, recording: Recording) -> Tracks:
        """Return `load_tracks(recording)`. The first recordings' tracks are cached, since several formats need them."""
        if recording.id in self._cached_tracks:
            return self._cached_tracks[recording.id]
        tracks = self.load_tracks(recording)
        self._loaded_track_bytes += tracks.frame_times.nbytes + tracks.rows.nbytes
        if self._loaded_track_bytes <= _MAX_CACHED_TRACK_BYTES:
            self._cached_tracks[recording.id] = tracks
        return tracks

    def load_tracks(
        self, recording: Recording, identity: int | None = None, span_s: tuple[float, float] | None = None
    ) -> Tracks:
        """Return the boxes of `identity`, or of everyone if it is None, within the selected period.

        `span_s`, in seconds from the start of `recording`, replaces the period.
        """
        since_s, until_s = span_s or self.selection.get_span_s(recording)
        first_s, last_s = max(since_s, 0) - MAX_ABSENCE_S, min(until_s, recording.duration_s) + MAX_ABSENCE_S
        tracklets = [
            shift_tracklet(replace(tracklet, rows=tracklet.rows[run]), start_s)
            for other, start_s in self._neighbour_offsets_s[recording].items()
            for tracklet in load_tracklets(self.database, other.id, first_s - start_s, last_s - start_s)
            if identity in (None, tracklet.person)
            for run in find_monitored_runs(tracklet.rows, self.selection.get_ignored_regions(other), other.size)
        ]
        frame_times = load_frame_times(self.database, recording.id)
        rows = build_frame_rows(tracklets, frame_times, recording.size)
        times = frame_times[rows[:, 0].astype(int) - 1]
        return Tracks(frame_times, rows[(times >= since_s) & (times <= until_s)])
