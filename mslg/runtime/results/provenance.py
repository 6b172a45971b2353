"""Recognizing result files that no manifest lists, such as those of earlier releases, by name and content."""

import csv
import hashlib
import io
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

import av

from mslg.runtime.results.encoding import TIME_BASE
from mslg.runtime.video.containers import open_file
from mslg.runtime.video.discovery import ANNOTATED_SUFFIX

_SIGHTINGS_HEADER = "identity,name,camera,start_s,end_s,first_frame,last_frame,doubtful"
_HEADERS = {  # the header rows of every release
    "sightings.csv": {
        _SIGHTINGS_HEADER,
        f"{_SIGHTINGS_HEADER},sighting",
        f"{_SIGHTINGS_HEADER},sighting,start,end,recording",
        f"{_SIGHTINGS_HEADER},sighting,start,end,recording,still",
    },
    "people.csv": {"identity,name,first_seen,last_seen,first_seen_s,last_seen_s,seconds_in_view,sightings,cameras"},
    "events.csv": {"event,identity,camera,place,direction,time,time_s"},
}
_REPORT = re.compile(
    rb"\s*<!doctype html>\n.*?<title>Who appears when \xc2\xb7 mslg</title>.*</script>\n</body>\n</html>", re.S
)
_MOT_ROW = re.compile(rb"\d+,\d+(,-?\d+\.\d){4},-?\d+\.\d{3},-1,-1,-1\n")
_THUMBNAIL_NAME = re.compile(r"person-(\d{1,18})-[0-9a-f]{8}\.jpg")
_MTIME_TOLERANCE_S = 0.05  # a recursive copy writes the files in any order


def get_thumbnail_name(identity: int, jpeg: bytes) -> str:
    return f"person-{identity}-{hashlib.sha256(jpeg).hexdigest()[:8]}.jpg"


def read_thumbnail(file: Path) -> tuple[int, bytes] | None:
    """Return the identity and the content of an unedited search thumbnail, or None for any other file."""
    if match := _THUMBNAIL_NAME.fullmatch(file.name):
        identity, jpeg = int(match[1]), file.read_bytes()
        if file.name == get_thumbnail_name(identity, jpeg):
            return identity, jpeg
    return None


def is_edited_table(file: Path, get_video_names: Callable[[], Collection[str]]) -> bool:
    """Whether `file` is named as a CSV or MOTChallenge result, but is newer than the report, which is written last."""
    if file.name not in _HEADERS and file.suffix != ".txt":
        return False
    with suppress(OSError):
        if file.stat().st_mtime > file.with_name("report.html").stat().st_mtime + _MTIME_TOLERANCE_S:
            return file.name in _HEADERS or file.stem in get_video_names()
    return False


def is_generated(file: Path, get_video_names: Callable[[], Collection[str]]) -> bool:
    """Whether `file` has a result file's name and exact layout.

    `get_video_names` returns the result names that the gallery's recordings may have had.
    """
    name = file.name
    with suppress(OSError, ValueError, csv.Error, av.FFmpegError):
        if name == "report.html":
            return bool(_REPORT.fullmatch(file.read_bytes()))
        if name.endswith(ANNOTATED_SUFFIX):
            return name.removesuffix(ANNOTATED_SUFFIX) in get_video_names() and _is_annotated_video(file)
        if name in _HEADERS:
            return _is_table(file.read_bytes().decode(), _HEADERS[name])
        if file.suffix == ".txt" and file.stem in get_video_names():
            with file.open("rb") as lines:
                return all(map(_MOT_ROW.fullmatch, lines))
    return False


def _is_table(text: str, headers: Collection[str]) -> bool:
    if text.partition("\n")[0] not in headers or not text.endswith("\n"):
        return False
    columns, *rows = csv.reader(io.StringIO(text))
    return all(len(row) == len(columns) and row[columns.index("identity")].isdigit() for row in rows)


def _is_annotated_video(file: Path) -> bool:
    with open_file(file) as container:
        return [(stream.type, stream.time_base) for stream in container.streams] == [("video", TIME_BASE)]
