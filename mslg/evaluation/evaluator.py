"""Evaluation of an embedder on a re-identification data set."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mslg.data.dataset import Dataset, load_dataset
from mslg.errors import MslgError, guard_import
from mslg.evaluation.retrieval import Rerank, Scores, compute_similarities, score_rankings
from mslg.filesystem import require_empty
from mslg.rerank import SIGMA, TOP_K
from mslg.runtime.inference.embedder import Embedder
from mslg.runtime.inference.networks import open_network

log = logging.getLogger(__name__)


def evaluate(
    root: Path | str,
    model: Path | str | None = None,
    backend: str | None = None,
    rerank: Rerank = "none",
    top: int = TOP_K,
    sigma: float = SIGMA,
    figures: Path | None = None,
) -> Scores:
    """Score an embedder on a data set's query and gallery images.

    Args:
        root: The data set.
        model: A bundle or a checkpoint. By default, the bundled model.
        backend: As for `Embedder`.
        rerank: `none`, `sft` or `k-reciprocal`.
        top: How many results SFT reorders.
        sigma: SFT's temperature.
        figures: A new directory for the CMC curve, some top matches and, where torch is installed, attention maps.
    """
    [scores] = evaluate_models(root, [model], backend, rerank, top, sigma, figures)
    return scores


def evaluate_models(
    root: Path | str,
    models: Sequence[Path | str | None],
    backend: str | None = None,
    rerank: Rerank = "none",
    top: int = TOP_K,
    sigma: float = SIGMA,
    figures: Path | None = None,
) -> list[Scores]:
    """Return `evaluate`'s result for each of `models`. With several, their figures go to `figures`/1, /2 and so on."""
    if figures:
        require_empty(figures)
        with guard_import("plot"):
            from mslg.evaluation.figures import draw_evaluation_figures
    dataset = load_test_dataset(root)
    log.info(dataset.format_summary())
    for model in models:
        open_network(model)  # so that a wrong path fails before any model has run
    all_scores = []
    for number, model in enumerate(models, 1):
        query, gallery = _embed_test_images(dataset, model, backend)
        scores = score_rankings(
            compute_similarities(query, gallery, rerank, top, sigma), dataset.query, dataset.gallery
        )
        if figures:
            directory = figures / str(number) if len(models) > 1 else figures
            draw_evaluation_figures(
                directory, dataset, scores, compute_similarities(query, gallery, rerank, top, sigma), model
            )
        all_scores.append(scores)
    return all_scores


def load_test_dataset(root: Path | str) -> Dataset:
    """Load a data set, and raise MslgError unless it has query and gallery images."""
    dataset = load_dataset(root)
    if not dataset.query or not dataset.gallery:
        raise MslgError(f"{root} has no query and gallery images. Add those splits, or give it without any split.")
    return dataset


def _embed_test_images(
    dataset: Dataset, model: Path | str | None, backend: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the embeddings of the query images and of the gallery images."""
    with Embedder(model, backend) as embedder:
        log.info(f"Embedder: {model or 'the bundled model'} on {embedder.backend}. mAP is non-interpolated.")
        query = embedder.embed_files([sample.path for sample in dataset.query])
        if dataset.gallery is dataset.query:
            return query, query
        return query, embedder.embed_files([sample.path for sample in dataset.gallery])
