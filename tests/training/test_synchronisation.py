"""A tensor on the meta device has no values, so any operation that would make the host wait for a GPU fails on it."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import generalized_box_iou_loss

from mslg.training.config import load_config
from mslg.training.detection.objective import compute_giou_loss
from mslg.training.detection.task import DetectorTask
from mslg.training.devices import Worker
from mslg.training.embedding.task import EmbedderTask
from mslg.training.loader import iterate_batches
from mslg.training.loop import _Trainer
from tests.support import tiny


def run_step_without_values(task, config, output_directory, monkeypatch):
    """Return the loss terms of one whole step: augmentation, both passes, clipping and the optimisers."""
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs))
    worker = Worker(torch.device("meta"), torch.float32, 0, 1)
    return _Trainer(task, config, worker, output_directory)._run_step(next(iterate_batches(task, worker, 0, 1)))


@pytest.mark.slow
def test_embedder_step_reads_no_value_from_the_device(market, tmp_path, monkeypatch):
    transforms = ("flip", "erase", "shift", "box", "colour", "grey", "blur", "occlude")
    config = tiny.make_config(*(f"augment.{name}=1" for name in transforms), teacher="bundled", max_steps=1)
    terms = run_step_without_values(EmbedderTask([market], config, tmp_path, False), config, tmp_path, monkeypatch)
    assert terms.keys() == {"identity", "sft", "adversary", "triplet", "distillation"}


@pytest.mark.slow
def test_detector_step_reads_no_value_from_the_device(tmp_path, monkeypatch):
    tiny.write_image(tmp_path / "a.jpg").with_suffix(".txt").write_text("0 0.5 0.5 0.5 0.9")
    overrides = ["init=random", "model.backbone=mobilenetv4_conv_small_035", "mosaic.side=64", "batch_mosaics=2"]
    config = load_config("detector", None, overrides)
    terms = run_step_without_values(DetectorTask([tmp_path], config, tmp_path, False), config, tmp_path, monkeypatch)
    assert terms.keys() == {"score", "box"}


@given(seed=st.integers(0, 1000))
def test_giou_loss_matches_torchvision(seed):
    starts, sizes = torch.from_numpy(np.random.default_rng(seed).uniform(1, 50, (2, 2, 20, 2)))
    boxes, targets = torch.cat([starts, starts + sizes], -1)
    torch.testing.assert_close(compute_giou_loss(boxes, targets), generalized_box_iou_loss(boxes, targets))
