import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from mslg.data import remix
from mslg.data.augment import AugmentConfig, augment_images
from mslg.data.sampler import IdentitySampler


def make_images(count=6, height=24, width=12):
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


@given(counts=st.lists(st.integers(1, 9), min_size=2, max_size=9), batch_index=st.integers(0, 99))
def test_batch_has_p_identities_with_k_images_and_minimal_repeats(counts, batch_index):
    labels = np.random.default_rng(0).permutation(np.repeat(range(len(counts)), counts))
    batch = IdentitySampler(labels, 3, 4, seed=1).sample_batch(batch_index)
    assert batch.tolist() == IdentitySampler(labels, 3, 4, seed=1).sample_batch(batch_index).tolist()
    assert len(set(labels[batch])) == min(3, len(counts))
    for identity_indices in batch.reshape(-1, 4):
        assert len(set(labels[identity_indices])) == 1
        assert len(set(identity_indices)) == min(4, counts[labels[identity_indices[0]]])


@given(name=st.sampled_from(list(AugmentConfig.model_fields)), height=st.integers(16, 50), seed=st.integers(0, 99))
def test_each_augmentation_is_deterministic_and_preserves_its_input(name, height, seed):
    config = AugmentConfig(**dict.fromkeys(AugmentConfig.model_fields, 0) | {name: 1})
    batch = torch.from_numpy(make_images(height=height))
    first, second = (augment_images(batch, config, np.random.default_rng(seed)) for _ in range(2))
    assert (first.shape, first.dtype) == (batch.shape, torch.uint8)
    assert first.equal(second)
    assert not first.equal(batch)
    assert np.array_equal(batch, make_images(height=height))


def test_spliced_remix_combines_upper_and_lower_source_images():
    images, recipe = make_images(), np.zeros((1, remix.RECIPE_SIZE), np.float32)
    recipe[0, [remix.FIRST, remix.SECOND, remix.SEAM, remix.LOWER_BLEND]] = 2, 5, 0.5, 1
    spliced = remix.render_remixes(
        torch.from_numpy(images[remix.get_source_indices(recipe)]), torch.from_numpy(recipe)
    )[0].numpy()
    assert np.array_equal(spliced[:9], images[2, :9])
    assert np.array_equal(spliced[-9:], images[5, -9:])
