"""Tracking metrics for `reid` results: IDF1 and HOTA from TrackEval, and the fraction of people who share an id."""

import contextlib
import io
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from mslg.assignment import solve_assignment
from mslg.errors import MslgError
from mslg.evaluation.coverage import FrameSelection, select_scored_frames
from mslg.evaluation.ground_truth import (
    Annotations,
    get_sequence_name,
    is_sequence_truth,
    list_truth_files,
    read_annotations,
    read_predictions,
    require_people,
)
from mslg.geometry import compute_iou

log = logging.getLogger(__name__)
IdScope = Literal["auto", "shared", "separate"]


def score_tracks(
    results: Path, ground_truth_paths: Sequence[Path], ids: IdScope = "auto", frame_selection: FrameSelection = "auto"
) -> dict[str, float]:
    """Return IDF1, HOTA and `mixed` in percent, and the numbers of predicted ids and ground-truth people.

    Args:
        results: A directory of MOTChallenge files or, for a single video, one file.
        ground_truth_paths: Ground-truth files, or directories of MOTChallenge sequences.
        ids: With `shared`, an id is the same person in every video. With `separate`, each video has its own ids, which
            gives TrackEval's combined scores. `auto` is `separate` only for MOTChallenge's layout, NAME/gt/gt.txt.
        frame_selection: As for `select_scored_frames`.
    """
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            from trackeval.metrics import HOTA, Identity
    except ImportError as error:
        raise MslgError(f'{error}. Run: pip install ".[tracks]" && pip install --no-deps trackeval') from error
    truth_files = [file for path in ground_truth_paths for file in list_truth_files(path)]
    has_separate_ids = _has_separate_ids(truth_files, ids)
    frames, true_id_count, predicted_id_count = [], 0, 0
    for truth_file in truth_files:
        truth, predictions = _load_sequence(truth_file, results, len(truth_files))
        if has_separate_ids:
            truth, true_id_count = _renumber_ids(truth, true_id_count)
            predictions, predicted_id_count = _renumber_ids(predictions, predicted_id_count)
        frame_numbers = np.union1d(truth.frames, predictions.frames)
        scored_frames = select_scored_frames(
            truth_file, truth, predictions.frames, predictions.boxes, frame_numbers, frame_selection
        )
        frames += _match_frames(truth, predictions, scored_frames)
    data: dict[str, object] = {"num_timesteps": len(frames), "similarity_scores": [frame[2] for frame in frames]}
    id_counts = {}
    for column, side in enumerate(("gt", "tracker")):
        all_ids = np.concatenate([[], *(frame[column] for frame in frames)])
        unique_ids = np.unique(all_ids)
        id_counts[side] = len(unique_ids)
        data[f"{side}_ids"] = [unique_ids.searchsorted(frame[column]) for frame in frames]
        data |= {f"num_{side}_ids": len(unique_ids), f"num_{side}_dets": len(all_ids)}
    idf1, hota = (
        Identity({"PRINT_CONFIG": False}).eval_sequence(data)["IDF1"],
        HOTA().eval_sequence(data)["HOTA"].mean(),
    )
    scores = {"IDF1": round(100 * float(idf1), 1), "HOTA": round(100 * float(hota), 1)}
    return scores | {
        "mixed": round(100 * _compute_mixed_fraction(frames), 1),
        "ids": id_counts["tracker"],
        "people": id_counts["gt"],
    }


def _compute_mixed_fraction(frames: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> float:
    """Return the fraction of matched people whose most frequent predicted id is also another person's."""
    match_counts: Counter[tuple[int, int]] = Counter()
    for true_ids, predicted_ids, ious in frames:
        rows, columns = solve_assignment(ious * (ious >= 0.5))
        match_counts.update(zip(true_ids[rows].tolist(), predicted_ids[columns].tolist(), strict=True))
    dominant_ids = dict(pair for pair, _ in reversed(match_counts.most_common()))
    people_per_id = Counter(dominant_ids.values())
    return sum(people_per_id[predicted_id] > 1 for predicted_id in dominant_ids.values()) / max(len(dominant_ids), 1)


def _has_separate_ids(truth_files: Sequence[Path], ids: IdScope) -> bool:
    if ids != "auto" or len(truth_files) == 1:
        return ids == "separate"
    if all(map(is_sequence_truth, truth_files)):
        log.info("Each sequence has its own ids, as in TrackEval. For cameras that share ids, give --ids shared.")
        return True
    log.info("An id is the same person in every file. For unrelated sequences, give --ids separate.")
    return False


def _renumber_ids(annotations: Annotations, first_id: int) -> tuple[Annotations, int]:
    """Return `annotations` with consecutive ids from `first_id`, and the next unused id."""
    unique_ids, indices = np.unique(annotations.ids, return_inverse=True)
    return annotations._replace(ids=first_id + indices), first_id + len(unique_ids)


def _load_sequence(truth_file: Path, results: Path, video_count: int) -> tuple[Annotations, Annotations]:
    """Return the ground truth of sequence NAME, and its predictions from `results` or `results`/NAME.txt."""
    truth = read_annotations(truth_file)
    require_people(truth_file, truth)
    path = results if results.is_file() and video_count == 1 else results / f"{get_sequence_name(truth_file)}.txt"
    if not path.is_file():
        raise MslgError(
            f"{path}: no such file, so {truth_file} has no results. Name the truth after its video, or give that "
            "video's results file in place of the directory."
        )
    predictions = read_predictions(path)
    for file, annotations in ((truth_file, truth), (path, predictions)):
        keys = np.column_stack([annotations.frames, annotations.ids])[annotations.is_counted]
        if len(np.unique(keys, axis=0)) < len(keys):
            raise MslgError(f"{file}: an id occurs twice in one frame. Give tracks, not detections.")
    return truth, predictions


def _match_frames(
    ground_truth: Annotations, predictions: Annotations, frame_numbers: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Return the ground-truth ids, predicted ids and their IoU matrix for each of `frame_numbers`.

    Predictions that match a distractor are omitted.
    """
    frames = []
    for frame_number in frame_numbers:
        frame_truth, frame_predictions = ground_truth.select_frame(frame_number), predictions.select_frame(frame_number)
        ious = compute_iou(frame_truth.boxes, frame_predictions.boxes)
        pairs = solve_assignment(ious * (ious >= 0.5))
        is_kept = np.ones(ious.shape[1], bool)
        is_kept[pairs[1]] = ~frame_truth.is_distractor[pairs[0]]
        frames.append(
            (
                frame_truth.ids[frame_truth.is_counted],
                frame_predictions.ids[is_kept],
                ious[frame_truth.is_counted][:, is_kept],
            )
        )
    return frames
