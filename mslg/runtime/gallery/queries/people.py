"""People and their sightings, which are built by grouping stored tracklets."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, NamedTuple

from mslg.intervals import group_intervals
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.ignored import find_monitored_runs, make_sighting_id
from mslg.runtime.gallery.queries.selection import Selection
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.gallery.tags import load_tags
from mslg.runtime.gallery.tracklets import load_crop, load_crop_between, load_rows
from mslg.runtime.identity.sighting_flags import is_low_confidence_match, is_stationary
from mslg.runtime.tracking.tracklet import FRAME, MAX_ABSENCE_S, MAX_STORED_CROPS, TIME
from mslg.times import format_iso


class SightingPart(NamedTuple):
    """One tracklet of a sighting, or one run of it outside the ignored regions.

    Times and frame numbers are relative to the tracklet's recording.
    """

    tracklet: int
    recording: int
    start_s: float
    end_s: float
    first_frame: int
    last_frame: int
    log_odds: float | None
    weight: float
    travel: float
    x: float
    y: float
    is_clipped: bool = False  # clipped to a period: the tracklet extends beyond `start_s` or `end_s`
    run_index: int = 0  # among the tracklet's runs


@dataclass(frozen=True)
class Sighting:
    """One interval during which a person is in view of one camera.

    Seconds and frames count from the start of the recording in which it begins, and continue if it extends into the
    next recording. `start` and `end` are None if the recording is undated. When the query has a period, the times,
    the frames and the thumbnail are those of the part within the period.
    """

    id: int
    camera: str
    start_s: float
    end_s: float
    first_frame: int
    last_frame: int
    doubtful: bool  # a low-confidence match, which may show another person
    still: bool  # stationary throughout, such as a poster, a mannequin or a seated person
    start: datetime | None
    end: datetime | None
    recording: str
    thumbnail: bytes = field(repr=False)  # JPEG
    parts: tuple[SightingPart, ...] = field(repr=False)  # not clipped to the period
    visible_parts: tuple[SightingPart, ...] = field(repr=False)  # clipped to the period

    def as_dict(self) -> dict[str, Any]:
        attributes = {
            name: getattr(self, name) for name in ("id", "camera", "first_frame", "last_frame", "doubtful", "still")
        }
        offsets_s = {"start_s": round(self.start_s, 3), "end_s": round(self.end_s, 3)}
        return (
            attributes
            | offsets_s
            | {"start": format_iso(self.start), "end": format_iso(self.end), "recording": self.recording}
        )


@dataclass(frozen=True)
class Person:
    """A person's id, name, sightings and tags. `name` is empty if none has been set."""

    identity: int
    name: str
    sightings: list[Sighting]
    tags: list[str] = field(default_factory=list, kw_only=True)

    @property
    def label(self) -> str:
        return f"Person {self.identity}" + (f" ({self.name})" if self.name else "")

    def as_dict(self) -> dict[str, Any]:
        sightings = [sighting.as_dict() for sighting in self.sightings]
        return {"identity": self.identity, "name": self.name, "tags": self.tags, "sightings": sightings}


@dataclass(frozen=True)
class Match(Person):
    """A person who matches a search query."""

    score: float  # cosine similarity to the query

    def as_dict(self) -> dict[str, Any]:
        return {"identity": self.identity, "score": round(self.score, 4)} | super().as_dict()


PART_COLUMNS = (
    "id, recording, start_s, end_s, first_frame, last_frame, log_odds, weight, travel, x, y"  # of SightingPart
)
_PARTS_QUERY = f"SELECT person, {PART_COLUMNS} FROM tracklets"


def load_people(database: Database, selection: Selection, thumbnails: bool = True) -> list[Person]:
    """Return the people who appear in `selection`, with their sightings in it, in ascending order of id.

    `thumbnails=False` leaves the thumbnails empty, which avoids most of the I/O.
    """
    parts = defaultdict(list)
    for recording_id in selection.recordings:
        for person, *part in database.execute(f"{_PARTS_QUERY} WHERE recording = ? AND +person", recording_id):
            parts[person].append(SightingPart(*part))
    people = (build_person(database, person, parts[person], selection, thumbnails) for person in sorted(parts))
    return [person for person in people if person.sightings]


