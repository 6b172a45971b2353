"""Models of how a mirror or a glass wall maps people to their reflections, in a fixed camera's image.

Boxes are (n, 2, samples, 4): n pairs of tracklets, sampled at common times. Points and lines are homogeneous.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np

from mslg.geometry import get_sizes

_COORDINATE_SCALE = 1000  # pixels per unit, which keeps the least-squares problems well conditioned


@dataclass(frozen=True, eq=False)
class Mirror(ABC):
    """A reflecting surface."""

    axis: np.ndarray  # (3,) line between the people's feet and their reflections', where it is positive

    @classmethod
    @abstractmethod
    def fit(cls, boxes: np.ndarray) -> Self:
        """Return the least-squares surface for `boxes`. The sign of its axis is arbitrary."""

    @abstractmethod
    def _compute_distances(self, feet: np.ndarray, heads: np.ndarray) -> np.ndarray:
        """Return the (n, samples) distances between one member of each pair and the other's mirror image."""

    def compute_errors(self, boxes: np.ndarray) -> np.ndarray:
        """Return how far each pair of `boxes` is from a person and their reflection.

        The (n,) errors are in body heights, and are infinite for boxes that share a side of the axis or cross it.
        """
        feet, heads = _get_feet_and_heads(boxes)
        heights = get_sizes(boxes)[..., 1].mean(1) / _COORDINATE_SCALE
        sides = feet @ self.axis
        is_separated = (sides.prod(1) < 0) & (sides[:, 0] * sides[:, 0].mean(1, keepdims=True) > 0)
        errors = np.where(is_separated, self._compute_distances(feet, heads) / heights, np.inf)
        return np.sort(errors, axis=1)[:, -2]  # one sample may be disturbed by an occlusion

    def find_reflected_member(self, boxes: np.ndarray) -> np.ndarray:
        """Return, for each pair of `boxes`, the index (0 or 1) of the one behind the surface."""
        return (_get_feet_and_heads(boxes)[0] @ self.axis).mean(2).argmax(1)


@dataclass(frozen=True, eq=False)
class PlaneMirror(Mirror):
    """A flat, upright surface that stands on the floor.

    The lines from points to their reflections meet in a vanishing point. On the floor, the reflection is a harmonic
    homology with that centre, whose axis is the base of the surface.
    """

    centre: np.ndarray  # (3,) vanishing point of the surface's normal

    @classmethod
    def fit(cls, boxes: np.ndarray) -> Self:
        feet, heads = _get_feet_and_heads(boxes)
        lines = np.cross(np.concatenate([feet[:, 0], heads[:, 0]]), np.concatenate([feet[:, 1], heads[:, 1]]))
        centre = np.linalg.svd(lines.reshape(-1, 3), full_matrices=False).Vh[-1]
        # Where centre = a p + b q, the harmonic conjugate a p - b q of the two foot points p and q lies on the axis.
        foot_pairs = np.moveaxis(feet, 1, -1).reshape(-1, 3, 2)
        conjugates = np.einsum("nij,nj->ni", foot_pairs, np.linalg.pinv(foot_pairs) @ centre * [1, -1])
        conjugates /= np.linalg.norm(conjugates, axis=1, keepdims=True).clip(min=1e-9)
        return cls(np.linalg.solve(conjugates.T @ conjugates + 1e-9 * np.eye(3), centre), centre)

    def _compute_distances(self, feet: np.ndarray, heads: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore", invalid="ignore"):
            reflected = feet[:, 0] - 2 * (feet[:, 0] @ self.axis)[..., None] * self.centre / (self.axis @ self.centre)
            foot_errors = np.linalg.norm(reflected / reflected[..., 2:] - feet[:, 1], axis=-1)
            head_lines = np.cross(heads[:, 0], self.centre)
            head_errors = np.abs((head_lines * heads[:, 1]).sum(-1)) / np.linalg.norm(head_lines[..., :2], axis=-1)
        return np.hypot(foot_errors, head_errors)


@dataclass(frozen=True, eq=False)
class ScaledMirror(Mirror):
    """A surface that shows a reversed copy of the scene at another scale, as a tilted or curved one roughly does."""

    scale: float  # of the right side, relative to the left
    shift: np.ndarray  # (2,); a point (x, y) on the left appears at scale * (-x, y) + shift

    @classmethod
    def fit(cls, boxes: np.ndarray) -> Self:
        left, right = _split_left_and_right(*_get_feet_and_heads(boxes))
        left_height, right_height = ((points[0] - points[1])[..., 1].sum() for points in (left, right))
        scale = float(right_height / left_height)
        shift = (right - scale * left * [-1, 1]).reshape(-1, 2).mean(0)
        return cls(np.array([1 + scale, 0, -shift[0]]), scale, shift)

    def _compute_distances(self, feet: np.ndarray, heads: np.ndarray) -> np.ndarray:
        left, right = _split_left_and_right(feet, heads)
        foot_errors, head_errors = self.scale * left * [-1, 1] + self.shift - right
        return np.hypot(np.linalg.norm(foot_errors, axis=-1), head_errors[..., 1])


def _get_feet_and_heads(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (..., 3) homogeneous bottom centres and top centres of the (..., 4) `boxes`."""
    scaled = boxes.astype(float) / _COORDINATE_SCALE
    x = (scaled[..., 0] + scaled[..., 2]) / 2
    return np.stack([x, scaled[..., 3], np.ones_like(x)], -1), np.stack([x, scaled[..., 1], np.ones_like(x)], -1)


def _split_left_and_right(feet: np.ndarray, heads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (2, n, samples, 2) Cartesian feet and heads of each pair's left member, and those of its right."""
    points, pair_indices = np.stack([feet, heads])[..., :2], np.arange(len(feet))
    left_members = feet[..., 0].mean(2).argmin(1)
    return points[:, pair_indices, left_members], points[:, pair_indices, 1 - left_members]
