"""Comparisons of each equation with a slow, independent reference implementation."""

import itertools
from functools import reduce

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import normalize

from mslg import rerank
from mslg.models.adversary import OrderAdversary
from mslg.models.hoa import HighOrderAttention
from mslg.models.sft import compute_transition_matrix, spectral_transform


def compute_reference_terms(module, x):
    """Yield each z_r as the inner product of rank-one tensors with the r-th outer power of `x`."""
    factors = iter(module.project.weight.detach()[:, :, 0, 0].numpy().reshape(-1, module.width, len(x)))
    for order in range(1, module.order + 1):
        order_factors, power = list(itertools.islice(factors, order)), reduce(np.multiply.outer, [x] * order)
        yield np.array(
            [(reduce(np.multiply.outer, [u[d] for u in order_factors]) * power).sum() for d in range(module.width)]
        )


@pytest.mark.parametrize("gate", ["paper", "released"])
@pytest.mark.parametrize("order", [1, 2, 3, 6])
def test_attention_is_the_outer_product_polynomial(order, gate):
    torch.manual_seed(order)
    module, x = HighOrderAttention(8, order, gate).double(), 3 * torch.randn(1, 8, 1, 2).double()
    for column in range(2):
        position = x[0, :, 0, column].numpy()
        expansions = [layer.weight.detach()[:, :, 0, 0].numpy() for layer in module.expand]
        logits = np.array(
            [v @ z.clip(0) for v, z in zip(expansions, compute_reference_terms(module, position), strict=True)]
        )
        expected = 1 / (1 + np.exp(-logits.sum(0))) if gate == "paper" else (1 / (1 + np.exp(-logits))).mean(0)
        np.testing.assert_allclose(module(x)[0, :, 0, column].detach(), expected * position, rtol=1e-9)


@pytest.mark.parametrize(("branches", "matrices", "millions"), [(2, 7, 0.46), (4, 30, 1.97), (6, 77, 5.05)])
def test_attention_has_the_papers_parameter_count(branches, matrices, millions):
    count = sum(p.numel() for order in range(branches) for p in HighOrderAttention(512, order + 1).parameters())
    assert count == matrices * 512 * 128
    assert round(count / 1e6, 2) == millions


def test_adversary_loss_is_maximised_by_network_and_minimised_by_encoder():
    torch.manual_seed(0)
    adversary = OrderAdversary(8).double()
    embeddings = torch.randn(3, 2, 5, 8, dtype=torch.double, requires_grad=True)
    loss = adversary(embeddings)
    loss.backward()
    with torch.no_grad():
        assert adversary(embeddings - 1e-3 * embeddings.grad) > loss
        for weight in adversary.parameters():
            weight -= 1e-3 * weight.grad
        assert adversary(embeddings) < loss


def test_the_adversary_averages_unsquared_distances():
    torch.manual_seed(0)
    adversary, embeddings = OrderAdversary(8).eval(), torch.randn(3, 2, 5, 8)
    code = [[normalize(adversary.encoder(normalize(part))) for part in branch] for branch in embeddings]
    pairs = itertools.product(itertools.combinations(range(3), 2), range(2))
    expected = torch.stack([(code[a][part] - code[b][part]).norm(dim=1) for (a, b), part in pairs]).mean()
    torch.testing.assert_close(adversary(embeddings), expected)


@given(seed=st.integers(0, 1000), rows=st.integers(2, 12), sigma=st.floats(0.05, 1))
def test_transition_matrix_is_random_walk_and_escape_probability_equals_normalised_cut(seed, rows, sigma):
    x = np.random.default_rng(seed).normal(size=(rows, 5))
    cosines = np.array([[a @ b / np.linalg.norm(a) / np.linalg.norm(b) for a in x] for b in x])
    weights = np.exp(cosines / sigma)
    degrees = weights.sum(1)
    transition = compute_transition_matrix(torch.tensor(x), sigma).numpy()
    np.testing.assert_allclose(transition, np.linalg.inv(np.diag(degrees)) @ weights)
    np.testing.assert_allclose(rerank.compute_transition_matrix(cosines, sigma), transition)
    np.testing.assert_allclose(spectral_transform(torch.tensor(x), sigma), transition @ x)

    in_partition = np.arange(rows) < rows // 2
    cut = weights[in_partition][:, ~in_partition].sum()
    escape_probabilities = [
        degrees[side] @ transition[side][:, ~side].sum(1) / degrees[side].sum()
        for side in (in_partition, ~in_partition)
    ]
    assert sum(escape_probabilities) == pytest.approx(
        cut / degrees[in_partition].sum() + cut / degrees[~in_partition].sum()
    )


def test_gradients_flow_through_both_the_graph_and_the_features():
    torch.manual_seed(0)
    assert torch.autograd.gradcheck(spectral_transform, torch.randn(2, 4, 3, dtype=torch.double, requires_grad=True))
