"""Synthetic person crops that combine one person's upper body with another's legs, and recolour them.

A remix has no identity label, but a teacher can embed it, which gives the student far more distillation targets than
the training set does. A recipe is a row of RECIPE_SIZE parameters, so it can be stored with the teacher's embedding.
"""

import numpy as np
import torch
from torch import Tensor

FIRST, SECOND, SEAM, UPPER_BLEND, LOWER_BLEND = range(5)
TORSO_COLOUR, LEG_COLOUR = slice(5, 17), slice(17, 29)
RECIPE_SIZE = 29

_RGB_TO_YUV = np.array([[0.299, 0.587, 0.114], [-0.147, -0.289, 0.436], [0.615, -0.515, -0.100]])


def sample_recipes(count: int, image_count: int, seed: int, probabilities: np.ndarray | None = None) -> np.ndarray:
    """Return random recipes (count, RECIPE_SIZE) for remixes of `image_count` source images.

    `probabilities` holds each image's sampling probability. The default is uniform.
    """
    rng = np.random.default_rng(seed)
    recipes = np.zeros((count, RECIPE_SIZE), np.float32)
    recipes[:, [FIRST, SECOND]] = rng.choice(image_count, (count, 2), p=probabilities)
    recipes[:, SEAM] = rng.uniform(0.44, 0.58, count)
    kind = rng.choice(["alone", "spliced", "blended"], count, p=[0.25, 0.6, 0.15])
    blend = rng.uniform(0.15, 0.5, count) * (kind == "blended")
    recipes[:, UPPER_BLEND] = blend
    recipes[:, LOWER_BLEND] = np.where(kind == "spliced", 1, blend)
    recipes[:, TORSO_COLOUR] = _sample_colour_transforms(rng, (kind == "alone") | (rng.random(count) < 0.4))
    recipes[:, LEG_COLOUR] = _sample_colour_transforms(rng, rng.random(count) < 0.3)
    return recipes


def _sample_colour_transforms(rng: np.random.Generator, is_enabled: np.ndarray) -> np.ndarray:
    """Return (n, 12) flattened 3 x 4 affine maps, which are zero where `is_enabled` is False.

    Adding a map's output to an RGB pixel changes its hue, saturation, brightness and tint.
    """
    count = len(is_enabled)
    hue, saturation = rng.uniform(-np.pi, np.pi, count), rng.uniform(0.2, 1.5, count)
    yuv_transform = np.zeros((count, 3, 4))
    yuv_transform[:, 0, 0] = np.exp(rng.uniform(np.log(0.35), np.log(1.4), count))
    yuv_transform[:, 1, 1] = yuv_transform[:, 2, 2] = saturation * np.cos(hue)
    yuv_transform[:, 2, 1] = saturation * np.sin(hue)
    yuv_transform[:, 1, 2] = -yuv_transform[:, 2, 1]
    yuv_transform[:, 1:, 3] = rng.normal(0, 6, (count, 2))
    rgb_transform = np.linalg.inv(_RGB_TO_YUV) @ yuv_transform
    rgb_transform[:, :, :3] = rgb_transform[:, :, :3] @ _RGB_TO_YUV - np.eye(3)
    return rgb_transform.reshape(count, 12) * is_enabled[:, None]


def get_source_indices(recipes: np.ndarray) -> np.ndarray:
    """Return the indices (n, 2) of each recipe's source images."""
    return recipes[:, [FIRST, SECOND]].astype(np.int64)


def render_remixes(source_images: Tensor, recipes: Tensor) -> Tensor:
    """Return uint8 images (n, height, width, 3), from each recipe's two source images (n, 2, height, width, 3)."""
    first, second = source_images[:, 0].float(), source_images[:, 1].float()
    device = recipes.device
    count, height, width, _ = first.shape
    y = torch.linspace(0, 1, height, device=device).view(1, height, 1, 1)
    x = torch.linspace(-1, 1, width, device=device).view(1, 1, width, 1)
    seam, upper_blend, lower_blend = (
        recipes[:, column].view(-1, 1, 1, 1) for column in (SEAM, UPPER_BLEND, LOWER_BLEND)
    )
    lower_mask = torch.sigmoid((y - seam) / 0.012)
    mixed = first.lerp_(second, upper_blend + (lower_blend - upper_blend) * lower_mask)
    body_mask = torch.sigmoid((0.68 - x.abs()) / 0.07)
    torso_mask, leg_mask = (
        torch.sigmoid((y - 0.16) / 0.015) * (1 - lower_mask),
        torch.sigmoid((0.93 - y) / 0.02) * lower_mask,
    )
    # Both regions share a column mask, so each pixel row has a single colour map.
    torso_map, leg_map = (recipes[:, part].view(count, 1, 3, 4) for part in (TORSO_COLOUR, LEG_COLOUR))
    row_map = (torso_mask * torso_map + leg_mask * leg_map).transpose(2, 3)
    colour_offset = mixed @ row_map[:, :, :3] + row_map[:, :, 3:]
    return mixed.addcmul_(colour_offset, body_mask).round_().clamp_(0, 255).byte()