def load_person(database: Database, identity: int, selection: Selection) -> Person:
    """Return a person with their sightings in `selection`, of which there may be none."""
    parts = (SightingPart(*part) for _, *part in database.execute(f"{_PARTS_QUERY} WHERE person = ?", identity))
    return build_person(
        database, identity, [part for part in parts if part.recording in selection.recordings], selection
    )


def get_name(database: Database, identity: int) -> str | None:
    """Return the person's name, or None if the person does not exist."""
    return database.fetch_value("SELECT name FROM people WHERE id = ?", identity)


def build_person(
    database: Database, identity: int, parts: Iterable[SightingPart], selection: Selection, thumbnails: bool = True
) -> Person:
    """Group a person's `parts`, which must be in the recordings of `selection`, into sightings."""
    sightings = []
    monitored_parts = (run for part in parts for run in _remove_ignored_positions(database, part, selection))
    for interval in _group_presence_intervals(monitored_parts, selection.recordings):
        if sighting := _clip_sighting(_build_sighting(interval, selection.recordings), selection):
            thumbnail = _load_thumbnail(database, sighting.visible_parts) if thumbnails else b""
            sightings.append(replace(sighting, thumbnail=thumbnail) if thumbnail else sighting)
    return Person(identity, get_name(database, identity) or "", sightings, tags=load_tags(database, identity))


def _remove_ignored_positions(database: Database, part: SightingPart, selection: Selection) -> list[SightingPart]:
    """Return one part for each run of the tracklet's rows that lies outside its camera's ignored regions."""
    recording = selection.recordings[part.recording]
    if not (regions := selection.get_ignored_regions(recording)):
        return [part]
    rows = load_rows(database, part.tracklet)
    return [
        part._replace(
            start_s=float(rows[run.start, TIME]),
            end_s=float(rows[run.stop - 1, TIME]),
            first_frame=int(rows[run.start, FRAME]),
            last_frame=int(rows[run.stop - 1, FRAME]),
            run_index=run_index,
        )
        for run_index, run in enumerate(find_monitored_runs(rows, regions, recording.size))
    ]


def _group_presence_intervals(
    parts: Iterable[SightingPart], recordings: dict[int, Recording]
) -> list[list[SightingPart]]:
    """Group `parts` by camera into presence intervals, split at gaps longer than `MAX_ABSENCE_S`.

    Intervals from undated recordings come first, and the others follow in chronological order.
    """

    def get_sort_key(part: SightingPart) -> tuple[float, int, float]:
        start_s = recordings[part.recording].unix_start_s
        return (0, part.recording, part.start_s) if start_s is None else (start_s + part.start_s, 0, 0)

    def get_interval(part: SightingPart) -> tuple[Hashable, float, float]:
        recording = recordings[part.recording]
        start_s = recording.unix_start_s or 0
        return recording.source, start_s + part.start_s, start_s + part.end_s

    return group_intervals(sorted(parts, key=get_sort_key), get_interval, MAX_ABSENCE_S)


def _clip_sighting(sighting: Sighting, selection: Selection) -> Sighting | None:
    """Return the part of `sighting` that lies in the selection's period, or None if there is none."""
    if not selection.since and not selection.until:
        return sighting
    recording = selection.recordings[sighting.parts[0].recording]
    span_s = selection.get_span_s(recording)
    if not (bounds := _clip_bounds(sighting, *span_s)):
        return None
    if (bounds["start_s"], bounds["end_s"]) == (sighting.start_s, sighting.end_s):
        return sighting
    visible_parts = tuple(
        part._replace(
            **part_bounds, is_clipped=(part_bounds["start_s"], part_bounds["end_s"]) != (part.start_s, part.end_s)
        )
        for part in sighting.parts
        if (part_bounds := _clip_bounds(part, *selection.get_span_s(selection.recordings[part.recording])))
    )
    start, end = recording.get_datetime(bounds["start_s"]), recording.get_datetime(bounds["end_s"])
    return replace(sighting, **bounds, start=start, end=end, visible_parts=visible_parts)


