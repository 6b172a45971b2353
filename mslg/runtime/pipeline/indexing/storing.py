"""Storing the indexing result of a file in the gallery, in one transaction."""

import json
import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mslg.errors import MslgError
from mslg.filesystem import make_absolute
from mslg.runtime.gallery import editing, erasures, events, identities, masks, recordings, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.queries.people import get_name
from mslg.runtime.gallery.recordings import Recording
from mslg.runtime.gallery.weights import require_weights
from mslg.runtime.identity.revision import select_rows
from mslg.runtime.pipeline.indexing import suspected_copies, versions, viewport_changes
from mslg.runtime.pipeline.planning.plan import SITE_CAMERA, Step
from mslg.runtime.pipeline.resolution.stored import recalibrate_recordings
from mslg.runtime.tracking.indexing_result import IndexingResult
from mslg.runtime.tracking.occlusion import END, START
from mslg.runtime.tracking.tracklet import SAMPLE_PERIOD_S, TIME, Tracklet

log = logging.getLogger(__name__)


class StoreRefusedError(MslgError):
    """The result of one file was rejected. The run's other files can still be stored."""


def store_recording(database: Database, step: Step, indexing_result: IndexingResult, weights_hash: str) -> int:
    """Store a new, resumed or reindexed recording, and return its id.

    Args:
        database: The gallery.
        step: The planned step, which must have a job.
        indexing_result: The result of that job.
        weights_hash: The hash of the embedder's weights, which must equal the gallery's.
    """
    assert step.job
    with database.transaction():
        require_weights(database, weights_hash)
        if step.recording_id is None and (duplicate_id := _find_duplicate(database, step)):
            return duplicate_id  # another process stored it first
        existing = recordings.load_recordings(database, [step.recording_id or 0]).get(step.recording_id or 0)
        if not existing:
            recording_id = _store_unrecognized(database, step, indexing_result)
        elif len(step.job.indexed_frame_times):
            recording_id = existing.id
            if existing.frames == len(step.job.indexed_frame_times):  # else another process appended first
                _append_tracklets(database, step, existing, indexing_result, indexing_result.tracklets)
        else:
            recording_id = existing.id
            # A partial result, from an interrupted run or a truncated file, must not replace the full recording.
            if indexing_result.complete and len(indexing_result.frame_times) < existing.frames:
                _relink_recording(database, step, existing, indexing_result)
            elif indexing_result.complete:
                _replace_tracklets(database, step, existing, indexing_result)
        masks.mask_regions(database, recording_id, indexing_result.ignored)
    return recording_id


def _store_unrecognized(database: Database, step: Step, indexing_result: IndexingResult) -> int:
    """Store a file whose signature matches no recording, as a version of one or as a new one. Return the id."""
    path, original = make_absolute(step.source.path), None
    siblings = viewport_changes.find_siblings(database, step)
    if step.signature.head:
        predecessors = recordings.find_predecessors(
            database,
            path,
            signature=step.signature,
            named=step.name_timestamp,
            camera=step.camera,
            start=step.start.time,
            duration_s=step.duration_s,
        )
        siblings += [predecessor.recording for predecessor in predecessors if predecessor.has_same_origin]
        original = next(
            (
                predecessor.recording
                for predecessor in predecessors
                if _is_same_view(predecessor.recording, step)
                and versions.is_same_footage(database, predecessor, indexing_result)
            ),
            None,
        )
    if original and (original.path == path or not original.is_on_disk):
        _relink_recording(database, step, original, indexing_result)
        return original.id
    recording_id = recordings.add_recording(database, indexing_result.size)
    recordings.set_indexing_result(database, recording_id, indexing_result, [])
    _write_file_record(database, recording_id, step)
    reference_tracklets, regions = viewport_changes.inherit_erasures(
        database, recording_id, step, indexing_result, siblings
    )
    if original and (inherited_erasures := erasures.load_erasures(database, original.id)):
        erasures.add_erasures(database, recording_id, inherited_erasures)
        reference_tracklets += [
            versions.project_tracklet(tracklet, original, indexing_result)
            for tracklet in tracklets.load_tracklets(database, original.id)
        ]
    _add_tracklets(database, step, recording_id, indexing_result, indexing_result.tracklets, reference_tracklets)
    masks.mask_regions(database, recording_id, regions)
    return recording_id


