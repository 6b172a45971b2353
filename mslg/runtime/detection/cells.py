"""The grid of output cells of single-stage detectors."""

from functools import lru_cache

import numpy as np

STRIDES = (8, 16, 32)


@lru_cache(16)
def make_cell_grid(size: tuple[int, int]) -> np.ndarray:
    """Return the (n, 3) column, row and stride of each cell for an input (height, width), smallest stride first."""
    levels = []
    for stride in STRIDES:
        rows, columns = np.mgrid[: size[0] // stride, : size[1] // stride]
        levels.append(np.column_stack([columns.ravel(), rows.ravel(), np.full(rows.size, stride)]))
    return np.concatenate(levels).astype(np.float32)


def decode_boxes(grid: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return (n, 4) corners in input pixels.

    Args:
        grid: The (n, 3) cells, as `make_cell_grid` returns them.
        distances: The (n, 4 or more) distances, in strides, from each cell's centre to the left, top, right and bottom
            edges.
    """
    centres = grid[:, :2] + 0.5
    return np.column_stack([centres - distances[:, :2], centres + distances[:, 2:4]]) * grid[:, 2:]
