import json
from types import SimpleNamespace

import numpy as np
import pytest

from mslg import MslgError
from mslg.detections import Detections
from mslg.evaluation.detections import score_detector
from mslg.evaluation.evaluator import evaluate
from mslg.evaluation.ground_truth import read_annotations
from mslg.evaluation.tracks import score_tracks
from mslg.images import encode_jpeg
from tests.support.programs import run_mslg

ALL_FRAMES = range(1, 61)


def write_tracks(path, frames=ALL_FRAMES, first_id=1, class_id=1, extra_rows=""):
    """Write two people who walk side by side in `frames`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rows = [f"{frame},{first_id + i},{frame + 50 * i},9,20,60,1,{class_id},1\n" for frame in frames for i in (0, 1)]
    path.write_text("".join(rows) + extra_rows)
    return path


def test_cvat_class_names_select_the_people(tmp_path):
    truth = write_tracks(tmp_path / "task/gt/gt.txt", class_id=2, extra_rows="1,9,300,9,90,40,1,1,1\n")
    results, names_file = write_tracks(tmp_path / "door.txt"), truth.with_name("labels.txt")
    names_file.write_text("car\r\nPerson\r\n")
    assert score_tracks(results, [truth]) == {"IDF1": 100, "HOTA": 100, "mixed": 0, "ids": 2, "people": 2}
    for names, expected_message in (("car\nworker", "car, worker.*Rename"), ("person", "has class 2")):
        names_file.write_text(names)
        with pytest.raises(MslgError, match=expected_message):
            score_tracks(results, [truth])


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"class_id": 3}, "no annotated person"), ({"extra_rows": "1,1,300,9,20,60,1,1,1"}, "id occurs twice")],
)
def test_unusable_truth_is_rejected(tmp_path, options, expected_message):
    with pytest.raises(MslgError, match=rf"a\.gt\.txt.*{expected_message}"):
        score_tracks(write_tracks(tmp_path / "a.txt"), [write_tracks(tmp_path / "a.gt.txt", **options)])


@pytest.mark.parametrize(
    ("frames", "expected_message"),
    [
        (range(1, 61, 5), "12 annotated frames, from 1 to 56"),
        (range(1, 21), "frames 1 to 20"),
        (range(21, 41), "frames 21 to 40"),
    ],
)
def test_partial_truth_scores_only_annotated_frames_and_says_so(tmp_path, caplog, frames, expected_message):
    results, truth = write_tracks(tmp_path / "a.txt"), write_tracks(tmp_path / "a.gt.txt", frames)
    assert score_tracks(results, [truth])["IDF1"] == 100
    assert expected_message in caplog.text
    expected_idf1 = 200 * len(frames) / (len(frames) + len(ALL_FRAMES))
    assert score_tracks(results, [truth], frame_selection="all")["IDF1"] == round(expected_idf1, 1)


def test_false_positives_after_everyone_leaves_count(tmp_path, caplog):
    false_track = "".join(f"{frame},7,400,9,20,60,1,1,1\n" for frame in range(21, 61))
    results = write_tracks(tmp_path / "a.txt", range(1, 21), extra_rows=false_track)
    truth = write_tracks(tmp_path / "a.gt.txt", range(1, 21))
    assert score_tracks(results, [truth])["IDF1"] == 66.7
    assert "40 of 80 predicted boxes" in caplog.text
    assert score_tracks(results, [truth], frame_selection="annotated")["IDF1"] == 100


@pytest.mark.parametrize("frames", [range(1, 61, 5), range(1, 21)])
def test_detector_is_scored_only_on_annotated_frames(tmp_path, frames):
    detector = SimpleNamespace(format=SimpleNamespace(sure_score=0.4))
    detector.detect = lambda images, min_score: [Detections.from_rows(np.array([[9, 9, 29, 69, 0.9]]))]
    for number in ALL_FRAMES:
        (tmp_path / f"{number}.jpg").write_bytes(encode_jpeg(np.zeros((96, 96, 3), np.uint8)))
    (tmp_path / "gt.txt").write_text("".join(f"{frame},1,10,10,20,60,1,1,1\n" for frame in frames))
    scores = score_detector(tmp_path, tmp_path / "gt.txt", detector)
    assert scores == {"AP": 100, "recall": 100, "precision": 100, "frames": len(frames)}


def test_motchallenge_sequences_have_separate_ids(tmp_path):
    for name, first_id in (("one", 1), ("two", 3)):
        write_tracks(tmp_path / f"train/{name}/gt/gt.txt")
        write_tracks(tmp_path / f"{name}.txt", first_id=first_id)
    assert score_tracks(tmp_path, [tmp_path / "train"]) == {"IDF1": 100, "HOTA": 100, "mixed": 0, "ids": 4, "people": 4}
    assert score_tracks(tmp_path, [tmp_path / "train"], "shared")["IDF1"] == 50


@pytest.mark.parametrize("seed", range(4))
def test_scores_match_trackevals_own_pipeline(tmp_path, seed):
    from trackeval.datasets import MotChallenge2DBox
    from trackeval.metrics import HOTA, Identity

    rng, names = np.random.default_rng(seed), ("one", "two")
    for name in names:
        frames, ids = np.mgrid[1:31, 1:7].reshape(2, -1)
        boxes = np.column_stack([15 * ids + frames, np.tile([9, 20, 60], (len(ids), 1))])
        classes = np.array([1, 1, 1, 1, 7, 3])[ids - 1]
        truth = np.column_stack([frames, ids, boxes, (classes == 1) & (rng.random(len(ids)) < 0.9), classes, ids > 0])
        predictions = np.column_stack(
            [frames, (ids + frames // 20) % 6, boxes + rng.normal(0, 3, boxes.shape), ids > 0]
        )
        for path, rows in ((f"gt/{name}/gt/gt.txt", truth), (f"ours/data/{name}.txt", predictions)):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            np.savetxt(tmp_path / path, rows[rng.random(len(rows)) < 0.8], "%g", ",")
    dataset = MotChallenge2DBox(
        {"GT_FOLDER": str(tmp_path / "gt"), "TRACKERS_FOLDER": str(tmp_path), "TRACKERS_TO_EVAL": ["ours"]}
        | {"SKIP_SPLIT_FOL": True, "SEQ_INFO": dict.fromkeys(names, 30), "PRINT_CONFIG": False}
    )
    sequences = {
        name: dataset.get_preprocessed_seq_data(dataset.get_raw_seq_data("ours", name), "pedestrian") for name in names
    }
    scores = score_tracks(tmp_path / "ours/data", [tmp_path / "gt"])
    for key, metric in (("IDF1", Identity({"PRINT_CONFIG": False})), ("HOTA", HOTA())):
        combined = metric.combine_sequences({name: metric.eval_sequence(data) for name, data in sequences.items()})
        assert scores[key] == round(100 * np.mean(combined[key]), 1)


def test_evaluate_scores_every_model(bundle, checkpoint, market):
    options = "--model", bundle, "--model", "bundled"
    rows = json.loads(run_mslg("evaluate", market, *options, "--json").stdout)
    assert rows == [{"model": str(model), **evaluate(market, model).as_dict()} for model in (bundle, "bundled")]
    header, *lines = map(str.split, run_mslg("evaluate", market, *options).stdout.splitlines())
    assert (header, lines) == (list(rows[0]), [list(map(str, row.values())) for row in rows])


@pytest.mark.parametrize("left", ["1.100", "1.100,5", "1,100.5"])
def test_thousands_separator_is_rejected_instead_of_read_as_a_decimal_mark(tmp_path, left):
    (path := tmp_path / "gt.txt").write_text(f"1;1;10,5;20;30;60\n1;2;{left};20;30;60\n")
    with pytest.raises(MslgError, match=r"line 2: .* without thousands separators"):
        read_annotations(path)
