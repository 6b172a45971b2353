"""The embedder's training images, decoded once, and the batches sampled from them."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mslg.data import remix
from mslg.data.augment import augment_images
from mslg.data.dataset import Dataset, select_held_out
from mslg.data.layouts import Sample
from mslg.data.sampler import IdentitySampler
from mslg.data.unlabelled import Crops
from mslg.errors import MslgError
from mslg.images import read_batch
from mslg.training.config import EmbedderTraining
from mslg.training.teacher import ImagePool, load_targets

log = logging.getLogger(__name__)

_SIZE_POWER = 0.5  # a source's sampling weight is its size to this power, so that large ones do not dominate


class TrainingData:
    """Holds the decoded training images in memory: labelled images first, then unlabelled crops."""

    def __init__(
        self, datasets: Sequence[Dataset], unlabelled: Sequence[Crops], config: EmbedderTraining, cache_directory: Path
    ) -> None:
        self._config = config
        samples, self.held_out = _split_samples(datasets, config)
        person_ids, self.labels = np.unique([sample.person for sample in samples], return_inverse=True)
        self.identity_count = len(person_ids)
        if datasets and self.identity_count < 2:
            raise MslgError(
                f"{datasets[0].root}: training needs at least two people, "
                f"but the training split has {self.identity_count}."
            )
        input_size = config.model.input_size
        paths = [sample.path for sample in samples]
        self.images = np.concatenate([read_batch(paths, input_size), *(crops.images for crops in unlabelled)])
        self.held_out_images = read_batch([sample.path for sample in self.held_out], input_size)
        crop_names = [name for crops in unlabelled for name in crops.names]
        sample_keys = [(sample.path.name, sample.person) for sample in samples] + [
            (name.name, "") for name in crop_names
        ]
        self.fingerprint = hashlib.sha256(repr(sample_keys).encode()).hexdigest()

        self._sampler = None
        self.batches_per_epoch = len(crop_names) / config.batch_unlabelled
        if samples:
            self._sampler = IdentitySampler(self.labels, config.batch_people, config.batch_images, config.seed)
            self.batches_per_epoch = len(samples) / self._sampler.batch_size
        probabilities = _compute_sampling_probabilities([len(samples), *(len(crops.names) for crops in unlabelled)])
        self._unlabelled_probabilities = probabilities[len(samples) :] / (probabilities[len(samples) :].sum() or 1)
        self._teacher = None
        if config.teacher:
            pool = ImagePool(paths + crop_names, self.images, probabilities)
            remix_count = min(config.remixes, self._count_required_remixes())
            self._teacher = load_targets(
                config.teacher, pool, config.model.descriptor_size, remix_count, config.seed, cache_directory
            )
        parts = []
        if samples:
            parts.append(
                f"{len(samples):,} images of {self.identity_count:,} people; {len(self.held_out):,} are held out"
            )
            log.info(f"Training on {parts[-1]}.")
        if crop_names:
            parts.append(f"{len(crop_names):,} unlabelled crops")
            log.info(f"Distilling the teacher on {parts[-1]}.")
        self.summary = "; ".join(parts)

    def _count_required_remixes(self) -> int:
        """Return the number of remixes that the run will sample, so that a short run embeds no more than that."""
        step_count = self._config.max_steps or int(self._config.epochs * self.batches_per_epoch)
        return step_count * self._config.batch_remixes

    def load_batch(self, index: int) -> list[Tensor]:
        """Return images and labels. A teacher adds targets, then the remixes' recipes and their source images."""
        config = self._config
        rng = np.random.default_rng([config.seed, index, 1])
        rows = self._sampler.sample_batch(index) if self._sampler else np.empty(0, int)
        labels = self.labels[rows]
        if len(probabilities := self._unlabelled_probabilities):
            rows = np.append(
                rows, len(self.labels) + rng.choice(len(probabilities), config.batch_unlabelled, p=probabilities)
            )
        arrays = [self.images[rows], labels]
        if teacher := self._teacher:
            remix_indices = rng.choice(len(teacher.recipes), config.batch_remixes if len(teacher.recipes) else 0)
            recipes = teacher.recipes[remix_indices]
            targets = np.concatenate([teacher.targets[rows], teacher.remix_targets[remix_indices]])
            arrays += [targets, recipes, self.images[remix.get_source_indices(recipes)]]
        return [torch.from_numpy(array) for array in arrays]

    def augment_batch(self, index: int, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return images, labels and, with a teacher, targets. Unlabelled crops and remixes come last."""
        images, labels, targets = batch[0], batch[1], None
        if self._teacher:
            targets, recipes, source_images = batch[2:]
            images = torch.cat([images, remix.render_remixes(source_images, recipes)])
        rng = np.random.default_rng([self._config.seed, index, 2])
        return augment_images(images, self._config.augment, rng), labels, targets


def _split_samples(datasets: Sequence[Dataset], config: EmbedderTraining) -> tuple[list[Sample], list[Sample]]:
    """Return the training samples and the held-out samples."""
    samples: list[Sample] = []
    held_out: list[Sample] = []
    for dataset_index, dataset in enumerate(datasets):
        held_out_ids = select_held_out(dataset.train, config.holdout, config.seed)
        for path, person, camera in dataset.train:
            # Person ids are unique only within a data set.
            (held_out if person in held_out_ids else samples).append(Sample(path, f"{dataset_index}/{person}", camera))
    return samples, held_out


def _compute_sampling_probabilities(source_sizes: Sequence[int]) -> np.ndarray:
    """Return each image's sampling probability, given the number of images in each source."""
    sizes = np.repeat(source_sizes, source_sizes).astype(float)
    weights = sizes ** (_SIZE_POWER - 1)
    return weights / weights.sum()
