import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from mslg import MslgError
from mslg.models.backbones import Backbone
from mslg.models.checkpoint import load_network
from mslg.models.config import ModelConfig
from mslg.models.deploy import prepare_for_inference
from mslg.models.mhn import MixedOrderNetwork
from mslg.training.config import load_config


def make_images(count, size):
    return torch.randint(256, (count, *size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.slow
@pytest.mark.parametrize(("preset", "size"), [("mhn6-ide", 1536), ("mhn6-pcb", 4608), ("ide", 256), ("pcb", 768)])
def test_presets_output_normalised_embeddings_of_published_size(preset, size):
    config = load_config(preset).model
    with torch.no_grad():
        embeddings = MixedOrderNetwork(config).eval()(make_images(1, config.input_size))
    assert embeddings.shape == (1, size)
    assert embeddings.norm().item() == pytest.approx(1)


def test_batched_branches_match_per_branch_loop_with_custom_backbone():
    config = ModelConfig(input_size=(12, 6), orders=(1, 3), stripes=3, embedding_size=4, mirror=True)
    backbone = Backbone(nn.Conv2d(3, 8, 1), 8, nn.Conv2d(8, 5, 1), 5)
    network, batch = MixedOrderNetwork(config, backbone).eval(), make_images(2, (12, 6))

    def embed_block(images, attend, stripe):
        features = backbone.back(attend(backbone.front(network.standardise(images))))
        return network.heads[stripe](features[:, :, 4 * stripe : 4 * stripe + 4].mean((2, 3)))

    blocks = [
        normalize(embed_block(batch, a, s) + embed_block(batch.flip(2), a, s))
        for a in network.attention
        for s in range(3)
    ]
    torch.testing.assert_close(network(batch), torch.cat(blocks, 1) / np.sqrt(6))


def test_folding_removes_batch_norm_and_preserves_outputs(checkpoint):
    network = load_network(checkpoint)
    folded, batch = prepare_for_inference(network), make_images(3, network.config.input_size)
    assert not any(isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d) for module in folded.modules())
    torch.testing.assert_close(folded(batch), network(batch))


@pytest.mark.parametrize("corrupt", [lambda data: data[:-9], lambda data: data[:-9] + b"123456789", lambda data: b""])
def test_corrupt_checkpoint_is_rejected(checkpoint, tmp_path, corrupt):
    (tmp_path / "model.safetensors").write_bytes(corrupt(checkpoint.read_bytes()))
    with pytest.raises(MslgError, match=r"model\.safetensors"):
        load_network(tmp_path / "model.safetensors")


def test_training_state_is_rejected_as_checkpoint(checkpoint):
    with pytest.raises(MslgError, match="exactly one network's weights"):
        load_network(checkpoint.with_name("state.safetensors"))
