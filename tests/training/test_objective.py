import torch
from torch.nn.functional import cross_entropy, normalize

from mslg.models.mhn import MixedOrderNetwork
from mslg.models.sft import spectral_transform
from mslg.training.config import LossConfig
from mslg.training.embedding.objective import Objective
from tests.support import tiny

LABELS = torch.tensor([0, 0, 1, 1, 2, 2])


def make_objective_and_images(**loss):
    torch.manual_seed(0)
    network = MixedOrderNetwork(tiny.make_config("model.join_stripes=false").model)
    objective = Objective(network, 3, LossConfig(**loss)).eval()
    objective.classifiers.data.normal_()
    return objective, torch.randint(256, (6, 32, 16, 3), dtype=torch.uint8)


def test_the_fused_loss_has_a_graph_for_each_branch_and_stripe():
    objective, images = make_objective_and_images(scale=20, sft=1, adversary=2)
    network, identity_loss = objective.network, 0
    pooled = network.pool(images)
    for branch in range(2):
        for stripe in range(2):
            for rows in (pooled[branch, stripe], spectral_transform(pooled[branch, stripe])):
                logits = 20 * normalize(network.heads[stripe](rows)) @ objective.classifiers[branch, stripe].T
                identity_loss += cross_entropy(logits, LABELS) / 4  # two branches, and 1 + beta
    expected = identity_loss + 2 * objective.adversary(network.embed(pooled))
    torch.testing.assert_close(sum(objective(images, LABELS).values()), expected)


def test_zero_weights_disable_sft_and_adversary_terms():
    objective, images = make_objective_and_images(sft=0, adversary=0)
    assert list(objective(images, LABELS)) == ["identity"]
