"""Tiled inference. Tiles are boxes in the image's pixels, and `extent` is its (width, height)."""

import numpy as np

from mslg.detections import Detections
from mslg.geometry import compute_coverage, compute_iou
from mslg.images import crop_image
from mslg.runtime.detection.detector import DetectorLike
from mslg.runtime.detection.formats import InputLayout


def make_tile_grid(extent: np.ndarray, tile_size: np.ndarray, tile_counts: np.ndarray) -> np.ndarray:
    """Return (n, 4) evenly spaced tiles of `tile_size` (width, height), in `tile_counts` (columns, rows)."""
    lefts, tops = (
        np.linspace(0, max_offset, count).round()
        for max_offset, count in zip(extent - tile_size, tile_counts, strict=True)
    )
    corners = np.stack(np.meshgrid(lefts, tops), -1).reshape(-1, 2)
    return np.hstack([corners, corners + tile_size])


def drop_truncated(detections: Detections, tile: np.ndarray, extent: np.ndarray, margins: np.ndarray) -> Detections:
    """Drop the `detections`, in image pixels, that an edge of `tile` inside the image may have truncated.

    `margins` broadcasts to (n, 4): the distance in pixels from each edge within which a box counts as truncated.
    """
    edge_distances = (detections.xyxy - tile) * [1, 1, -1, -1]
    is_inner_edge = tile != [0, 0, *extent]
    return detections[~((edge_distances < margins) & is_inner_edge).any(1)]


def detect_in_tiles(
    detector: DetectorLike, rgb: np.ndarray, tiles: np.ndarray, frame_layout: InputLayout, border: float
) -> Detections:
    """Return the detections in the `tiles` of a frame, in the frame's pixels. Overlapping tiles give duplicates.

    Args:
        detector: Runs each tile at the input size of the whole frame, so that the two can share batches.
        rgb: The frame at full resolution.
        tiles: One or more (n, 4) tiles of equal size, with the frame's aspect ratio.
        frame_layout: The detector's layout for the whole frame.
        border: The distance from an inner edge within which a box is dropped, as a fraction of its height.
    """
    images = [crop_image(rgb, tile) for tile in tiles]
    outputs = detector.detect_scaled(images, frame_layout._replace(frame_size=images[0].shape[:2]))
    extent, parts = np.array(rgb.shape[1::-1]), []
    for tile, tile_detections in zip(tiles, outputs, strict=True):
        detections = tile_detections.translate(tile[:2])
        parts.append(drop_truncated(detections, tile, extent, border * detections.heights[:, None]))
    return Detections.concatenate(parts).filter_visible(rgb.shape)


def drop_body_parts(tiled: Detections, confident: Detections, min_height: float, min_coverage: float) -> Detections:
    """Drop the `tiled` detections that lie inside a large person's box, and so show a part of that person.

    Args:
        tiled: The detections from tiles.
        confident: The whole frame's high-confidence detections.
        min_height: The height in pixels above which one of `confident` is large.
        min_coverage: The fraction of a box's area from which it counts as inside another.
    """
    large_boxes = confident.xyxy[confident.heights > min_height]
    return tiled[compute_coverage(tiled.xyxy, large_boxes) < min_coverage]


def merge_tile_detections(whole_frame: Detections, tiled: Detections, same_person_iou: float) -> Detections:
    """Return both sets without duplicates. From `same_person_iou` up, the tile's box is kept, being more accurate."""
    tile_ious = compute_iou(whole_frame.xyxy, tiled.xyxy).max(1, initial=0)
    return Detections.concatenate([whole_frame[tile_ious < same_person_iou], tiled]).apply_nms()
