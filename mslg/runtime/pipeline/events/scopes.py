"""The unit of publishing: one person's complete sightings around a pending span."""

from dataclasses import dataclass

from mslg.intervals import merge_intervals
from mslg.runtime.gallery import events, pending_spans
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.events import LoggedEvent
from mslg.runtime.gallery.pending_spans import PendingSpan
from mslg.runtime.gallery.queries.people import SightingPart
from mslg.runtime.gallery.queries.timelines import find_timeline_recordings, load_parts
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.tracking.tracklet import MAX_ABSENCE_S

_MAX_GAP_S = MAX_ABSENCE_S + 0.01  # slightly wider than a sighting's, so that rounding cannot cut one in two
_TOLERANCE_S = 1.0  # for rounding; the person's other sightings are at least `_MAX_GAP_S` away


@dataclass
class Scope:
    """A person and a period on one timeline, such that none of their sightings or pending spans is partly inside."""

    person: int
    since_s: float  # in timeline time, as in `queries.timelines`
    until_s: float
    recordings: dict[int, Recording]  # those in and near the period, by id
    parts: list[SightingPart]
    spans: list[PendingSpan]

    def to_timeline_s(self, recording_id: int | None, offset_s: float | None) -> float:
        return (self.recordings[recording_id or 0].unix_start_s or 0) + (offset_s or 0)

    def get_period_s(self, item: SightingPart | PendingSpan) -> tuple[float, float]:
        return self.to_timeline_s(item.recording, item.start_s), self.to_timeline_s(item.recording, item.end_s)

    def contains(self, recording_id: int | None, offset_s: float | None) -> bool:
        return self.since_s - _TOLERANCE_S <= self.to_timeline_s(recording_id, offset_s) <= self.until_s + _TOLERANCE_S

    def is_backfill(self, time_s: float) -> bool:
        """Return whether the timeline time `time_s` is pending only because published footage was reinterpreted."""
        nearby_flags = [
            span.is_backfill
            for span in self.spans
            if (period_s := self.get_period_s(span))[0] - _MAX_GAP_S <= time_s <= period_s[1] + _MAX_GAP_S
        ]
        return all(nearby_flags or [span.is_backfill for span in self.spans])

    def load_current_events(self, database: Database) -> list[LoggedEvent]:
        """Return what the log currently says about the scope."""
        return [
            event
            for event in events.load_current_events(database, self.person, self.recordings)
            if self.contains(event.location.recording, event.location.offset_s)
        ]


def load_scope(database: Database, span: PendingSpan, recording: Recording) -> Scope:
    """Return the smallest scope that contains `span`, which is in `recording`."""
    origin_s = recording.unix_start_s or 0
    scope = Scope(span.person, origin_s + span.start_s, origin_s + span.end_s, {}, [], [])
    margin_s = 2 * _MAX_GAP_S
    while True:
        search_since_s, search_until_s = scope.since_s - margin_s, scope.until_s + margin_s
        scope.recordings = find_timeline_recordings(database, recording, search_since_s, search_until_s)
        parts = load_parts(database, span.person, scope.recordings)
        spans = pending_spans.load_spans(database, scope.recordings, span.person)
        periods_s = [(scope.since_s, scope.until_s), *map(scope.get_period_s, parts), *map(scope.get_period_s, spans)]
        scope.since_s, scope.until_s = next(
            period_s for period_s in merge_intervals(periods_s, _MAX_GAP_S) if period_s[1] >= scope.until_s
        )
        if search_since_s <= scope.since_s - _MAX_GAP_S and scope.until_s + _MAX_GAP_S <= search_until_s:
            scope.parts = [part for part in parts if scope.contains(part.recording, part.start_s)]
            scope.spans = [other for other in spans if scope.contains(other.recording, other.start_s)]
            return scope
        margin_s = max(margin_s, scope.until_s - scope.since_s)  # doubling keeps a long sighting's cost linear
