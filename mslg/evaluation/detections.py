"""Evaluation of a detector against ground-truth boxes."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.evaluation.coverage import FrameSelection, select_scored_frames
from mslg.evaluation.ground_truth import Annotations, read_annotations, require_people
from mslg.geometry import compute_iou
from mslg.progress import track_progress
from mslg.runtime.detection.detector import Detector
from mslg.runtime.detection.formats import MIN_SCORE
from mslg.runtime.video.reader import open_recording

MIN_IOU = 0.5
MIN_VISIBILITY = 0.25


class GroundTruth(NamedTuple):
    """The ground-truth boxes (n, 4) of one image."""

    boxes: np.ndarray
    ignored: np.ndarray  # a detection of these is neither a true nor a false positive

    @classmethod
    def from_annotations(cls, annotations: Annotations, frame_size: tuple[int, int]) -> "GroundTruth":
        """Clip one frame's annotations to `frame_size` (height, width), and ignore distractors and occluded people.

        Tracking annotations continue through occlusions and beyond the frame's edge, where detection is impossible.
        """
        boxes = annotations.boxes.clip(0, 2 * frame_size[::-1])
        is_detectable = annotations.is_counted & (annotations.visibility >= MIN_VISIBILITY)
        return cls(boxes[is_detectable], boxes[~is_detectable & (annotations.is_person | annotations.is_distractor)])


def score_detector(
    video: Path, ground_truth_path: Path, detector: Detector, frame_selection: FrameSelection = "auto"
) -> dict[str, float]:
    """Return AP, the recall and precision of high-confidence detections, and the number of scored frames.

    The scores are percentages. `ground_truth_path` is a MOTChallenge annotation file. `frame_selection` is as for
    `select_scored_frames`.
    """
    annotations, recording = read_annotations(ground_truth_path), open_recording(video)
    require_people(ground_truth_path, annotations)
    detections_by_frame: dict[int, Detections] = {}
    with (
        closing(recording.read_frames()) as frames,
        track_progress("Detecting", recording.duration_s) as update_progress,
    ):
        for frame in frames:
            [detections_by_frame[frame.number]] = detector.detect([frame.rgb()], MIN_SCORE)
            update_progress(frame.time_s)
    if annotations.frames[-1] > frame.number + recording.fps or annotations.frames[0] > frame.number:
        raise MslgError(
            f"{ground_truth_path} has annotations up to frame {annotations.frames[-1]:g}, "
            f"but {video} ends at frame {frame.number}."
        )
    frame_numbers, detections = (
        np.array(list(detections_by_frame)),
        Detections.concatenate(list(detections_by_frame.values())),
    )
    detection_frames = frame_numbers.repeat([len(rows) for rows in detections_by_frame.values()])
    is_confident = detections.confidence >= detector.format.sure_score
    scored_frames = select_scored_frames(
        ground_truth_path,
        annotations,
        detection_frames[is_confident],
        detections.xyxy[is_confident],
        frame_numbers,
        frame_selection,
    )
    detections_by_image = [detections_by_frame[number] for number in scored_frames]
    ground_truths = [
        GroundTruth.from_annotations(annotations.select_frame(number), recording.size) for number in scored_frames
    ]
    matches = _match_all_detections(detections_by_image, ground_truths)
    person_count = _count_people(ground_truths)
    high_confidence_hits = matches[matches[:, 0] >= detector.format.sure_score, 1]
    return {
        "AP": round(_compute_envelope_area(matches, person_count), 1),
        "recall": round(100 * float(high_confidence_hits.sum()) / person_count, 1),
        "precision": round(100 * float(high_confidence_hits.sum()) / max(len(high_confidence_hits), 1), 1),
        "frames": len(detections_by_image),
    }


def compute_average_precision(detections_by_image: Sequence[Detections], ground_truths: Sequence[GroundTruth]) -> float:
    """Return PASCAL VOC AP in percent: the area under the envelope of the precision-recall curve.

    `detections_by_image` holds the detections for each item of `ground_truths`.
    """
    return _compute_envelope_area(
        _match_all_detections(detections_by_image, ground_truths), _count_people(ground_truths)
    )


def _count_people(ground_truths: Sequence[GroundTruth]) -> int:
    """Return the number of ground-truth boxes, or 1 if there are none, for use as a divisor."""
    return max(sum(len(ground_truth.boxes) for ground_truth in ground_truths), 1)


def _compute_envelope_area(matches: np.ndarray, person_count: int) -> float:
    hits = matches[np.argsort(-matches[:, 0], kind="stable"), 1]
    precision = np.cumsum(hits) / np.arange(1, len(hits) + 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return 100 * float(envelope @ hits) / person_count


def _match_all_detections(
    detections_by_image: Sequence[Detections], ground_truths: Sequence[GroundTruth]
) -> np.ndarray:
    return np.concatenate(
        [
            _match_detections(detections, ground_truth)
            for detections, ground_truth in zip(detections_by_image, ground_truths, strict=True)
        ]
    )


def _match_detections(detections: Detections, ground_truth: GroundTruth) -> np.ndarray:
    """Return rows of a score and 1 for a true positive or 0 for a false positive, matching greedily by score.

    Unmatched detections that overlap an ignored box are omitted.
    """
    detections = detections[np.argsort(-detections.confidence, kind="stable")]
    ious = compute_iou(detections.xyxy, ground_truth.boxes)
    is_ignored = compute_iou(detections.xyxy, ground_truth.ignored).max(1, initial=0) >= MIN_IOU
    rows = []
    for row, score in enumerate(detections.confidence):
        if ious[row].max(initial=0) >= MIN_IOU:
            ious[:, ious[row].argmax()] = 0
            rows.append((score, 1))
        elif not is_ignored[row]:
            rows.append((score, 0))
    return np.array(rows).reshape(-1, 2)
