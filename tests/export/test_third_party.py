import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from mslg import Embedder, MslgError
from mslg.export import exporter, quantise
from mslg.export.exporter import export
from mslg.export.trace import export_to_onnx
from mslg.images import IMAGENET, RAW_PIXELS
from mslg.rerank import l2_normalize
from mslg.runtime.inference.backends import openvino
from mslg.runtime.inference.backends.onnx_runtime import create_session
from mslg.runtime.inference.onnx_builder import load_graph, release_names
from mslg.runtime.inference.preprocessing import (
    UNIT_PIXELS,
    Normalisation,
    Preprocessing,
    compute_separation,
    load_identity_crops,
)
from mslg.runtime.inference.third_party import OnnxEmbedder, OpenVinoEmbedder
from tests.support.embedder_graphs import write_random_graph, write_trained_graph

STATED = Preprocessing(None, *IMAGENET)


@pytest.mark.slow
def test_third_party_onnx_embedder_exports_to_bundle(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 6, 3), nn.AdaptiveAvgPool2d(1)).eval()
    (tmp_path / "theirs.onnx").write_bytes(export_to_onnx(network, torch.zeros(1, 3, 32, 16)).SerializeToString())
    preprocessing = Preprocessing(mean=(0.1, 0.5, 0.9), deviation=(0.2, 0.3, 0.4), bgr=True)
    manifest = export(tmp_path / "theirs.onnx", tmp_path / "bundle", preprocessing=preprocessing, max_batch=8)
    assert (manifest.input_size, manifest.descriptor_size, len(manifest.parity)) == ((32, 16), 6, 3)

    crops = np.random.default_rng(0).integers(256, size=(5, 32, 16, 3), dtype=np.uint8)
    planes = (
        torch.tensor((crops / 255 - preprocessing.mean) / preprocessing.deviation).float().flip(3).permute(0, 3, 1, 2)
    )
    expected = l2_normalize(network(planes).flatten(1).detach().numpy())
    np.testing.assert_allclose(Embedder(tmp_path / "bundle", "cpu-fp32").embed(crops), expected, atol=1e-5)


def test_invalid_onnx_error_names_the_file(tmp_path):
    (tmp_path / "theirs.onnx").write_text("version https://git-lfs")
    with pytest.raises(MslgError, match=r"theirs\.onnx"):
        export(tmp_path / "theirs.onnx", tmp_path / "bundle")


@pytest.mark.slow
def test_openvino_embedder_with_stated_statistics_defaults_to_bgr(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 6, 3), nn.AdaptiveAvgPool2d(1)).eval()
    graph = export_to_onnx(network, torch.zeros(1, 3, 32, 16)).SerializeToString()
    openvino.import_openvino().save_model(openvino.read_model(graph, "fp32"), tmp_path / "theirs.xml")
    manifest = export(tmp_path / "theirs.xml", tmp_path / "bundle", preprocessing=Preprocessing(None, *RAW_PIXELS))
    assert list(manifest.parity) == ["native.xml"]

    crops = np.random.default_rng(0).integers([256, 99, 30], size=(5, 32, 16, 3), dtype=np.uint8)
    expected = l2_normalize(
        network(torch.tensor(crops).float().flip(3).permute(0, 3, 1, 2)).flatten(1).detach().numpy()
    )
    with Embedder(tmp_path / "bundle") as embedder:
        assert embedder.backend == "openvino-native"
        np.testing.assert_allclose(embedder.embed(crops), expected, atol=0.02)
    (tmp_path / "theirs.bin").unlink()
    with pytest.raises(MslgError, match=r"theirs\.bin, are not beside it"):
        export(tmp_path / "theirs.xml", tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("graph_options", "expected_max_batch"),
    [
        ({}, 8),
        ({"batch_size": 4}, 8),
        ({"batch_size": "batch"}, 8),  # declared dynamic, but traced at 1
        ({"inner_name": "images"}, 8),
        ({"inner_name": "mslg.in.Cast0"}, 8),
        ({"head": "concat"}, 1),
    ],
)
def test_fixed_batch_sizes_and_name_collisions_export(tmp_path, graph_options, expected_max_batch):
    path = write_random_graph(tmp_path / "theirs.onnx", **graph_options)
    manifest = export(path, tmp_path / "bundle", preprocessing=STATED, max_batch=8)
    assert (manifest.max_batch, len(manifest.parity)) == (expected_max_batch, 3)

    crops = load_identity_crops((32, 16))[0][::7]
    session, traced_batch_size = create_session(str(path)), 4 if graph_options.get("batch_size") == 4 else 1
    outputs = [
        session.run(None, {"input": crop[None].repeat(traced_batch_size, 0)})[0][0]
        for crop in Normalisation(*IMAGENET).convert_crops(crops)
    ]
    for backend in ("cpu-fp32", "openvino-fp32"):
        embeddings = Embedder(tmp_path / "bundle", backend).embed(crops)
        np.testing.assert_allclose(embeddings, l2_normalize(np.array(outputs)), atol=1e-4)


