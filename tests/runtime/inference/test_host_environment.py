"""Tests of thread counts, cgroup quotas, forking, CPU backend selection and GPU decoding."""

import subprocess
import sys

import numpy as np
import pytest

from mslg import Embedder
from mslg.runtime.detection.detector import Detector
from mslg.runtime.inference import threads
from mslg.runtime.inference.backends import backend_benchmark
from mslg.runtime.inference.bundle import compute_min_cosine
from mslg.runtime.pipeline.sample import load_sample_crops
from mslg.runtime.video import gpu
from tests.support.footage import load_sample_frame

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("omp_num_threads", "cgroup_files", "expected_count"),
    [
        ("4,2", {}, 4),
        ("0", {}, 16),
        ("many", {"cpu.max": "max 100000"}, 16),
        ("", {"cpu.max": "150000 100000"}, 2),
        ("", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_thread_count_respects_omp_num_threads_and_cgroup_quota(
    tmp_path, monkeypatch, omp_num_threads, cgroup_files, expected_count
):
    (tmp_path / "cpu").mkdir()
    for name, text in cgroup_files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(16))
    monkeypatch.setenv("OMP_NUM_THREADS", omp_num_threads)
    assert threads.get_thread_count() == expected_count


def test_embedder_created_before_fork_works_in_child():
    program = """
import os, numpy, mslg
os.environ["OMP_NUM_THREADS"] = "2"
embedder, crops = mslg.Embedder(backend="cpu"), [numpy.zeros((90, 40, 3), "uint8")] * 16
before = embedder.embed(crops)
if not os.fork():
    print((embedder.embed(crops) == before).all(), flush=True)
    embedder.close()
    os._exit(0)
os.wait()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "True\n"


def test_concurrent_first_openvino_calls_do_not_deadlock():
    program = """
import sys, threading, numpy
from concurrent.futures import ThreadPoolExecutor
from mslg.runtime.inference.backends.openvino import OpenVinoBackend
from mslg.runtime.inference.networks import open_network
network, barrier = open_network(None), threading.Barrier(2)
backend, crop = OpenVinoBackend(network, "int8"), numpy.zeros((1, *network.largest_input[1:]), "uint8")
sys.setswitchinterval(1e-6)
def run_backend(_):
    barrier.wait()
    return backend.run(crop)[0]
print(numpy.array_equal(*ThreadPoolExecutor(2).map(run_backend, range(2))))
"""
    for _ in range(8):  # the race condition occurs only on a process's first call
        assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=60) == "True\n"


@pytest.mark.parametrize(("speed_ratio", "expected_backend"), [(1.15, "cpu-int8"), (1.25, "openvino-int8")])
def test_openvino_is_default_above_min_speed_ratio(tmp_path, monkeypatch, speed_ratio, expected_backend):
    monkeypatch.setenv("MSLG_CACHE", str(tmp_path))
    monkeypatch.setattr(backend_benchmark, "measure_speed_ratio", iter([speed_ratio]).__next__)
    assert [Embedder().backend for _ in range(2)] == [expected_backend] * 2


def test_openvino_matches_onnx_runtime_and_loads_no_telemetry():
    crops = load_sample_crops()[:21]
    expected = Embedder(backend="cpu-fp32").embed(crops)
    assert compute_min_cosine(Embedder(backend="openvino-fp32").embed(crops), expected) > 0.99999
    assert compute_min_cosine(Embedder(backend="openvino").embed(crops), expected) > 0.98
    openvino_detections, onnx_detections = (
        Detector(backend=name).detect([load_sample_frame()])[0].to_rows() for name in ("openvino-fp32", "cpu-fp32")
    )
    np.testing.assert_allclose(openvino_detections, onnx_detections, atol=0.01)
    assert sys.modules["openvino_telemetry"] is None


@pytest.mark.parametrize(("pixel_error", "expect_gpu"), [(0, True), (9, False)])
def test_gpu_decoding_is_enabled_only_if_frames_match_cpu(monkeypatch, pixel_error, expect_gpu):
    frames = np.zeros((2, 4, 4, 3), np.int16)
    monkeypatch.setattr(gpu, "_decode_sample_frames", lambda **options: frames + pixel_error * len(options))
    monkeypatch.setattr(gpu, "find_gpu_decoding_error", gpu.find_gpu_decoding_error.__wrapped__)
    assert ("hwaccel" in gpu.get_decoding_options()) == expect_gpu
