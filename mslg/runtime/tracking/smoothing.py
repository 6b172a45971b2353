"""Removal of detector jitter from one person's sequence of boxes."""

import numpy as np

from mslg.geometry import get_centres, get_sizes
from mslg.runtime.tracking.tracklet import compute_row_weights

_CENTRE_BANDWIDTH_S, _SIZE_BANDWIDTH_S = 0.2, 0.8  # a person's position changes much faster than their size
_LARGER_BOX_WEIGHT = 3  # of a box that exceeds the trend, since occlusion only ever shrinks a box
_NEIGHBOUR_OFFSETS = np.arange(-10, 11)
_SLOPE_PENALTY = 1e-6  # in squared bandwidths; it keeps the slope finite where a row has no neighbours


def smooth_boxes(times_s: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the (n, 4) `boxes` at the increasing `times_s`, with their centres and sizes smoothed."""
    weights = compute_row_weights(times_s)[:, None]
    centres = _fit_local_lines(times_s, get_centres(boxes), weights, _CENTRE_BANDWIDTH_S)
    centres[[0, -1]] = get_centres(boxes[[0, -1]])  # a fit with neighbours on one side only is no better than the box
    log_sizes = np.log(get_sizes(boxes).clip(1))
    is_larger = log_sizes > _fit_local_lines(times_s, log_sizes, weights, _SIZE_BANDWIDTH_S)
    size_weights = weights * np.where(is_larger, _LARGER_BOX_WEIGHT, 1)
    sizes = np.exp(_fit_local_lines(times_s, log_sizes, size_weights, _SIZE_BANDWIDTH_S))
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _fit_local_lines(times_s: np.ndarray, values: np.ndarray, weights: np.ndarray, bandwidth_s: float) -> np.ndarray:
    """Return the local linear regression of each column of the (n, k) `values`, to which `weights` broadcasts.

    Unlike a moving average, it does not lag at the ends of the sequence. The Gaussian kernel has the standard
    deviation `bandwidth_s`.
    """
    indices = np.arange(len(times_s))[:, None] + _NEIGHBOUR_OFFSETS
    neighbours = indices.clip(0, len(times_s) - 1)
    offsets = (times_s[neighbours] - times_s[:, None])[..., None] / bandwidth_s
    kernel = np.exp(-(offsets**2) / 2) * (indices == neighbours)[..., None] * weights[neighbours]
    kernel /= kernel.sum(1, keepdims=True)
    mean_offsets = (kernel * offsets).sum(1)
    deviations = offsets - mean_offsets[:, None]
    slopes = (kernel * deviations * values[neighbours]).sum(1) / ((kernel * deviations**2).sum(1) + _SLOPE_PENALTY)
    return np.asarray((kernel * values[neighbours]).sum(1) - slopes * mean_offsets)
