"""Anonymous masks: the parts of a tracklet's boxes that are overlapped by a person who is not stored.

A mask contains nothing outside its tracklet's boxes, and is deleted with that tracklet.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from mslg.geometry import get_centres
from mslg.runtime.gallery.database import Database
from mslg.runtime.tracking.occlusion import END, REGION_COLUMNS, START, find_overlaps, sweep_tracklet
from mslg.runtime.tracking.tracklet import BOX, COLUMNS, SAMPLE_PERIOD_S, TIME, Tracklet

PREDICTION_S = 1.4
_VELOCITY_ROW_COUNT = 5


def load_mask(database: Database, tracklet_id: int | None) -> np.ndarray:
    """Return a tracklet's mask regions (n, REGION_COLUMNS). The array is empty if it has no mask."""
    blob = database.fetch_value("SELECT regions FROM masks WHERE tracklet = ?", tracklet_id)
    return np.frombuffer(blob or b"", "<f4").reshape(-1, REGION_COLUMNS).astype(float)


def load_masks(database: Database, tracklets: Iterable[Tracklet]) -> np.ndarray:
    """Return the concatenated mask regions (n, REGION_COLUMNS) of `tracklets`."""
    return np.concatenate(
        [np.empty((0, REGION_COLUMNS)), *(load_mask(database, tracklet.id) for tracklet in tracklets)]
    )


def save_mask(database: Database, tracklet_id: int | None, regions: np.ndarray) -> None:
    """Replace a tracklet's mask with `regions` (n, REGION_COLUMNS). Do nothing if `regions` is empty."""
    if len(regions):
        # np.unique also sorts, so the row order does not reveal which person each region came from.
        blob = np.unique(regions.astype("<f4"), axis=0).astype("<f4").tobytes()
        database.execute("INSERT OR REPLACE INTO masks VALUES (?, ?)", tracklet_id, blob)


def extend_mask(database: Database, tracklet_id: int | None, rows: np.ndarray, regions: np.ndarray) -> None:
    """Add the parts of `regions` that lie on the tracklet's `rows` to its mask."""
    if len(overlaps := find_overlaps(rows, regions)):
        save_mask(database, tracklet_id, np.concatenate([load_mask(database, tracklet_id), overlaps]))


def mask_regions(
    database: Database, recording_id: int | None, regions: np.ndarray, skipped_ids: Collection[int] = ()
) -> None:
    """Mask `regions` in each of the recording's stored tracklets that they overlap, except `skipped_ids`."""
    if not len(regions):
        return
    query = "SELECT id, boxes FROM tracklets WHERE recording = ? AND end_s >= ? AND start_s <= ?"
    for tracklet_id, blob in database.execute(query, recording_id, regions[:, START].min(), regions[:, END].max()):
        if tracklet_id not in skipped_ids:
            extend_mask(database, tracklet_id, np.frombuffer(blob).reshape(-1, COLUMNS), regions)


def mask_tracklets(
    database: Database, unstored_tracklets: Iterable[Tracklet], skipped_ids: Collection[int] = ()
) -> None:
    """Mask `unstored_tracklets` in the stored tracklets that they overlap, except `skipped_ids`.

    They are tracklets that have been deleted or will not be stored.
    """
    by_recording = defaultdict(list)
    for tracklet in unstored_tracklets:
        by_recording[tracklet.recording].append(tracklet)
    for recording_id, members in by_recording.items():
        mask_regions(database, recording_id, sweep_people(members), skipped_ids)


def sweep_people(tracklets: Sequence[Tracklet]) -> np.ndarray:
    """Return the regions (n, REGION_COLUMNS) that the people of one recording's `tracklets` may occupy.

    A person is often lost while they pass behind another. An assigned tracklet is therefore extrapolated by
    `PREDICTION_S` at both ends, except while its person has another tracklet.
    """
    spans_by_person = defaultdict(list)
    for tracklet in tracklets:
        spans_by_person[tracklet.person].append((tracklet.start_s, tracklet.end_s))
    regions = [np.empty((0, REGION_COLUMNS))]
    for tracklet in tracklets:
        rows = tracklet.rows
        if tracklet.person and len(rows) > 1:
            spans_s = np.array(spans_by_person[tracklet.person])
            rows = np.concatenate([_predict_rows(rows[::-1], spans_s)[::-1], rows, _predict_rows(rows, spans_s)])
        regions.append(sweep_tracklet(rows))
    return np.concatenate(regions)


def _predict_rows(rows: np.ndarray, tracked_spans_s: np.ndarray) -> np.ndarray:
    """Return rows that continue `rows` at their final velocity, backwards in time if `rows` are in reverse order.

    The prediction ends before it reaches one of the (n, 2) `tracked_spans_s`.
    """
    earlier_row, last_row = rows[-_VELOCITY_ROW_COUNT:][[0, -1]]
    elapsed_s = last_row[TIME] - earlier_row[TIME]
    velocity = (get_centres(last_row[BOX]) - get_centres(earlier_row[BOX])) / elapsed_s
    offsets_s = np.sign(elapsed_s) * SAMPLE_PERIOD_S * np.arange(1, round(PREDICTION_S / SAMPLE_PERIOD_S))
    predicted_rows = np.tile(last_row, (len(offsets_s), 1))
    predicted_rows[:, TIME] += offsets_s
    predicted_rows[:, BOX] += offsets_s[:, None] * np.tile(velocity, 2)
    times_s = predicted_rows[:, TIME, None]
    is_tracked = (np.abs(times_s - times_s.clip(*tracked_spans_s.T)) < SAMPLE_PERIOD_S / 2).any(1)
    return predicted_rows[np.cumsum(is_tracked) == 0]
