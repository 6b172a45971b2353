"""The queries that load a search index, and the change log that keeps it current."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import batched

import numpy as np

from mslg.runtime.gallery.database import Database
from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.identity.search_index import IndexedRecording

_BATCH_SIZE = 200  # recordings


def get_last_change(database: Database) -> int:
    """Return the sequence number of the latest change to a recording or its tracklets, or 0 if there is none."""
    return database.fetch_value("SELECT ifnull(max(sequence), 0) FROM recording_changes")


def find_changed_recordings(database: Database, after_sequence: int) -> list[int]:
    """Return the ids of the recordings that were changed or deleted after the change `after_sequence`."""
    return database.fetch_column("SELECT recording FROM recording_changes WHERE sequence > ?", after_sequence)


def iterate_recording_batches(database: Database, recording_ids: Iterable[int]) -> Iterator[list[IndexedRecording]]:
    """Yield the calibrated recordings among `recording_ids` with their assigned tracklets, in batches.

    Each batch has its own transaction, since one for all would block writes by live cameras for seconds.
    """
    is_selected = "IN (SELECT value FROM json_each(?))"
    recording_query = f"SELECT id, start, camera_offset, threshold FROM recordings WHERE id {is_selected}"
    tracklet_query = (
        "SELECT recording, person, weight, start_s, end_s, embedding FROM tracklets "
        f"WHERE recording {is_selected} AND +person"
    )
    for ids in batched(recording_ids, _BATCH_SIZE):
        with database.transaction(write=False):
            recording_rows = database.execute(recording_query, json.dumps(ids))
            tracklet_rows = database.execute(tracklet_query, json.dumps(ids))
        tracklets = defaultdict(list)
        for row in tracklet_rows:
            tracklets[row[0]].append(row[1:])
        yield [
            IndexedRecording(id, start_s or 0, Calibration(np.frombuffer(offset, np.float32), threshold), tracklets[id])
            for id, start_s, offset, threshold in recording_rows
            if offset
        ]
