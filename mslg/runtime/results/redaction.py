"""Removing erased people from a recording's frames, and from other people's stored crops.

Erasure keeps when they were in view, but not where. At those times, a frame shows only the people who remain.
"""

from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial

import numpy as np

from mslg.images import decode_image, encode_jpeg
from mslg.intervals import merge_intervals
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.erasures import load_footage_erasures
from mslg.runtime.gallery.masks import sweep_people
from mslg.runtime.gallery.recordings import Recording, load_recordings
from mslg.runtime.gallery.tracklets import StoredTracklet, load_tracklet, load_tracklets, replace_crop
from mslg.runtime.results.bystanders import (
    blur_crop,
    blur_outside_mask,
    compute_visible_mask,
    load_unstored_regions,
    project_onto_crop,
)
from mslg.runtime.results.indexed_frames import read_indexed_frames
from mslg.runtime.tracking.interpolation import interpolate_columns
from mslg.runtime.tracking.occlusion import END, START, find_overlaps, select_regions
from mslg.runtime.tracking.tracklet import BOX, MAX_ABSENCE_S, SAMPLE_PERIOD_S, TIME
from mslg.runtime.video.frames import Frame, scale_frame

_MARGIN_S = MAX_ABSENCE_S / 2  # covers the gaps within a sighting, and the time before and after it was detected


def find_redacted_spans(database: Database, recording: Recording) -> list[tuple[float, float]]:
    """Return the disjoint spans, in seconds from its start, in which `recording` may show someone who was erased."""
    erasures = load_footage_erasures(database, recording)
    spans_s = merge_intervals((erasure.start_s - _MARGIN_S, erasure.end_s + _MARGIN_S) for erasure in erasures)
    return [(start_s, end_s) for start_s, end_s in spans_s if end_s >= 0 and start_s <= recording.duration_s]


def read_redacted_frames(
    database: Database, recording: Recording, frame_times: np.ndarray, first_frame: int, last_frame: int
) -> Generator[Frame, None, None]:
    """Yield the same frames as `read_indexed_frames`, with the erased people blurred."""
    is_redacted = np.zeros(len(frame_times), bool)
    for start_s, end_s in find_redacted_spans(database, recording):
        is_redacted |= (frame_times >= start_s) & (frame_times <= end_s)
    redacted_times_s = frame_times[first_frame - 1 : last_frame][is_redacted[first_frame - 1 : last_frame]]
    since_s, until_s = redacted_times_s.min(initial=np.inf), redacted_times_s.max(initial=-np.inf)
    tracklets = [
        tracklet
        for tracklet in load_tracklets(database, recording.id, since_s - _MARGIN_S, until_s + _MARGIN_S)
        if tracklet.person
    ]
    regions = load_unstored_regions(database, recording, tracklets)

    def read_redacted_rgb(frame: Frame, size: tuple[int, int] | None = None) -> np.ndarray:
        rgb = frame.rgb()
        mask, bystanders = np.zeros(rgb.shape[:2], np.uint8), select_regions(regions, frame.time_s)
        for tracklet in tracklets:
            if tracklet.start_s - SAMPLE_PERIOD_S <= frame.time_s <= tracklet.end_s + SAMPLE_PERIOD_S:
                [box] = interpolate_columns(np.array([frame.time_s]), tracklet.rows[:, TIME], tracklet.rows[:, BOX])
                mask |= compute_visible_mask(mask.shape, box, bystanders)
        return scale_frame(blur_outside_mask(rgb, mask), size)

    with closing(read_indexed_frames(recording, frame_times, first_frame, last_frame)) as frames:
        for frame in frames:
            yield frame._replace(rgb=partial(read_redacted_rgb, frame)) if is_redacted[frame.number - 1] else frame


def redact_stored_crops(database: Database, erased_tracklets: Sequence[StoredTracklet]) -> None:
    """Blur `erased_tracklets`, which have been deleted, in the stored crops of the people whom they overlapped.

    Call this inside the erasing transaction.
    """
    for recording in load_recordings(database, {tracklet.recording for tracklet in erased_tracklets}).values():
        regions = sweep_people([tracklet for tracklet in erased_tracklets if tracklet.recording == recording.id])
        for tracklet in load_tracklets(database, recording.id, regions[:, START].min(), regions[:, END].max()):
            if not len(overlaps := find_overlaps(tracklet.rows, regions)):
                continue
            for rank, crop in enumerate(load_tracklet(database, tracklet.id).crops):
                rgb = decode_image(crop.jpeg)
                if len(bystanders := project_onto_crop(overlaps, tracklet, crop.time_s, rgb.shape, recording)):
                    replace_crop(database, tracklet.id, rank, encode_jpeg(blur_crop(rgb, bystanders)))
