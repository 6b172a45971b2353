"""Detection of the seams between the cameras of a mosaic.

A seam is an edge that is exactly straight, runs across the whole frame, and separates unrelated textures. An edge in a
scene is rarely all of these, because of perspective and lens distortion.
"""

from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

_BAND_COUNT = 128  # rows to which a frame is reduced
_EDGE_WIDTHS = (1, 3, 5)  # in pixels; scaling and compression spread a seam
_NOISE_LEVELS, _GRADIENT_LEVELS = 4, 3  # grey levels that soften the ratios of differences, and of gradients
_CORRELATION_WEIGHT = 0.3  # in a seam's score
_MIN_VISIBLE_FRACTION = 1 / 3  # of a seam's length, since it is invisible between two blank tiles
_MAX_BORDER_STD = 2  # in grey levels, along a border line or a bar
_GRID_POSITIONS = (1 / 2, 1 / 3, 2 / 3, 1 / 4, 3 / 4)
_GRID_TOLERANCE_PIXELS = 2
_MIN_CAMERA_ASPECT_RATIO, _MAX_CAMERA_ASPECT_RATIO = 1, 1.85
_MIN_TILE_FRACTION = 0.24  # of the frame's width
# A blank tile, or a blurred bar beside a video, has less detail than this: in grey levels, and as a ratio to the most.
_MIN_DETAIL_LEVELS, _MIN_DETAIL_RATIO = 1.5, 0.25


class _Seam(NamedTuple):
    position: float  # as a fraction of the frame
    score: float


class _MinScores(NamedTuple):
    grid: float  # for a seam at the centre, or for each of several at _GRID_POSITIONS
    irregular: float  # for any other seam


_MIN_SCORES = _MinScores(0.18, 0.36)  # if every tile has a camera's aspect ratio
_STRICT_MIN_SCORES = _MinScores(0.3, 0.8)  # otherwise


def find_seams(rgb: np.ndarray) -> tuple[list[float], list[float]]:
    """Return the x of each vertical and the y of each horizontal seam in a frame, as fractions of its size."""
    if min(rgb.shape[:2]) < _BAND_COUNT // 2:
        return [], []
    vertical, horizontal = _find_vertical_edges(rgb), _find_vertical_edges(cv2.transpose(rgb))
    xs, ys = _select_seams(vertical, horizontal, _MIN_SCORES)
    if not _has_camera_shaped_tiles(rgb, xs, ys):
        xs, ys = _select_seams(vertical, horizontal, _STRICT_MIN_SCORES)
    return (xs, ys) if (xs or ys) and _count_image_tiles(rgb, xs, ys) > 1 else ([], [])


def _select_seams(vertical: list[_Seam], horizontal: list[_Seam], min_scores: _MinScores) -> tuple[list[float], ...]:
    """Return the sorted positions, on each axis, of the edges that reach `min_scores`."""
    grid_positions = [
        position
        for position, score in vertical + horizontal
        if position in _GRID_POSITIONS and score >= min_scores.grid
    ]
    is_grid = len(grid_positions) > 1 or grid_positions == [1 / 2]

    def is_seam(position: float, score: float) -> bool:
        return score >= (min_scores.grid if is_grid and position in _GRID_POSITIONS else min_scores.irregular)

    return tuple(sorted(seam.position for seam in seams if is_seam(*seam)) for seams in (vertical, horizontal))


def _has_camera_shaped_tiles(rgb: np.ndarray, xs: list[float], ys: list[float]) -> bool:
    aspect_ratios = np.diff([0, *xs, 1])[:, None] * rgb.shape[1] / (np.diff([0, *ys, 1]) * rgb.shape[0])
    return bool(aspect_ratios.min() >= _MIN_CAMERA_ASPECT_RATIO and aspect_ratios.max() <= _MAX_CAMERA_ASPECT_RATIO)


