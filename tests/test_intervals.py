from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from mslg.intervals import merge_intervals

INTERVALS = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted).map(tuple), max_size=8)


@given(intervals=INTERVALS, max_gap=st.integers(0, 3))
def test_merged_intervals_cover_the_input_and_bridge_only_short_gaps(intervals, max_gap):
    merged = merge_intervals(intervals, max_gap)
    assert all(later[0] - earlier[1] > max_gap for earlier, later in pairwise(merged))
    assert all(any(low <= start and end <= high for low, high in merged) for start, end in intervals)
    covered = {time for start, end in intervals for time in range(start, end + max_gap + 1)}
    assert covered == {time for start, end in merged for time in range(start, end + max_gap + 1)}
