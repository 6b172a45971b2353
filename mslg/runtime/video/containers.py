"""Opening video files with PyAV."""

from pathlib import Path
from typing import Any

import av

_NO_TIMESTAMPS, _DISCONTINUOUS = 0x80, 0x200  # FFmpeg's AVFMT_NOTIMESTAMPS and AVFMT_TS_DISCONT
_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # demuxers that render any text file as video


def open_file(path: Path, **open_arguments: Any) -> av.container.InputContainer:
    """Open a local file for demuxing. `open_arguments` are passed to `av.open`."""
    # The whitelist keeps playlists off the network, and the `file:` prefix stops a colon from selecting a protocol.
    # With correct_ts_overflow, FFmpeg would treat a timestamp reset as a wraparound and add 26 hours.
    options = {"protocol_whitelist": "file", "correct_ts_overflow": "0"}
    return av.open(f"file:{path}", "r", options=options, **open_arguments)


def has_video(container: av.container.InputContainer) -> bool:
    return bool(container.streams.video) and container.format.name not in _TEXT_FORMATS


def get_video_stream(container: av.container.InputContainer) -> av.VideoStream:
    best_stream = container.streams.best("video")
    return best_stream if isinstance(best_stream, av.VideoStream) else container.streams.video[0]


def is_playlist(container: av.container.InputContainer) -> bool:
    return container.format.name in ("hls", "dash", "concat")


def has_timestamps(container: av.container.InputContainer) -> bool:
    """Return whether the format stores timestamps. FFmpeg synthesises them for raw streams of frames."""
    return not container.format.flags & _NO_TIMESTAMPS and not container.format.name.endswith(("_pipe", "mpjpeg"))


def allows_discontinuities(container: av.container.InputContainer) -> bool:
    """Return whether segments of this format can be concatenated bytewise, so that timestamps may jump or reset."""
    return bool(container.format.flags & _DISCONTINUOUS)
