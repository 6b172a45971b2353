"""Intervals of time, as (start, end) pairs."""

from collections.abc import Callable, Hashable, Iterable


def merge_intervals(intervals: Iterable[tuple[float, float]], max_gap: float = 0) -> list[tuple[float, float]]:
    """Return the union of `intervals`, sorted and disjoint. Those at most `max_gap` apart are joined too."""
    groups = group_intervals(sorted(intervals), lambda interval: (None, *interval), max_gap)
    return [(group[0][0], max(end for _, end in group)) for group in groups]


def group_intervals[Item](
    items: Iterable[Item], get_interval: Callable[[Item], tuple[Hashable, float, float]], max_gap: float
) -> list[list[Item]]:
    """Group the items of each key whose intervals overlap or are at most `max_gap` apart.

    `get_interval` returns an item's key (such as its camera), start and end. The items of each key must be sorted by
    start. The groups are in the order of their first items.
    """
    groups: list[list[Item]] = []
    open_groups: dict[Hashable, tuple[list[Item], float]] = {}  # each with its latest end
    for item in items:
        key, start, end = get_interval(item)
        group, group_end = open_groups.get(key, ([], end))
        if not group or start - group_end > max_gap:
            groups.append(group := [])
        group.append(item)
        open_groups[key] = group, max(group_end, end)
    return groups
