import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import numpy_helper

from mslg import Embedder, MslgError
from mslg.export import trace
from mslg.export.exporter import export
from mslg.export.strict_fp16 import run_strictly
from mslg.filesystem import hash_file
from mslg.models.checkpoint import load_network
from mslg.models.deploy import prepare_for_inference, run_eagerly
from mslg.models.mhn import MixedOrderNetwork
from mslg.runtime.inference.bundle import Bundle, compute_min_cosine
from mslg.runtime.inference.onnx_builder import GraphBuilder
from tests.support import tiny


def test_bundle_records_parity_and_contains_no_local_paths(bundle, checkpoint, market):
    manifest = Bundle(bundle).manifest
    assert manifest.parity["fp32.onnx"].worst_cosine >= 0.99999
    assert manifest.parity["fp16.onnx"].worst_cosine >= 0.999
    assert manifest.parity["fp32.onnx"].map_change == 0
    assert manifest.weights_hash == Embedder(checkpoint).weights_hash
    assert "BatchNormalization" not in {node.op_type for node in onnx.load(bundle / "fp32.onnx").graph.node}
    for file in bundle.iterdir():
        assert b"site-packages" not in file.read_bytes()
        assert str(market).encode() not in file.read_bytes()


def swap_channels(model):
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == "front.stem.0.weight")
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight)[:, ::-1].copy(), weight.name))


def insert_nodes(model, op_type, build_nodes):
    """Insert the nodes from `build_nodes` after the first node of `op_type`."""
    index, node = next((i, node) for i, node in enumerate(model.graph.node) if node.op_type == op_type)
    builder, name = GraphBuilder("planted."), node.output[0]
    node.output[0] = "planted"
    builder.add_node("Identity", build_nodes(builder, "planted"), output=name)
    for offset, new_node in enumerate(builder.nodes, 1):
        model.graph.node.insert(index + offset, new_node)
    model.graph.initializer.extend(builder.constants)


def normalise_twice(model):
    insert_nodes(
        model,
        "InstanceNormalization",
        lambda graph, x: graph.add_node("Div", graph.add_node("Sub", x, np.float32(0.45)), np.float32(0.22)),
    )


def inject_overflow(model):
    large_value = np.float16(60000)
    insert_nodes(
        model, "Relu", lambda graph, x: graph.add_node("Div", graph.add_node("Mul", x, large_value), large_value)
    )


def mix_batch_rows(model):
    insert_nodes(model, "Relu", lambda graph, x: graph.add_node("CumSum", x, np.int64(0)))


@pytest.mark.parametrize(
    ("inject_defect", "precision", "expected_message"),
    [
        (swap_channels, "fp32", "cosine"),
        (normalise_twice, "fp32", "cosine"),
        (inject_overflow, "fp16", "overflows FP16"),
        (mix_batch_rows, "fp32", "at batch 7"),
    ],
)
def test_parity_failure_writes_no_bundle(
    bundle, checkpoint, tmp_path, monkeypatch, inject_defect, precision, expected_message
):
    model = onnx.load(bundle / f"{precision}.onnx")
    inject_defect(model)
    monkeypatch.setattr(trace, "trace_network", lambda network, half: model)
    with pytest.raises(MslgError, match=f"Parity failed.*{expected_message}"):
        export(checkpoint, tmp_path / "out", precisions=[precision], max_batch=8)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_sixth_order_products_do_not_overflow_in_fp16_graph():
    torch.manual_seed(0)
    network = MixedOrderNetwork(tiny.make_config("model.orders=[6]").model).eval().requires_grad_(False)
    crops = torch.randint(256, (3, 32, 16, 3), dtype=torch.uint8)
    network.attention[0].project.weight *= 100
    for order, layer in enumerate(network.attention[0].expand, 1):
        layer.weight /= 30**order
    assert network.attention[0].compute_terms(network.front(network.standardise(crops)))[-1].max() > 65504
    outputs = run_strictly(trace.trace_network(network, half=True), crops.numpy())
    assert compute_min_cosine(outputs, run_eagerly(network, crops.numpy())) > 0.999
    assert prepare_for_inference(network, half=True)(crops).isfinite().all()


def test_a_compact_bundle_stores_float_weights_once(checkpoint, tmp_path):
    export(checkpoint, tmp_path / "small", precisions=["fp32"], compact=True, max_batch=2)
    assert sum(file.stat().st_size for file in (tmp_path / "small").iterdir()) < 0.6 * checkpoint.stat().st_size
    crops = np.random.default_rng(0).integers(256, size=(3, 32, 16, 3), dtype=np.uint8)
    assert (
        compute_min_cosine(Embedder(tmp_path / "small").embed(crops), run_eagerly(load_network(checkpoint), crops))
        > 0.9999
    )


def test_loading_rejects_artifact_with_wrong_hash_or_outputs(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    model, manifest = onnx.load(copy / "fp32.onnx"), json.loads((copy / "manifest.json").read_text())
    swap_channels(model)
    onnx.save(model, copy / "fp32.onnx")
    with pytest.raises(MslgError, match=r"fp32\.onnx: missing or damaged"):
        Embedder(copy, "cpu")
    manifest["files"]["fp32.onnx"] = hash_file(copy / "fp32.onnx")
    (copy / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(MslgError, match="wrong results on cpu-fp32"):
        Embedder(copy, "cpu")
