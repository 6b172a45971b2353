"""Annotated videos: browser-compatible H.264 copies with each person's box and id."""

import colorsys
from pathlib import Path
from threading import Event

import cv2
import numpy as np

from mslg.progress import track_progress
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.results.contents import Tracks
from mslg.runtime.results.encoding import open_video_writer
from mslg.runtime.results.redaction import read_redacted_frames


def get_identity_colour(identity: int) -> tuple[int, ...]:
    """Return an RGB colour for `identity`. Golden-ratio hue steps give consecutive ids distinct colours."""
    return tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(identity * 0.618034 % 1, 0.65, 0.95))


class AnnotationInterrupted(Exception):
    """The stop event was set during annotation. The caller discards the partial video."""


def write_annotated_video(database: Database, recording: Recording, tracks: Tracks, file: Path, stop: Event) -> None:
    """Write `recording` to `file` with `tracks` drawn on it, and erased people blurred.

    Raises `AnnotationInterrupted` once `stop` is set.
    """
    rows, last_frame = tracks.rows, len(tracks.frame_times)
    video = recording.open()
    with (
        open_video_writer(file, video.size, video.fps) as write_frame,
        track_progress(f"Annotating {video.path.name}", last_frame) as update_progress,
    ):
        frames = read_redacted_frames(database, recording, tracks.frame_times, 1, last_frame)
        for frame_number, time_s, read_rgb, _ in frames:
            if stop.is_set():
                raise AnnotationInterrupted
            image = read_rgb().copy()
            for row in rows[slice(*np.searchsorted(rows[:, 0], [frame_number, frame_number + 1]))]:
                _draw_person(image, *(round(value) for value in row[1:6].tolist()))
            write_frame(image, time_s)
            update_progress(frame_number)


def _compute_stroke(image: np.ndarray) -> tuple[float, int]:
    """Return the font scale and the line thickness in pixels for the height of `image`."""
    scale = max(len(image) / 1100, 0.4)
    return scale, max(round(2.5 * scale), 1)


def _draw_person(image: np.ndarray, identity: int, left: int, top: int, right: int, bottom: int) -> None:
    thickness = max(_compute_stroke(image)[1], 2)  # 4:2:0 chroma subsampling desaturates a 1-pixel line
    cv2.rectangle(image, (left, top), (right, bottom), get_identity_colour(identity), thickness)
    draw_label(image, str(identity), left, top, get_identity_colour(identity))


def draw_label(image: np.ndarray, text: str, left: int, bottom: int, background: tuple[int, ...]) -> None:
    """Draw `text` on a `background` rectangle, in place, shifted if it would cross the image's top or left edge."""
    (scale, thickness), font = _compute_stroke(image), cv2.FONT_HERSHEY_SIMPLEX
    (text_width, text_height), _ = cv2.getTextSize(text, font, scale, thickness)
    x, y = max(left, 0), max(bottom, text_height + 4 * thickness)
    cv2.rectangle(
        image, (x, y - text_height - 4 * thickness), (x + text_width + 4 * thickness, y), background, cv2.FILLED
    )
    cv2.putText(image, text, (x + 2 * thickness, y - 2 * thickness), font, scale, (0, 0, 0), thickness, cv2.LINE_AA)
