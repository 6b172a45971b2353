"""A prior on return visits, camera transitions and transit times, estimated from the matches made so far."""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from mslg.intervals import group_intervals
from mslg.runtime.identity.config import IdentityConfig

_GAP_BIN_COUNT, _GAP_BIN_GROWTH = 20, 1.5
_MAX_SAMPLED_INTERVALS = 200


class PresenceInterval(NamedTuple):
    """A period in which one camera shows a person."""

    clock: int  # times are comparable only between intervals with the same clock
    start_s: float
    end_s: float
    camera: int


class _Transition(NamedTuple):
    gap_s: float  # infinite between different clocks
    origin: int
    destination: int


def merge_presence_intervals(unmerged: Iterable[PresenceInterval], config: IdentityConfig) -> list[PresenceInterval]:
    """Sort one person's intervals, and merge those on one camera whose gap is short enough to be an occlusion."""
    groups = group_intervals(
        sorted(unmerged),
        lambda interval: ((interval.camera, interval.clock), interval.start_s, interval.end_s),
        config.max_tracklet_gap_s,
    )
    return [
        group[0] if len(group) == 1 else group[0]._replace(end_s=max(interval.end_s for interval in group))
        for group in groups
    ]


def _make_transition(first: PresenceInterval, second: PresenceInterval) -> _Transition:
    earlier, later = (first, second) if first <= second else (second, first)
    return _Transition(
        later.start_s - earlier.end_s if first.clock == second.clock else math.inf, earlier.camera, later.camera
    )


def _get_adjacent_intervals(
    interval: PresenceInterval, intervals: Sequence[PresenceInterval]
) -> Sequence[PresenceInterval]:
    index = bisect(intervals, interval)
    return intervals[max(index - 2, 0) : index + 1]


