import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mslg import SAMPLE_VIDEO, MslgError
from mslg.data.crowds import CrowdSynthesizer
from mslg.data.mosaic import MosaicConfig, MosaicGenerator
from mslg.data.scenes import IGNORED, PERSON, LabelledScene, Scene, load_scenes
from mslg.detections import Detections
from mslg.geometry import compute_iou
from mslg.images import crop_image, encode_jpeg
from mslg.models.checkpoint import load_network
from mslg.models.config import DetectorConfig
from mslg.models.detector import PersonDetector
from mslg.runtime.detection.cells import decode_boxes, make_cell_grid
from mslg.runtime.detection.detector import Detector
from mslg.runtime.inference.checkpoint_header import read_header
from mslg.training.config import load_config
from mslg.training.detection.labels import fuse_detections, store_detections
from mslg.training.detection.objective import assign_targets
from mslg.training.detection.tiling import make_tiles, merge_tiles
from mslg.training.loop import train
from tests.support import programs

SMALL_SETTINGS = [
    "init=random",
    "model.backbone=mobilenetv4_conv_small_035",
    "model.neck_width=16",
    "model.head_width=16",
]
SMALL_SETTINGS += ["mosaic.side=96", "mosaic.crowd=0", "batch_mosaics=8", "optimiser.freeze_stem=false", "device=cpu"]


def make_rectangle_scene(index):
    """Return an image with a red rectangle that represents a person, and the rectangle's detection."""
    rng = np.random.default_rng(index)
    image, (left, top) = rng.integers(60, 120, (96, 128, 3), np.uint8), rng.integers(5, [100, 40])
    image[top : top + 48, left : left + 20] = 230, 20, 20
    return image, np.array([[left, top, left + 20, top + 48, 0.9]], np.float32)


@pytest.fixture(scope="module")
def scene_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("posts")
    for index in range(40):
        (directory / f"{index:02d}.jpg").write_bytes(encode_jpeg(make_rectangle_scene(index)[0]))
    store_detections(
        directory / "teacher.npz", load_scenes(directory), [make_rectangle_scene(index)[1] for index in range(40)]
    )
    return directory


def make_config(scene_directory, *overrides, **values):
    return load_config(
        "detector", None, [*SMALL_SETTINGS, *overrides], teachers=[str(scene_directory / "teacher.npz")], **values
    )


@pytest.mark.slow
def test_a_detector_learns_from_a_teacher_file(scene_directory, tmp_path):
    train(
        [scene_directory],
        tmp_path,
        make_config(scene_directory, "optimiser.muon_step=0.04", "optimiser.rate=0.01", epochs=20),
    )
    image, expected = make_rectangle_scene(99)
    with pytest.raises(MslgError, match="detects no person in the validation image"):  # trained only on rectangles
        Detector(str(tmp_path)).detect([image])
    [detections] = Detector(str(tmp_path), validate=False).detect([image], min_score=0.1)
    assert compute_iou(expected, detections.xyxy[:1]) > 0.6


