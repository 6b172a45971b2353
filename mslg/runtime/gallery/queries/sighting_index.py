"""An in-memory index of every sighting's person, camera and times, for views that span a week of footage."""

import json
import math
import threading
from collections.abc import Sequence
from itertools import batched

import numpy as np

from mslg.config import Site
from mslg.regions import Region
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.browsing import Filter, find_person_ids
from mslg.runtime.gallery.queries.embeddings import find_changed_recordings, get_last_change
from mslg.runtime.gallery.queries.ignored import RUN_ID_STEP, find_monitored_runs, make_sighting_id
from mslg.runtime.gallery.tracklets import load_rows
from mslg.runtime.identity.sighting_flags import LOW_CONFIDENCE_LOG_ODDS
from mslg.runtime.tracking.tracklet import MAX_ABSENCE_S, TIME

# One row describes a sighting, or one of its parts. Times are Unix times, or offsets into an undated recording.
SPAN_TYPE = np.dtype(
    [
        ("id", np.int64),  # as from `make_sighting_id`
        ("person", np.int64),
        ("recording", np.int64),  # in which it starts
        ("camera", np.int32),  # an index into `SightingIndex.cameras`
        ("source", np.int64),  # equal for recordings with equal `Recording.source`; negative if undated
        ("start_s", np.float64),
        ("end_s", np.float64),
        ("log_odds", np.float64),  # the highest of its tracklets; infinite unless all have low confidence
    ],
    align=True,
)
_RECORDING_BATCH_SIZE = 1000  # per statement, since a long read would block the live cameras' writes


class SightingIndex:
    """Lists the sightings that `load_people` would build, without building them. It is safe to share among threads.

    After a write by any connection, only the recordings that it changed are read again.
    """

    def __init__(self) -> None:
        self.cameras: list[str] = []  # append-only
        self._lock = threading.Lock()
        self._source_ids: dict[tuple[str, int, int], int] = {}
        self._ignored_regions: dict[str, list[Region]] = {}
        self._last_change: int | None = None
        self._low_log_odds: list[tuple[int, float]] = []
        self._parts = np.empty(0, SPAN_TYPE)
        self._sightings = np.empty(0, SPAN_TYPE)

    def find_sightings(self, database: Database, site: Site, criteria: Filter) -> np.ndarray:
        """Return the sightings that match `criteria`, clipped to its period, as rows of `SPAN_TYPE`.

        The one that ended last is first. Undated ones come last, with the latest recording first. The result
        must not be modified.
        """
        with self._lock:
            self._refresh(database, site)
            sightings = self._sightings
        is_selected = np.ones(len(sightings), bool)
        if criteria.cameras:
            indices = [index for index, camera in enumerate(self.cameras) if camera in criteria.cameras]
            is_selected &= np.isin(sightings["camera"], indices)
        if (person_ids := find_person_ids(database, criteria)) is not None:
            is_selected &= np.isin(sightings["person"], list(person_ids))
        if criteria.doubtful:
            is_selected &= np.isfinite(sightings["log_odds"])
        if not (period_s := criteria.get_recording_filter().period_s):
            return sightings if is_selected.all() else sightings.compress(is_selected)
        is_selected &= is_dated(sightings) & (sightings["end_s"] >= period_s[0]) & (sightings["start_s"] <= period_s[1])
        selected = sightings.compress(is_selected)
        for column in ("start_s", "end_s"):
            selected[column] = selected[column].clip(*period_s)
        return selected

    def _refresh(self, database: Database, site: Site) -> None:
        last_change = get_last_change(database)  # first, so that a concurrent change is not missed
        ignored_regions = {name: camera.ignore for name, camera in site.cameras.items() if camera.ignore}
        if self._last_change is None:
            changed_ids = database.fetch_column("SELECT id FROM recordings")
        else:
            changed_ids = find_changed_recordings(database, self._last_change)
            for camera in ignored_regions.keys() | self._ignored_regions.keys():
                if ignored_regions.get(camera) != self._ignored_regions.get(camera):
                    changed_ids += database.fetch_column("SELECT id FROM recordings WHERE camera = ?", camera)
        # A review changes `log_odds` without logging a change to the recording.
        low_log_odds = database.execute(
            "SELECT id, log_odds FROM tracklets WHERE log_odds > ? AND log_odds < ?", -math.inf, LOW_CONFIDENCE_LOG_ODDS
        )
        if changed_ids or low_log_odds != self._low_log_odds:
            unchanged_parts = self._parts.compress(~np.isin(self._parts["recording"], changed_ids))
            batches = batched(sorted(set(changed_ids)), _RECORDING_BATCH_SIZE)
            new_parts = [self._load_parts(database, ids, ignored_regions) for ids in batches]
            self._parts = _sort_parts(np.concatenate([unchanged_parts, *new_parts]))
            self._parts["log_odds"] = _look_up_log_odds(self._parts["id"] % RUN_ID_STEP, low_log_odds)
            self._sightings = _group_parts(self._parts)
        self._last_change, self._ignored_regions, self._low_log_odds = last_change, ignored_regions, low_log_odds

    def _load_parts(
        self, database: Database, recording_ids: Sequence[int], ignored_regions: dict[str, list[Region]]
    ) -> np.ndarray:
        query = (
            "SELECT t.id, person, recording, camera, start, height, width, start_s, end_s "
            "FROM recordings r CROSS JOIN tracklets t INDEXED BY tracklet_spans ON recording = r.id "
            "WHERE r.id IN (SELECT value FROM json_each(?)) AND person > 0"
        )
        parts = []
        for row in database.execute(query, json.dumps(recording_ids)):
            id, person, recording, camera, unix_start_s, height, width, start_s, end_s = row
            if camera not in self.cameras:
                self.cameras.append(camera)
            if unix_start_s is None:
                source, origin_s = -recording, 0
            else:
                source = self._source_ids.setdefault((camera, height, width), len(self._source_ids))
                origin_s = unix_start_s
            spans_s = [(start_s, end_s)]
            if regions := ignored_regions.get(camera):
                rows = load_rows(database, id)
                runs = find_monitored_runs(rows, regions, (height, width))
                spans_s = [(rows[run.start, TIME], rows[run.stop - 1, TIME]) for run in runs]
            for run_index, (start_s, end_s) in enumerate(spans_s):
                keys = make_sighting_id(id, run_index), person, recording, self.cameras.index(camera), source
                parts.append((*keys, origin_s + start_s, origin_s + end_s, math.inf))
        return np.array(parts, SPAN_TYPE)