def _clip_bounds(interval: Sighting | SightingPart, since_s: float, until_s: float) -> dict[str, Any]:
    """Return the time and frame fields of `interval` clipped to the period, or an empty dict if it lies outside."""
    start_s, end_s = max(interval.start_s, since_s), min(interval.end_s, until_s)
    if start_s > end_s:
        return {}
    fps = (interval.last_frame - interval.first_frame) / (interval.end_s - interval.start_s or 1)
    first_frame = interval.first_frame + math.ceil(round((start_s - interval.start_s) * fps, 3))
    last_frame = max(interval.last_frame - math.ceil(round((interval.end_s - end_s) * fps, 3)), first_frame)
    return {"start_s": start_s, "end_s": end_s, "first_frame": first_frame, "last_frame": last_frame}


def _load_crop(database: Database, part: SightingPart, rank: int = 0) -> bytes | None:
    if part.is_clipped:
        return load_crop_between(database, part.tracklet, rank, part.start_s, part.end_s)
    return load_crop(database, part.tracklet, rank)


def _load_thumbnail(database: Database, parts: Iterable[SightingPart]) -> bytes:
    ranked_parts = sorted(parts, key=lambda part: -part.weight)
    return next(filter(None, (_load_crop(database, part) for part in ranked_parts)), b"")


def _build_sighting(interval: list[SightingPart], recordings: dict[int, Recording]) -> Sighting:
    first_part, recording = interval[0], recordings[interval[0].recording]

    def get_end_s(part: SightingPart) -> float:
        return (recordings[part.recording].unix_start_s or 0) - (recording.unix_start_s or 0) + part.end_s

    last_part = max(interval, key=get_end_s)
    end_s = get_end_s(last_part)
    frame_offset = round((end_s - last_part.end_s) * recording.frames / (recording.duration_s or 1))
    return Sighting(
        id=make_sighting_id(first_part.tracklet, first_part.run_index),
        camera=recording.camera,
        start_s=first_part.start_s,
        end_s=end_s,
        first_frame=first_part.first_frame,
        last_frame=frame_offset + last_part.last_frame,
        doubtful=is_low_confidence_match(part.log_odds for part in interval),
        still=is_stationary(end_s - first_part.start_s, (part.travel for part in interval)),
        start=recording.get_datetime(first_part.start_s),
        end=recordings[last_part.recording].get_datetime(last_part.end_s),
        recording=recording.label,
        thumbnail=b"",
        parts=tuple(interval),
        visible_parts=tuple(interval),
    )


def load_best_crops(database: Database, sightings: Iterable[Sighting], max_count: int) -> list[bytes]:
    """Return up to `max_count` JPEG crops, from as many different cameras and tracklets as possible.

    Crops of low-quality tracklets, whose weight is below 1, come last.
    """
    parts_by_camera: dict[str, list[SightingPart]] = defaultdict(list)
    for sighting in sightings:
        parts_by_camera[sighting.camera] += sighting.visible_parts
    candidates = [
        (part.weight < 1, rank, part_index, -part.weight, part)
        for parts in parts_by_camera.values()
        for part_index, part in enumerate(sorted(parts, key=lambda part: -part.weight)[:max_count])
        for rank in range(MAX_STORED_CROPS)
    ]
    crops = (_load_crop(database, part, rank) for _, rank, _, _, part in sorted(candidates))
    unique_crops: dict[bytes, None] = {}  # an ignored region can cut one tracklet into several parts
    for crop in filter(None, crops):
        unique_crops[crop] = None
        if len(unique_crops) == max_count:
            break
    return list(unique_crops)
