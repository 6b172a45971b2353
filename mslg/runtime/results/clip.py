"""Exporting one person's sightings as a single video, with everyone else blurred."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.errors import MslgError
from mslg.images import decode_image, resize_image
from mslg.progress import track_progress
from mslg.runtime.detection.detector import DetectorLike
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.people import Person, SightingPart
from mslg.runtime.gallery.queries.selection import Selection
from mslg.runtime.gallery.recordings import Recording, has_indexed_content, load_frame_times
from mslg.runtime.gallery.tracklets import load_tracklet, load_tracklets_by_id
from mslg.runtime.results.annotate import draw_label
from mslg.runtime.results.bystanders import (
    SubjectMasker,
    blur_crop,
    blur_outside_mask,
    detect_bystanders,
    load_bystander_regions,
    project_onto_crop,
)
from mslg.runtime.results.encoding import open_video_writer
from mslg.runtime.results.indexed_frames import read_indexed_frames
from mslg.runtime.tracking.interpolation import interpolate_boxes
from mslg.runtime.tracking.tracklet import SAMPLE_PERIOD_S, Tracklet
from mslg.times import format_offset

log = logging.getLogger(__name__)

_MAX_FRAME_DURATION_S, _FPS, _MAX_SIZE = 1.0, 25, (1080, 1920)


class ClipFrame(NamedTuple):
    rgb: np.ndarray
    time_s: float  # in its recording
    duration_s: float


def write_clip(
    database: Database, selection: Selection, person: Person, file: Path, detector: DetectorLike | None
) -> float:
    """Write the sightings of `person` within the selected period to `file`, and return the duration in seconds.

    With a `detector`, all but the person is blurred, including the bystanders whom it finds. With None, nothing is.
    """
    segments = [
        (selection.recordings[recording], list(parts))
        for sighting in person.sightings
        for recording, parts in groupby(sighting.visible_parts, lambda part: part.recording)
    ]
    if not segments:
        raise MslgError(
            f"{person.label} was not in view for since={selection.since}, until={selection.until}. Widen the period."
        )
    size = fit_size(max((recording.size for recording, _ in segments), key=np.prod), _MAX_SIZE, allow_upscale=False)
    written_s = 0.0
    with (
        open_video_writer(file, size, _FPS) as write_frame,
        track_progress(f"Writing clip of {person.label}", len(segments)) as update_progress,
    ):
        for completed_count, (recording, parts) in enumerate(segments, 1):
            for frame in generate_subject_frames(database, recording, parts, selection.get_span_s(recording), detector):
                canvas = _letterbox_image(frame.rgb, size)
                timestamp = recording.get_datetime(frame.time_s)
                time_label = f"{timestamp:%F %T %z}" if timestamp else format_offset(frame.time_s)
                draw_label(canvas, f"{recording.camera}  {time_label}", 0, 0, (255, 255, 255))
                write_frame(canvas, written_s)
                written_s += frame.duration_s
            update_progress(completed_count)
        if not written_s:
            raise MslgError(
                f"No video or stored crop of {person.label} remains for since={selection.since}, "
                f"until={selection.until}."
            )
        write_frame(canvas, written_s)  # repeat the last frame, or players would truncate its duration
    return float(written_s)


def generate_subject_frames(
    database: Database,
    recording: Recording,
    parts: list[SightingPart],
    span_s: tuple[float, float],
    detector: DetectorLike | None,
) -> Iterator[ClipFrame]:
    """Yield the frames for `parts` from the video file, or from stored crops if it is missing or has changed.

    `detector` is as for `write_clip`.
    """
    parts_by_tracklet = {part.tracklet: part for part in parts}
    if not (subject_tracklets := load_tracklets_by_id(database, parts_by_tracklet)):  # erased concurrently
        return
    regions = load_bystander_regions(database, recording, subject_tracklets) if detector else np.empty(0)
    if has_indexed_content(database, recording):
        # An ignored region may have cut `parts` shorter than their tracklets.
        start_s, end_s = parts[0].start_s - SAMPLE_PERIOD_S, max(part.end_s for part in parts) + SAMPLE_PERIOD_S
        span_s = max(span_s[0], start_s), min(span_s[1], end_s)
        masker = SubjectMasker(regions, detector) if detector else None
        yield from _generate_video_frames(database, recording, subject_tracklets, span_s, masker)
        return
    log.warning(
        f"{recording.label}: there is no video file that matches the index, so the clip shows the stored crops."
    )
    for part in parts_by_tracklet.values():
        tracklet = load_tracklet(database, part.tracklet)
        for crop in sorted(tracklet.crops):
            if not part.is_clipped or part.start_s <= crop.time_s <= part.end_s:
                rgb = decode_image(crop.jpeg)
                if detector:
                    stored_regions = project_onto_crop(regions, tracklet, crop.time_s, rgb.shape, recording)
                    detected_regions = detect_bystanders(detector, rgb, np.array([0, 0, *rgb.shape[1::-1]]), 0)
                    rgb = blur_crop(rgb, np.concatenate([stored_regions, detected_regions]))
                yield ClipFrame(rgb, part.start_s if np.isnan(crop.time_s) else crop.time_s, _MAX_FRAME_DURATION_S)


def _generate_video_frames(
    database: Database,
    recording: Recording,
    subject_tracklets: Sequence[Tracklet],
    span_s: tuple[float, float],
    masker: SubjectMasker | None,
) -> Iterator[ClipFrame]:
    """Yield the subject's video frames within `span_s`. They are not blurred if `masker` is None."""
    frame_times = load_frame_times(database, recording.id)
    # Interpolate each tracklet separately: a box interpolated across a gap would leave the occluder unblurred.
    rows = np.concatenate([interpolate_boxes([tracklet], frame_times) for tracklet in subject_tracklets])
    first_frame = max(int(rows[:, 0].min()), int(frame_times.searchsorted(span_s[0] - 1e-6)) + 1)
    last_frame = min(int(rows[:, 0].max()), int(frame_times.searchsorted(span_s[1] - 1e-6)))
    durations_s = np.diff(frame_times, append=max(recording.duration_s, frame_times[-1])).clip(
        1e-3, _MAX_FRAME_DURATION_S
    )
    with closing(read_indexed_frames(recording, frame_times, first_frame, last_frame)) as frames:
        for frame_number, time_s, read_rgb, _ in frames:
            rgb = read_rgb()
            if masker:
                boxes = rows[rows[:, 0] == frame_number, 1:5]
                mask = masker.compute_mask(rgb, boxes[0], time_s) if len(boxes) else np.zeros(rgb.shape[:2], np.uint8)
                rgb = blur_outside_mask(rgb, mask)
            yield ClipFrame(rgb, time_s, min(durations_s[frame_number - 1], span_s[1] - time_s))


def fit_size(size: tuple[int, ...], bounds: tuple[int, int], allow_upscale: bool = True) -> tuple[int, int]:
    """Scale `size` to fit `bounds`, both (height, width), preserving the aspect ratio."""
    scale = min(bounds[0] / size[0], bounds[1] / size[1], np.inf if allow_upscale else 1)
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _letterbox_image(rgb: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    height, width = fit_size(rgb.shape, size)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    canvas = np.zeros((*size, 3), np.uint8)
    canvas[top : top + height, left : left + width] = resize_image(rgb, (height, width))
    return canvas
