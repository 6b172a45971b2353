"""Figures for evaluation and benchmark results."""

import logging
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from matplotlib.figure import Figure

from mslg.data.dataset import Dataset, get_view_keys
from mslg.errors import MslgError
from mslg.evaluation.retrieval import Scores
from mslg.filesystem import make_private_directory, write_atomically
from mslg.images import encode_jpeg, read_batch, resize_image
from mslg.runtime.inference.backends.registry import import_pytorch_backend
from mslg.runtime.inference.bundle import locate_checkpoint

log = logging.getLogger(__name__)
_TILE_SIZE, _MAX_QUERIES, _MAX_MATCHES = (128, 64), 12, 10
_CORRECT_COLOUR, _INCORRECT_COLOUR, _QUERY_COLOUR = (30, 170, 70), (220, 40, 40), (255, 255, 255)


def draw_evaluation_figures(
    directory: Path, dataset: Dataset, scores: Scores, rankings: Iterator[np.ndarray], model: Path | str | None
) -> None:
    """Write cmc.png, matches.jpg and, if PyTorch and the model provide attention maps, attention.jpg.

    `rankings` yields each query's similarities to the gallery.
    """
    make_private_directory(directory)
    query_indices = range(0, len(dataset.query), -(-len(dataset.query) // _MAX_QUERIES))
    _draw_cmc(scores).savefig(directory / "cmc.png", dpi=130)
    write_atomically(
        directory / "matches.jpg", encode_jpeg(_draw_matches(dataset, rankings, query_indices)), private=True
    )
    try:
        compute_maps = import_pytorch_backend().compute_attention_maps
        paths = [dataset.query[row].path for row in query_indices]
        montage = _draw_attention(read_batch(paths, _TILE_SIZE), compute_maps(locate_checkpoint(model), paths))
    except MslgError as error:
        log.warning(f"No attention maps: {error}")
    else:
        write_atomically(directory / "attention.jpg", encode_jpeg(montage), private=True)


def _draw_cmc(scores: Scores) -> Figure:
    figure = Figure((5, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="Rank", ylabel="Queries matched (%)", xlim=(1, len(scores.cmc)))
    axes.plot(np.arange(len(scores.cmc)) + 1, scores.cmc)
    axes.set_title(f"Rank-1 {scores.cmc[0]:.1f}, mAP {scores.mean_ap:.1f}")
    axes.grid(alpha=0.3)
    return figure


def _add_border(tile: np.ndarray, colour: tuple[int, int, int]) -> np.ndarray:
    return cv2.copyMakeBorder(tile, 3, 3, 3, 3, cv2.BORDER_CONSTANT, value=colour)


def _draw_matches(dataset: Dataset, rankings: Iterator[np.ndarray], query_indices: range) -> np.ndarray:
    """Return an image whose rows show a query and its top matches, with green borders if correct and red if not."""
    query_views, gallery_views = get_view_keys(dataset.query, dataset.gallery)
    montage = np.full(
        (len(query_indices) * (_TILE_SIZE[0] + 6), (_MAX_MATCHES + 1) * (_TILE_SIZE[1] + 6), 3), 255, np.uint8
    )
    for row, (query, scores) in enumerate(zip(dataset.query, rankings, strict=True)):
        if row in query_indices:
            ranked = ((dataset.gallery[index], gallery_views[index]) for index in np.argsort(-scores))
            top_matches = [match for match, view in ranked if (match.person, view) != (query.person, query_views[row])][
                :_MAX_MATCHES
            ]
            colours = [
                _QUERY_COLOUR,
                *(_CORRECT_COLOUR if match.person == query.person else _INCORRECT_COLOUR for match in top_matches),
            ]
            strip = np.hstack(
                list(
                    map(_add_border, read_batch([sample.path for sample in (query, *top_matches)], _TILE_SIZE), colours)
                )
            )
            top = query_indices.index(row) * len(strip)
            montage[top : top + len(strip), : strip.shape[1]] = strip
    return montage


def _draw_attention(crops: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Return an image of the crops, with a row of heat maps per order. Each map is min-max normalised."""
    rows = [np.hstack(list(crops))]
    for order_maps in maps.swapaxes(0, 1):
        levels = [(255 * (gate - gate.min()) / max(np.ptp(gate), 1e-9)).astype(np.uint8) for gate in order_maps]
        heat_maps = cv2.applyColorMap(
            np.hstack([resize_image(level, _TILE_SIZE) for level in levels]), cv2.COLORMAP_TURBO
        )
        rows.append(heat_maps[..., ::-1] // 2 + rows[0] // 2)
    return np.vstack(rows)


def draw_speed_figure(rows: list[dict[str, Any]]) -> Figure:
    """Return a plot of throughput against batch size for the results of `mslg bench`."""
    figure = Figure((6, 3.8), layout="constrained")
    axes = figure.add_subplot(xlabel="Batch size", ylabel="Crops a second", xscale="log")
    for backend, backend_rows in groupby(rows, lambda row: row["backend"]):
        axes.plot(
            *zip(*((row["batch"], row["crops_per_s"]) for row in backend_rows), strict=True), marker="o", label=backend
        )
    sizes = sorted({row["batch"] for row in rows})
    axes.set_xticks(sizes, map(str, sizes))
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