@pytest.mark.slow
def test_resumed_run_ends_with_identical_weights(scene_directory, tmp_path, monkeypatch):
    uninterrupted = train([scene_directory], tmp_path / "whole", make_config(scene_directory, epochs=2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("mslg.training.loop._Trainer._compute_validation_score", lambda trainer: 1 / 0)
        train([scene_directory], tmp_path / "cut", make_config(scene_directory, "save_every_s=0", epochs=2))
    resumed = train([scene_directory], tmp_path / "cut", make_config(scene_directory, epochs=2), resume=True)
    assert read_header(resumed)["weights_hash"] == read_header(uninterrupted)["weights_hash"]


@pytest.mark.slow
def test_bundled_detector_adapts_to_video_and_meets_minimum_ap(tmp_path):
    options = "--preset", "detector", "--init", "bundled", "--teacher", "bundled", "--max-steps", 1
    process = programs.run_mslg(
        "train", SAMPLE_VIDEO, *options, "--set=optimiser.muon_step=0.001", "--out", tmp_path / "run"
    )
    assert "Training on 12 images" in process.stderr
    assert "leaked" not in process.stderr
    assert isinstance(load_network(tmp_path / "run/model.safetensors"), PersonDetector)
    ground_truth_path = SAMPLE_VIDEO.with_name("sample.det.txt")
    scores = programs.run_mslg(
        "evaluate", SAMPLE_VIDEO, "--truth", ground_truth_path, "--detector", tmp_path / "run", "--json"
    )
    assert json.loads(scores.stdout)["AP"] > 75


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [("empty_sets=['nights']", "no set 'nights'"), ("teachers=['gone.npz']", "not a teacher file")],
)
def test_unknown_set_and_missing_teacher_file_are_reported(scene_directory, tmp_path, setting, expected_message):
    with pytest.raises(MslgError, match=expected_message):
        train([scene_directory], tmp_path, load_config("detector", None, [*SMALL_SETTINGS, setting]))


@pytest.mark.slow
def test_weights_do_not_depend_on_loader_processes(scene_directory, tmp_path, monkeypatch):
    config = make_config(scene_directory, epochs=1)
    expected = read_header(train([scene_directory], tmp_path / "inline", config))
    monkeypatch.setattr("mslg.training.loader._get_process_count", lambda task, worker: 2)
    assert (
        read_header(train([scene_directory], tmp_path / "forked", config))["weights_hash"] == expected["weights_hash"]
    )


def test_fusion_labels_two_votes_as_person_and_one_vote_as_ignored():
    first = np.array([[0, 0, 20, 60, 0.9], [100, 0, 120, 60, 0.9], [200, 0, 220, 60, 0.2]])
    second = np.array([[3, 0, 23, 60, 0.45]])
    labels = fuse_detections([first, second, np.empty((0, 5))])
    np.testing.assert_allclose(labels, [[1, 0, 21, 60, PERSON], [100, 0, 120, 60, IGNORED]])


@given(seed=st.integers(0, 1000))
def test_mosaic_labels_align_with_people(scene_directory, seed):
    scenes = [
        LabelledScene(
            Scene(scene_directory / f"{index:02d}.jpg"), make_rectangle_scene(index)[1] * [1, 1, 1, 1, 1 / 0.9]
        )
        for index in range(4)
    ]
    scenes = [LabelledScene(scene, labels.round()) for scene, labels in scenes]
    image, labels = MosaicGenerator([scenes], MosaicConfig(crowd=0, grey=0), 0).generate_mosaic(
        np.random.default_rng(seed)
    )
    is_red = image[..., 0].astype(int) - image[..., 1] > 100
    assert all(crop_image(is_red, box).mean() > 0.8 for box in labels[labels[:, 4] == PERSON, :4])
    assert is_red.sum() < 1.15 * np.prod(labels[:, 2:4] - labels[:, :2], 1).sum() + 300


@given(seed=st.integers(0, 1000))
def test_pasted_people_lie_within_their_labels(scene_directory, seed):
    source_image = np.full((200, 160, 3), 90, np.uint8)
    source_image[50:150, 60:100] = 230, 20, 20
    scene = Scene(scene_directory, frame=1, jpeg=encode_jpeg(source_image))
    rng = np.random.default_rng(seed)
    crowds = CrowdSynthesizer([LabelledScene(scene, np.array([[60, 50, 100, 150, PERSON]]))] * 8, rng)
    image = np.full((160, 224, 3), 90, np.uint8)
    labels = crowds.paste_crowd(image, np.empty((0, 5)), rng)
    is_red = image[..., 0].astype(int) - image[..., 1] > 60
    is_inside = (labels[:, :2] >= 0).all(1) & (labels[:, 2:4] <= [224, 160]).all(1)
    assert all(crop_image(is_red, box).mean() > 0.1 for box in labels[is_inside & (labels[:, 4] == PERSON), :4])
    for box in labels[:, :4]:
        crop_image(is_red, box + np.array([-2, -2, 2, 2]))[:] = False
    assert not is_red.any()


@given(height=st.integers(32, 2000), width=st.integers(32, 2000), tiles_per_side=st.integers(1, 5))
def test_tiles_cover_the_image_and_have_one_size(height, width, tiles_per_side):
    whole, *tiles = make_tiles((height, width), tiles_per_side)
    assert whole.tolist() == [0, 0, width, height]
    is_covered = np.full((height, width), tiles_per_side == 1)
    for tile in tiles:
        crop_image(is_covered, tile)[:] = True
    assert is_covered.all()
    assert len({crop_image(is_covered, tile).shape for tile in tiles}) == min(tiles_per_side - 1, 1)


def test_merging_tiles_drops_truncated_boxes_and_duplicates():
    tiles = make_tiles((100, 100), 2)
    assert tiles[[1, 4]].tolist() == [[0, 0, 60, 60], [40, 40, 100, 100]]
    truncated, duplicate, at_image_edge = [50, 10, 60, 40, 0.9], [5, 5, 15, 15, 0.5], [50, 30, 60, 60, 0.75]
    by_tile = [[[45, 45, 55, 55, 1]], [truncated], [], [], [duplicate, at_image_edge]]
    merged = merge_tiles(
        tiles, [Detections.from_rows(np.array(rows, np.float32).reshape(-1, 5)) for rows in by_tile]
    ).to_rows()
    assert merged.tolist() == [[45, 45, 55, 55, 1], [90, 70, 100, 100, 0.75]]


def test_assignment_targets_cells_in_person_box_and_masks_ignored_box():
    grid = make_cell_grid((64, 64))
    boxes = torch.from_numpy(decode_boxes(grid, np.tile(np.float32([1, 2, 1, 2]), (len(grid), 1))))[None]
    centres = torch.from_numpy((grid[:, :2] + 0.5) * grid[:, 2:])
    labels = torch.tensor([[[4, 4, 20, 36, PERSON], [40, 40, 64, 64, IGNORED], [0, 0, 0, 0, 0.0]]])
    target_boxes, scores, loss_mask = assign_targets(boxes, torch.full((1, len(grid)), 0.5), centres, labels)
    assert (centres[scores.argmax()].tolist(), scores.max()) == ([12, 20], pytest.approx(1))
    assert (target_boxes[scores > 0] == labels[0, 0, :4]).all()
    assert (~loss_mask[0]).equal((centres > 40).all(1))


def test_strided_depthwise_training_path_matches_eval_output():
    network = PersonDetector(DetectorConfig(backbone="mobilenetv4_conv_small_035"))
    layer = network.stages[1][0].dw_mid.conv
    features = torch.randn(2, layer.in_channels, 12, 10)
    torch.testing.assert_close(layer.train()(features), layer.eval()(features))
