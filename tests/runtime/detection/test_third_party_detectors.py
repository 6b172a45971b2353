"""Tests of third-party detectors: formats that only validation distinguishes, and published weights."""

import os
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest

from mslg import MslgError
from mslg.geometry import compute_iou, get_centres, get_sizes
from mslg.runtime.detection.detector import Detector
from mslg.runtime.detection.detector_validation import load_validation_image
from mslg.runtime.inference.backends import openvino
from mslg.runtime.inference.onnx_builder import GraphBuilder, make_float_output
from tests.support.footage import BOXES

PERSON_BOX = np.array(BOXES[0], float) - [420, 100, 420, 100]  # in the 320 x 240 validation image
CENTRED_BOX = np.concatenate([get_centres(PERSON_BOX), get_sizes(PERSON_BOX)])
RELATIVE_BOX = CENTRED_BOX / [320, 240, 320, 240]


def make_output(row_count, column_count, first_row):
    """Return a (1, row_count, column_count) output of zeros whose first row starts with `first_row`."""
    output = np.zeros((1, row_count, column_count), np.float32)
    output[0, 0, : len(first_row)] = first_row
    return output


def write_detector(path, outputs, needs_centred_pixels=False):
    """Write a 320 x 320 detector graph with constant `outputs`, and return its path.

    With `needs_centred_pixels`, the outputs are zero unless the input has a negative value.
    """
    builder = GraphBuilder()
    min_value = builder.add_node("ReduceMin", "images", keepdims=0)
    gain = builder.add_node(
        "Cast", builder.add_node("Less", min_value, np.float32(0 if needs_centred_pixels else 999)), to=1
    )
    for name, value in outputs.items():
        builder.add_node("Mul", value, gain, output=name)
    output_infos = [make_float_output(name, *value.shape) for name, value in outputs.items()]
    onnx.save(builder.build_model([make_float_output("images", 1, 3, 320, 320)], output_infos), path)
    return str(path)


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("ultralytics-rt-detr", {"out": make_output(300, 6, [*RELATIVE_BOX, 0.9, 0])}),
        ("ultralytics-rt-detr-scores", {"out": make_output(300, 84, [*RELATIVE_BOX, 0.9])}),
        ("yolov5", {"out": make_output(6300, 6, [*CENTRED_BOX, 1, 0.9])}),
        ("yolox-imagenet", {"out": make_output(2100, 6, [*CENTRED_BOX, 1, 0.9])}),
        (
            "rt-detr",
            {"logits": make_output(3, 366, [0, 12]) - 9, "boxes": make_output(3, 4, RELATIVE_BOX)},
        ),  # Objects365's class 1
        ("ssd", {"out": make_output(200, 7, [0, 1, 0.9, *PERSON_BOX / [320, 240, 320, 240]])[None]}),
    ],
)
def test_validation_identifies_format(tmp_path, name, outputs):
    detector = Detector(write_detector(tmp_path / "d.onnx", outputs, needs_centred_pixels=name == "yolox-imagenet"))
    assert detector.format.name == name
    np.testing.assert_allclose(detector.detect([load_validation_image()])[0].xyxy, [PERSON_BOX], atol=0.01)


def test_explicit_format_is_used_and_incorrect_format_is_rejected(tmp_path):
    path = write_detector(tmp_path / "d.onnx", {"out": make_output(300, 6, [*RELATIVE_BOX, 0.9, 0])})
    assert Detector(f"{path}:ultralytics-rt-detr").format.name == "ultralytics-rt-detr"
    for format_name, cause in (
        ("yolo-end-to-end", "detects no person.*another channel order"),
        ("ssd", "are not ssd"),
        ("yolo", "yolov5"),
    ):
        with pytest.raises(MslgError, match=cause):
            Detector(f"{path}:{format_name}")


