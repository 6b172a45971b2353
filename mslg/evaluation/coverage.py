"""Inference of the frames that ground truth covers. A MOTChallenge file has no row for an empty or a skipped frame."""

import logging
from pathlib import Path
from typing import Literal

import numpy as np

from mslg.evaluation.ground_truth import Annotations
from mslg.geometry import compute_iou

log = logging.getLogger(__name__)
FrameSelection = Literal["auto", "all", "annotated"]
_CONTINUATION_FRAMES, _CONTINUATION_IOU = 10, 0.5
_MAX_UNANNOTATED_FRACTION = 0.2  # of the predicted boxes; above it, the ground truth is probably incomplete


def select_scored_frames(
    path: Path,
    truth: Annotations,
    predicted_frames: np.ndarray,
    predicted_boxes: np.ndarray,
    frame_numbers: np.ndarray,
    selection: FrameSelection,
) -> np.ndarray:
    """Return those of `frame_numbers` that are scored, and log any that are not.

    Args:
        path: The ground-truth file, for messages.
        truth: Its annotations, which are not empty.
        predicted_frames: The frame number of each predicted box.
        predicted_boxes: The predicted boxes (n, 4).
        frame_numbers: The candidates, in increasing order.
        selection: `all` treats a frame without annotations as empty, as TrackEval does. `annotated` omits it. `auto`
            is `annotated` for truth on every n-th frame. Otherwise it is `all`, but omits what precedes or follows
            the truth if the people at that boundary remain in view beyond it.
    """
    annotated = np.unique(truth.frames)
    is_annotated = np.isin(frame_numbers, annotated)
    is_sparse = len(annotated) > 2 and np.median(np.diff(annotated)) > 1
    is_scored = np.ones(len(frame_numbers), bool)
    if selection == "annotated" or (selection == "auto" and is_sparse):
        is_scored = is_annotated
    elif selection == "auto":
        for boundary, direction in ((annotated[0], -1), (annotated[-1], 1)):
            at_boundary = truth.select_frame(boundary)
            distances = direction * (predicted_frames - boundary)
            if _is_continued(at_boundary.boxes[at_boundary.is_counted], distances, predicted_boxes):
                is_scored &= direction * (frame_numbers - boundary) <= 0
    scored = frame_numbers[is_scored]
    if not is_scored.all():
        extent = f"its {len(annotated):,} annotated frames, from" if is_sparse else "frames"
        log.warning(
            f"{path} covers only part of the video. Only {extent} {scored[0]:g} to {scored[-1]:g} are scored. "
            "With --frames all, the other frames count as empty."
        )
    unannotated_count = np.isin(predicted_frames, frame_numbers[is_scored & ~is_annotated]).sum()
    if selection == "auto" and unannotated_count > _MAX_UNANNOTATED_FRACTION * len(predicted_frames):
        log.warning(
            f"{path}: {unannotated_count:,} of {len(predicted_frames):,} predicted boxes are in frames without "
            "annotations, and count as false positives. If those frames were not annotated, give --frames annotated."
        )
    return scored


def _is_continued(boxes: np.ndarray, distances: np.ndarray, predicted_boxes: np.ndarray) -> bool:
    """Return whether at least half of `boxes` continue, by overlap, through the next frames that have predictions.

    `distances` is each predicted box's number of frames beyond the boundary. People who really leave do not continue.
    """
    next_distances = np.unique(distances[distances > 0])[:_CONTINUATION_FRAMES]
    if len(next_distances) < _CONTINUATION_FRAMES or next_distances[0] > _CONTINUATION_FRAMES or not len(boxes):
        return False
    followed = boxes
    for distance in next_distances:
        candidates = predicted_boxes[distances == distance]
        ious = compute_iou(followed, candidates)
        followed = candidates[ious.argmax(1)[ious.max(1) >= _CONTINUATION_IOU]]
    return 2 * len(followed) >= len(boxes)
