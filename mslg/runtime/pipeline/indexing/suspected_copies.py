"""Finding the erasures that may apply to an undated file, when its tracks cannot prove it to be a copy.

Two files of one length with the same people standing in them may be two versions of one recording, or two
recordings. They are stored separately, but an erasure from one also applies to the other.
"""

import logging
from contextlib import closing

import cv2
import numpy as np

from mslg.runtime.gallery import erasures, recordings, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.erasures import ErasureKind
from mslg.runtime.gallery.recordings import Predecessor, Recording
from mslg.runtime.pipeline.indexing.versions import count_spans, is_same_footage
from mslg.runtime.results.indexed_frames import read_indexed_frames
from mslg.runtime.tracking.indexing_result import IndexingResult
from mslg.runtime.tracking.tracklet import SAMPLE_PERIOD_S

log = logging.getLogger(__name__)

_MARGIN_S = 1.0  # around each erased span, so that the times at which the person came and went are compared too
_MAX_OCCUPANCY_ERROR = 0.3  # as a fraction of the erased time
_THUMBNAIL_SIZE = (24, 24)
_MAX_PIXEL_DIFFERENCE = 40  # of 255, between thumbnails; re-encoding changes less, and another person more


def find_suspected_originals(database: Database, recording: Recording, indexing_result: IndexingResult) -> list[int]:
    """Return the ids of the stored or removed recordings with erasures, of which `recording` may be a copy.

    `indexing_result` is that of `recording`. The list is empty if it is dated, since its time then decides.
    """
    if recording.start or not recording.path:
        return []
    applied_erasures = set(erasures.load_erasures(database, recording.id))
    suspected_ids = [
        id
        for id in erasures.find_by_duration_or_path(database, recording.duration_s, recording.path)
        if not applied_erasures.issuperset(erasures.load_erasures(database, id))
        and _may_be_copy(database, id, recording, indexing_result)
    ]
    if suspected_ids:
        log.warning(
            f"{recording.label} may be a copy of recording {suspected_ids[0]}, so nobody is stored from the times at "
            "which someone was erased there. If it is other footage, run `mslg gallery remove` on it, and index it "
            "again with --start."
        )
    return suspected_ids


def _may_be_copy(database: Database, original_id: int, copy: Recording, indexing_result: IndexingResult) -> bool:
    """Return whether the copy has people when the original had its erased ones, and nothing tells the two apart."""
    stored_tracklets = [tracklet for tracklet in tracklets.load_tracklets(database, original_id) if tracklet.person]
    all_erasures = erasures.load_erasures(database, original_id)
    erased = [erasure for erasure in all_erasures if erasure.kind != ErasureKind.EXEMPT]
    times_s = np.arange(SAMPLE_PERIOD_S / 2, copy.duration_s, SAMPLE_PERIOD_S)
    times_s = times_s[count_spans(erased, times_s, _MARGIN_S) > 0]
    erased_counts = count_spans(erased, times_s)
    expected_counts = count_spans([*stored_tracklets, *all_erasures], times_s)
    error = np.abs(count_spans(indexing_result.tracklets, times_s) - expected_counts).sum()
    if error >= _MAX_OCCUPANCY_ERROR * erased_counts.sum():
        return False
    if not (original := recordings.load_recordings(database, [original_id]).get(original_id)):
        return True  # it was removed, and only its erasures remain
    if not is_same_footage(database, Predecessor(original, has_same_origin=True), indexing_result):
        return False
    if not recordings.has_indexed_content(database, original):
        return True
    erased_times_s = times_s[erased_counts > 0]
    return not _have_different_frames(database, original, copy, erased_times_s[len(erased_times_s) // 2])


def _have_different_frames(database: Database, original: Recording, copy: Recording, time_s: float) -> bool:
    """Return whether no frame of `copy` near `time_s` resembles the original's frame at that time."""
    expected = _read_thumbnails(database, original, time_s, time_s)[:1]
    actual = _read_thumbnails(database, copy, time_s - SAMPLE_PERIOD_S, time_s + SAMPLE_PERIOD_S)
    differences = [np.abs(thumbnail - reference).max() for reference in expected for thumbnail in actual]
    return bool(min(differences, default=0) > _MAX_PIXEL_DIFFERENCE)


def _read_thumbnails(database: Database, recording: Recording, start_s: float, end_s: float) -> list[np.ndarray]:
    """Return the frames that are on screen from `start_s` to `end_s`, as float arrays of `_THUMBNAIL_SIZE`."""
    frame_times = recordings.load_frame_times(database, recording.id)
    first_frame, last_frame = frame_times.searchsorted([start_s, end_s], "right").clip(1).tolist()
    with closing(read_indexed_frames(recording, frame_times, first_frame, last_frame)) as frames:
        return [
            cv2.resize(frame.rgb(), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA).astype(float) for frame in frames
        ]
