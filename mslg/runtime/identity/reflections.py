"""Detection of reflections in a mirror, a glass wall or a polished floor, from pairs of simultaneous tracklets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np

from mslg.geometry import get_foot_points, get_sizes
from mslg.images import decode_image
from mslg.runtime.identity.concurrency import ConcurrentPairs
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.mirrors import Mirror, PlaneMirror, ScaledMirror
from mslg.runtime.tracking.motion import compute_travel
from mslg.runtime.tracking.tracklet import BOX, SCORE, TIME, Tracklet

_MAX_MIRRORS = 4  # per camera; one more replaces the oldest
_MAX_CANDIDATE_PAIRS = 8
_MIN_SYNCHRONY_SAMPLES = 8
_MAX_SYNCHRONY_CORRELATION = 0.95  # so that a few samples cannot be overwhelming evidence
_MAX_ORIENTATION_PAIRS = 16
_CONTRAST_POWER = 0.25  # below 1, because a reflection in glass also has the contrast of what is behind it

type CropLoader = Callable[[Tracklet], bytes | None]  # returns a JPEG image


class SimilarPair(NamedTuple):
    """Two simultaneous tracklets that may be a person and their reflection."""

    tracklets: tuple[Tracklet, Tracklet]
    boxes: np.ndarray  # (2, samples, 4)
    duration_s: float
    cosine: float


def find_mirror_reflections(
    pairs: Sequence[SimilarPair], known_mirrors: Sequence[Mirror], load_crop: CropLoader, config: IdentityConfig
) -> tuple[list[tuple[Tracklet, float]], list[Mirror]]:
    """Return the reflection in each of one camera's `pairs` that has one, with the pair's duration, and the mirrors.

    Args:
        pairs: The camera's pairs. Each is explained by at most one mirror.
        known_mirrors: Those that earlier resolutions found. Further ones are fitted to the pairs that they leave.
        load_crop: Is called for a few tracklets when a mirror is found.
        config: Supplies the evidence that a mirror requires.
    """
    mirrors, reflections = list(known_mirrors), []
    for mirror_index in range(_MAX_MIRRORS + 1):
        if not pairs:
            break
        boxes = np.array([pair.boxes for pair in pairs])
        if mirror_index == len(mirrors):
            if not (mirror := _fit_mirror(pairs, boxes, load_crop, config)):
                break
            mirrors.append(mirror)
        is_explained = mirrors[mirror_index].compute_errors(boxes) <= config.max_reflection_error
        members = mirrors[mirror_index].find_reflected_member(boxes[is_explained])
        reflections += [
            (pair.tracklets[member], pair.duration_s)
            for pair, member in zip(compress(pairs, is_explained), members, strict=True)
        ]
        pairs = list(compress(pairs, ~is_explained))
    return reflections, mirrors[-_MAX_MIRRORS:]


def _fit_mirror(
    pairs: Sequence[SimilarPair], boxes: np.ndarray, load_crop: CropLoader, config: IdentityConfig
) -> Mirror | None:
    """Return the surface that best explains `pairs` and their (n, 2, samples, 4) `boxes`, if enough of them fit one."""
    cosines = np.array([pair.cosine for pair in pairs])
    # People who walk abreast are symmetric too, so only pairs whose distance changes are evidence.
    feet, heights = get_foot_points(boxes), get_sizes(boxes)[..., 1]
    distances = np.linalg.norm(feet[:, 0] - feet[:, 1], axis=-1) / heights.mean(1)
    depth_differences = np.log(heights[:, 0] / heights[:, 1])
    is_moving = np.ptp(distances, axis=1) + np.ptp(depth_differences, axis=1) >= config.min_reflection_travel
    indices = np.flatnonzero(is_moving & (cosines >= config.min_mirror_cosine))
    indices = indices[np.argsort(-cosines[indices])[:_MAX_CANDIDATE_PAIRS]]
    candidates = boxes[indices]
    synchronies = np.array([_measure_synchrony(*pairs[int(index)].tracklets) for index in indices])
    is_in_step = synchronies >= config.min_synchrony
    votes = np.where(is_in_step, config.min_mirror_pairs, 1)

    def find_inliers(mirror: Mirror) -> np.ndarray:
        return mirror.compute_errors(candidates) <= config.max_reflection_error

    if votes.sum() < config.min_mirror_pairs:
        return None
    hypothesis = max(_generate_hypotheses(candidates, is_in_step), key=lambda mirror: votes @ find_inliers(mirror))
    is_inlier = find_inliers(hypothesis)
    if votes @ is_inlier < config.min_mirror_pairs:
        return None
    mirror = hypothesis.fit(candidates[is_inlier])
    matches = np.flatnonzero(mirror.compute_errors(boxes) <= config.max_reflection_error)
    matches = matches[np.argsort(-cosines[matches])[:_MAX_ORIENTATION_PAIRS]]
    first_advantages = np.array([_compare_prominence(pairs[index], load_crop) for index in matches.tolist()])
    is_first_in_front = mirror.find_reflected_member(boxes[matches]) == 1
    return mirror if first_advantages @ np.where(is_first_in_front, 1, -1) >= 0 else replace(mirror, axis=-mirror.axis)


def _measure_synchrony(first: Tracklet, second: Tracklet) -> float:
    """Return the Fisher z-score of the rank correlation between the changes in two tracklets' box widths.

    A box widens and narrows with each stride, and a reflection's does so at the same instants as its person's.
    """
    times_s, first_rows, second_rows = np.intersect1d(first.rows[:, TIME], second.rows[:, TIME], return_indices=True)
    if len(times_s) < _MIN_SYNCHRONY_SAMPLES:
        return 0
    widths = get_sizes(np.stack([first.rows[first_rows, BOX], second.rows[second_rows, BOX]]))[..., 0]
    changes = np.diff(np.log(widths.clip(min=1))).round(2)  # without the noise in a constant width
    ranks = np.array([np.searchsorted(np.sort(row), row) for row in changes])  # equal for ties
    if not ranks.any(1).all():
        return 0
    correlation = np.clip(np.corrcoef(ranks)[0, 1], 0, _MAX_SYNCHRONY_CORRELATION)
    return float(np.arctanh(correlation) * np.sqrt(changes.shape[1] - 3))


def _generate_hypotheses(boxes: np.ndarray, is_in_step: np.ndarray) -> Iterator[Mirror]:
    """Yield the surfaces that fit one or two of the pairs of `boxes`. A tie goes to the earlier."""
    for sample in combinations(range(len(boxes)), 2):
        yield PlaneMirror.fit(boxes[list(sample)])
    for pair_boxes in boxes:
        yield ScaledMirror.fit(pair_boxes[None])
    for pair_boxes in boxes[is_in_step]:
        yield PlaneMirror.fit(pair_boxes[None])


def _compare_prominence(pair: SimilarPair, load_crop: CropLoader) -> float:
    """Return a value from -1 to 1 that is positive if the first tracklet of `pair` seems to be the person.

    A reflection is farther from the camera than its person, and fainter, so it is smaller, scores lower and has less
    contrast.
    """
    prominence = get_sizes(pair.boxes)[..., 1].mean(1) * [tracklet.rows[:, SCORE].mean() for tracklet in pair.tracklets]
    if len(crops := list(filter(None, map(load_crop, pair.tracklets)))) == 2:
        prominence *= [decode_image(crop).std() ** _CONTRAST_POWER for crop in crops]
    return float((prominence[0] - prominence[1]) / max(prominence.sum(), 1e-6))


def find_floor_reflections(
    tracklets: Sequence[Tracklet], pairs: ConcurrentPairs, config: IdentityConfig
) -> Iterator[tuple[Tracklet, float]]:
    """Yield each of a view's `tracklets` that looks like another's reflection in the floor, and for how many seconds.

    Such a reflection stays directly below its person, and scores much lower because it is upside down.
    """
    centres_x, heights = get_foot_points(pairs.boxes)[..., 0], get_sizes(pairs.boxes)[..., 1].max(1)
    is_aligned = (np.abs(centres_x[:, 0] - centres_x[:, 1]) <= config.max_floor_reflection_offset * heights).all(1)
    for index in np.flatnonzero(is_aligned):
        members = np.argsort(pairs.boxes[index, :, 0, 3])
        upper, lower = (tracklets[member] for member in pairs.indices[index, members])
        upper_boxes, lower_boxes = pairs.boxes[index, members]
        is_below = (lower_boxes[:, 1] >= upper_boxes[:, 3] - config.max_reflection_error * heights[index]).all()
        is_faint = lower.rows[:, SCORE].mean() <= config.max_floor_reflection_score * upper.rows[:, SCORE].mean()
        # People who sit or queue behind each other are aligned too, but do not move sideways together.
        travel = min(np.ptp(centres_x[index, 0]) / heights[index].mean(), compute_travel(lower.rows))
        if is_below and is_faint and travel >= config.min_reflection_travel:
            yield lower, pairs.durations_s[index]
