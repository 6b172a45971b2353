"""Formatting people and matches as text for stdout."""

import logging
from collections.abc import Sequence

from mslg.runtime.gallery.queries.people import Match, Person, Sighting
from mslg.times import format_offset, format_period

log = logging.getLogger(__name__)


def format_count(count: int, singular: str, plural: str = "") -> str:
    """Return `count` with its noun. `plural` defaults to `singular` plus "s"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def format_sighting_time(sighting: Sighting) -> str:
    """Return the sighting's camera, period and flags. Undated sightings show offsets into the recording."""
    if sighting.start and sighting.end:
        period = format_period(sighting.start, sighting.end)
    else:
        period = f"{format_offset(sighting.start_s)}-{format_offset(sighting.end_s)}"
    return f"{sighting.camera} {period}{' (doubtful)' * sighting.doubtful}{' (never moved)' * sighting.still}"


def print_people(people: Sequence[Person], max_people: int = 30) -> None:
    """Print one line for each of the first `max_people` people, with up to four sightings."""
    for person in people[:max_people]:
        omitted_count = len(person.sightings) - 4
        print(
            f"{person.label}: {', '.join(map(format_sighting_time, person.sightings[:4]))}"
            f"{f' and {omitted_count} more' * (omitted_count > 0)}"
        )
    if len(people) > max_people:
        print(f"... and {len(people) - max_people:,} more")


def print_matches(query: str, matches: Sequence[Match], thumbnail_paths: dict[int, str] | None = None) -> None:
    """Print each match with its sightings, after the name of the `query`. `thumbnail_paths` is keyed by sighting id."""
    if not matches:
        print(f"{query}: nobody matches.")
    for match in matches:
        print(f"{query}: {match.label}, score {match.score:.2f}")
        for sighting in match.sightings:
            print(
                f"  {format_sighting_time(sighting)} in {sighting.recording}  "
                f"{(thumbnail_paths or {}).get(sighting.id, '')}".rstrip()
            )
    if matches:
        log.info("These are candidates, who only resemble the query. Look at their images before you rely on one.")
