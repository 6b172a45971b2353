import numpy as np
import pytest

from mslg.geometry import get_centres, get_sizes
from mslg.runtime.tracking.smoothing import smooth_boxes


def make_walk(times_s, speed=100):
    """Return the boxes of a person who is 40 x 100 pixels and moves right at `speed` pixels per second."""
    return np.array([0, 0, 40, 100]) + speed * times_s[:, None] * np.array([1, 0, 1, 0])


@pytest.mark.parametrize("row_count", [1, 2, 3, 50])
@pytest.mark.parametrize("period_s", [0.04, 0.2, 2, 100])
def test_steady_walk_is_kept_up_to_its_ends(row_count, period_s):
    times_s = period_s * np.arange(row_count)
    np.testing.assert_allclose(smooth_boxes(times_s, make_walk(times_s)), make_walk(times_s), atol=0.5)


@pytest.mark.parametrize("seed", range(5))
def test_jitter_is_reduced(seed):
    times_s = 0.2 * np.arange(100)
    noise = np.random.default_rng(seed).normal(0, 3, (100, 4))
    errors = smooth_boxes(times_s, make_walk(times_s) + noise) - make_walk(times_s)
    assert errors.std() < 0.65 * noise.std()


def test_briefly_occluded_box_keeps_its_size():
    times_s = 0.2 * np.arange(21)
    boxes = make_walk(times_s, speed=0)
    boxes[9:11] = [10, 0, 30, 100]
    smoothed = smooth_boxes(times_s, boxes)
    assert get_sizes(smoothed)[:, 0].min() > 37
    np.testing.assert_allclose(get_centres(smoothed), get_centres(boxes))
