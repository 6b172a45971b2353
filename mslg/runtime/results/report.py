"""The self-contained HTML report, which needs no network."""

import os
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mslg.runtime.gallery.recordings import Recording, has_indexed_content
from mslg.runtime.results.contents import Contents
from mslg.runtime.results.counts import count_contents
from mslg.runtime.results.playback import MISSING_SOURCE, build_source
from mslg.runtime.results.presenter import Presenter, TimelineConfig
from mslg.runtime.results.redaction import find_redacted_spans
from mslg.runtime.results.rendering import render_template

_MAX_CROP_HEIGHT = 128


def generate_report(contents: Contents, directory: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of report.html. Its video links are relative to `directory`."""
    recordings = contents.selection.recordings
    recording_ids = {
        part.recording for person in contents.people for sighting in person.sightings for part in sighting.parts
    }
    text = render_template(
        "report.html",
        contents=contents,
        counts=count_contents(contents),
        cameras=contents.selection.list_cameras(),
        timelines=_list_timelines(list(recordings.values())),
        sources={id: _build_file_source(contents, recordings[id], directory) for id in recording_ids},
        presenter=Presenter(contents.database, recordings, max_crop_height=_MAX_CROP_HEIGHT),
    )
    yield "report.html", text.encode(errors="replace")


def _list_timelines(recordings: list[Recording]) -> list[TimelineConfig]:
    """Return the timeline of the dated `recordings`, then that of the undated ones. An empty one is omitted."""
    timelines = []
    for is_dated in (True, False):
        if members := [recording for recording in recordings if bool(recording.start) == is_dated]:
            starts = sorted(recording.start for recording in members if recording.start)
            utc_offsets = [
                (next(group).timestamp(), offset.total_seconds() if offset else 0)
                for offset, group in groupby(starts, lambda start: start.utcoffset())
            ]
            start_s = min(recording.unix_start_s or 0 for recording in members)
            end_s = max((recording.unix_start_s or 0) + recording.duration_s for recording in members)
            cameras = list(dict.fromkeys(recording.camera for recording in members))
            timelines.append(TimelineConfig(is_dated, start_s, end_s, cameras, utc_offsets))
    return timelines


def _build_file_source(contents: Contents, recording: Recording, directory: Path) -> dict[str, Any]:
    """Return the player's source for `recording`, which has no video if its file is missing or has changed."""
    video = contents.annotated_videos.get(recording.id, recording.path)
    is_annotated = video != recording.path
    if not video or not video.is_file() or not (is_annotated or has_indexed_content(contents.database, recording)):
        return MISSING_SOURCE
    source = build_source(recording, contents.get_tracks(recording), _make_video_url(video, directory), is_annotated)
    return source | {"redacted_spans": [] if is_annotated else find_redacted_spans(contents.database, recording)}


def _make_video_url(video: Path, directory: Path) -> str:
    """Return the URL of `video`, relative to `directory` where possible so that both can be moved together."""
    video, directory = video.resolve(), directory.resolve()
    if video.anchor != directory.anchor:
        return video.as_uri()
    return quote(os.fsencode(Path(os.path.relpath(video, directory)).as_posix()))
