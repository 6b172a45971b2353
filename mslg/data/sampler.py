"""P x K batch sampling."""

import numpy as np


class IdentitySampler:
    """Samples batches of P identities with K images each.

    A batch depends only on the seed and its index, so a resumed run gets the same batches.
    """

    def __init__(self, labels: np.ndarray, identities_per_batch: int, images_per_identity: int, seed: int) -> None:
        order = np.argsort(labels, kind="stable")
        self._indices_by_identity = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        self._identities_per_batch, self._images_per_identity, self._seed = (
            min(identities_per_batch, len(self._indices_by_identity)),
            images_per_identity,
            seed,
        )
        # Weighting identities by their image count samples every image about equally often.
        self._weights = np.array([len(indices) for indices in self._indices_by_identity]) / len(labels)
        self.batch_size = self._identities_per_batch * images_per_identity

    def sample_batch(self, batch_index: int) -> np.ndarray:
        """Return the P x K image indices of a batch, grouped by identity."""
        rng = np.random.default_rng([self._seed, batch_index])
        identities = rng.choice(
            len(self._indices_by_identity), self._identities_per_batch, replace=False, p=self._weights
        )
        return np.concatenate(
            [
                np.resize(rng.permutation(self._indices_by_identity[identity]), self._images_per_identity)
                for identity in identities
            ]
        )
