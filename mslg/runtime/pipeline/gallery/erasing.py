"""Erasure in small transactions, so that the rollback journal fits on a nearly full disk.

Repeating an interrupted erasure completes it.
"""

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise

from mslg.runtime.gallery import erasures, event_erasure, history, tracklets
from mslg.runtime.gallery.database import Database, GalleryUnavailableError
from mslg.runtime.gallery.identities import collect_person_ids
from mslg.runtime.pipeline.resolution.stored import recalibrate_recordings
from mslg.runtime.results.redaction import redact_stored_crops

log = logging.getLogger(__name__)
_BATCH_SIZE = 32  # tracklets: about 1.5 MB of journal
_EVENT_BATCH_SIZE = 200


def forget_person(database: Database, identity: int) -> None:
    """Erase a person and their tracklets, and mark a vacuum as pending."""
    # Tracklets that are held as false positives may show this person, so all of them are discarded.
    _run_in_batches(
        database,
        [tracklet.id for tracklet in tracklets.load_held(database)],
        lambda ids: tracklets.discard_tracklets(database, tracklets.load_tracklets_by_id(database, ids)),
    )
    while True:  # a live camera may add tracklets between two transactions
        _erase_tracklets(database, erasures.find_person_tracklets(database, identity))
        with database.transaction():
            if not erasures.find_person_tracklets(database, identity):
                erasures.delete_person(database, identity)
                return


def forget_expired(database: Database, cutoff_s: float, include_legacy: bool) -> int:
    """Erase the events, history entries and tracklets that are older than the Unix time `cutoff_s`.

    `include_legacy` is as for `erasures.find_expired`. Returns the number of people who were deleted because they had
    no tracklets left.
    """
    while event_erasure.delete_logged_before(database, cutoff_s, _EVENT_BATCH_SIZE):
        pass
    with database.transaction():
        history.erase_made_before(database, cutoff_s)
    if not include_legacy and (legacy_count := erasures.count_legacy_expired(database, cutoff_s)):
        log.warning(
            f"{database.name}: {legacy_count:,} people have footage past the retention period that an earlier release "
            "indexed. It still ages from when it was indexed. To erase it now, run "
            "`mslg gallery forget --older-than DAYS --by-footage-time`."
        )
    if not (expired_ids := erasures.find_expired(database, cutoff_s, include_legacy)):
        return 0
    deleted_count = _erase_tracklets(database, expired_ids, is_retention=True)
    orphan_ids = erasures.find_people_without_tracklets(database)
    _run_in_batches(database, orphan_ids, lambda people: erasures.delete_people_without_tracklets(database, people))
    return deleted_count + len(orphan_ids)


def remove_recording(database: Database, recording_id: int) -> None:
    """Delete a recording with its tracklets, and the people who appear in no other recording and are not enrolled."""

    def remove_batch(ids: Sequence[int]) -> None:
        batch = tracklets.load_tracklets_by_id(database, ids)
        erasures.remove_tracklets(database, batch)
        erasures.delete_people_without_tracklets(database, collect_person_ids(batch))

    while True:
        _run_in_batches(database, erasures.find_recording_tracklets(database, recording_id), remove_batch)
        with database.transaction():
            if not tracklets.count_tracklets(database, recording_id):
                erasures.delete_recording(database, recording_id)
                return


def _erase_tracklets(database: Database, ids: Sequence[int], is_retention: bool = False) -> int:
    """Erase the tracklets `ids`, which are grouped by recording, and recalibrate each recording after its last batch.

    With `is_retention`, people left without tracklets are deleted, and their number is returned. Without it, the
    tracklets are blurred in other people's crops. Retention skips that, since those crops are about to expire too.
    """
    next_id, pending_ids = dict(pairwise(ids)), set(ids)
    deleted_counts: dict[int, int] = {}  # by each batch's first id, since a batch may be retried

    def erase_batch(batch_ids: Sequence[int]) -> None:
        batch = tracklets.load_tracklets_by_id(database, batch_ids)
        erasures.erase_tracklets(database, batch, pending_ids)
        if is_retention:
            people = collect_person_ids(batch)
            deleted_counts[batch_ids[0]] = erasures.delete_people_without_tracklets(database, people)
        else:
            redact_stored_crops(database, batch)
        next_tracklets = tracklets.load_tracklets_by_id(database, [next_id.get(batch_ids[-1], 0)])
        finished_recording_ids = {tracklet.recording for tracklet in batch} - {
            tracklet.recording for tracklet in next_tracklets
        }
        recalibrate_recordings(database, finished_recording_ids)

    _run_in_batches(database, ids, erase_batch)
    return sum(deleted_counts.values())


def _run_in_batches(database: Database, ids: Sequence[int], process_batch: Callable[[Sequence[int]], object]) -> None:
    """Process each batch in its own transaction. The batch size halves when the disk is full."""
    offset, batch_size = 0, _BATCH_SIZE
    while batch := ids[offset : offset + batch_size]:
        try:
            with database.transaction():
                process_batch(batch)
            offset += len(batch)
            if batch_size < _BATCH_SIZE:
                database.checkpoint()
        except GalleryUnavailableError as error:
            if len(batch) > 1 and error.is_out_of_space:
                batch_size = len(batch) // 2
                database.checkpoint()  # a write-ahead log grows across transactions, unlike a rollback journal
            elif offset:
                raise GalleryUnavailableError(
                    f"{database.name}: {error.__cause__}. The erasure is incomplete. Check the disk, and repeat it."
                ) from error
            else:
                raise
