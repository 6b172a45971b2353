"""Tests of the TensorRT backend's call sequence, on a fake GPU."""

from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import pytest

from mslg import Embedder, MslgError
from mslg.export.exporter import export
from mslg.runtime.detection.detector import Detector
from mslg.runtime.inference.backends import backend_benchmark, cuda, engines, tensorrt
from mslg.runtime.inference.backends.engines import build_engine
from tests.support.footage import load_sample_frame

trt = pytest.importorskip("tensorrt_rtx")
from tests.support.fake_gpu import FakeCuda, make_fake_engine  # noqa: E402


@pytest.fixture
def gpu(rtx, monkeypatch):
    """Simulate standard TensorRT, which has the same classes as TensorRT-RTX but leaves graph capture to mslg."""
    monkeypatch.setattr(engines, "is_rtx", lambda library: False)
    return rtx


@pytest.fixture
def rtx(bundle, monkeypatch, tmp_path):
    """Simulate TensorRT-RTX on a fake GPU with an empty cache, and record the engine builds."""
    fake_cuda, runtime, build_calls = FakeCuda(), create_autospec(trt.Runtime, instance=True), []
    runtime.deserialize_cuda_engine.return_value = make_fake_engine(fake_cuda, bundle)
    monkeypatch.setenv("MSLG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(backend_benchmark, "is_openvino_faster", lambda: False)  # the empty cache has no result
    monkeypatch.setattr(cuda, "import_cuda_runtime", lambda: fake_cuda)
    monkeypatch.setattr(engines, "import_tensorrt", lambda ahead_of_time=False: trt)
    monkeypatch.setattr(trt, "Runtime", lambda logger: runtime)
    monkeypatch.setattr(engines, "build_engine", lambda *arguments: build_calls.append(arguments) or b"engine")
    return SimpleNamespace(cuda=fake_cuda, runtime=runtime, build_calls=build_calls)


def make_crops(crop_count):
    return np.random.default_rng(crop_count).integers(256, size=(crop_count, 32, 16, 3), dtype=np.uint8)


def test_buffers_are_reused_across_batch_sizes_and_freed_on_close(gpu, bundle):
    with Embedder(bundle) as embedder:
        assert embedder.backend == "tensorrt-fp16"
        allocation_count = gpu.cuda.cudaMallocHost.call_count
        for crop_count in (0, 1, 3, 8, 9, 29, 3):
            expected = Embedder(bundle, "cpu-fp32").embed(make_crops(crop_count))
            np.testing.assert_allclose(embedder.embed(make_crops(crop_count)), expected, atol=1e-5)
        assert gpu.cuda.cudaMallocHost.call_count == allocation_count
    assert gpu.cuda.resources == {}
    with pytest.raises(MslgError, match="closed"):
        embedder.embed(make_crops(1))


def test_device_index_selects_gpu_and_leaves_callers_device_unchanged(gpu, bundle):
    with Embedder(bundle, device_index=1) as embedder:
        gpu.cuda.cudaSetDevice.reset_mock()
        embedder.embed(make_crops(3))
        assert [call.args for call in gpu.cuda.cudaSetDevice.call_args_list] == [(1,), (0,)]
        assert cuda.call_runtime("cudaGetDevice") == 0
    with pytest.raises(MslgError, match="device_index=2, but CUDA finds 2 GPU"):
        Embedder(bundle, device_index=2)


def test_second_chunk_is_enqueued_before_first_is_synchronised(gpu, bundle):
    with Embedder(bundle, "tensorrt") as embedder:
        embedder.embed(make_crops(16))
        gpu.cuda.calls.clear()
        embedder.embed(make_crops(16))
        chunk_calls = ["cudaMemcpyAsync", "cudaGraphLaunch", "cudaMemcpyAsync"]
        assert gpu.cuda.calls == [
            "cudaGetDevice",
            "cudaSetDevice",
            *chunk_calls,
            *chunk_calls,
            "cudaStreamSynchronize",
            "cudaStreamSynchronize",
        ]


@pytest.mark.parametrize("function_name", ["cudaMalloc", "cudaStreamCreateWithFlags", "cudaMemcpyAsync"])
def test_cuda_error_names_function_and_releases_resources(gpu, bundle, function_name):
    gpu.cuda.failing_function = function_name
    with pytest.raises(MslgError, match=f"{function_name} failed with cudaErrorMemoryAllocation"):
        Embedder(bundle, "tensorrt")
    assert gpu.cuda.resources == {}


def test_engine_with_incorrect_outputs_is_rejected_on_load(gpu, bundle):
    gpu.runtime.deserialize_cuda_engine.return_value = make_fake_engine(gpu.cuda, bundle, gain=np.nan)
    with pytest.raises(MslgError, match="wrong results on tensorrt-fp16"):
        Embedder(bundle, "tensorrt")


def test_exported_engine_is_verified_and_rebuilt_once_on_another_gpu(gpu, checkpoint, tmp_path, caplog):
    manifest = export(checkpoint, tmp_path / "out", trt=True, precisions=["fp16"], max_batch=8)
    assert manifest.parity["fp16-sm89.engine"].worst_cosine > 0.999
    Embedder(tmp_path / "out", "tensorrt").close()
    assert len(gpu.build_calls) == 1
    gpu.cuda.minor_version = 6
    for _ in range(2):
        Embedder(tmp_path / "out", "tensorrt").close()
    assert len(gpu.build_calls) == 2
    assert caplog.text.count("matches this GPU") == 1


@pytest.mark.parametrize("function_name", ["cudaStreamBeginCapture", "cudaGraphInstantiate", "cudaGraphLaunch"])
def test_cuda_graph_failure_falls_back_to_direct_launch(gpu, bundle, function_name, caplog):
    gpu.cuda.failing_function = function_name
    with Embedder(bundle, "tensorrt") as embedder:
        np.testing.assert_allclose(
            embedder.embed(make_crops(19)), Embedder(bundle, "cpu-fp32").embed(make_crops(19)), atol=1e-5
        )
    assert (caplog.text.count("CUDA graphs do not work"), gpu.cuda.resources) == (1, {})


@pytest.mark.parametrize("failure_mode", ["fails at the first run", "gives wrong results"])
def test_automatic_embedder_backend_falls_back_from_faulty_gpu(gpu, bundle, failure_mode, caplog):
    if failure_mode == "gives wrong results":
        gpu.runtime.deserialize_cuda_engine.return_value = make_fake_engine(gpu.cuda, bundle, gain=-1)
    else:
        gpu.cuda.failing_function = "cudaMemcpyAsync"
    assert Embedder(bundle).backend == "cpu-fp32"
    assert "Falling back to cpu" in caplog.text


def test_automatic_detector_backend_falls_back_from_faulty_gpu(monkeypatch, gpu, caplog):
    zero_backend = SimpleNamespace(run=lambda batch: [np.zeros((len(batch), 5292, 5), np.float32)], close=lambda: None)
    monkeypatch.setattr(tensorrt, "TensorRtBackend", lambda network, precision, device_index: zero_backend)
    assert len(Detector().detect([load_sample_frame()])[0]) >= 4
    assert "wrong results on tensorrt-fp16" in caplog.text


def test_rtx_uses_internal_graph_capture_and_caches_kernels(rtx, bundle):
    runtime_config = rtx.runtime.deserialize_cuda_engine.return_value.create_runtime_config.return_value
    for _ in range(2):
        Embedder(bundle, "tensorrt").close()
    assert "cudaStreamBeginCapture" not in rtx.cuda.calls
    assert runtime_config.cuda_graph_strategy == trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
    runtime_config.create_runtime_cache.return_value.deserialize.assert_called_once_with(b"kernels")


def test_engine_cache_is_keyed_by_device_name(gpu, bundle):
    for device_name in (b"RTX 4060", b"RTX 4090", b"RTX 4060"):
        gpu.cuda.device_name = device_name
        Embedder(bundle, "tensorrt").close()
    assert len(gpu.build_calls) == 2


def test_unwritable_cache_only_logs_warning(gpu, bundle, tmp_path, caplog):
    (tmp_path / "cache").write_text("a file")
    assert Embedder(bundle).backend == "tensorrt-fp16"
    assert "Set MSLG_CACHE" in caplog.text


def test_outdated_driver_error_reports_required_and_installed_versions(gpu, bundle, tmp_path, monkeypatch):
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  535.183.01  Sun May 12")
    monkeypatch.setattr(cuda, "_DRIVER_VERSION_FILE", tmp_path / "version")
    gpu.cuda.failing_function, gpu.cuda.failure_status = (
        "cudaGetDevice",
        gpu.cuda.cudaError_t.cudaErrorInsufficientDriver,
    )
    with pytest.raises(
        MslgError, match=r"CUDA 13, which needs NVIDIA's driver 580 or later\. This machine has 535\.183"
    ):
        Embedder(bundle, "tensorrt")


def test_rejected_timing_cache_is_replaced(gpu, monkeypatch):
    config = create_autospec(trt.IBuilderConfig, instance=True)
    config.set_timing_cache.side_effect = [False, True]
    config.get_timing_cache.return_value = None
    builder = create_autospec(trt.Builder, instance=True)
    builder.configure_mock(
        **{"create_builder_config.return_value": config, "build_serialized_network.return_value": b"ok"}
    )
    monkeypatch.setattr(trt, "Builder", lambda logger: builder)
    monkeypatch.setattr(trt, "OnnxParser", lambda network, logger: SimpleNamespace(parse=bool))
    assert build_engine(b"graph", (8, 32, 16, 3)) == b"ok"
    assert config.create_timing_cache.call_count == 2