def _find_vertical_edges(rgb: np.ndarray) -> list[_Seam]:
    """Return the edges that may be seams, at least `_MIN_TILE_FRACTION` apart."""
    width = rgb.shape[1]
    bands = cv2.resize(rgb, (width, _BAND_COUNT), interpolation=cv2.INTER_AREA).astype(np.float32)
    # Without its uniform columns, a border between two tiles becomes a plain seam.
    columns = np.flatnonzero(cv2.cvtColor(bands, cv2.COLOR_RGB2GRAY).std(0) > _MAX_BORDER_STD)
    if len(columns) <= 3 * max(_EDGE_WIDTHS):
        return []
    bands = bands.take(columns, axis=1)
    scores = np.max([_score_edges(bands, edge_width) for edge_width in _EDGE_WIDTHS], axis=0)
    candidates = []
    for index in np.flatnonzero(scores >= _MIN_SCORES.grid):
        nearby = columns[max(index - _GRID_TOLERANCE_PIXELS, 0) : index + _GRID_TOLERANCE_PIXELS + 2]
        on_grid = (position for position in _GRID_POSITIONS if nearby[0] < position * width <= nearby[-1])
        position = next(on_grid, float(columns[index] + columns[index + 1] + 1) / 2 / width)
        if position in _GRID_POSITIONS or scores[index] >= _MIN_SCORES.irregular:
            candidates.append(_Seam(position, float(scores[index])))
    seams: list[_Seam] = []
    for candidate in sorted(candidates, key=lambda seam: (seam.position not in _GRID_POSITIONS, -seam.score)):
        boundaries = (0, 1, *(seam.position for seam in seams))
        if all(abs(candidate.position - boundary) >= _MIN_TILE_FRACTION for boundary in boundaries):
            seams.append(candidate)
    return seams


def _score_edges(bands: np.ndarray, edge_width: int) -> np.ndarray:
    """Return a score, of at most about 1, for a seam between each two adjacent columns of (rows, columns, 3) `bands`.

    It rises with the difference across the odd number `edge_width` of pixels, relative to the differences beside them,
    and falls with the correlation of the vertical gradients on the two sides.
    """
    differences = _compute_differences(bands, edge_width)
    across = differences[:, edge_width:-edge_width]
    beside = np.maximum(differences[:, : -2 * edge_width], differences[:, 2 * edge_width :])
    prominence = (across - beside).clip(min=0) / (across + beside + _NOISE_LEVELS)
    visible_counts = np.count_nonzero(across + beside, axis=0).clip(min=_MIN_VISIBLE_FRACTION * len(bands))

    gradients = np.diff(cv2.cvtColor(bands, cv2.COLOR_RGB2GRAY), axis=0)
    gradients /= np.abs(gradients) + _GRADIENT_LEVELS
    left, right = gradients[:, edge_width : -2 * edge_width], gradients[:, 2 * edge_width : -edge_width]
    correlations = 2 * (left * right).sum(0) / ((left**2 + right**2).sum(0) + 1)
    scores = prominence.sum(0) / visible_counts - _CORRELATION_WEIGHT * correlations
    return np.pad(scores, edge_width + edge_width // 2)


def _compute_differences(image: np.ndarray, distance: int) -> np.ndarray:
    """Return the largest difference in any channel between each pixel and the one `distance` columns to its right."""
    red, green, blue = cv2.split(cv2.absdiff(image[:, distance:], image[:, :-distance]))
    return np.maximum(np.maximum(red, green), blue)


def _count_image_tiles(rgb: np.ndarray, xs: list[float], ys: list[float]) -> int:
    """Return how many of the tiles between the seams `xs` and `ys` are neither blank nor blurred."""
    differences = _compute_differences(rgb, max(_EDGE_WIDTHS))
    height, width = differences.shape
    details = [
        np.median(differences[int(top * height) : int(bottom * height), int(left * width) : int(right * width)].mean(0))
        for top, bottom in pairwise([0, *ys, 1])
        for left, right in pairwise([0, *xs, 1])
    ]
    min_detail = min(_MIN_DETAIL_LEVELS, _MIN_DETAIL_RATIO * max(details))
    return sum(detail > min_detail for detail in details)
