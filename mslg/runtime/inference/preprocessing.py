"""The input normalisation of a third-party embedder, found by running it on crops of known identity.

A graph does not declare its pixel scale or channel order, and gives plausible embeddings for the wrong ones. A parity
check cannot detect that, since the original graph receives the same wrong input.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.errors import MslgError
from mslg.filesystem import ASSETS
from mslg.images import IMAGENET, RAW_PIXELS, convert_to_nchw, read_image, stack_crops

log = logging.getLogger(__name__)
IDENTITY_CROPS, IDENTITY_CROP_SIZE = ASSETS / "identity_crops.jpg", (128, 64)  # a grid with one row for each person
UNIT_PIXELS = (0.0,) * 3, (1.0,) * 3
_CANDIDATE_STATISTICS = (  # mean and standard deviation, most common first
    IMAGENET,  # torchreid, BoxMOT
    RAW_PIXELS,  # fast-reid, Open Model Zoo
    UNIT_PIXELS,  # Ultralytics
    ((0.5,) * 3, (0.5,) * 3),  # -1 to 1: CLIP-ReID
    (IMAGENET[0], RAW_PIXELS[1]),  # 0 to 255 minus the mean: Caffe
)
# Re-identification models score about 4 with their own input, and about 1 if its scale is wrong by a factor of 255.
_MIN_SEPARATION = 2.0
_MIN_RELATIVE_SEPARATION = 0.97  # a more common candidate is preferred if it reaches this fraction of the best score


class Normalisation(NamedTuple):
    """The conversion of RGB pixels to a graph's input. The statistics are in RGB order, for pixels from 0 to 1."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    bgr: bool = False

    def convert_crops(self, crops: np.ndarray) -> np.ndarray:
        """Return the FP32 NCHW input for uint8 RGB NHWC `crops`."""
        return convert_to_nchw(crops, self.mean, self.deviation, self.bgr).astype(np.float32, order="C")

    def format_flags(self) -> str:
        """Return the options of `mslg export` that select this normalisation."""
        mean, deviation = (",".join(f"{value:.4g}" for value in values) for values in (self.mean, self.deviation))
        return f"--mean {mean} --std {deviation} {'--bgr' if self.bgr else '--rgb'}"


@dataclass(frozen=True)
class Preprocessing:
    """What the user states about a third-party graph's input. None means unspecified.

    `input_size` is (height, width). The other fields are those of `Normalisation`.
    """

    input_size: tuple[int, int] | None = None
    mean: tuple[float, ...] | None = None
    deviation: tuple[float, ...] | None = None
    bgr: bool | None = None

    def resolve_input_size(self, path: Path, shape: Sequence[int]) -> tuple[int, int]:
        """Return `input_size` if it is set, and otherwise the height and width in the graph's NCHW `shape`."""
        size = self.input_size or (shape[2], shape[3])
        if not all(size):
            raise MslgError(f"{path} has a dynamic input size. Run `mslg export` with --input-size, as in 256x128.")
        return size


def find_normalisation(
    path: Path, run_graph: Callable[[np.ndarray], np.ndarray], input_size: tuple[int, int], stated: Preprocessing
) -> Normalisation:
    """Return the stated normalisation or, if no statistics are stated, the one that separates identities best.

    Raises MslgError if nothing is stated and no candidate works, or if the stated values fail and a candidate works.

    Args:
        path: The graph's file. Its format determines the default: BGR from 0 to 255 for .xml, and otherwise RGB with
            ImageNet's statistics.
        run_graph: Maps an FP32 NCHW batch to L2-normalised embeddings (n, size).
        input_size: The graph's height and width.
        stated: The user's options.
    """
    crops, identities = load_identity_crops(input_size)

    @cache
    def score_candidate(candidate: Normalisation) -> float:
        with np.errstate(all="ignore"):  # a wrong pixel scale may overflow
            return compute_separation(run_graph(candidate.convert_crops(crops)), identities)

    default = Normalisation(*RAW_PIXELS, bgr=True) if path.suffix == ".xml" else Normalisation(*IMAGENET)
    initial = Normalisation(
        stated.mean or default.mean,
        stated.deviation or default.deviation,
        default.bgr if stated.bgr is None else stated.bgr,
    )
    has_statistics = bool(stated.mean or stated.deviation)
    log.info(f"Validating the preprocessing of {path.name} on {len(crops)} crops of known identity")
    if has_statistics and score_candidate(initial) >= _MIN_SEPARATION:
        return initial

    # The pixel scale affects the score far more than the channel order, so the two are searched in turn.
    scale_candidates = [initial, *(Normalisation(*statistics, initial.bgr) for statistics in _CANDIDATE_STATISTICS)]
    best = _select_candidate(scale_candidates, score_candidate)
    if stated.bgr is None:
        best = _select_candidate([best, best._replace(bgr=not best.bgr)], score_candidate)

    best_score = score_candidate(best)
    if best_score >= _MIN_SEPARATION:
        if has_statistics:
            raise MslgError(
                f"{path} does not separate identities with {initial.format_flags()}: d' is "
                f"{score_candidate(initial):.1f}, against {best_score:.1f} with {best.format_flags()}. "
                "Give those values, or none."
            )
        log.info(f"Using {best.format_flags()}, with which d' is {best_score:.1f}")
        return best
    cause = (
        f"{path} does not separate identities with any common preprocessing: d' is {best_score:.1f}, "
        f"below {_MIN_SEPARATION}."
    )
    if not has_statistics:
        raise MslgError(
            f"{cause} If it is a person re-identification model, run `mslg export` with its --mean, --std and "
            "--rgb or --bgr."
        )
    log.warning(f"{cause} Using {initial.format_flags()} as given. Check the result with `mslg evaluate`.")
    return initial


def _select_candidate(
    candidates: list[Normalisation], score_candidate: Callable[[Normalisation], float]
) -> Normalisation:
    """Return the first candidate that scores close to the best."""
    min_score = _MIN_RELATIVE_SEPARATION * max(map(score_candidate, candidates))
    return next(candidate for candidate in candidates if score_candidate(candidate) >= min_score)


def load_identity_crops(size: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 RGB crops (n, *size, 3) of the people in the sample clip, and their identities (n,)."""
    grid = read_image(IDENTITY_CROPS)
    row_count, column_count = grid.shape[0] // IDENTITY_CROP_SIZE[0], grid.shape[1] // IDENTITY_CROP_SIZE[1]
    crops = [crop for row in np.vsplit(grid, row_count) for crop in np.hsplit(row, column_count)]
    return stack_crops(crops, len(crops), size), np.arange(row_count).repeat(column_count)


def compute_separation(embeddings: np.ndarray, identities: np.ndarray) -> float:
    """Return d': how far the mean cosine of same-identity pairs exceeds that of other pairs, in standard deviations.

    Unlike mAP, it does not saturate on a few people. It is 0 for non-finite or constant `embeddings` (n, size).
    """
    if not np.isfinite(embeddings).all():
        return 0.0
    rows, columns = np.triu_indices(len(embeddings), 1)
    embeddings = embeddings.astype(np.float64)
    cosines, is_positive = (embeddings @ embeddings.T)[rows, columns], identities[rows] == identities[columns]
    positives, negatives = cosines[is_positive], cosines[~is_positive]
    pooled_deviation = max(np.sqrt((positives.var() + negatives.var()) / 2), 1e-9)
    return max(float((positives.mean() - negatives.mean()) / pooled_deviation), 0.0)