def _is_same_view(recording: Recording, step: Step) -> bool:
    """Return whether `recording` may show what the camera of `step` shows, and is not another camera of a mosaic."""
    return recording.viewport == step.viewport or (recording.camera == step.camera and not step.source.other_cameras)


def _relink_recording(database: Database, step: Step, original: Recording, indexing_result: IndexingResult) -> None:
    """Point `original` at a truncated or re-encoded file. Its stored tracklets and their ids are kept."""
    log.info(f"{step.source.path} is another version of recording {original.id}, whose sightings are kept.")
    stored = [
        versions.project_tracklet(tracklet, original, indexing_result)
        for tracklet in tracklets.load_tracklets(database, original.id)
    ]
    for tracklet in stored:
        tracklets.replace_rows(database, tracklet)
        regions = viewport_changes.transform_regions(masks.load_mask(database, tracklet.id), original, indexing_result)
        masks.save_mask(database, tracklet.id, regions)
    recordings.set_size(database, original.id, indexing_result.size)
    # Stored tracklets already cover the original duration; adding more there would only re-resolve their ids.
    indexed_until_s = original.duration_s if stored else 0
    new_tracklets = [
        select_rows(tracklet, is_later)
        for tracklet in indexing_result.tracklets
        if (is_later := tracklet.rows[:, TIME] >= indexed_until_s).any()
    ]
    previous_options = json.loads(original.options or "{}")
    if not step.source.user_metadata.camera and SITE_CAMERA not in step.options:
        step = replace(step, camera=original.camera)
    if not step.source.user_metadata.start and original.start:
        step = replace(step, start=step.start._replace(time=original.start))
    options = step.viewport.replace_options(previous_options | viewport_changes.merge_options(database, original, step))
    _append_tracklets(database, replace(step, options=options), original, indexing_result, new_tracklets)


def _append_tracklets(
    database: Database,
    step: Step,
    existing: Recording,
    indexing_result: IndexingResult,
    new_tracklets: Sequence[Tracklet],
) -> None:
    """Add tracklets to a recording. If its file has been truncated, the recording keeps its duration."""
    existing_times = recordings.load_frame_times(database, existing.id)
    missing_times = existing_times[existing_times > indexing_result.frame_times[-1] + SAMPLE_PERIOD_S / 100]
    indexing_result = replace(indexing_result, frame_times=np.concatenate([indexing_result.frame_times, missing_times]))
    resumed_at_s = [
        *existing.resumed_at_s,
        min([existing.duration_s, *(tracklet.start_s for tracklet in new_tracklets)]),
    ]
    recordings.set_indexing_result(database, existing.id, indexing_result, resumed_at_s)
    _write_file_record(database, existing.id, step)
    _add_tracklets(database, step, existing.id, indexing_result, new_tracklets)


def _replace_tracklets(database: Database, step: Step, existing: Recording, indexing_result: IndexingResult) -> None:
    """Replace a reindexed recording's tracklets, preserving ids, events, erasures, masks and `added_at`."""
    recording_id = existing.id
    old_times = recordings.load_frame_times(database, recording_id)
    new_times = indexing_result.frame_times[: len(old_times)]
    erasures.retime_erasures(database, recording_id, old_times, new_times)
    recordings.set_indexing_result(database, recording_id, indexing_result, [])
    recordings.set_size(database, recording_id, indexing_result.size)
    step = replace(step, options=viewport_changes.merge_options(database, existing, step))
    _write_file_record(database, recording_id, step)
    old_tracklets, added_at = (
        tracklets.load_tracklets(database, recording_id),
        tracklets.get_first_added_at(database, recording_id),
    )
    old_masks = viewport_changes.transform_regions(masks.load_masks(database, old_tracklets), existing, indexing_result)
    old_masks[:, [START, END]] = np.interp(old_masks[:, [START, END]], old_times, new_times)
    person_ids = {tracklet.person for tracklet in old_tracklets if tracklet.person}
    siblings = viewport_changes.find_siblings(database, step)
    has_new_viewport = existing.viewport != step.viewport
    reference_tracklets, regions = viewport_changes.inherit_erasures(
        database, recording_id, step, indexing_result, siblings if has_new_viewport else []
    )
    reference_tracklets += [
        viewport_changes.transform_tracklet(tracklet, existing, indexing_result) for tracklet in old_tracklets
    ]
    tracklets.delete_tracklets(database, old_tracklets)
    new_tracklets = _add_tracklets(
        database, step, recording_id, indexing_result, indexing_result.tracklets, reference_tracklets
    )
    sibling_person_ids = {
        tracklet.person for sibling in siblings for tracklet in tracklets.load_tracklets(database, sibling.id)
    }
    if not any(tracklet.person for tracklet in new_tracklets) and any(
        get_name(database, person) for person in person_ids - sibling_person_ids
    ):
        raise StoreRefusedError(
            f"{step.source.path}: these options find none of the people stored for this file, and some have names. "
            "Nothing was changed. Check the options, or first delete the recording with `mslg gallery remove`."
        )
    masks.mask_regions(database, recording_id, np.concatenate([old_masks, regions]))
    if added_at:
        tracklets.set_added_at(database, recording_id, added_at)  # reindexing must not restart retention
    events.reattach_events(database, recording_id, None)
    editing.retire_people_without_tracklets(database, person_ids)
    recalibrate_recordings(database, [recording_id])


