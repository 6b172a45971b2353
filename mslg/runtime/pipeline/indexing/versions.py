"""Comparing versions of the same footage: truncated, re-encoded, rescaled or segmented differently."""

from collections.abc import Sequence

import numpy as np

from mslg.runtime.gallery import erasures, recordings, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.erasures import Erasure, ErasureKind
from mslg.runtime.gallery.frame_times import compute_duration
from mslg.runtime.gallery.recordings import Predecessor, Recording
from mslg.runtime.identity.revision import measure_agreement, select_rows, transfer_person_ids
from mslg.runtime.identity.views import shift_tracklet
from mslg.runtime.pipeline.indexing.viewport_changes import transform_tracklet
from mslg.runtime.tracking.indexing_result import IndexingResult
from mslg.runtime.tracking.motion import compute_travel
from mslg.runtime.tracking.tracklet import FRAME, SAMPLE_PERIOD_S, TIME, Tracklet

_CLOCK_ERROR_S = 1.0  # timestamps in file names have a resolution of one second
_MIN_COSINE, _MIN_COSINE_SAME_ORIGIN = 0.8, 0.7  # between two versions' embeddings of one tracklet
_MIN_OCCUPANCY_CHANGES, _MAX_OCCUPANCY_ERROR = 4, 0.6


def _convert_to_frame_numbers(times_s: np.ndarray, frame_times: np.ndarray) -> np.ndarray:
    """Return fractional 1-based frame numbers. Beyond `frame_times`, its mean frame rate is assumed."""
    fps = len(frame_times) / (compute_duration(frame_times) or 1)
    excess_s = times_s - times_s.clip(frame_times[0], frame_times[-1])
    return np.interp(times_s, frame_times, np.arange(1, len(frame_times) + 1)) + excess_s * fps


def project_tracklet[AnyTracklet: Tracklet](
    tracklet: AnyTracklet, source: Recording, target: IndexingResult, offset_s: float = 0
) -> AnyTracklet:
    """Return a tracklet of `source` in the pixels, frame numbers and time of `target`."""
    projected = shift_tracklet(transform_tracklet(tracklet, source, target), offset_s)
    rows = projected.rows
    rows[:, FRAME] = _convert_to_frame_numbers(rows[:, TIME], target.frame_times).round()
    return projected


def is_same_footage(database: Database, predecessor: Predecessor, indexing_result: IndexingResult) -> bool:
    """Return whether `indexing_result` agrees with the predecessor's tracklets and erasures where they overlap."""
    recording, end_s = predecessor.recording, indexing_result.frame_times[-1]
    stored_tracklets = [
        project_tracklet(select_rows(tracklet, tracklet.rows[:, TIME] <= end_s), recording, indexing_result)
        for tracklet in tracklets.load_tracklets(database, recording.id, until_s=end_s)
        if tracklet.person
    ]
    min_cosine = _MIN_COSINE_SAME_ORIGIN if predecessor.has_same_origin else _MIN_COSINE
    agreements = [measure_agreement(tracklet, indexing_result.tracklets, min_cosine) for tracklet in stored_tracklets]
    if stored_tracklets and np.average(agreements, weights=[tracklet.weight for tracklet in stored_tracklets]) < 0.5:
        return False
    if predecessor.has_same_origin:
        return True
    # A stationary person matches in all of a camera's files, so only moving tracklets count as evidence.
    if any(
        agreement > 0.8 and compute_travel(tracklet.rows) > 1
        for tracklet, agreement in zip(stored_tracklets, agreements, strict=True)
    ):
        return True
    erased = [
        erasure for erasure in erasures.load_erasures(database, recording.id) if erasure.kind != ErasureKind.EXEMPT
    ]
    expected, actual = (
        _count_occupancy([*stored_tracklets, *erased], end_s),
        _count_occupancy(indexing_result.tracklets, end_s),
    )
    if not erased or np.count_nonzero(np.diff(expected)) < _MIN_OCCUPANCY_CHANGES:
        return False
    # The error is relative to the variation, because a crowd of constant size has similar occupancy in every file.
    return bool(np.abs(actual - expected).sum() < _MAX_OCCUPANCY_ERROR * np.abs(expected - expected.mean()).sum())


def count_spans(spans: Sequence[Tracklet | Erasure], times_s: np.ndarray, margin_s: float = 0) -> np.ndarray:
    """Return how many of `spans`, each extended by `margin_s` at both ends, cover each of `times_s`."""
    starts_s, ends_s = np.sort([span.start_s for span in spans]), np.sort([span.end_s for span in spans])
    return starts_s.searchsorted(times_s + margin_s) - ends_s.searchsorted(times_s - margin_s)


