"""Distillation targets: a teacher's cached embeddings of the training images and their remixes."""

import hashlib
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from mslg.data import remix
from mslg.errors import MslgError
from mslg.filesystem import replace_atomically
from mslg.progress import track_progress
from mslg.rerank import l2_normalize

Embed = Callable[[Sequence[np.ndarray]], np.ndarray]


class ImagePool(NamedTuple):
    """All training images, labelled and unlabelled."""

    paths: Sequence[Path]
    images: np.ndarray
    probabilities: np.ndarray  # each image's probability of being sampled for a remix


class TeacherTargets(NamedTuple):
    """L2-normalised target embeddings for each training image and each remix recipe."""

    targets: np.ndarray
    recipes: np.ndarray
    remix_targets: np.ndarray


def store_embeddings(
    file: Path,
    embed: Embed,
    paths: Sequence[Path],
    images: np.ndarray,
    remixes: int = 0,
    seed: int = 0,
    probabilities: np.ndarray | None = None,
) -> None:
    """Write a teacher file from any function that embeds RGB crops.

    Args:
        file: The `.npz` file to write.
        embed: Maps n crops to (n, size) embeddings.
        paths: The path of each image.
        images: uint8 RGB crops (n, height, width, 3).
        remixes: The number of remixes to generate and embed.
        seed: The seed of the remix recipes.
        probabilities: Each image's probability of being sampled for a remix. The default is uniform.
    """
    recipes = remix.sample_recipes(remixes, len(images), seed, probabilities)
    image_embeddings, remix_embeddings = [], []
    with track_progress("Computing teacher embeddings", len(images) + remixes) as update_progress:
        for start in range(0, len(images), 256):
            batch = images[start : start + 256]
            image_embeddings.append(
                l2_normalize(embed(list(batch))) + l2_normalize(embed(list(np.ascontiguousarray(batch[:, :, ::-1]))))
            )
            update_progress(start)
        for start in range(0, remixes, 256):
            chunk = recipes[start : start + 256]
            rendered = remix.render_remixes(
                torch.from_numpy(images[remix.get_source_indices(chunk)]), torch.from_numpy(chunk)
            )
            remix_embeddings.append(l2_normalize(embed(list(rendered.numpy()))))
            update_progress(len(images) + start)
    with replace_atomically(file) as temporary_path, temporary_path.open("wb") as output:
        np.savez(
            output,
            paths=np.array([str(path.resolve()) for path in paths]),
            embeddings=np.concatenate(image_embeddings),
            remix_recipes=recipes,
            remix_embeddings=np.concatenate([image_embeddings[0][:0], *remix_embeddings], dtype=np.float16),
        )


def load_targets(
    teacher: str, pool: ImagePool, embedding_size: int, remix_count: int, seed: int, cache_directory: Path
) -> TeacherTargets:
    """Return the teacher's embeddings of `pool`, centred and projected to the student's `embedding_size`.

    `teacher` is a `.npz` teacher file, or any model that `Embedder` opens. A model also embeds `remix_count` remixes,
    and its results are cached in `cache_directory`.
    """
    paths, images, probabilities = pool
    file = Path(teacher)
    if file.suffix != ".npz":
        from mslg.runtime.inference.embedder import Embedder

        with Embedder(teacher) as model:
            cache_key = hashlib.sha256(repr((model.weights_hash, paths, remix_count, seed)).encode())
            cache_key.update(images.data)
            file = cache_directory / f"teacher-{cache_key.hexdigest()[:16]}.npz"
            if not file.exists():
                store_embeddings(file, model.embed, paths, images, remix_count, seed, probabilities)
    embeddings, recipes, remix_embeddings = _read_teacher_file(file, paths)
    # The mean embedding carries no identity information.
    mean_embedding = embeddings.mean(0)
    projection = _compute_projection(embeddings - mean_embedding, embedding_size)
    targets, remix_targets = (
        l2_normalize((rows - mean_embedding) @ projection) for rows in (embeddings, remix_embeddings)
    )
    return TeacherTargets(targets, recipes, remix_targets)


def _read_teacher_file(file: Path, paths: Sequence[Path]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the embeddings in the order of `paths`, then the recipes and embeddings of remixes of those images."""
    try:
        with np.load(file) as stored:
            stored_paths, embeddings = stored["paths"].tolist(), stored["embeddings"].astype(np.float32)
            recipes = stored.get("remix_recipes", np.zeros((0, remix.RECIPE_SIZE), np.float32))
            remix_embeddings = stored.get("remix_embeddings", embeddings[:0]).astype(np.float32)
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise MslgError(f"{file}: not a teacher file with `paths` and `embeddings` ({error}).") from error
    if embeddings.ndim != 2 or len(embeddings) != len(stored_paths) or not np.isfinite(embeddings).all():
        raise MslgError(f"{file}: `embeddings` must hold one finite row for each of `paths`.")
    row_by_path = {(file.parent / stored_path).resolve(): row for row, stored_path in enumerate(stored_paths)}
    try:
        rows = [row_by_path[path.resolve()] for path in paths]
    except KeyError as error:
        raise MslgError(f"{file} has no embedding of {error.args[0]}. Store one for every training image.") from None
    new_indices = np.full(len(stored_paths), -1)
    new_indices[rows] = np.arange(len(rows))
    recipes[:, [remix.FIRST, remix.SECOND]] = new_indices[remix.get_source_indices(recipes)]
    is_usable = (remix.get_source_indices(recipes) >= 0).all(1)
    return l2_normalize(embeddings[rows]), recipes[is_usable], l2_normalize(remix_embeddings[is_usable])


def _compute_projection(centred: np.ndarray, embedding_size: int) -> np.ndarray:
    """Return a (teacher size, `embedding_size`) projection that preserves cosine similarities as far as possible."""
    if centred.shape[1] == embedding_size:
        return np.eye(embedding_size, dtype=np.float32)
    principal_axes = np.linalg.eigh(centred.T @ centred)[1][:, -embedding_size:]
    # The student normalises each block of its embedding, so distribute the variance across all blocks.
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(embedding_size, principal_axes.shape[1])))[0]
    return (principal_axes @ rotation.T).astype(np.float32)
