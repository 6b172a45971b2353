import json

import numpy as np
import pytest
import timm
import torch

from mslg import Embedder, MslgError
from mslg.export.exporter import export
from mslg.models.backbones import build_backbone
from mslg.models.checkpoint import load_network, read_tensors, serialise_tensors
from mslg.models.config import ModelConfig
from mslg.models.deploy import prepare_for_inference, run_eagerly
from mslg.models.mhn import MixedOrderNetwork
from mslg.runtime.inference.bundle import Bundle, locate_checkpoint, locate_model
from mslg.training.config import load_config
from mslg.training.loop import train

SIZE = (64, 32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "attention_stride"),
    [
        ("test_resnet", {}, 8),
        ("test_convnext", {}, 8),
        ("test_efficientnet", {}, 8),
        ("mobilenetv3_small_050", {}, 8),
        ("swin_tiny_patch4_window7_224", {"img_size": SIZE}, 8),
        ("test_vit", {"img_size": SIZE}, 16),
    ],
)
def test_split_backbone_gives_timms_last_feature_map(name, options, attention_stride):
    torch.manual_seed(0)
    reference = timm.create_model(name, features_only=True, **options).eval()
    torch.manual_seed(0)
    backbone, pixels = build_backbone(ModelConfig(backbone=name, input_size=SIZE), False), torch.randn(2, 3, *SIZE)
    shared, expected = backbone.front.eval()(pixels), reference(pixels)[-1]
    assert shared.shape == (2, backbone.front_channels, SIZE[0] // attention_stride, SIZE[1] // attention_stride)
    torch.testing.assert_close(backbone.back.eval()(shared), expected.movedim(3, 1) if "swin" in name else expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "test_convnext"])
def test_backbone_trains_saves_and_exports_by_name_alone(name, market, tmp_path):
    overrides = [f"model.backbone={name}", f"model.input_size={list(SIZE)}", "device=cpu", "batch_people=2"]
    checkpoint = train([market], tmp_path / "run", load_config("edge", None, overrides, init="random", max_steps=2))
    export(checkpoint, tmp_path / "bundle", precisions=["fp32"], max_batch=2)
    crops = np.random.default_rng(0).integers(256, size=(2, *SIZE, 3), dtype=np.uint8)
    expected = run_eagerly(load_network(checkpoint), crops)
    np.testing.assert_allclose(Embedder(tmp_path / "bundle").embed(crops), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "expected_blocks"),
    [
        ([], (2, 2, 3)),
        (["model.backbone=resnet34.a1_in1k"], (2, 2, 3)),
        (["model.backbone=resnet101"], None),
        (["model.backbone=resnet101", "model.blocks=[1,1,1]"], (1, 1, 1)),
    ],
)
def test_presets_block_counts_apply_only_to_its_architecture(overrides, expected_blocks):
    assert load_config("edge", None, overrides).model.blocks == expected_blocks


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet"])
def test_last_stride_of_one_doubles_the_feature_map(name):
    backbone = build_backbone(ModelConfig(backbone=name, input_size=SIZE, last_stride=1), False)
    assert backbone.back(backbone.front(torch.zeros(2, 3, *SIZE))).shape[2:] == (4, 2)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"backbone": "convnxt"}, "not a timm model.*convnext_atto"),
        ({"backbone": "convnext_atto.typo"}, r"unknown tag.*convnext_atto\.d2_in1k"),
        ({"backbone": "test_convnext", "blocks": (1, 1, 1)}, "model.blocks applies only to ResNets"),
        ({"backbone": "test_resnet", "blocks": (1, 1, 2)}, r"more blocks.*\[1, 1, 1, 1\]"),
        ({"backbone": "test_convnext", "input_size": (8, 8)}, r"input_size = \[8, 8\]"),
        ({"backbone": "test_resnet", "head": ("bn",)}, "Set model.embedding_size="),
    ],
)
def test_invalid_model_error_names_the_setting(fields, expected_message):
    with pytest.raises(MslgError, match=expected_message):
        MixedOrderNetwork(ModelConfig(**fields))


def test_backbones_own_normalisation_is_saved():
    network = MixedOrderNetwork(ModelConfig(backbone="test_vit", input_size=SIZE, orders=()))
    assert network.state_dict()["mean"].flatten().tolist() == [127.5] * 3


@pytest.mark.slow
def test_folding_preserves_outputs_of_a_pre_activation_network():
    network = MixedOrderNetwork(ModelConfig(backbone="resnetv2_18", input_size=SIZE, orders=(1,)))
    images = torch.randint(256, (4, *SIZE, 3), dtype=torch.uint8)
    network(images)  # updates the BatchNorm statistics
    torch.testing.assert_close(prepare_for_inference(network)(images), network.eval()(images), atol=1e-5, rtol=0)


def test_bundled_checkpoint_keeps_its_embeddings_and_hash():
    network, (tensors, header) = load_network(locate_checkpoint(None)), read_tensors(locate_checkpoint(None))
    crops, expected = Bundle(locate_model(None)).load_reference()
    np.testing.assert_allclose(run_eagerly(network, crops), expected, atol=1e-5)
    assert network.config.model_dump(mode="json") == json.loads(header["model"])
    assert serialise_tensors(tensors, network.config)[1] == header["weights_hash"]
