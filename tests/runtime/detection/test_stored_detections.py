import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mslg
from mslg import MslgError
from mslg.detections import Detections
from mslg.runtime.detection.scores import ScoreScale
from mslg.runtime.detection.stored_detections import StoredDetections
from mslg.runtime.pipeline.sample import SAMPLE_DETECTIONS

MOT_TEXT = "1,-1,11,21,30,40,0.5,-1,-1,-1\n3,-1,2,3,3,4,0.25,-1,-1,-1\n"
EXPECTED_DETECTIONS = [[[10, 20, 40, 60, 0.5]], [], [[1, 2, 4, 6, 0.25]]]
FRAME_SIZE = (100, 200)


def load_detections(tmp_path, text):
    (tmp_path / "det.txt").write_bytes(text.encode())
    return StoredDetections(tmp_path / "det.txt", FRAME_SIZE)


@pytest.mark.parametrize(
    "text",
    [
        MOT_TEXT,
        MOT_TEXT.replace(",", ";"),
        MOT_TEXT.replace(",", "\t"),
        MOT_TEXT.replace(",", " "),
        MOT_TEXT.replace(",", "   "),
        MOT_TEXT.replace(",", ";").replace(".", ","),
        "sep=;\n" + MOT_TEXT.replace(",", ";"),
        "\ufeff" + MOT_TEXT.replace("\n", "\r\n"),
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n" + MOT_TEXT,
        "# a note\n" + MOT_TEXT.replace(",", ", ").replace("\n", ",\n\n,,,\n"),
        "".join(reversed(MOT_TEXT.splitlines(keepends=True))),
        "0" + MOT_TEXT[1:].replace("\n3", "\n2"),
        "frame,id,x1,y1,x2,y2,score\n1,-1,10,20,40,60,0.5\n3,-1,1,2,4,6,0.25",
        "Frame;CX;CY;W;H;Conf\n1;25;40;30;40;0,5\n3;2,5;4;3;4;0,25",
        "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,frame_index\n"
        "10,20,40,60,0,0.5,,0\n5,5,50,30,2,0.9,,1\n1,2,4,6,0,0.25,,2",
    ],
)
def test_box_file_variants_parse_to_same_detections(tmp_path, text):
    stored = load_detections(tmp_path, text)
    assert [stored.get_raw_detections(frame).to_rows().tolist() for frame in (1, 2, 3)] == EXPECTED_DETECTIONS


def test_yolo_label_directory_is_parsed_for_one_video_only(tmp_path):
    (tmp_path / "door_1.txt").write_text("0 0.125 0.4 0.15 0.4 0.5\n2 0.5 0.5 0.3 0.2 0.9\n")
    (tmp_path / "door_3.txt").write_text("0 0.0125 0.04 0.015 0.04 0.25 17\n")
    stored = StoredDetections(tmp_path, FRAME_SIZE)
    assert [stored.get_raw_detections(frame).to_rows().tolist() for frame in (1, 2, 3)] == EXPECTED_DETECTIONS
    (tmp_path / "hall_1.txt").touch()
    with pytest.raises(MslgError, match="one video's"):
        StoredDetections(tmp_path, FRAME_SIZE)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (MOT_TEXT.replace("0.25", "nan"), "line 2"),
        (MOT_TEXT + "4,-1,5", "line 3"),
        ("frame,x1,y1,x2\n1,2,3,4", "no column for the box's height"),
        ("frame,x1,y1,x2,y2\n1,2,3,4,?", "line 2: y2"),
        ("frame,x1,y1,x2,y2,label\n1,2,3,40,50,car", "class person"),
        ("0.04" + MOT_TEXT[1:], "must be the frame number"),
        ("1,-1,0.1,0.2,0.1,0.3,0.9", "fractions"),
        ("1,-1,1,2,3,4,1\n" * 1001, "limit"),
        ("1,-1,10,20,40,60,1\n2,-1,110,25,140,65,1", "right and bottom"),
        ("1,-1,500,300,40,90,1", "outside the 200x100 frame"),
    ],
)
def test_invalid_box_file_error_reports_cause(tmp_path, text, cause):
    with pytest.raises(MslgError, match=cause):
        load_detections(tmp_path, text)


def test_large_box_sizes_are_not_misread_as_corners(tmp_path):
    stored = load_detections(
        tmp_path, "".join(f"{frame},-1,{frame},2,{90 + frame % 3},95,1\n" for frame in range(1, 60))
    )
    assert stored.get_raw_detections(3).to_rows().tolist() == [[2, 1, 92, 96, 1]]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt_boxes", "cause"),
    [
        (lambda boxes: np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), "right and bottom"),
        (lambda boxes: np.hstack([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]]), "centres"),
        (lambda boxes: boxes / 2, "frames of about 384x288"),
        (lambda boxes: boxes * [-1, 1, 1, 1] + [700, 150, 0, 0], "this video's"),
    ],
)
def test_boxes_that_do_not_match_detected_people_are_rejected(tmp_path, corrupt_boxes, cause):
    rows = np.loadtxt(SAMPLE_DETECTIONS, delimiter=",")
    rows[:, 2:6] = corrupt_boxes(rows[:, 2:6])
    np.savetxt(tmp_path / "det.txt", rows, "%g", ",")
    with pytest.raises(MslgError, match=cause):
        mslg.reid(mslg.SAMPLE_VIDEO, detections=[tmp_path / "det.txt"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "rescale",
    [np.copy, lambda score: 100 * score, lambda score: np.log(score / (1 - score)), lambda score: 3.5 * score - 0.9],
)
def test_noise_detections_are_filtered_on_any_score_scale(monday, tmp_path, rescale):
    person_rows = np.loadtxt(monday[1], delimiter=",")
    person_rows[:, 6] = np.random.default_rng(0).uniform(0.7, 0.95, len(person_rows))
    noise_rows = [
        [frame, -1, left, 10, 44, 110, 0.02 + frame % 7 / 50] for frame in range(1, 121) for left in (100, 300)
    ]
    rows = np.vstack([person_rows, noise_rows])
    rows[:, 6] = rescale(rows[:, 6])
    np.savetxt(tmp_path / "det.txt", rows, "%g", ",")
    people = mslg.reid(monday[0], detections=[tmp_path / "det.txt"]).people
    assert [len(person.sightings) for person in people] == [2, 1]


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=1, max_size=20))
def test_normalized_scores_are_in_unit_range_and_preserve_order(scores):
    detections = Detections.from_rows(np.column_stack([np.ones((len(scores), 4)), sorted(scores)]))
    kept = ScoreScale.from_scores(np.array(scores), min(scores)).normalize_scores(detections)
    assert ((kept.confidence >= 0) & (kept.confidence <= 1)).all()
    assert (np.diff(kept.confidence) >= 0).all()
    assert kept.is_high_confidence.tolist() == sorted(kept.is_high_confidence.tolist())


@pytest.mark.slow
def test_results_preserve_one_based_pixel_coordinates(monday, tmp_path):
    mslg.reid(monday[0], tmp_path, detections=[monday[1]])
    first_row = np.loadtxt(tmp_path / "monday.txt", delimiter=",")[0]
    assert first_row[2:6].tolist() == [11, 61, 44, 110]
