"""Machine-readable results: MOTChallenge tracks and CSV tables.

Each generator yields file names with their content, and has the signature that `writer.FORMATS` requires.
people.csv and events.csv are for counting, so they omit the people with an excluded tag.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mslg.geometry import get_sizes
from mslg.runtime.results.analytics import compute_seconds_in_view, find_excluded_ids, get_span_s, list_cameras_passed
from mslg.runtime.results.contents import Contents
from mslg.runtime.tracking.whole_body import extend_truncated_boxes
from mslg.tables import to_csv
from mslg.times import format_iso

_MOT_ROW = "%d,%d,%.1f,%.1f,%.1f,%.1f,%.3f,-1,-1,-1\n"
_SIGHTING_COLUMNS = (
    "camera",
    "start_s",
    "end_s",
    "first_frame",
    "last_frame",
    "doubtful",
    "sighting",
    "start",
    "end",
    "recording",
    "still",
)


def generate_motchallenge_files(contents: Contents, directory: Path) -> Iterator[tuple[str, bytes]]:
    for recording in contents.files:
        rows = contents.get_tracks(recording).rows
        boxes = extend_truncated_boxes(rows[:, 2:6], recording.size[0])
        # MOTChallenge pixel coordinates are 1-based.
        values = np.column_stack([rows[:, :2], boxes[:, :2] + 1, get_sizes(boxes), rows[:, 6]])
        yield f"{recording.name}.txt", (_MOT_ROW * len(values) % tuple(values.ravel().tolist())).encode()


def generate_sightings_csv(contents: Contents, directory: Path) -> Iterator[tuple[str, bytes]]:
    rows: list[list[object]] = [["identity", "name", *_SIGHTING_COLUMNS]]
    for person in contents.people:
        for sighting in person.sightings:
            cells = sighting.as_dict() | {
                "doubtful": int(sighting.doubtful),
                "still": int(sighting.still),
                "sighting": sighting.id,
            }
            rows.append([person.identity, person.name, *(cells[column] for column in _SIGHTING_COLUMNS)])
    yield "sightings.csv", to_csv(rows)


def generate_people_csv(contents: Contents, directory: Path) -> Iterator[tuple[str, bytes]]:
    time_columns = ["first_seen", "last_seen", "first_seen_s", "last_seen_s", "seconds_in_view"]
    rows: list[list[object]] = [["identity", "name", *time_columns, "sightings", "cameras"]]
    excluded_ids = find_excluded_ids(contents.database, contents.selection.site)
    for person in contents.people:
        if person.identity in excluded_ids:
            continue
        dated = [sighting for sighting in person.sightings if sighting.start]
        first = (dated or person.sightings)[0]
        last = max(dated, key=lambda sighting: get_span_s(sighting)[1]) if dated else person.sightings[-1]
        seconds = (round(value, 3) for value in (first.start_s, last.end_s, compute_seconds_in_view(person)))
        camera_sequence = " > ".join(list_cameras_passed(person))
        rows.append(
            [
                person.identity,
                person.name,
                format_iso(first.start),
                format_iso(last.end),
                *seconds,
                len(person.sightings),
                camera_sequence,
            ]
        )
    yield "people.csv", to_csv(rows)


def generate_events_csv(contents: Contents, directory: Path) -> Iterator[tuple[str, bytes]]:
    rows: list[list[object]] = [["event", "identity", "camera", "place", "direction", "time", "time_s"]]
    excluded_ids = find_excluded_ids(contents.database, contents.selection.site)
    rows += [
        [
            event.event,
            event.identity,
            event.sighting.camera,
            event.region_name,
            event.direction,
            format_iso(event.time),
            round(event.time_s, 3),
        ]
        for event in contents.events
        if event.identity not in excluded_ids
    ]
    yield "events.csv", to_csv(rows)
