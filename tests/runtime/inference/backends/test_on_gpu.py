"""Tests on a real GPU, selected with `pytest -m gpu`. Each skips only if the library that it uses is not installed.

The cases on the `recording` backend need no GPU. They keep these tests' own logic checked.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import mslg
from mslg import Embedder, MslgError
from mslg.evaluation.camera_footage import write_camera_files
from mslg.geometry import compute_iou
from mslg.images import stack_crops
from mslg.runtime.detection.detector import Detector
from mslg.runtime.inference.backends import cuda
from mslg.runtime.inference.backends.registry import FAMILIES
from mslg.runtime.inference.batch_scheduler import BatchWait
from mslg.runtime.inference.bundle import MIN_COSINE, compute_min_cosine
from mslg.runtime.pipeline.sample import load_sample_crops
from mslg.runtime.video import gpu
from mslg.runtime.video.reader import VideoFile
from tests.support.footage import BOXES, load_sample_frame, make_walk, write_scene_video


def mark_gpu_cases(*backend_names):
    return [pytest.param(name, marks=pytest.mark.gpu) for name in backend_names]


SIMULATED = pytest.param("recording-fp32", marks=pytest.mark.slow)


@pytest.fixture
def backend(request, recording_backend):
    """Return the parametrised backend name, or skip the test if that backend cannot use a GPU here."""
    try:
        family = FAMILIES[request.param.partition("-")[0]]()
        description = family.describe()
    except MslgError as error:
        pytest.skip(str(error))
    if not family.uses_gpu:
        pytest.skip(description)
    return request.param


def assert_same_boxes(actual, expected, min_iou):
    """Assert that each high-confidence box on either side has a match of any confidence on the other."""
    assert expected.is_high_confidence.any()
    iou = compute_iou(actual.xyxy, expected.xyxy)
    assert iou.max(1)[actual.is_high_confidence].min() > min_iou
    assert iou.max(0)[expected.is_high_confidence].min() > min_iou


@pytest.mark.gpu
@pytest.mark.parametrize("row_count", [1, 5, 8, 43])
def test_cuda_runner_round_trips_every_row(row_count):
    pytest.importorskip("cuda.bindings.runtime")

    def prepare_enqueue(slot, batch_size):
        direction = cuda.import_cuda_runtime().cudaMemcpyKind.cudaMemcpyDeviceToDevice
        return lambda: cuda.call_runtime(
            "cudaMemcpyAsync",
            slot.device_addresses[1],
            slot.device_addresses[0],
            batch_size * 1000,
            direction,
            slot.stream,
        )

    batch = np.random.default_rng(0).integers(256, size=(row_count, 1000), dtype=np.uint8)
    with closing(cuda.CudaRunner([cuda.RowSpec((1000,), batch.dtype)] * 2, 8, prepare_enqueue)) as runner:
        for rows in (batch, 255 - batch):
            assert np.array_equal(runner.run(rows)[0], rows)


@pytest.mark.parametrize(
    "backend", mark_gpu_cases("tensorrt-fp16", "cuda-fp16", "torch-fp16", "torch-fp32"), indirect=True
)
def test_embedder_passes_parity_check_on_gpu(backend):
    from mslg.export import parity
    from mslg.models.checkpoint import load_network
    from mslg.models.deploy import run_eagerly
    from mslg.runtime.inference.bundle import locate_checkpoint

    with Embedder(backend=backend) as embedder:
        crops = stack_crops(load_sample_crops()[:64], 64, embedder.input_size)
        expected = run_eagerly(load_network(locate_checkpoint(None)), crops)
        assert parity.check_parity(backend, backend.split("-")[1], embedder.embed, crops, expected, 64) > 0.999


@pytest.mark.gpu
def test_mixed_precision_training_converges(market, tmp_path):
    import torch

    from mslg.evaluation.evaluator import evaluate
    from mslg.training.loop import train
    from tests.support import tiny

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    assert evaluate(market, train([market], tmp_path, tiny.make_config("device=cuda", epochs=20))).mean_ap > 85


@pytest.mark.parametrize("backend", mark_gpu_cases("tensorrt-int8"), indirect=True)
def test_int8_embedder_engine_matches_cpu(backend, tmp_path):
    from mslg.export.exporter import export

    manifest = export("bundled", tmp_path / "bundle", trt=True, int8=True)
    (engine_name,) = (name for name in manifest.engines if name.startswith("int8"))
    assert manifest.parity[engine_name].worst_cosine >= MIN_COSINE["int8"]
    crops = load_sample_crops()[:131]  # two full batches and an odd remainder
    with Embedder(tmp_path / "bundle", backend) as embedder, Embedder(backend="cpu-fp32") as cpu_embedder:
        assert compute_min_cosine(embedder.embed(crops), cpu_embedder.embed(crops)) >= MIN_COSINE["int8"]


@pytest.mark.parametrize("backend", mark_gpu_cases("tensorrt-int8"), indirect=True)
def test_int8_detector_engine_passes_parity_check(backend, tmp_path):
    from mslg.export.exporter import export

    manifest = export("bundled-detector", tmp_path / "bundle", trt=True, int8=True)
    (engine_name,) = (name for name in manifest.engines if name.startswith("int8"))
    assert manifest.parity[engine_name].worst_cosine >= MIN_COSINE["int8"]


@pytest.mark.parametrize("backend", mark_gpu_cases("tensorrt", "cuda"), indirect=True)
def test_detector_matches_reference_boxes_on_gpu(backend):
    with closing(Detector(backend=backend)) as detector:
        assert (compute_iou(np.array(BOXES), detector.detect([load_sample_frame()])[0].xyxy).max(1) > 0.5).all()


@pytest.mark.parametrize("backend", [*mark_gpu_cases("tensorrt", "cuda"), SIMULATED], indirect=True)
def test_batched_detection_gives_each_frame_its_cpu_boxes(backend):
    frames = [load_sample_frame(number) for number in (1, 12, 23, 34, 45)]
    with closing(Detector(backend="cpu-fp32")) as cpu_detector:
        # The CPU gets the padding that a GPU adds, since padding changes the scores near the frame's edges.
        layout = cpu_detector.compute_input_layout(frames[0].shape[:2])._replace(input_size=(448, 608))
        expected = cpu_detector.detect_scaled(frames, layout)
    with closing(Detector(backend=backend, batch_size=4)) as detector, ThreadPoolExecutor(len(frames)) as executor:
        assert detector.merges_requests()
        from_one_call = detector.detect_scaled(frames, layout)  # a full batch and a remainder
        from_cameras = executor.map(lambda frame: detector.detect_scaled([frame], layout, BatchWait(1, 4))[0], frames)
        for actual, cpu_detections in zip([*from_one_call, *from_cameras], expected * 2, strict=True):
            assert_same_boxes(actual, cpu_detections, min_iou=0.9)


@pytest.mark.gpu
def test_gpu_decoding_gives_cpu_frames(tmp_path, monkeypatch):
    decoding_error = gpu.find_gpu_decoding_error()
    if decoding_error.startswith(("FFmpeg cannot use a GPU", "MSLG_GPU_DECODING")):  # such as without libnvcuvid
        pytest.skip(decoding_error)
    assert not decoding_error
    (path,) = write_camera_files(tmp_path, 1, 3)
    gpu_frames = list(VideoFile(path).read_frames())
    monkeypatch.setattr(gpu, "get_decoding_options", dict)
    for gpu_frame, cpu_frame in zip(gpu_frames, VideoFile(path).read_frames(), strict=True):
        assert (gpu_frame.number, gpu_frame.time_s) == (cpu_frame.number, cpu_frame.time_s)
        for size in (None, (378, 672)):  # for crops, and for the detector
            assert np.abs(gpu_frame.rgb(size).astype(np.int16) - cpu_frame.rgb(size)).mean() < 1


@pytest.mark.parametrize("backend", [*mark_gpu_cases("tensorrt", "cuda", "torch"), SIMULATED], indirect=True)
def test_reid_assigns_the_same_ids_as_on_cpu(backend, tmp_path):
    scenes = {
        "door": [make_walk(0, 0, 2.5, 10, 150), make_walk(1, 0.6, 3, 420, 280)],
        "hall": [make_walk(1, 0, 3, 10, 150), make_walk(3, 1.2, 3, 420, 280)],
    }
    videos = [write_scene_video(tmp_path / f"{name}.mp4", walks, 3)[0] for name, walks in scenes.items()]
    actual, expected = (mslg.reid(videos, backend=name) for name in (backend, "cpu-fp32"))
    assert actual.backend.startswith(backend)
    assert sorted(len(person.sightings) for person in expected.people) == [1, 1, 2]
    for person, cpu_person in zip(actual.people, expected.people, strict=True):
        assert person.identity == cpu_person.identity
        for sighting, cpu_sighting in zip(person.sightings, cpu_person.sightings, strict=True):
            assert sighting.camera == cpu_sighting.camera
            assert (sighting.start_s, sighting.end_s) == pytest.approx(
                (cpu_sighting.start_s, cpu_sighting.end_s), abs=0.25
            )