@pytest.mark.slow
def test_failing_int8_graph_is_omitted_unless_requested(tmp_path, monkeypatch, caplog):
    path = write_random_graph(tmp_path / "theirs.onnx")
    wrong_graph = OnnxEmbedder(path, Preprocessing(None, *RAW_PIXELS)).build_graph(half=False)
    monkeypatch.setattr(quantise, "quantise_graph", lambda *arguments, **options: wrong_graph)
    manifest = export(path, tmp_path / "bundle", preprocessing=STATED, max_batch=2)
    assert set(manifest.files) == {"fp32.onnx", "fp16.onnx", "reference.npz"}
    assert "Parity failed: int8.onnx" in caplog.text
    with pytest.raises(MslgError, match=r"Parity failed: int8\.onnx"):
        export(path, tmp_path / "other", preprocessing=STATED, precisions=["fp32", "int8"], max_batch=2)
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("int8_speedup", "expected_precision"), [(0.7, "fp32"), (2.0, "int8")])
def test_faster_precision_is_the_default(tmp_path, monkeypatch, int8_speedup, expected_precision):
    monkeypatch.setattr(exporter, "measure_int8_speedup", lambda bundle, crops: int8_speedup)
    export(write_random_graph(tmp_path / "theirs.onnx"), tmp_path / "bundle", preprocessing=STATED, max_batch=2)
    assert Embedder(tmp_path / "bundle").backend == f"cpu-{expected_precision}"
    assert Embedder(tmp_path / "bundle", "openvino").backend == f"openvino-{expected_precision}"
    assert Embedder(tmp_path / "bundle", "cpu-int8").backend == "cpu-int8"


@pytest.mark.slow
def test_invalid_int8_graph_is_omitted_unless_requested(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(quantise, "quantise_graph", lambda *arguments, **options: onnx.ModelProto())
    graph = write_random_graph(tmp_path / "theirs.onnx")
    assert set(export(graph, tmp_path / "bundle", preprocessing=STATED, max_batch=2).parity) == {
        "fp32.onnx",
        "fp16.onnx",
    }
    assert "The int8 graph is invalid" in caplog.text
    with pytest.raises(MslgError, match="The int8 graph is invalid"):
        export(graph, tmp_path / "other", preprocessing=STATED, precisions=["int8"])


def test_unconvertible_batch_size_above_one_is_refused(tmp_path):
    path = write_random_graph(tmp_path / "theirs.onnx", batch_size=4, head="concat")
    with pytest.raises(MslgError, match=r"theirs\.onnx runs only at batch size 4"):
        OnnxEmbedder(path, STATED).build_graph(half=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "expected",
    [Normalisation(*IMAGENET), Normalisation(*RAW_PIXELS), Normalisation(*UNIT_PIXELS, bgr=True)],
    ids=["torchreid", "fast-reid", "unit-bgr"],
)
def test_normalisation_is_detected(tmp_path, expected):
    path = write_trained_graph(tmp_path / "theirs.onnx", expected)
    assert OnnxEmbedder(path, Preprocessing()).normalisation == expected


@pytest.mark.slow
def test_openvino_normalisation_is_detected(tmp_path):
    graph = write_trained_graph(tmp_path / "theirs.onnx", Normalisation(*RAW_PIXELS, bgr=True)).read_bytes()
    openvino.import_openvino().save_model(openvino.read_model(graph, "fp32"), tmp_path / "theirs.xml")
    assert OpenVinoEmbedder(tmp_path / "theirs.xml", Preprocessing()).normalisation == (*RAW_PIXELS, True)


@pytest.mark.slow
def test_wrong_stated_statistics_are_refused_with_the_right_ones(tmp_path):
    path = write_trained_graph(tmp_path / "theirs.onnx", Normalisation(*RAW_PIXELS))
    with pytest.raises(MslgError, match=r"with --mean 0,0,0 --std 0\.003922,0\.003922,0\.003922 --rgb"):
        export(path, tmp_path / "bundle", preprocessing=STATED)
    assert not (tmp_path / "bundle").exists()


def test_graph_that_separates_no_identities_needs_stated_statistics(tmp_path, caplog):
    path = write_random_graph(tmp_path / "theirs.onnx")
    with pytest.raises(MslgError, match=r"theirs\.onnx does not separate identities.*--mean"):
        OnnxEmbedder(path, Preprocessing(input_size=(32, 16)))
    assert OnnxEmbedder(path, STATED).normalisation == (*IMAGENET, False)
    assert "as given" in caplog.text


@given(st.integers(0, 1000))
def test_separation_distinguishes_identities_from_noise(seed):
    rng, identities = np.random.default_rng(seed), np.arange(9).repeat(8)
    noise, centres = rng.normal(size=(72, 64)), rng.normal(size=(9, 64))
    assert compute_separation(l2_normalize(noise), identities) < 0.5
    assert compute_separation(l2_normalize(centres[identities] + noise), identities) > 3
    assert compute_separation(np.full((72, 64), rng.choice([0, 0.125, np.nan])), identities) == 0


@given(st.sampled_from(["images", "inner.input", "inner.inner.input", "input2"]), st.text("inpC", max_size=2))
def test_releasing_names_preserves_outputs(tmp_path_factory, inner_name, prefix):
    path = write_random_graph(tmp_path_factory.getbasetemp() / "names.onnx", inner_name=inner_name)
    model, batch = load_graph(path), np.ones((1, 3, 32, 16), np.float32)
    release_names(model, "images", prefix or "input")
    onnx.checker.check_model(model)
    assert "images" not in {node.output[0] for node in model.graph.node}
    outputs = create_session(model.SerializeToString()).run(None, {model.graph.input[0].name: batch})
    np.testing.assert_array_equal(outputs, create_session(str(path)).run(None, {"input": batch}))
