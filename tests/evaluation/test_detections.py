import numpy as np
import pytest

from mslg.detections import NO_DETECTIONS, Detections
from mslg.evaluation.detections import GroundTruth, compute_average_precision
from mslg.evaluation.ground_truth import read_annotations


def make_boxes(*lefts):
    return np.array([[left, 0, left + 10, 30] for left in lefts], float).reshape(-1, 4)


def test_average_precision_matches_worked_example():
    # In score order: a true positive, its duplicate, an ignored box and a true positive. A third person is missed.
    detections = [np.column_stack([make_boxes(0, 1, 90), [0.9, 0.8, 0.7]]), np.column_stack([make_boxes(40), [0.6]])]
    ground_truths = [GroundTruth(make_boxes(0), make_boxes(90)), GroundTruth(make_boxes(41, 70), make_boxes())]
    assert compute_average_precision(list(map(Detections.from_rows, detections)), ground_truths) == pytest.approx(
        100 * (1 + 2 / 3) / 3
    )


def test_average_precision_is_zero_without_detections():
    assert compute_average_precision([NO_DETECTIONS], [GroundTruth(make_boxes(0), make_boxes())]) == 0


@pytest.mark.parametrize(("sequence", "is_distractor"), [("MOT20-01", True), ("MOT17-02", False)])
def test_vehicles_are_distractors_only_in_mot20(tmp_path, sequence, is_distractor):
    (tmp_path / sequence / "gt").mkdir(parents=True)
    (tmp_path / sequence / "gt/gt.txt").write_text("1,1,10,10,20,40,0,6,1")
    assert read_annotations(tmp_path / sequence / "gt/gt.txt").is_distractor.tolist() == [is_distractor]