def letterbox_image(rgb, side):
    scaled = cv2.resize(rgb, (side, side * 3 // 4))
    return cv2.copyMakeBorder(scaled, 0, side // 4, 0, 0, cv2.BORDER_CONSTANT, value=(114,) * 3)


def extract_ssd_scores(output):
    rows = output[0, 0]
    return rows[:, 2] * (rows[:, 1] == 1)


# Each model's preprocessing and person-score extraction, as its publisher documents them.
PUBLISHED_MODELS = {
    "yolox_nano_416x416.onnx": (
        lambda rgb: letterbox_image(rgb, 416)[..., ::-1],
        lambda output: output[0, :, 4:6].prod(1),
    ),
    "yolo11n.xml": (lambda rgb: letterbox_image(rgb, 640) / 255, lambda output: output[0, 4]),
    "person-detection-retail-0013.xml": (lambda rgb: cv2.resize(rgb, (544, 320))[..., ::-1], extract_ssd_scores),
    "person-vehicle-bike-detection-crossroad-0078.xml": (
        lambda rgb: cv2.resize(rgb, (1024, 1024))[..., ::-1],
        extract_ssd_scores,
    ),
}


@pytest.mark.clips
@pytest.mark.parametrize("name", PUBLISHED_MODELS)
def test_preprocessing_matches_published_detectors(name):
    path, (preprocess, extract_scores) = Path(os.environ["MSLG_CLIPS"], "detectors", name), PUBLISHED_MODELS[name]
    detector, original_model = (
        Detector(str(path)),
        openvino.get_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}),
    )
    [detections] = detector.detect([load_validation_image()])
    assert (compute_iou(np.array(BOXES[:3]) - [420, 100, 420, 100], detections.xyxy).max(1) > 0.5).all()

    # Zeroing the red channel makes the outputs depend on channel order.
    image = load_validation_image() * np.array([0, 1, 1], np.uint8)
    layout = detector.compute_input_layout(image.shape[:2])
    actual_scores = np.sort(
        extract_scores(detector._get_queue(layout.input_size).opened.backend.run(layout.apply(image)[None])[0])
    )[-50:]

    def compute_score_distance(pixels):
        original_scores = extract_scores(original_model(pixels.transpose(2, 0, 1)[None].astype(np.float32))[0])
        return np.abs(actual_scores - np.sort(original_scores)[-50:]).sum()

    correct_input = preprocess(image).astype(float)
    assert 2 * compute_score_distance(correct_input) < min(
        map(compute_score_distance, (correct_input[..., ::-1], correct_input * 255, correct_input / 255))
    )


@pytest.mark.parametrize(("reduced_axes", "expected_batch_sizes"), [([2, 3], [3]), ([0, 2, 3], [1, 1, 1])])
def test_dynamic_graph_is_batched_only_if_images_stay_independent(
    tmp_path, recording_backend, reduced_axes, expected_batch_sizes
):
    builder = GraphBuilder()
    red_corner = builder.add_node("Slice", "images", [0, 0, 0], [1, 99, 99], [1, 2, 3])
    brightness = builder.add_node("Squeeze", builder.add_node("ReduceMean", red_corner, reduced_axes), [3])
    scores = builder.add_node("Mul", brightness, make_output(300, 6, [0, 0, 0, 0, 0.4]))
    builder.add_node("Add", scores, make_output(300, 6, [*RELATIVE_BOX, 0.5, 0]), output="out")
    inputs, outputs = make_float_output("images", "n", 3, 320, 320), make_float_output("out", "n", 300, 6)
    onnx.save(builder.build_model([inputs], [outputs]), tmp_path / "d.onnx")

    detector = Detector(str(tmp_path / "d.onnx"), "recording")
    detections = detector.detect([np.full((240, 320, 3), level, np.uint8) for level in (0, 51, 255)])
    assert [shape[0] for shape in recording_backend[1:]] == expected_batch_sizes  # after the validation image
    assert [frame_detections.confidence[0] for frame_detections in detections] == pytest.approx([0.5, 0.58, 0.9], 1e-3)
