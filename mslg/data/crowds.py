"""Synthetic crowds for the detector. A pasted person's whole-body box is known even where they are occluded."""

from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from mslg.data.scenes import IGNORED, PERSON, LabelledScene
from mslg.geometry import compute_intersections, get_sizes
from mslg.images import crop_image, resize_image

MIN_PERSON_HEIGHT = 18  # pixels
MIN_VISIBLE_FRACTION = 0.25  # of a box; a less visible person is excluded from the loss

_MAX_CUTOUTS, _MAX_CUTOUT_HEIGHT = 6000, 192
_CUTOUT_MARGIN = 0.06  # fraction of the box, on each side
_MAX_CROWD_SIZE = 30
_MAX_OCCLUSION = 0.7  # fraction of a box that one pasted person may cover
_GROUP_PROBABILITY = 0.55  # of standing next to the previous person
_DISTRACTOR_PROBABILITY = 0.15
# The outline of a standing person: half widths at heights from the head down, as fractions of the box.
_SILHOUETTE = ((-0.02, 0.2), (0.12, 0.26), (0.18, 0.46), (0.55, 0.5), (0.7, 0.42), (1.02, 0.42))


class CrowdSynthesizer:
    """Pastes cutouts of the people in `scenes` into images.

    Patches of background are pasted with the same mask, so that the mask's edge is no evidence of a person.
    """

    def __init__(self, scenes: Sequence[LabelledScene], rng: np.random.Generator) -> None:
        self._people: list[np.ndarray] = []
        self._distractors: list[np.ndarray] = []
        for index in rng.permutation(len(scenes)):
            self._collect_cutouts(scenes[index], rng)
            if len(self._people) >= _MAX_CUTOUTS:
                break

    def _collect_cutouts(self, labelled: LabelledScene, rng: np.random.Generator) -> None:
        """Keep each upright, isolated person, and a background patch of the same size."""
        scene, labels = labelled
        width, height = get_sizes(labels).T
        is_isolated = compute_intersections(labels, labels).sum(1) < 1.1 * width * height
        usable = labels[(labels[:, 4] == PERSON) & is_isolated & (height > 2 * width) & (height > 64)]
        image = scene.read() if len(usable) else np.empty((0, 0))
        extent = np.array(image.shape[1::-1])
        for box in usable[:, :4]:
            padded = box + _CUTOUT_MARGIN * np.concatenate([-get_sizes(box), get_sizes(box)])
            if padded.min() < 0 or (padded[2:] > extent).any():
                continue
            self._people.append(_crop_cutout(image, padded))
            corner = rng.random(2) * (extent - get_sizes(padded))
            patch = np.concatenate([corner, corner + get_sizes(padded)])
            if not compute_intersections(patch[None], labels).any():
                self._distractors.append(_crop_cutout(image, patch))

    def paste_crowd(self, image: np.ndarray, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Paste people into `image`, in place, from back to front. Returns `labels` (n, 5) with theirs appended."""
        if not self._people:
            return labels
        visible_fractions = np.ones(len(labels))
        for centre_x, foot_y, person_height in _sample_positions(image.shape, labels, rng):
            is_distractor = bool(self._distractors) and rng.random() < _DISTRACTOR_PROBABILITY
            cutouts = self._distractors if is_distractor else self._people
            cutout = cutouts[int(rng.integers(len(cutouts)))]
            width = max(round(person_height * cutout.shape[1] / len(cutout)), 2)
            left = centre_x - width // 2
            region = np.array([left, foot_y - person_height, left + width, foot_y])
            margin = get_sizes(region) * _CUTOUT_MARGIN / (1 + 2 * _CUTOUT_MARGIN)
            box = region + np.concatenate([margin, -margin])
            occlusions = compute_intersections(labels, box[None])[:, 0] / np.maximum(get_sizes(labels).prod(1), 1)
            is_behind = (occlusions > 0.1) & (labels[:, 3] > foot_y)
            if (is_behind | (occlusions > _MAX_OCCLUSION)).any() or not _blend_cutout(image, cutout, region, rng):
                continue
            visible_fractions *= 1 - occlusions
            if not is_distractor:
                labels, visible_fractions = np.vstack([labels, [*box, PERSON]]), np.append(visible_fractions, 1)
        return np.column_stack(
            [labels[:, :4], np.where(visible_fractions < MIN_VISIBLE_FRACTION, IGNORED, labels[:, 4])]
        )


def _crop_cutout(image: np.ndarray, box: np.ndarray) -> np.ndarray:
    crop = crop_image(image, box)
    scale = min(_MAX_CUTOUT_HEIGHT / len(crop), 1)
    return resize_image(crop, (round(scale * len(crop)), max(round(scale * crop.shape[1]), 1)))


def _sample_positions(shape: tuple[int, ...], labels: np.ndarray, rng: np.random.Generator) -> list[list[int]]:
    """Return rows of centre x, foot y and height in pixels, from back to front."""
    height, width = shape[:2]
    people = labels[labels[:, 4] == PERSON]
    if len(people) and rng.random() < 0.7:
        typical_height = float(np.clip(np.median(get_sizes(people)[:, 1]), MIN_PERSON_HEIGHT, height))
    else:
        typical_height = MIN_PERSON_HEIGHT * max(height / 2 / MIN_PERSON_HEIGHT, 1) ** rng.beta(1.5, 1)
    capacity = min(height * width / (0.3 * typical_height**2), _MAX_CROWD_SIZE)
    count = max(round(capacity * rng.uniform(0.15, 0.8)), 1)
    feet = rng.uniform([0, 0.7 * typical_height], [width, height + 0.3 * typical_height], (count, 2))
    for index in 1 + np.flatnonzero(rng.random(count - 1) < _GROUP_PROBABILITY):
        offset = rng.choice([-1, 1]) * rng.uniform(0.12, 0.4), rng.normal(0, 0.12)
        feet[index] = feet[index - 1] + typical_height * np.array(offset)
    positions = np.column_stack([feet, typical_height * rng.uniform(0.95, 1.3, count)])
    return positions[np.argsort(feet[:, 1])].round().astype(int).tolist()


def _blend_cutout(image: np.ndarray, cutout: np.ndarray, region: np.ndarray, rng: np.random.Generator) -> bool:
    """Draw `cutout` over the integer box `region`. Returns False if that lies outside `image`."""
    left, top, right, bottom = region.tolist()
    target = image[max(top, 0) : max(bottom, 0), max(left, 0) : max(right, 0)]
    if not target.size:
        return False
    inside = np.s_[max(-top, 0) : image.shape[0] - top, max(-left, 0) : image.shape[1] - left]
    mask = cv2.resize(_make_silhouette_mask(), (right - left, bottom - top))[inside]
    foreground = resize_image(cutout, (bottom - top, right - left))
    if rng.random() < 0.5:
        foreground = cv2.flip(foreground, 1)
    # Move partway to the background's exposure, so that people in a dark scene are dark.
    exposure_ratio = (sum(cv2.mean(target)) + 30) / (sum(cv2.mean(foreground)) + 30)
    foreground = cv2.convertScaleAbs(foreground, alpha=min(max(exposure_ratio ** rng.uniform(0.2, 0.8), 0.4), 1.2))
    target[:] = cv2.blendLinear(foreground[inside], target, mask, 1 - mask)
    return True


@cache
def _make_silhouette_mask() -> np.ndarray:
    """Return a soft float32 mask for a cutout. A hard rectangle would reveal its box."""
    side, (heights, half_widths) = 128, np.array(_SILHOUETTE).T
    outline = np.column_stack([np.r_[0.5 + half_widths, 0.5 - half_widths[::-1]], np.r_[heights, heights[::-1]]])
    corners = np.round(side * (outline + _CUTOUT_MARGIN) / (1 + 2 * _CUTOUT_MARGIN)).astype(np.int32)
    mask = cv2.fillPoly(np.zeros((side, side), np.float32), [corners], (1,))
    return cv2.GaussianBlur(mask, (0, 0), sigmaX=4, sigmaY=1.5)