def is_dated(spans: np.ndarray) -> np.ndarray:
    """Return an (n,) mask of the rows of `SPAN_TYPE` that are in dated recordings."""
    return spans["source"] >= 0


def list_people_by_activity(sightings: np.ndarray) -> np.ndarray:
    """Return the distinct person ids in `sightings`, in order of first occurrence."""
    person_ids, indices = np.ascontiguousarray(sightings["person"]), np.arange(len(sightings))
    first_indices = np.full(person_ids.max(initial=0) + 1, len(sightings))  # by id; several times faster than np.unique
    np.minimum.at(first_indices, person_ids, indices)
    return person_ids[first_indices[person_ids] == indices]


def _look_up_log_odds(tracklet_ids: np.ndarray, low_log_odds: list[tuple[int, float]]) -> np.ndarray:
    """Return the log odds of each of `tracklet_ids`, or infinity if it is not in `low_log_odds`."""
    ids, log_odds = np.array([*sorted(low_log_odds), (math.inf, math.inf)]).T
    indices = ids.searchsorted(tracklet_ids)
    return np.where(ids[indices] == tracklet_ids, log_odds[indices], math.inf)


def _sort_parts(parts: np.ndarray) -> np.ndarray:
    """Return `parts` by person, source and start. Input that is nearly sorted, as after a live write, is fast."""
    source_offsets = parts["source"] - parts["source"].min(initial=0)
    group_keys = parts["person"] * (source_offsets.max(initial=0) + 1) + source_offsets
    return parts.take(np.argsort(group_keys + 1j * parts["start_s"], kind="stable"))  # complex order is lexicographic


def _group_parts(parts: np.ndarray) -> np.ndarray:
    """Join sorted `parts` across gaps of up to `MAX_ABSENCE_S`, and return the sightings, newest first."""
    if not len(parts):
        return parts
    starts_group = np.r_[True, (np.diff(parts["person"]) != 0) | (np.diff(parts["source"]) != 0)]
    # The real part restarts the running maximum at each group.
    latest_ends_s = np.maximum.accumulate(np.cumsum(starts_group) + 1j * parts["end_s"]).imag
    follows_absence = np.r_[True, parts["start_s"][1:] - latest_ends_s[:-1] > MAX_ABSENCE_S]
    first_indices = np.flatnonzero(starts_group | follows_absence)
    sightings = parts.take(first_indices)
    for column in ("end_s", "log_odds"):
        sightings[column] = np.maximum.reduceat(parts[column], first_indices)
    recording_ranks = np.where(is_dated(sightings), -math.inf, sightings["source"])
    return sightings.take(np.lexsort((-sightings["end_s"], recording_ranks)))
