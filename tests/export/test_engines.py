"""Builds of real TensorRT engines for a target GPU that need not be installed."""

import pytest

from mslg import MslgError
from mslg.export.exporter import export
from mslg.export.trace import trace_network
from mslg.models.mhn import MixedOrderNetwork
from mslg.runtime.inference.backends.engines import build_engine
from mslg.runtime.inference.bundle import Bundle
from mslg.training.config import load_config

pytestmark = pytest.mark.slow

pytest.importorskip("tensorrt_rtx")


def test_cross_built_engines_are_recorded_as_unverified(tmp_path):
    manifest = export("bundled", tmp_path / "out", trt=True, target="sm89", int8=True, max_batch=8)
    for name in ("fp16-sm89.engine", "int8-sm89.engine"):
        assert (manifest.engines[name].gpu, manifest.parity[name].worst_cosine) == ("sm89", None)
        assert Bundle(tmp_path / "out").get_verified_file(name).stat().st_size > 4_000_000
    assert manifest.parity["int8.onnx"].worst_cosine >= 0.98


@pytest.mark.parametrize("preset", ["mhn6-ide", "mhn6-pcb"])
def test_mhn6_presets_build_engines(preset):
    config = load_config(preset).model
    graph = trace_network(MixedOrderNetwork(config), half=True).SerializeToString()
    assert len(build_engine(graph, (8, *config.input_size, 3), "sm89")) > 50_000_000


def test_detector_export_passes_parity_and_builds_engines(tmp_path):
    manifest = export("bundled-detector", tmp_path / "out", trt=True, target="sm89", int8=True, max_batch=2)
    assert (manifest.kind, manifest.parity["fp16.onnx"].worst_cosine > 0.999) == ("detector", True)
    for name in ("fp16-sm89.engine", "int8-sm89.engine"):
        assert Bundle(tmp_path / "out").get_verified_file(name).stat().st_size > 1_000_000


def test_unknown_target_error_lists_supported_targets(bundle):
    with pytest.raises(MslgError, match="sm89"):
        build_engine(Bundle(bundle).read_graph("fp16"), Bundle(bundle).largest_input, "sm90")