def _add_tracklets(
    database: Database,
    step: Step,
    recording_id: int,
    indexing_result: IndexingResult,
    new_tracklets: Sequence[Tracklet],
    reference_tracklets: Sequence[Tracklet] = (),
) -> list[Tracklet]:
    """Store and return the `new_tracklets` that no erasure covers. Only masks are stored for the others.

    `reference_tracklets` is passed to `versions.apply_erasures`.
    """
    new_tracklets = [replace(tracklet, recording=recording_id) for tracklet in new_tracklets]
    recording = recordings.load_recordings(database, [recording_id])[recording_id]
    removed_ids = erasures.find_removed(database, step.signature.head, step.name_timestamp)
    removed_ids += suspected_copies.find_suspected_originals(database, recording, indexing_result)
    kept_tracklets = versions.apply_erasures(
        database,
        recording,
        indexing_result,
        new_tracklets,
        reference_tracklets=reference_tracklets,
        removed_ids=removed_ids,
    )
    tracklets.save_tracklets(database, kept_tracklets)
    # A trimmed tracklet is a copy with the same embedding object, and does not count as withheld.
    withheld = (
        [
            tracklet
            for tracklet in new_tracklets
            if not any(tracklet.embedding is other.embedding for other in kept_tracklets)
        ]
        if kept_tracklets != new_tracklets
        else []
    )
    if withheld:
        log.info(f"{step.source.path}: {len(withheld):,} tracklet(s) are not stored, as they may show erased people.")
        masks.mask_tracklets(database, withheld)
    if person_ids := {tracklet.person for tracklet in kept_tracklets if tracklet.person}:
        identities.invalidate_appearances(database, person_ids)
        recalibrate_recordings(database, [recording_id])
    return kept_tracklets


def update_file_record(database: Database, step: Step) -> int | None:
    """Update the path, file state, camera and start of a file that needs no indexing. Return its recording id.

    Nothing is written if the gallery is read-only, or if the file is a copy and the indexed file is still intact.
    """
    recording_id = step.recording_id or _find_duplicate(database, step)
    stored = recordings.load_recordings(database, [recording_id or 0]).get(recording_id or 0)
    if not stored or not database.writable:
        return recording_id
    is_copy = stored.path != make_absolute(step.source.path) and recordings.has_indexed_content(database, stored)
    if not is_copy:
        with database.transaction():
            _write_file_record(database, stored.id, step)
    return recording_id


def _find_duplicate(database: Database, step: Step) -> int | None:
    """Return the id of a recording with the same signature and viewport, and no other timestamp in its name."""
    if not step.signature.head:
        return None
    similar_signatures = recordings.find_similar_signatures(database, step.signature.head, step.name_timestamp)
    ids = [recording_id for recording_id, signature in similar_signatures.items() if signature == step.signature]
    candidates = recordings.load_recordings(database, ids).values()
    return next((recording.id for recording in candidates if recording.viewport == step.viewport), None)


def _write_file_record(database: Database, recording_id: int, step: Step) -> None:
    recordings.set_camera_and_start(database, recording_id, step.camera, step.source.name, step.start.time)
    record_fields = {"file_state": step.file_state, "options": json.dumps(step.options), "named": step.name_timestamp}
    recordings.set_file_record(database, recording_id, make_absolute(step.source.path), step.signature, **record_fields)
