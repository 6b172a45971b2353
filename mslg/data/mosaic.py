"""Mosaics for detector training: tiles from several scenes, each at a random scale, with pasted crowds."""

from collections.abc import Sequence
from itertools import pairwise

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from mslg.data.augment import Probability
from mslg.data.crowds import MIN_PERSON_HEIGHT, MIN_VISIBLE_FRACTION, CrowdSynthesizer
from mslg.data.scenes import IGNORED, PERSON, LabelledScene
from mslg.geometry import get_centres, get_sizes
from mslg.images import resize_image

_SET_POWER = 0.5  # a set's sampling weight is its size to this power, as large sets are mostly near duplicates
_MIN_LABEL_HEIGHT = 12  # pixels
_MAX_SCALE = 3.0


class MosaicConfig(BaseModel):
    """The side length of a mosaic in pixels, and the probability of each augmentation."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    side: int = Field(320, ge=64, multiple_of=32)
    crowd: Probability = 0.2
    grey: Probability = 0.06
    colour: Probability = 0.5
    blur: Probability = 0.2


class MosaicGenerator:
    def __init__(self, sets: Sequence[Sequence[LabelledScene]], config: MosaicConfig, seed: int) -> None:
        self._config = config
        self._scenes = [scene for scenes in sets for scene in scenes]
        weights = np.concatenate([np.full(len(scenes), len(scenes) ** (_SET_POWER - 1)) for scenes in sets])
        self._cumulative_probabilities = np.cumsum(weights) / weights.sum()
        self._crowds = CrowdSynthesizer(self._scenes if config.crowd else [], np.random.default_rng(seed))

    def generate_mosaic(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return a uint8 RGB mosaic (side, side, 3) and its labels (n, 5)."""
        side = self._config.side
        mosaic, labels = np.zeros((side, side, 3), np.uint8), []
        for left, top, right, bottom in _sample_layout(side, rng):
            scene = self._scenes[np.searchsorted(self._cumulative_probabilities[:-1], rng.random())]
            tile, tile_labels = _sample_tile(scene, (bottom - top, right - left), rng)
            if rng.random() < self._config.crowd:
                tile_labels = self._crowds.paste_crowd(tile, tile_labels, rng)
            if rng.random() < self._config.grey:
                tile = cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY)[..., None]
            mosaic[top:bottom, left:right] = tile
            labels.append(_clip_labels(tile_labels, tile.shape) + np.array([left, top, left, top, 0]))
        return mosaic, np.concatenate(labels, dtype=np.float32)


def _sample_layout(side: int, rng: np.random.Generator) -> list[tuple[int, int, int, int]]:
    """Return the tiles' boxes. Full-height tiles fit large people, and smaller tiles fit more people per pixel."""
    if rng.random() < 0.12:
        return [(0, 0, side, side)]
    split = round(side * rng.uniform(0.35, 0.65))
    tiles = []
    for left, right in ((0, split), (split, side)):
        row_count = rng.choice([1, 2, 3], p=[0.35, 0.4, 0.25])
        borders = side * (np.arange(1, row_count) + rng.uniform(-0.3, 0.3, row_count - 1)) / row_count
        tiles += [(left, top, right, bottom) for top, bottom in pairwise([0, *map(round, borders.tolist()), side])]
    return tiles


def _sample_tile(
    labelled: LabelledScene, size: tuple[int, int], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return a tile of `size` (height, width) and its labels.

    The tile is cropped around a random person, scaled to a random height. In a scene without people its position is
    random.
    """
    image, labels = labelled.scene.read(), labelled.labels
    extent, window = np.array(image.shape[1::-1]), np.array(size[::-1])
    people = labels[labels[:, 4] == PERSON]
    if len(people):
        person = people[rng.integers(len(people))]
        min_height = max(MIN_PERSON_HEIGHT, 0.3 * size[0] - 60)
        scale = _sample_log_uniform(rng, min_height, 1.2 * size[0]) / get_sizes(person).max()
        # Far below the scale that fills the tile, most of the tile would be padding.
        scale = min(max(scale, 0.7 * (window / extent).max()), _MAX_SCALE)
        centre = get_centres(person) + rng.uniform(-0.42, 0.42, 2) * window / scale
    else:
        scale = _sample_log_uniform(rng, 300, 900) / extent.max()
        centre = rng.random(2) * extent
    aspect_jitter = _sample_log_uniform(rng, 0.85, 1 / 0.85)
    scales = scale * np.array([aspect_jitter, 1])
    crop_size = window / scales
    max_origin = extent - crop_size
    origin = np.clip(centre - crop_size / 2, np.minimum(max_origin, 0), np.maximum(max_origin, 0))
    if scale < 0.5:  # bilinear sampling would alias
        image = resize_image(image, tuple(np.maximum(np.round(extent * scales).astype(int), 1)[::-1].tolist()))
    residual_scales = scales * extent / image.shape[1::-1]
    transform = np.column_stack([np.diag(residual_scales), (residual_scales - 1) / 2 - origin * scales])
    tile = cv2.warpAffine(image, transform, size[::-1], borderValue=(int(rng.integers(160)),) * 3)
    labels = np.column_stack([(labels[:, :4] - np.tile(origin, 2)) * np.tile(scales, 2), labels[:, 4]])
    if rng.random() < 0.5:
        tile = cv2.flip(tile, 1)
        labels[:, [0, 2]] = size[1] - labels[:, [2, 0]]
    return tile, labels


def _sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _clip_labels(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `labels` clipped to the tile. Boxes that are too small or mostly outside it become IGNORED."""
    clipped = labels.copy()
    clipped[:, :4] = labels[:, :4].clip(0, [shape[1], shape[0]] * 2)
    is_mostly_outside = get_sizes(clipped).prod(1) < MIN_VISIBLE_FRACTION * get_sizes(labels).prod(1)
    clipped[is_mostly_outside | (get_sizes(clipped).max(1) < _MIN_LABEL_HEIGHT), 4] = IGNORED
    return clipped[(get_sizes(clipped) >= 2).all(1)]
