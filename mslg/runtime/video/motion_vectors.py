"""Detection of moving objects in an H.264 encoder's motion vectors.

An encoder also assigns vectors to noise. Those differ between neighbouring macroblocks and between frames, whereas an
object's vectors agree in both, and predict where it will be next.
"""

from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import SideDataContainer

MACROBLOCK_PIXELS = 16
_RELATIVE_VELOCITY_TOLERANCE = 0.15
_PAIR_TOLERANCE_PIXELS = 0.25  # one step of a vector; between frames, that much would match too much noise
_MAX_OBJECT_COUNT = 300  # in one frame; more are all taken to be real, which bounds the pairwise comparison


class MovingObjects(NamedTuple):
    """The pairs of macroblocks, one above the other, that move together in one frame."""

    frame_index: int
    positions: np.ndarray  # (n, 2): x and y of the upper macroblock's top left corner, in pixels
    velocities: np.ndarray  # (n, 2), in pixels per frame


def find_moving_objects(frame: av.VideoFrame, frame_index: int, min_motion_pixels: float) -> MovingObjects:
    """Return the objects in `frame`, from a decoder with `export_mvs`, that move by `min_motion_pixels` or more."""
    # `frame.side_data` would make a reference cycle, which keeps the frame's pixels until a garbage collection.
    side_data = SideDataContainer(frame).get("MOTION_VECTORS")  # type: ignore[call-arg]
    if side_data is None:
        return MovingObjects(frame_index, np.empty((0, 2)), np.empty((0, 2)))
    vectors = side_data.to_ndarray()  # type: ignore[attr-defined]
    lengths = np.maximum(np.abs(vectors["motion_x"]), np.abs(vectors["motion_y"]))
    vectors = vectors[lengths >= min_motion_pixels * vectors["motion_scale"]]
    columns, rows = vectors["dst_x"] // MACROBLOCK_PIXELS, vectors["dst_y"] // MACROBLOCK_PIXELS
    # A vector points back to where its block was.
    velocities = -np.column_stack([vectors["motion_x"], vectors["motion_y"]]) / vectors["motion_scale"][:, None]
    velocity_grid = np.full((rows.max(initial=0) + 2, columns.max(initial=0) + 1, 2), np.nan)
    velocity_grid[rows, columns] = velocities
    is_paired = _is_same_velocity(velocities, velocity_grid[rows + 1, columns], _PAIR_TOLERANCE_PIXELS)
    positions = MACROBLOCK_PIXELS * np.column_stack([columns, rows])
    return MovingObjects(frame_index, positions[is_paired], velocities[is_paired])


def confirm_objects(current: MovingObjects, earlier: MovingObjects) -> np.ndarray:
    """Return the (n, 2) positions of the `current` objects whose position and velocity an `earlier` one predicts."""
    if len(current.positions) > _MAX_OBJECT_COUNT:
        return current.positions
    predicted_positions = earlier.positions + earlier.velocities * (current.frame_index - earlier.frame_index)
    is_near = np.abs(current.positions[:, None] - predicted_positions).max(2) < MACROBLOCK_PIXELS
    is_confirmed = (is_near & _is_same_velocity(current.velocities[:, None], earlier.velocities)).any(1)
    if not is_confirmed.any():
        return current.positions[:0]
    positions = np.unique(current.positions[is_confirmed], axis=0)
    # Noise has many vectors shorter than a pixel, so among thousands of macroblocks one such match occurs by chance.
    is_chance = len(positions) == 1 and np.abs(current.velocities[is_confirmed]).max() < 1
    return positions[:0] if is_chance else positions


def _is_same_velocity(first: np.ndarray, second: np.ndarray, min_tolerance_pixels: float = 0) -> np.ndarray:
    """Compare two broadcastable arrays of shape (..., 2). NaN matches nothing."""
    tolerance = np.maximum(_RELATIVE_VELOCITY_TOLERANCE * np.abs(first).max(-1), min_tolerance_pixels)
    return np.abs(first - second).max(-1) <= tolerance