def _count_occupancy(spans: Sequence[Tracklet | Erasure], end_s: float) -> np.ndarray:
    """Return how many of `spans` cover each sample period up to `end_s`."""
    return count_spans(spans, np.arange(SAMPLE_PERIOD_S / 2, end_s, SAMPLE_PERIOD_S))


def apply_erasures(
    database: Database,
    recording: Recording,
    indexing_result: IndexingResult,
    new_tracklets: Sequence[Tracklet],
    *,
    reference_tracklets: Sequence[Tracklet] = (),
    removed_ids: Sequence[int] = (),
) -> list[Tracklet]:
    """Return `new_tracklets` without the tracklets and rows that may show a person erased from this footage.

    The erasures of the recording itself apply, and those of every recording of the same camera and time.

    Args:
        database: The gallery.
        recording: The recording, with its current camera and start time.
        indexing_result: The result that `new_tracklets` come from.
        new_tracklets: Tracklets to store. Each is assigned the person of the reference boxes that it overlaps.
        reference_tracklets: Tracklets of people who were not erased, in the coordinates of `indexing_result`.
        removed_ids: The ids of removed recordings with the same first frame, whose erasures also apply.
    """
    exact_erasures = [
        erasure for id in (recording.id, *removed_ids) for erasure in erasures.load_erasures(database, id)
    ]
    spans_s = [(erasure.start_s, erasure.end_s) for erasure in exact_erasures if erasure.kind != ErasureKind.EXEMPT]
    exempt = [tracklet for tracklet in new_tracklets if _get_kinds(tracklet, exact_erasures) == {ErasureKind.EXEMPT}]
    reference_tracklets = list(reference_tracklets)
    if (start_s := recording.unix_start_s) is not None:
        concurrent = erasures.find_concurrent(database, recording.camera, start_s, recording.duration_s)
        offsets_s = {id: other_start_s - start_s for id, other_start_s in concurrent.items() if id != recording.id}
        approximate_spans_s = [
            (erasure.start_s + offset_s - _CLOCK_ERROR_S, erasure.end_s + offset_s + _CLOCK_ERROR_S)
            for id, offset_s in offsets_s.items()
            if id not in removed_ids
            for erasure in erasures.load_erasures(database, id)
            if erasure.kind != ErasureKind.EXEMPT
        ]
        if spans_s := spans_s + approximate_spans_s:
            for other_recording in recordings.load_recordings(database, offsets_s).values():
                reference_tracklets += _align_tracklets(
                    database, other_recording, indexing_result, offsets_s[other_recording.id]
                )
    if not spans_s and not reference_tracklets:
        return list(new_tracklets)
    tolerance_s = SAMPLE_PERIOD_S / 2  # a different frame rate shifts the sampled frames
    padded_spans_s = np.reshape(spans_s, (-1, 2)) + np.array([-tolerance_s, tolerance_s])
    erased_frames = _convert_to_frame_numbers(padded_spans_s, indexing_result.frame_times).tolist()
    return exempt + transfer_person_ids(
        reference_tracklets, [tracklet for tracklet in new_tracklets if tracklet not in exempt], erased_frames
    )


def _get_kinds(tracklet: Tracklet, candidates: Sequence[Erasure]) -> set[ErasureKind]:
    """Return the kinds of the erasures that have exactly the tracklet's span."""
    start_s, end_s = tracklet.start_s, tracklet.end_s
    return {
        erasure.kind for erasure in candidates if abs(erasure.start_s - start_s) + abs(erasure.end_s - end_s) < 0.01
    }


def _align_tracklets(database: Database, source: Recording, target: IndexingResult, offset_s: float) -> list[Tracklet]:
    """Project the tracklets of `source` onto `target` at the best offset within `_CLOCK_ERROR_S` of `offset_s`."""
    since_s, until_s = -offset_s - _CLOCK_ERROR_S, target.frame_times[-1] - offset_s + _CLOCK_ERROR_S
    stored_tracklets = [
        tracklet for tracklet in tracklets.load_tracklets(database, source.id, since_s, until_s) if tracklet.person
    ]
    sample = sorted(stored_tracklets, key=lambda tracklet: -compute_travel(tracklet.rows))[:20]

    def score_clock_error(error_s: float) -> float:
        projected = (project_tracklet(tracklet, source, target, offset_s + error_s) for tracklet in sample)
        return sum(measure_agreement(tracklet, target.tracklets) for tracklet in projected)

    errors_s = np.linspace(-_CLOCK_ERROR_S, _CLOCK_ERROR_S, 21)
    scores = np.array([score_clock_error(error_s) for error_s in errors_s.tolist()])
    error_s = float(np.median(errors_s[scores >= 0.97 * scores.max()]))  # centre of the near-maximal scores
    return [project_tracklet(tracklet, source, target, offset_s + error_s) for tracklet in stored_tracklets]
