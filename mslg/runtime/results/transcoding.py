"""Short H.264 clips of any indexed recording, for the player. They are never stored, so none outlives an erasure."""

import io
from collections.abc import Iterable, Iterator
from contextlib import closing

import numpy as np

from mslg.runtime.detection.detector import DetectorLike
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.timelines import load_parts
from mslg.runtime.gallery.recordings import Recording, load_frame_times
from mslg.runtime.results.clip import fit_size, generate_subject_frames
from mslg.runtime.results.encoding import open_video_writer
from mslg.runtime.results.redaction import read_redacted_frames
from mslg.runtime.video.frames import scale_frame

_MAX_SIZE = (720, 1280)
_MAX_FPS = 30


def transcode_span(database: Database, recording: Recording, start_s: float, end_s: float) -> bytes:
    """Return an MP4 of the recording from `start_s` to `end_s`, in real time, or b"" if that span has no frame.

    Erased people are blurred.
    """
    size = fit_size(recording.size, _MAX_SIZE, allow_upscale=False)
    return _encode_frames(_read_frames(database, recording, start_s, end_s, size), start_s, end_s, size)


def transcode_subject_span(
    database: Database, recording: Recording, start_s: float, end_s: float, subject_id: int, detector: DetectorLike
) -> bytes:
    """Like `transcode_span`, but everyone except the person `subject_id` is blurred, exactly as in `mslg clip`."""
    all_parts = sorted(load_parts(database, subject_id, [recording.id]), key=lambda part: part.start_s)
    parts = [part for part in all_parts if part.end_s >= start_s and part.start_s <= end_s]
    frames = generate_subject_frames(database, recording, parts, (start_s, end_s), detector)
    size = fit_size(recording.size, _MAX_SIZE, allow_upscale=False)
    return _encode_frames(((frame.time_s, frame.rgb) for frame in frames), start_s, end_s, size)


def _encode_frames(
    frames: Iterable[tuple[float, np.ndarray]], start_s: float, end_s: float, size: tuple[int, int]
) -> bytes:
    output, rgb = io.BytesIO(), None
    with open_video_writer(output, size, _MAX_FPS, preset="ultrafast") as write_frame:
        for time_s, frame in frames:
            is_first, rgb = rgb is None, scale_frame(frame, size)
            write_frame(rgb, 0 if is_first else time_s - start_s)
        if rgb is not None:
            write_frame(rgb, end_s - start_s)  # repeat the last frame, or players would truncate its duration
    return b"" if rgb is None else output.getvalue()


def _read_frames(
    database: Database, recording: Recording, start_s: float, end_s: float, size: tuple[int, int]
) -> Iterator[tuple[float, np.ndarray]]:
    """Yield the time and pixels of the frames that are on screen during the span, at up to `_MAX_FPS`."""
    frame_times = load_frame_times(database, recording.id)
    first_frame, last_frame = frame_times.searchsorted([start_s + 1e-3, end_s], "right").tolist()
    next_time_s = -np.inf
    with closing(read_redacted_frames(database, recording, frame_times, max(first_frame, 1), last_frame)) as frames:
        for frame in frames:
            if frame.time_s >= next_time_s:
                next_time_s = frame.time_s + 0.9 / _MAX_FPS
                yield frame.time_s, frame.rgb(size)