class TransitionPrior:
    """Estimates the prior odds, before appearance is considered, that two tracks show the same person.

    The match rates form a hierarchy in which each is the prior of the next: any two intervals; two on the same camera
    or on different cameras; two on a given pair of cameras; and a given time gap on that pair.

    Args:
        people: Each person's sorted presence intervals.
        config: The strength of the priors, and the bounds on the odds.
    """

    def __init__(self, people: Sequence[Sequence[PresenceInterval]], config: IdentityConfig) -> None:
        self._config = config
        # Histogram bin edges. A gap below 0 means that two intervals overlap.
        self._gap_edges_s = [
            0,
            *(config.max_tracklet_gap_s * _GAP_BIN_GROWTH**power for power in range(_GAP_BIN_COUNT)),
        ]
        self._intervals: dict[int, list[PresenceInterval]] = defaultdict(list)
        self._transitions: dict[frozenset[int], list[_Transition]] = defaultdict(list)
        for intervals in people:
            for interval in intervals:
                self._intervals[interval.camera].append(interval)
            for transition in map(_make_transition, intervals, intervals[1:]):
                self._transitions[frozenset((transition.origin, transition.destination))].append(transition)
        transition_count = sum(map(len, self._transitions.values()))
        returning_count = sum(len(intervals) > 1 for intervals in people)
        # Matches not yet made are missing from the count, so it may only raise the odds above min_return_odds.
        odds = transition_count / (len(people) + self._config.prior_matches)
        self._return_odds = min(max(odds, self._config.min_return_odds), self._config.max_return_odds)
        second_visit_rate = (returning_count + 1) / (len(people) + 2)
        third_visit_rate = self._estimate_rate(
            sum(len(intervals) > 2 for intervals in people), returning_count, second_visit_rate
        )
        self.third_visit_factor = min(max(third_visit_rate / second_visit_rate, self._config.min_third_visit_factor), 1)

        interval_counts = [len(entries) for entries in self._intervals.values()]
        pair_count, within_pair_count = (
            math.comb(sum(interval_counts), 2),
            sum(math.comb(count, 2) for count in interval_counts),
        )
        within_transition_count = sum(
            len(entries) for cameras, entries in self._transitions.items() if len(cameras) == 1
        )
        self._base_rate = (transition_count + 1) / (pair_count + 1)
        self._rate_within = self._estimate_rate(within_transition_count, within_pair_count, self._base_rate)
        self._rate_between = self._estimate_rate(
            transition_count - within_transition_count, pair_count - within_pair_count, self._base_rate
        )
        self._rates_by_gap: dict[tuple[int, int], list[float]] = {}

    def compute_odds(self, first: Sequence[PresenceInterval], second: Sequence[PresenceInterval]) -> float:
        """Return the prior odds of a match between two sorted lists of intervals, based on the pair nearest in time."""
        shorter, longer = sorted((first, second), key=len)
        # If two groups that each have several visits were one person, they would usually have merged already.
        odds = self._return_odds if len(shorter) < 2 else self._config.min_return_odds
        if len(longer) > 1:
            odds *= self.third_visit_factor
        if not shorter:
            return odds
        adjacent_pairs = (
            (interval, other) for interval in shorter for other in _get_adjacent_intervals(interval, longer)
        )
        return (
            odds * self._get_transition_rate(min(_make_transition(*pair) for pair in adjacent_pairs)) / self._base_rate
        )

    def _get_transition_rate(self, transition: _Transition) -> float:
        gap_s, origin, destination = transition
        if gap_s == math.inf:
            return self._estimate_camera_pair_rate(origin, destination)
        if origin == destination and gap_s <= self._config.max_tracklet_gap_s:
            return self._base_rate  # the motion model scores these gaps
        if (origin, destination) not in self._rates_by_gap:
            self._rates_by_gap[origin, destination] = self._estimate_rates_by_gap(origin, destination)
        return self._rates_by_gap[origin, destination][bisect(self._gap_edges_s, gap_s)]

    def _estimate_camera_pair_rate(self, origin: int, destination: int) -> float:
        transition_count, origin_count = (
            len(self._transitions[frozenset((origin, destination))]),
            len(self._intervals[origin]),
        )
        if origin == destination:
            return self._estimate_rate(transition_count, math.comb(origin_count, 2), self._rate_within)
        return self._estimate_rate(
            transition_count, origin_count * len(self._intervals[destination]), self._rate_between
        )

    def _estimate_rates_by_gap(self, origin: int, destination: int) -> list[float]:
        transitions = self._transitions[frozenset((origin, destination))]
        match_counts = self._compute_gap_histogram(
            np.array(
                [
                    transition.gap_s
                    for transition in transitions
                    if transition.origin == origin and transition.gap_s < math.inf
                ]
            )
        )
        step = len(self._intervals[origin]) // _MAX_SAMPLED_INTERVALS + 1
        clocks, starts_s, ends_s, _ = np.array(self._intervals[origin][::step]).reshape(-1, 4).T[..., None]
        later_clocks, later_starts_s, _, _ = np.array(self._intervals[destination]).reshape(-1, 4).T
        pair_counts = step * self._compute_gap_histogram(
            (later_starts_s - ends_s)[(clocks == later_clocks) & (starts_s < later_starts_s)]
        )
        prior_rate = self._estimate_camera_pair_rate(origin, destination)
        return [
            self._estimate_rate(*counts, prior_rate)
            for counts in zip(match_counts.tolist(), pair_counts.tolist(), strict=True)
        ]

    def _estimate_rate(self, match_count: float, pair_count: float, prior_rate: float) -> float:
        """Return a gamma-Poisson estimate of matches per pair, which is near `prior_rate` while the counts are low."""
        return (match_count + self._config.prior_matches) / (pair_count + self._config.prior_matches / prior_rate)

    def _compute_gap_histogram(self, gaps_s: np.ndarray) -> np.ndarray:
        return np.bincount(np.searchsorted(self._gap_edges_s, gaps_s, "right"), minlength=len(self._gap_edges_s) + 1)
