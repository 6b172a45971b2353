"""Tiled inference for teachers, which miss small people in a whole image."""

from collections.abc import Sequence

import numpy as np

from mslg.detections import Detections
from mslg.geometry import get_sizes
from mslg.runtime.detection.tiling import drop_truncated, make_tile_grid

_TILE_OVERLAP = 1 / 3  # fraction of a tile's side
_EDGE_MARGIN = 0.01  # fraction of a tile's side; a box this close to an inner edge may be truncated


def make_tiles(image_size: tuple[int, ...], tiles_per_side: int) -> np.ndarray:
    """Return the whole image, then a grid of overlapping tiles of equal size, as (n, 4) integer boxes.

    Args:
        image_size: Height and width in pixels.
        tiles_per_side: Rows and columns of the grid. With 1, only the whole image is returned.
    """
    extent = np.array(image_size[1::-1])
    whole = np.array([[0, 0, *extent]])
    if tiles_per_side == 1:
        return whole
    tile_size = np.ceil(extent / (tiles_per_side - (tiles_per_side - 1) * _TILE_OVERLAP)).astype(int)
    return np.vstack([whole, make_tile_grid(extent, tile_size, np.full(2, tiles_per_side))]).astype(int)


def merge_tiles(tiles: np.ndarray, detections_by_tile: Sequence[Detections]) -> Detections:
    """Return the detections in image coordinates, without duplicates or boxes that a tile truncates.

    Args:
        tiles: The result of `make_tiles`.
        detections_by_tile: Each tile's detections, in that tile's coordinates.
    """
    extent = get_sizes(tiles[0])
    parts = [
        drop_truncated(detections.translate(tile[:2]), tile, extent, _EDGE_MARGIN * np.tile(get_sizes(tile), 2))
        for tile, detections in zip(tiles, detections_by_tile, strict=True)
    ]
    return Detections.concatenate(parts).apply_nms()
