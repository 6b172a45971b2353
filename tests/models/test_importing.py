"""The reference networks are torchvision's ResNet, changed as torchreid and fast-reid change it."""

import argparse
import re
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import normalize
from torchvision.models import resnet18

from mslg import Embedder, MslgError
from mslg.evaluation.evaluator import evaluate
from mslg.export.exporter import export
from mslg.images import IMAGENET, convert_to_nchw
from mslg.models.checkpoint import load_network
from mslg.models.importing import import_network
from mslg.training.config import load_config
from mslg.training.loop import train

pytestmark = pytest.mark.slow
CROPS = np.random.default_rng(0).integers(256, size=(2, 64, 32, 3), dtype=np.uint8)
PIXELS = torch.from_numpy(convert_to_nchw(CROPS, *IMAGENET, bgr=False)).float()


class SplitNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.IN, self.BN = nn.InstanceNorm2d(channels // 2, affine=True), nn.BatchNorm2d(channels // 2)

    def forward(self, features):
        first, second = features.chunk(2, 1)
        return torch.cat([self.IN(first), self.BN(second)], 1)


class AffinityBlock(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.theta, self.phi, self.g = (nn.Conv2d(channels, 1, 1) for _ in range(3))
        self.W = nn.Sequential(nn.Conv2d(1, channels, 1), nn.BatchNorm2d(channels))

    def forward(self, features):
        theta, phi, g = (layer(features).flatten(2) for layer in (self.theta, self.phi, self.g))
        affinity = theta.mT @ phi / phi.shape[2]
        return features + self.W((affinity @ g.mT).view(-1, 1, *features.shape[2:]))


def randomise_statistics(network):
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
            layer.running_mean.normal_(std=0.1), layer.running_var.uniform_(0.5, 2)
    return network.eval().requires_grad_(False)


def make_resnet(last_stride):
    torch.manual_seed(0)
    resnet = resnet18()
    resnet.layer4[0].conv1.stride = resnet.layer4[0].downsample[0].stride = (last_stride, last_stride)
    resnet.fc = nn.Identity()
    return resnet


def save_torchreid(path, has_fc=False, **options):
    """Write a checkpoint as torchreid's engine does under DataParallel, and return its embeddings of CROPS."""
    resnet = make_resnet(1 if has_fc else 2)
    if has_fc:
        resnet.fc = nn.Sequential(nn.Linear(512, 24), nn.BatchNorm1d(24), nn.ReLU())
    resnet.classifier = nn.Linear(24 if has_fc else 512, 7)
    weights = nn.ModuleDict({"module": randomise_statistics(resnet)}).state_dict()
    torch.save({"state_dict": weights, "rank1": np.float32(0.9), "scheduler": Counter([20])}, path, **options)
    return normalize(resnet(PIXELS))


def save_fast_reid(path, last_stride=1, power=1.0, is_sbs=False, reduced_size=0):
    """Write a checkpoint as fast-reid's trainer does, and return its embeddings of CROPS."""
    resnet, heads = make_resnet(last_stride), nn.Module()
    resnet.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True)
    reduction = [nn.Conv2d(512, reduced_size, 1, bias=False)] if reduced_size else []
    heads.bottleneck = nn.Sequential(*reduction, nn.BatchNorm2d(reduced_size or 512))
    heads.weight = nn.Parameter(torch.zeros(7, reduced_size or 512))
    if is_sbs:
        for block in (*resnet.layer1, *resnet.layer2, *resnet.layer3):
            block.bn1 = SplitNorm(block.conv1.out_channels)
        resnet.NL_2 = nn.ModuleList([AffinityBlock(128)])
        heads.pool_layer = nn.ParameterDict({"p": torch.tensor([power])})
    model = randomise_statistics(nn.ModuleDict({"backbone": resnet, "heads": heads}))
    torch.save({"model": model.state_dict(), "epoch": 59, "metric": np.float64(90)}, path)
    layers = [resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool, resnet.layer1, resnet.layer2]
    features = nn.Sequential(*layers, *getattr(resnet, "NL_2", []), resnet.layer3, resnet.layer4)(PIXELS)
    pooled = features.clamp_min(1e-6).pow(power).mean((2, 3), keepdim=True).pow(1 / power)
    return normalize(heads.bottleneck(pooled).flatten(1))


def assert_embeddings_equal(network, expected):
    torch.testing.assert_close(network(torch.from_numpy(CROPS)), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("has_fc", [False, True])
def test_torchreid_checkpoint_keeps_its_embeddings(tmp_path, has_fc):
    path = tmp_path / "model.pth.tar-60"
    expected = save_torchreid(path, has_fc)
    assert_embeddings_equal(import_network(path), expected)
    assert Embedder(path).input_size == (256, 128)


def test_command_in_error_converts_a_checkpoint_from_before_pytorch_1_6(tmp_path, monkeypatch):
    old_path, new_path = tmp_path / "old.pth", tmp_path / "weights.pth"
    expected = save_torchreid(old_path, _use_new_zipfile_serialization=False)
    with pytest.raises(MslgError, match=r"PyTorch before 1\.6") as error:
        Embedder(old_path)
    monkeypatch.setattr(sys, "argv", ["-c", str(old_path), str(new_path)])
    exec(re.search(r'python -c "(.*)"', str(error.value))[1], {})
    assert_embeddings_equal(import_network(new_path), expected)


@pytest.mark.parametrize(
    ("options", "recipe", "input_size"),
    [({}, "BoT", (256, 128)), ({"is_sbs": True, "power": 2.5, "reduced_size": 32}, "SBS", (384, 128))],
)
def test_fast_reid_checkpoint_keeps_its_embeddings(tmp_path, caplog, options, recipe, input_size):
    expected = save_fast_reid(tmp_path / "model_final.pth", **options)
    network = import_network(tmp_path / "model_final.pth")
    assert_embeddings_equal(network, expected)
    assert network.config.input_size == input_size
    assert f"{recipe} recipe are assumed" in caplog.text


def test_fast_reid_configuration_sets_what_the_checkpoint_omits(tmp_path):
    expected = save_fast_reid(tmp_path / "model.pth", last_stride=2, power=3)
    text = "INPUT:\n  SIZE_TEST: [64, 32]\nMODEL:\n  BACKBONE: {LAST_STRIDE: 2}\n  HEADS: {POOL_LAYER: gempool}\n"
    (tmp_path / "config.yaml").write_text(text)
    np.testing.assert_allclose(Embedder(tmp_path / "model.pth").embed(CROPS), expected, atol=1e-5)
    for invalid_text, expected_message in (
        (text.replace("gempool", "GlobalMaxPool"), "neither average nor GeM"),
        (text + "  PIXEL_MEAN: [127.5, 127.5, 127.5]", "not ImageNet's"),
        (text.replace("64, 32", "64"), r"config\.yaml: .*SIZE_TEST"),
    ):
        (tmp_path / "config.yaml").write_text(invalid_text)
        with pytest.raises(MslgError, match=expected_message):
            Embedder(tmp_path / "model.pth")


def test_export_evaluate_and_init_accept_a_pth_file(market, tmp_path):
    path = tmp_path / "model.pth"
    expected = save_fast_reid(path, is_sbs=True, power=2.5)
    (tmp_path / "model.yml").write_text("INPUT: {SIZE_TEST: [64, 32]}")
    export(path, tmp_path / "bundle", precisions=["fp32"], max_batch=2)
    np.testing.assert_allclose(Embedder(tmp_path / "bundle").embed(CROPS), expected, atol=1e-4)
    assert evaluate(market, path).mean_ap == pytest.approx(evaluate(market, tmp_path / "bundle").mean_ap)
    config = load_config("finetune", None, ["batch_people=2", "device=cpu"], init=str(path), max_steps=1)
    before, after = import_network(path), load_network(train([market], tmp_path / "run", config))
    assert not before.back[0].conv1.weight.equal(after.back[0].conv1.weight)
    torch.testing.assert_close(before.back[0].conv1.weight, after.back[0].conv1.weight, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("make_content", "expected_message"),
    [
        (lambda: {"conv1.conv.weight": torch.zeros(1)}, "not a supported ResNet.*mslg export MODEL.onnx"),
        (lambda: resnet18().state_dict(), "image classifier.*model.backbone=resnet18"),
        (lambda: make_resnet(2).state_dict() | {"conv5.weight": torch.zeros(1)}, "conv5.*MODEL.onnx"),
        (lambda: {"args": argparse.Namespace()}, r"Python objects.*\n.*torch\.save"),
        (lambda: {"epoch": 3}, "has no state dict"),
    ],
)
def test_unusable_pth_error_says_how_to_proceed(tmp_path, make_content, expected_message):
    torch.save(make_content(), tmp_path / "other.pth")
    with pytest.raises(MslgError, match=rf"other\.pth.*{expected_message}"):
        Embedder(tmp_path / "other.pth")
