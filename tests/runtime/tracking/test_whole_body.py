import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mslg.runtime.tracking.whole_body import extend_truncated_boxes


def make_boxes(foot_ys, slope, intercept):
    heights = slope * foot_ys + intercept
    return np.column_stack([100 + 0 * heights, foot_ys - heights, 100 + heights / 3, foot_ys])


@given(st.floats(0, 0.3), st.floats(100, 200))
def test_truncated_boxes_regain_their_height(slope, intercept):
    expected = make_boxes(np.linspace(intercept / 2, 1080 + intercept / 2, 200), slope, intercept)
    np.testing.assert_allclose(extend_truncated_boxes(expected.clip(0, 1080), 1080), expected, atol=1e-6)


def test_boxes_are_unchanged_without_enough_whole_people_at_different_depths():
    for foot_ys in ([50, *np.linspace(300, 900, 20)], [50, *[500] * 200]):
        boxes = make_boxes(np.array(foot_ys, float), 0.1, 150).clip(0, 1080)
        np.testing.assert_array_equal(extend_truncated_boxes(boxes, 1080), boxes)
