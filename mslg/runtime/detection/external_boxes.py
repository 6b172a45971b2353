"""Parsing of what a caller's own detector or tracker supplies for one frame."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mslg.arrays import convert_to_table
from mslg.box_rows import parse_box_rows
from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.rerank import l2_normalize


class _Columns(NamedTuple):
    """The index of each optional column. The first four are always the box."""

    score: int | None = None
    class_id: int | None = None
    track_id: int | None = None


_COLUMNS_BY_COUNT = {
    4: _Columns(),
    5: _Columns(score=4),
    6: _Columns(score=4, class_id=5),  # Ultralytics' detections
    7: _Columns(track_id=4, score=5, class_id=6),  # Ultralytics' tracks
    8: _Columns(track_id=4, score=5, class_id=6),  # BoxMOT's tracks, which end in a detection index
}


def parse_external_boxes(boxes: Any, track_ids: Any = None, embeddings: Any = None) -> Detections:
    """Validate a caller's boxes, and return the people among them, each with its `source_index`.

    Args:
        boxes: An array or tensor of rows in a layout of `_COLUMNS_BY_COUNT`, where class 0 is person; supervision's
            `Detections`; or Ultralytics' `Results` or `Boxes`.
        track_ids: One integer per box, negative for a box with no track. These replace any that `boxes` holds.
        embeddings: One non-zero row per box.
    """
    rows = parse_box_rows(boxes)
    columns = _COLUMNS_BY_COUNT[rows.shape[1]]
    if columns.class_id is not None and (rows[:, columns.class_id] % 1).any():
        raise MslgError(f"Of the boxes' {rows.shape[1]} columns, the one after the score must be the class.")
    scores = np.ones(len(rows)) if columns.score is None else rows[:, columns.score]
    detections = Detections(
        rows[:, :4].astype(np.float32),
        scores.astype(np.float32),
        is_high_confidence=np.ones(len(rows), bool),
        source_index=np.arange(len(rows)),
    )
    if not len(rows):
        return detections
    if track_ids is None and columns.track_id is not None:
        track_ids = rows[:, columns.track_id]
    if track_ids is not None:
        detections = replace(detections, track_id=_parse_track_ids(track_ids, len(rows)))
    if embeddings is not None:
        detections = replace(detections, embedding=_parse_embeddings(embeddings, len(rows)))
    people = detections if columns.class_id is None else detections[rows[:, columns.class_id] == 0]
    _require_distinct_tracks(people)
    return people


def _parse_track_ids(track_ids: Any, box_count: int) -> np.ndarray:
    ids = convert_to_table(track_ids, "track_ids")
    if ids.shape != (box_count,) or not np.isfinite(ids).all() or (ids % 1).any():
        raise MslgError(f"track_ids must hold one integer for each of the {box_count} boxes: got {ids.tolist()}.")
    return ids.astype(np.int64)


def _require_distinct_tracks(people: Detections) -> None:
    if people.track_id is not None:
        ids, counts = np.unique(people.track_id[people.track_id >= 0], return_counts=True)
        if (counts > 1).any():
            raise MslgError(
                f"Track id {ids[counts.argmax()]} is on {counts.max()} people in one frame. Check track_ids."
            )


def _parse_embeddings(embeddings: Any, box_count: int) -> np.ndarray:
    rows = convert_to_table(embeddings, "embeddings")
    if rows.ndim != 2 or len(rows) != box_count:
        raise MslgError(f"embeddings must have one row for each of the {box_count} boxes: got shape {rows.shape}.")
    if not np.isfinite(rows).all() or not rows.any(1).all():
        raise MslgError("embeddings has a row that is zero or not finite. Omit that box, or omit embeddings.")
    return l2_normalize(rows).astype(np.float32)
