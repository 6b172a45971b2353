"""Pairing the events that the gallery implies with those that the log already has."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mslg.assignment import solve_assignment
from mslg.runtime.gallery.events import EventMessage
from mslg.runtime.pipeline.events.messages import get_kind


class TimedBody(NamedTuple):
    body: EventMessage
    time_s: float


def match_events(logged: Sequence[TimedBody], expected: Sequence[TimedBody]) -> Iterator[tuple[int | None, int | None]]:
    """Yield each index of `logged` and of `expected` once, paired with its counterpart's index or with None.

    Events are paired if they have the same kind, region and direction, and preferably the same time. Pairing has no
    time limit, so that a consumer who ignores revisions gets no more events than there are.
    """
    groups: dict[object, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for side, timed_bodies in enumerate((logged, expected)):
        for index, (body, _) in enumerate(timed_bodies):
            groups[get_kind(body), body.get("place"), body.get("direction")][side].append(index)
    for logged_indices, expected_indices in groups.values():
        # Equal times are paired first, which keeps the assignment problem small for a long sighting.
        unpaired_by_time = defaultdict(list)
        for index in logged_indices:
            unpaired_by_time[round(logged[index].time_s, 3)].append(index)
        columns = []
        for index in expected_indices:
            if candidates := unpaired_by_time.get(round(expected[index].time_s, 3)):
                yield candidates.pop(0), index
            else:
                columns.append(index)
        rows = [index for indices in unpaired_by_time.values() for index in indices]
        distances_s = np.subtract.outer([logged[row].time_s for row in rows], [expected[c].time_s for c in columns])
        assignment = solve_assignment(1 / (1 + abs(distances_s)))
        pairs = {rows[row]: columns[column] for row, column in zip(*assignment, strict=True)}
        yield from ((row, pairs.get(row)) for row in rows)
        yield from ((None, column) for column in sorted(set(columns) - set(pairs.values())))
