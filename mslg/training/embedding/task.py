"""The embedder's training task: its network, objective and data."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mslg.data.dataset import load_dataset
from mslg.data.unlabelled import load_crops
from mslg.errors import MslgError
from mslg.evaluation.evaluator import evaluate
from mslg.evaluation.retrieval import compute_similarities, score_rankings
from mslg.models.checkpoint import load_embedder
from mslg.models.mhn import MixedOrderNetwork
from mslg.runtime.inference.bundle import locate_checkpoint
from mslg.training.config import EmbedderTraining
from mslg.training.embedding.batches import TrainingData
from mslg.training.embedding.objective import Objective
from mslg.training.task import Infer, Layers

log = logging.getLogger(__name__)
_INITS_WITHOUT_CHECKPOINT = ("imagenet", "random")


class EmbedderTask:
    """Trains the embedder on labelled data sets and, with a teacher, on unlabelled crops."""

    score_name = "held-out mAP"
    max_loader_processes = 2  # the images are already decoded

    def __init__(
        self, roots: Sequence[Path], config: EmbedderTraining, cache_directory: Path, is_resuming: bool
    ) -> None:
        sources = [Path(source) for source in config.unlabelled]
        datasets = [load_dataset(root) for root in roots] if config.batch_people else []
        if not datasets:
            sources += roots
        if sources and not config.teacher:
            raise MslgError(f"{sources[0]} has no labels, so training on it requires a teacher. Give --teacher.")
        for dataset in datasets:
            log.info(dataset.format_summary())
        self.network = network = _create_initial_network(config, is_resuming)
        unlabelled = [load_crops(source, network.config.input_size) for source in sources]
        self._data = TrainingData(
            datasets, unlabelled, config.model_copy(update={"model": network.config}), cache_directory
        )
        self.objective = Objective(network, self._data.identity_count, config.loss)
        self.layers = Layers(
            stem=network.front.get_submodule("stem"),
            backbone=[network.front, network.back],
            hidden=[network],
            adversary=self.objective.adversary,
        )
        self._init = config.init
        self._test_roots = [dataset.root for dataset in datasets if dataset.is_auto_split and dataset.query]
        self.load_batch, self.augment_batch = self._data.load_batch, self._data.augment_batch
        self.batches_per_epoch = self._data.batches_per_epoch
        self.fingerprint = self._data.fingerprint
        self.data_summary = self._data.summary
        self.has_validation_set = bool(self._data.held_out)

    def compute_validation_score(self, infer: Infer) -> float:
        """Return mAP in percent, with the held-out images as both query and gallery."""
        embeddings, samples = infer(self._data.held_out_images), self._data.held_out
        return score_rankings(compute_similarities(embeddings, embeddings), samples, samples).mean_ap

    def compare_with_initial_weights(self, checkpoint: Path) -> None:
        """Log Rank-1 and mAP before and after fine-tuning, on the test people of automatically split data sets."""
        if self._init in _INITS_WITHOUT_CHECKPOINT:
            return
        for root in self._test_roots:
            before, after = (evaluate(root, model) for model in (self._init, checkpoint))
            log.info(
                f"{root}, test people: Rank-1 {before.cmc[0]:.1f} before and {after.cmc[0]:.1f} after; "
                f"mAP {before.mean_ap:.1f} before and {after.mean_ap:.1f} after."
            )


def _create_initial_network(config: EmbedderTraining, is_resuming: bool) -> MixedOrderNetwork:
    if config.init in _INITS_WITHOUT_CHECKPOINT:
        return MixedOrderNetwork(config.model, pretrained=config.init == "imagenet" and not is_resuming)
    return load_embedder(locate_checkpoint(config.init, "embedder"))
