"""Interpolation of a person's sampled boxes to every frame."""

from collections.abc import Iterator, Sequence

import numpy as np

from mslg.geometry import get_centres, get_sizes, is_visible
from mslg.runtime.tracking.smoothing import smooth_boxes
from mslg.runtime.tracking.tracklet import (
    BOX,
    CAMERA_MOTION,
    COLUMNS,
    MAX_ABSENCE_S,
    QUALITY,
    SAMPLE_PERIOD_S,
    SCENE_CUT_PIXELS,
    SCORE,
    TIME,
    Tracklet,
)

_MAX_SPEED = 2.5  # in body heights per second; a faster displacement is not interpolated
_MAX_JUMP_DISTANCE = 0.5  # in body heights; the displacement allowed across a gap of zero duration
_EXTRAPOLATION_FRACTION = 0.45  # of SAMPLE_PERIOD_S, before the first sample and after the last


def group_continuous_tracklets(tracklets: Sequence[Tracklet]) -> Iterator[list[Tracklet]]:
    """Group one person's tracklets in one video into runs whose gaps are small enough to interpolate across."""
    run: list[Tracklet] = []
    for tracklet in sorted(tracklets, key=lambda tracklet: tracklet.start_s):
        if run and not _can_interpolate(np.array([run[-1].rows[-1], tracklet.rows[0]])):
            yield run
            run = []
        run.append(tracklet)
    if run:
        yield run


def _can_interpolate(end_rows: np.ndarray) -> bool:
    gap_s = end_rows[1, TIME] - end_rows[0, TIME]
    distance = np.linalg.norm(np.diff(get_centres(end_rows[:, BOX]) - end_rows[:, CAMERA_MOTION], axis=0))
    max_distance = (_MAX_JUMP_DISTANCE + _MAX_SPEED * gap_s) * get_sizes(end_rows[:, BOX])[:, 1].max()
    return bool(gap_s <= MAX_ABSENCE_S and distance <= max_distance)


def select_best_rows(rows: np.ndarray) -> np.ndarray:
    """Return one person's `rows` in time order. Where occluded tracklet ends overlap, the best-quality row is kept."""
    rows = rows[np.argsort(-rows[:, QUALITY], kind="stable")]
    return rows[np.unique(rows[:, TIME], return_index=True)[1]]


def interpolate_columns(times_s: np.ndarray, known_times_s: np.ndarray, known_rows: np.ndarray) -> np.ndarray:
    """Return the rows at `times_s`, interpolated linearly between `known_rows` and constant beyond them."""
    return np.column_stack([np.interp(times_s, known_times_s, column) for column in known_rows.T])


def interpolate_boxes(
    run: Sequence[Tracklet], frame_times: np.ndarray, camera_path: np.ndarray | None = None
) -> np.ndarray:
    """Return (n, 6) rows of frame number, box and score for `run`.

    Args:
        run: One person's tracklets, from `group_continuous_tracklets`.
        frame_times: The time in seconds of each frame of the video.
        camera_path: The result of `_extract_camera_path`. By default it comes from `run` alone.
    """
    rows = select_best_rows(np.concatenate([tracklet.rows for tracklet in run]))
    times = rows[:, TIME]
    camera_path = _extract_camera_path(run) if camera_path is None else camera_path
    # People move smoothly against the background, so the camera's motion is subtracted here and restored at the end.
    boxes = smooth_boxes(times, rows[:, BOX] - _get_box_offsets(camera_path, times))
    values = np.column_stack([boxes, rows[:, SCORE]])
    # The person appeared and disappeared between two samples, so extend both ends.
    margin_s = _EXTRAPOLATION_FRACTION * SAMPLE_PERIOD_S
    first, end = np.searchsorted(frame_times, [times[0] - margin_s, times[-1] + margin_s])
    frame_values = interpolate_columns(frame_times[first:end], times, values)
    frame_values[:, :4] += _get_box_offsets(camera_path, frame_times[first:end])
    return np.column_stack([np.arange(first, end) + 1, frame_values])


def _extract_camera_path(tracklets: Sequence[Tracklet]) -> np.ndarray:
    """Return the times in seconds of the rows of `tracklets`, and the camera's x and y at each, as shape (3, n)."""
    rows = np.concatenate([np.empty((0, COLUMNS)), *(tracklet.rows for tracklet in tracklets)])
    times, indices = np.unique(rows[:, TIME], return_index=True)
    offsets = rows[indices, CAMERA_MOTION]
    return np.vstack([times, (offsets - np.round(offsets / SCENE_CUT_PIXELS) * SCENE_CUT_PIXELS).T])


def _get_box_offsets(camera_path: np.ndarray, times_s: np.ndarray) -> np.ndarray:
    return np.tile(interpolate_columns(times_s, camera_path[0], camera_path[1:].T), 2)


def build_frame_rows(tracklets: Sequence[Tracklet], frame_times: np.ndarray, frame_size: tuple[int, int]) -> np.ndarray:
    """Return one video's (n, 7) rows of frame number, person, box and score, sorted and unique by frame and person.

    A box outside `frame_size` (height, width) is dropped, as when the camera pans away from a person and back.
    """
    by_person: dict[int, list[Tracklet]] = {}
    for tracklet in tracklets:
        if tracklet.person is not None:
            by_person.setdefault(tracklet.person, []).append(tracklet)
    camera_path = _extract_camera_path(tracklets)
    parts = [
        np.insert(interpolate_boxes(run, frame_times, camera_path), 1, person, axis=1)
        for person, person_tracklets in by_person.items()
        for run in group_continuous_tracklets(person_tracklets)
    ]
    rows = np.concatenate([np.empty((0, 7)), *parts])
    rows = rows[is_visible(rows[:, 2:6], frame_size)]
    return rows[np.unique(rows[:, 0] * (rows[:, 1].max(initial=0) + 1) + rows[:, 1], return_index=True)[1]]
