import json
import re
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
import yaml

from mslg import Embedder, MslgError
from mslg.export import integrations
from mslg.export.integrations import export_for_system
from mslg.images import IMAGENET
from mslg.runtime.inference.backends.onnx_runtime import create_session
from mslg.runtime.inference.bundle import compute_min_cosine
from mslg.runtime.inference.preprocessing import UNIT_PIXELS, Normalisation, Preprocessing, load_identity_crops
from tests.support.embedder_graphs import write_random_graph
from tests.support.footage import load_sample_frame
from tests.support.programs import run_mslg

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def crops():
    return load_identity_crops((128, 64))[0][::15]


@pytest.fixture(scope="module")
def expected(crops):
    return Embedder(backend="cpu-fp32").embed(crops)


def run_graph(path, batch):
    return create_session(str(path)).run(["embeddings"], {"images": np.ascontiguousarray(batch)})[0]


def convert_to_planes(pixels):
    return pixels.transpose(0, 3, 1, 2).astype(np.float32)


@pytest.mark.parametrize(("precision", "min_cosine"), [("fp32", 0.99999), ("fp16", 0.999), ("int8", 0.98)])
def test_boxmot_graph_takes_imagenet_normalised_nchw(tmp_path, crops, expected, precision, min_cosine):
    result = export_for_system("boxmot", "bundled", tmp_path / "out", precision=precision, max_batch=2)
    batch = convert_to_planes((crops / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225))
    assert compute_min_cosine(run_graph(tmp_path / "out/model.onnx", batch), expected) >= min_cosine
    assert f'reid_weights="{tmp_path}/out/model.onnx"' in result.usage
    metadata = json.loads((tmp_path / "out/model.onnx.metadata.json").read_text())
    assert metadata["model_kwargs"]["img_size"] == [128, 64]


def test_ultralytics_config_and_callback(tmp_path, crops, expected):
    output_directory = tmp_path / 'Zoë\'s "models": #1'
    compile(export_for_system("ultralytics", "bundled", output_directory, max_batch=2).usage, "usage", "exec")
    config = yaml.safe_load((output_directory / "tracker.yaml").read_text())
    assert config["with_reid"] is True
    assert compute_min_cosine(run_graph(config["model"], convert_to_planes(crops / 255)), expected) >= 0.99999

    frame, boxes = load_sample_frame(), np.array([[100, 50, 140, 150], [-5, 400, 60, 900]], np.float32)
    results = [SimpleNamespace(orig_img=frame[..., ::-1], boxes=FakeBoxes(rows)) for rows in (boxes, boxes[:0])]
    tracker, tracker_callback = SimpleNamespace(args=SimpleNamespace()), object()
    yolo = SimpleNamespace(callbacks={"on_predict_postprocess_end": [tracker_callback]})
    runpy.run_path(str(output_directory / "mslg_reid.py"))["attach_reid"](yolo)
    yolo.callbacks["on_predict_postprocess_end"][0](
        SimpleNamespace(args=SimpleNamespace(mode="track"), trackers=[tracker], results=results)
    )
    expected_embeddings = Embedder(backend="cpu-fp32").embed([frame[50:150, 100:140], frame[400:, :60]])
    assert compute_min_cosine(results[0].feats, expected_embeddings) >= 0.99999
    assert (results[1].feats.shape, tracker.with_reid, tracker.args.with_reid) == ((0, 256), True, True)


class FakeBoxes:
    def __init__(self, xyxy):
        self.xyxy = xyxy

    def cpu(self):
        return self

    numpy = cpu


def test_deepstream_config_describes_graph(tmp_path, crops, expected):
    export_for_system("deepstream", "bundled", tmp_path / "out", max_batch=5)
    config = yaml.safe_load((tmp_path / "out/reid.yml").read_text())["ReID"]
    batch = convert_to_planes((crops - config["offsets"]) * config["netScaleFactor"])
    embeddings = run_graph(config["onnxFile"], batch)
    assert compute_min_cosine(embeddings, expected) >= 0.99999
    assert [config["batchSize"], *config["inferDims"]] == list(batch.shape)
    assert (config["inputOrder"], config["colorFormat"], config["keepAspc"]) == (0, 0, 0)
    assert config["reidFeatureSize"] == embeddings.shape[1]
    assert config["modelEngineFile"] == config["onnxFile"] + "_b5_gpu0_fp32.engine"


def test_command_writes_triton_repository(tmp_path, crops, expected):
    process = run_mslg("export", "bundled", "--out=repository", "--for=triton", "--max-batch=8", cwd=tmp_path)
    assert process.stdout.endswith(f"tritonserver --model-repository={tmp_path}/repository\n")
    config = (tmp_path / "repository/mslg/config.pbtxt").read_text()
    embeddings = run_graph(tmp_path / "repository/mslg/1/model.onnx", crops)
    assert compute_min_cosine(embeddings, expected) >= 0.99999
    assert re.findall(r'name: "(\w+)", data_type: (\w+), dims: \[(.*?)\]', config) == [
        ("images", "TYPE_UINT8", "128, 64, 3"),
        ("embeddings", "TYPE_FP32", str(embeddings.shape[1])),
    ]
    assert "max_batch_size: 8\n" in config


def test_graph_that_mismatches_system_input_is_not_written(tmp_path, monkeypatch):
    adapt_graph = integrations._adapt_graph
    monkeypatch.setattr(
        integrations, "_adapt_graph", lambda *arguments: adapt_graph(*arguments[:2], Normalisation(*UNIT_PIXELS))
    )
    path = write_random_graph(tmp_path / "theirs.onnx")
    with pytest.raises(MslgError, match=r"Parity failed: model\.onnx has cosine"):
        export_for_system("boxmot", path, tmp_path / "out", preprocessing=Preprocessing(None, *IMAGENET), max_batch=2)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("system", "model", "precision", "expected_message"),
    [
        ("frigate", "bundled", "fp32", "Choose from boxmot, ultralytics, deepstream, triton"),
        ("deepstream", "bundled", "int8", "takes --precision fp32"),
        ("boxmot", "bundled-detector", "fp32", "is a detector"),
        ("boxmot", "theirs.xml", "fp32", "only on OpenVINO"),
    ],
)
def test_unsupported_requests_are_refused(tmp_path, system, model, precision, expected_message):
    with pytest.raises(MslgError, match=expected_message):
        export_for_system(system, model, tmp_path / "out", precision=precision)
    assert not (tmp_path / "out").exists()
