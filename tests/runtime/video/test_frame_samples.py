"""Decoding a few frames of a file, for the checks of a camera's mounting."""

import av
import numpy as np

from harness.video import write_video
from mslg.runtime.video.frame_samples import decode_ranges


def test_first_key_frame_is_yielded_without_waiting_for_the_next_range(tmp_path):
    images = [np.full((64, 64, 3), 5 * index, np.uint8) for index in range(40)]
    with av.open(write_video(tmp_path / "a.mp4", images, options={"bf": "2", "b_strategy": "0"})) as container:
        frames = decode_ranges(container, container.streams.video[0], [range(1), range(31)])
        first_level, second_level = (frame.to_ndarray(format="rgb24").mean() for frame in frames)
    assert first_level < 3
    assert 140 < second_level < 155
