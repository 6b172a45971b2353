import cv2
import numpy as np
import onnx
import pytest
from onnx import helper

from mslg import Embedder, MslgError
from mslg.filesystem import ASSETS
from mslg.geometry import compute_iou
from mslg.runtime.detection.detector import Detector
from mslg.runtime.detection.stored_detections import StoredDetections
from mslg.runtime.inference.backends.onnx_runtime import CpuBackend
from mslg.runtime.inference.bundle import BUNDLED
from mslg.runtime.inference.onnx_builder import GraphBuilder, make_float_output
from mslg.runtime.pipeline.sample import SAMPLE_DETECTIONS
from tests.support.footage import BOXES, load_sample_frame


@pytest.mark.parametrize("backend", ["cpu", "cpu-fp32"])
def test_bundled_detector_detects_people_and_nothing_in_blank_frame(backend):
    detections, blank_detections = Detector(backend=backend).detect(
        [load_sample_frame(), np.full_like(load_sample_frame(), 90)]
    )
    assert (compute_iou(np.array(BOXES), detections.xyxy).max(1) > 0.5).all()
    assert not len(blank_detections)


def test_person_filling_frame_is_detected():
    [detections] = Detector().detect([cv2.resize(load_sample_frame()[224:314, 592:712], (1440, 1080))])
    reference_boxes = StoredDetections(SAMPLE_DETECTIONS, (576, 768)).get_raw_detections(15).xyxy
    assert compute_iou(12 * (reference_boxes - [592, 224, 592, 224]), detections.xyxy[:1]).max() > 0.5


def test_two_frame_shapes_reuse_one_backend():
    detector = Detector(backend="cpu")
    for frame in [load_sample_frame(), load_sample_frame()[:, 400:]] * 2:
        assert len(detector.detect([frame])[0]) >= 3
    assert len(detector._queues_by_size) == 1


def test_backend_with_incorrect_outputs_is_rejected(monkeypatch):
    original_run = CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda backend, batch: original_run(backend, batch[:, :, ::-1].copy()))
    with pytest.raises(MslgError, match="gives wrong results on cpu-int8"):
        Detector(backend="cpu").detect([load_sample_frame()])


def test_model_of_wrong_kind_is_rejected():
    with pytest.raises(MslgError, match="is a detector"):
        Embedder(BUNDLED["detector"])
    with pytest.raises(MslgError, match="is an embedder"):
        Detector(str(BUNDLED["embedder"]))


def test_assets_meet_size_limit():
    assert sum(file.stat().st_size for file in ASSETS.rglob("*")) < 22_000_000


def make_output(shape, index, values, fill_value=0):
    """Return a (1, *shape) output that holds `values` at `index` and `fill_value` elsewhere."""
    output = np.full((1, *shape), fill_value, np.float32)
    output[0][index] = values
    return output


# Each family's outputs encode one 8 x 16 person centred at (20, 12) in a 64 x 64 input, which has 84 grid cells.
RELATIVE_BOXES = make_output((3, 4), 0, np.array([20, 12, 8, 16]) / 64)
STRETCHED_BOX, LETTERBOXED_BOX = [32, 4, 48, 20], [32, 8, 48, 40]
FAMILIES = {
    "detr": ({"logits": make_output((3, 92), (0, 1), 9), "pred_boxes": RELATIVE_BOXES}, STRETCHED_BOX),
    "rt-detr": ({"boxes": RELATIVE_BOXES, "logits": make_output((3, 80), (0, 0), 3, fill_value=-9)}, STRETCHED_BOX),
    "d-fine": (
        {
            "labels": make_output((2,), 1, 5),
            "boxes": make_output((2, 4), 0, [16, 4, 24, 20]),
            "scores": make_output((2,), ..., 1),
        },
        STRETCHED_BOX,
    ),
    "yolox": ({"out": make_output((84, 85), (10, slice(6)), [0.5, 0.5, 0, np.log(2), 1, 0.9])}, LETTERBOXED_BOX),
    "yolox-decoded": ({"out": make_output((84, 85), (10, slice(6)), [20, 12, 8, 16, 1, 0.9])}, LETTERBOXED_BOX),
    "yolov8": ({"out": make_output((84, 84), (slice(5), 7), [20, 12, 8, 16, 0.9])}, LETTERBOXED_BOX),
    "end-to-end": ({"out": make_output((300, 6), 0, [16, 4, 24, 20, 0.9, 0])}, LETTERBOXED_BOX),
}


def write_detector(path, outputs):
    """Write a 64 x 64 detector graph with constant `outputs`, and return its path."""
    builder = GraphBuilder()
    zero = builder.add_node("Mul", builder.add_node("ReduceMean", "images", keepdims=0), np.float32(0))
    for name, value in outputs.items():
        builder.add_node("Add", value, zero, output=name)
    inputs = [make_float_output("images", 1, 3, 64, 64)]
    if "labels" in outputs:
        inputs.append(helper.make_tensor_value_info("orig_target_sizes", onnx.TensorProto.INT64, [1, 2]))
    onnx.save(
        builder.build_model(inputs, [make_float_output(name, *value.shape) for name, value in outputs.items()]), path
    )
    return str(path)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_format_decodes_to_frame_coordinates(tmp_path, family):
    outputs, expected = FAMILIES[family]
    outputs = {name: value[:, :6] if family == "yolov8" else value for name, value in outputs.items()}
    for detections in Detector(write_detector(tmp_path / "d.onnx", outputs)).detect(
        [np.zeros((64, 128, 3), np.uint8)] * 2
    ):
        np.testing.assert_allclose(detections.xyxy, [expected], atol=1e-3)


def test_unknown_outputs_and_missing_file_raise_descriptive_errors(tmp_path):
    with pytest.raises(MslgError, match="not DETR-style"):
        Detector(write_detector(tmp_path / "d.onnx", {"out": np.zeros((1, 1000), np.float32)}))
    with pytest.raises(MslgError, match="no such detector"):
        Detector("models/gone.onnx")


@pytest.mark.slow
def test_rt_detr_model_without_graph_is_converted(tmp_path):
    from transformers import RTDetrConfig, RTDetrForObjectDetection, RTDetrResNetConfig

    widths = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
    backbone = RTDetrResNetConfig(**widths, layer_type="basic", out_indices=[2, 3, 4])
    model_options = {"encoder_hidden_dim": 32, "d_model": 32, "decoder_layers": 1, "num_queries": 5, "num_labels": 80}
    channels = {"encoder_in_channels": [8] * 3, "decoder_in_channels": [32] * 3}
    model = RTDetrForObjectDetection(RTDetrConfig(backbone_config=backbone, **model_options, **channels))
    for head in model.model.decoder.class_embed:
        head.weight.data.zero_()
        head.bias.data[0] = 2
    model.save_pretrained(tmp_path)
    [detections] = Detector(str(tmp_path)).detect([load_sample_frame()])
    assert detections.confidence[0] == pytest.approx(1 / (1 + np.exp(-2)), abs=1e-4)
