"""Cutting a stored tracklet in two at a time, and joining the parts again."""

import hashlib
import math
from contextlib import closing, suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mslg.errors import MslgError
from mslg.images import crop_image, encode_jpeg
from mslg.runtime.gallery import editing, masks, pending_spans, recordings, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.tracking.interpolation import select_best_rows
from mslg.runtime.tracking.open_tracklet import shrink_for_storage
from mslg.runtime.tracking.tracklet import BOX, FRAME, MAX_STORED_CROPS, QUALITY, TIME, Crop


class TrackletCut(NamedTuple):
    """What `rejoin_tracklet` needs besides the two parts. Each field is serializable as JSON."""

    earlier_id: int  # the lower of the two ids is that of the whole tracklet
    later_id: int
    weight: float  # of the whole tracklet
    is_later_crop: list[bool]  # for each crop of the whole tracklet, best first
    times_hash: str  # of the whole tracklet's row times
    later_mask_hash: str  # of the mask of the part that was stored later, under the higher id


def cut_tracklet(database: Database, tracklet_id: int, cut_s: float, recording: Recording) -> TrackletCut:
    """Cut a tracklet in two at `cut_s`. Both parts must have rows, and both keep its person and its embedding.

    The earlier part keeps the id, unless a live camera may still be extending the tracklet, since the camera must then
    follow the later part. A crop without a time goes to the part with more rows.
    """
    tracklet = tracklets.load_tracklet(database, tracklet_id)
    median_s = float(np.median(tracklet.rows[:, TIME]))
    is_later_row = tracklet.rows[:, TIME] >= cut_s
    is_later_crop = [(median_s if math.isnan(crop.time_s) else crop.time_s) >= cut_s for crop in tracklet.crops]
    parts = []
    for is_later_part in (False, True):
        rows = tracklet.rows[is_later_row == is_later_part]
        crops = [
            crop for crop, is_later in zip(tracklet.crops, is_later_crop, strict=True) if is_later == is_later_part
        ]
        crops = crops or _extract_best_crop(database, rows, recording)
        parts.append(replace(tracklet, rows=rows, weight=float(rows[:, QUALITY].sum()), crops=crops))
    # A live sighting has a pending span until its end has been published.
    may_be_open = not recording.path and pending_spans.load_spans(database, [recording.id], tracklet.person)
    kept_part, new_part = reversed(parts) if may_be_open else parts
    new_id = editing.store_split_tracklet(database, kept_part, replace(new_part, id=0))
    earlier_id, later_id = (new_id, tracklet_id) if may_be_open else (tracklet_id, new_id)
    times_hash, mask_hash = _hash_array(tracklet.rows[:, TIME]), _hash_array(masks.load_mask(database, new_id))
    return TrackletCut(earlier_id, later_id, tracklet.weight, is_later_crop, times_hash, mask_hash)


def rejoin_tracklet(database: Database, cut: TrackletCut) -> None:
    """Reverse `cut_tracklet`, once both parts belong to the same person again.

    Does nothing if re-indexing has replaced the parts.
    """
    if len(tracklets.load_tracklets_by_id(database, [cut.earlier_id, cut.later_id])) < 2:
        return
    earlier, later = (tracklets.load_tracklet(database, id) for id in (cut.earlier_id, cut.later_id))
    rows = select_best_rows(np.concatenate([earlier.rows, later.rows]))
    weight, crops = earlier.weight + later.weight, [*later.crops, *earlier.crops][:MAX_STORED_CROPS]
    if _hash_array(rows[:, TIME]) == cut.times_hash:  # unless a live camera has extended the tracklet
        earlier_crops, later_crops = iter(earlier.crops), iter(later.crops)
        original_crops = (next(later_crops if is_later else earlier_crops, None) for is_later in cut.is_later_crop)
        weight, crops = cut.weight, list(filter(None, original_crops))
    embedding = earlier.embedding
    if not np.array_equal(embedding, later.embedding):  # the parts were re-embedded separately, or one was extended
        embedding = np.average([embedding, later.embedding], 0, [len(earlier.rows), len(later.rows)])
    kept_part, new_part = sorted((earlier, later), key=lambda part: part.id)
    new_mask = masks.load_mask(database, new_part.id)
    if _hash_array(new_mask) != cut.later_mask_hash:  # an overlapping person has been erased since
        masks.extend_mask(database, kept_part.id, rows, new_mask)
    whole = replace(kept_part, rows=rows, embedding=embedding, weight=weight, crops=crops)
    editing.store_joined_tracklet(database, whole, new_part)


def _hash_array(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def _extract_best_crop(database: Database, rows: np.ndarray, recording: Recording) -> list[Crop]:
    """Decode a crop of the highest-quality box in `rows`. The list is empty if the indexed footage is unavailable."""
    best_row = rows[rows[:, QUALITY].argmax()]
    if recordings.has_indexed_content(database, recording):
        skipped_times = recordings.load_frame_times(database, recording.id)[: int(best_row[FRAME]) - 1]
        with suppress(MslgError), closing(recording.open().read_frames(indexed_frame_times=skipped_times)) as frames:
            for frame in frames:
                if frame.number >= best_row[FRAME]:
                    crop = shrink_for_storage(crop_image(frame.rgb(), best_row[BOX]))
                    return [Crop(best_row[TIME], encode_jpeg(crop))]
    return []
