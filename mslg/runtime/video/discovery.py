"""Expansion of input paths into video files and image sequences."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

import av

from mslg.directories import DirectoryListing, SkippedFile, list_files
from mslg.errors import MslgError
from mslg.images import is_image_name
from mslg.runtime.video import decoding
from mslg.runtime.video.containers import get_video_stream, has_video, is_playlist, open_file
from mslg.runtime.video.image_sequences import SEQUENCE_INFO, list_frame_files
from mslg.urls import is_reserved, is_url

ANNOTATED_SUFFIX = ".annotated.mp4"
# A file with one of these suffixes is assumed to be a video, so failing to read it is an error. Others are probed.
VIDEO_SUFFIXES = (
    ".264", ".265", ".3gp", ".asf", ".avi", ".dav", ".flv", ".h264", ".h265", ".hevc", ".m2ts", ".m4v", ".mjpeg",
    ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".mxf", ".ogv", ".ts", ".webm", ".wmv",
)  # fmt: skip
_DERIVED_SUFFIXES = (ANNOTATED_SUFFIX, ".lrv", ".lrf")  # .lrv and .lrf are GoPro's and DJI's previews
_FRIGATE_PREVIEW = re.compile(r"/previews/[^/]+/\d{10}(\.\d+)?-\d{10}(\.\d+)?\.mp4$")  # a low-resolution time-lapse
_MAGIC_BYTE_COUNT = 4


def expand_source(source: Path | str) -> DirectoryListing:
    """Return the recordings that `source` refers to, and the files that were skipped.

    A directory expands recursively to its videos or, if it has none, to its image sequences. Any other source is
    returned unchanged.
    """
    path = Path(source)
    if is_url(path) or not path.is_dir():
        return DirectoryListing([path], [])
    videos = list_videos(path)
    if videos.files:
        return videos
    image_directories = [file.parent for file, _ in videos.skipped if is_image_name(file.name)]
    sequences = dict.fromkeys(
        directory.parent if directory.name == "img1" else directory for directory in dict.fromkeys(image_directories)
    )
    directories = [path] if list_frame_files(path) or not sequences else list(sequences)
    sequence_files = {
        file for directory in directories for file in (*list_frame_files(directory), directory / SEQUENCE_INFO)
    }
    return DirectoryListing(directories, [entry for entry in videos.skipped if entry.path not in sequence_files])


def list_videos(directory: Path) -> DirectoryListing:
    """List the videos under `directory` recursively, skipping previews and annotated copies."""
    files, skipped = list_files(directory)
    videos: list[Path] = []
    verified_types: set[tuple[str, bytes]] = set()
    for file in files:
        path = file.as_posix()  # `file.name` would parse each of an archive's paths
        name = path.rpartition("/")[2].lower()
        if name.endswith(_DERIVED_SUFFIXES) or _FRIGATE_PREVIEW.search(path):
            skipped.append(SkippedFile(file, "a preview or an annotated copy"))
        elif name.endswith(VIDEO_SUFFIXES) or (not is_image_name(name) and _is_video(file, verified_types)):
            videos.append(file)
        else:
            skipped.append(SkippedFile(file, "not a video"))
    return DirectoryListing(videos, skipped)


def _is_video(file: Path, verified_types: set[tuple[str, bytes]]) -> bool:
    """Probe `file` with FFmpeg, and return whether it is a video.

    An archive has too many files to probe each, so `verified_types` caches the (suffix, magic bytes) of the videos.
    """
    if is_reserved(file):
        return False
    with suppress(OSError, av.FFmpegError):
        with file.open("rb") as handle:
            file_type = file.suffix, handle.read(_MAGIC_BYTE_COUNT)
        if file_type in verified_types:
            return True
        with open_file(file) as container:
            # A playlist's segments are listed as separate files. A single frame is a logo or cover art.
            if has_video(container) and not is_playlist(container) and get_video_stream(container).codec_context:
                packets = (packet for packet in decoding.read_packets(container, get_video_stream(container)) if packet)
                if len(list(islice((packet for packet in packets if packet.size), 2))) == 2:
                    verified_types.add(file_type)
                    return True
    return False


def require_distinct(paths: Sequence[Path]) -> None:
    """Raise MslgError if a file occurs twice in `paths`. Symbolic links in parent directories are resolved."""
    resolve_directory, visited = cache(os.path.realpath), set()
    for path in paths:
        directory, name = os.path.split(path)
        if (key := (resolve_directory(directory), name)) in visited and not is_url(path):
            raise MslgError(f"{path} is given twice. Give each video once.")
        visited.add(key)
