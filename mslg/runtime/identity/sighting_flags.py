"""Flags for sightings that may be a wrong match or a static object."""

from collections.abc import Iterable

# These are not settings: they define what the `doubtful` and `still` flags mean to every reader of a gallery.
LOW_CONFIDENCE_LOG_ODDS = 2.0
_MAX_STATIONARY_TRAVEL = 0.15  # in body heights
_MIN_STATIONARY_S = 5.0


def is_low_confidence_match(log_odds: Iterable[float | None]) -> bool:
    """Return whether every tracklet of a sighting has low `log_odds`. None denotes an assignment by a user."""
    return all(odds is not None and odds < LOW_CONFIDENCE_LOG_ODDS for odds in log_odds)


def is_stationary(duration_s: float, travels: Iterable[float]) -> bool:
    """Return whether a sighting never moved, given its tracklets' `travels` in body heights (see `compute_travel`)."""
    return duration_s >= _MIN_STATIONARY_S and max(travels) < _MAX_STATIONARY_TRAVEL
