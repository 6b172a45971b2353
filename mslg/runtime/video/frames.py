"""Decoded frames, and their conversion to display orientation, aspect ratio and colour."""

from collections import defaultdict
from threading import Lock
from typing import NamedTuple, Protocol

import av
import numpy as np

from mslg.errors import MslgError
from mslg.images import resize_image
from mslg.runtime.video import colours

MAX_PIXELS = 8192 * 4352
DEFAULT_FPS = 25.0
NO_FRAMES = np.empty(0)


class Pixels(Protocol):
    def __call__(self, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return the frame as uint8 RGB, at `size` (height, width) or by default at its native size."""


class Frame(NamedTuple):
    number: int  # 1-based
    time_s: float  # relative to the first frame
    rgb: Pixels  # converts lazily, since most frames are never sampled
    decoded: bool = True  # if False, decoding was skipped and `rgb` must not be called


class QuietFrame(Frame):
    """A frame of a group of pictures in which nothing moves. It is decoded only if `rgb` is called."""

    __slots__ = ()


def scale_frame(rgb: np.ndarray, size: tuple[int, int] | None = None) -> np.ndarray:
    """Resize `rgb` to `size` (height, width), or return it unchanged if `size` is None or already matches."""
    return resize_image(rgb, size) if size and size != rgb.shape[:2] else rgb


def check_size(name: object, width: int, height: int) -> None:
    """Raise MslgError, naming the source `name`, if the resolution exceeds MAX_PIXELS."""
    if width * height > MAX_PIXELS:
        raise MslgError(f"{name}: {width}x{height} is over the limit of {MAX_PIXELS:,} pixels (8K). Scale it down.")


class FrameNormalizer:
    """Converts frames to upright RGB with square pixels. `size` is the first frame's displayed (height, width)."""

    def __init__(self, stream: av.VideoStream, first_frame: av.VideoFrame) -> None:
        width = round(first_frame.width * (stream.sample_aspect_ratio or 1))
        self._quarter_turns = round(first_frame.rotation / 90) % 4  # anticlockwise, as in np.rot90
        self.size = (width, first_frame.height) if self._quarter_turns % 2 else (first_frame.height, width)
        self._is_ycgco = False
        self._converters: dict[tuple[int, int], colours.ColourConverter] = defaultdict(colours.ColourConverter)
        self._locks: dict[tuple[int, int], Lock] = defaultdict(Lock)

    def convert_to_rgb(self, frame: av.VideoFrame, size: tuple[int, int] | None = None) -> np.ndarray:
        """Return `frame` as contiguous uint8 RGB, at `size` (height, width) or by default at `self.size`."""
        size = size or self.size
        height, width = size[::-1] if self._quarter_turns % 2 else size
        # The flag is kept because set_colour_matrix overwrites the tag, and a frame may be converted twice.
        self._is_ycgco |= colours.set_colour_matrix(frame)
        with self._locks[size]:
            converter = self._converters[size]
            convert = converter.convert_ycgco_to_rgb if self._is_ycgco else converter.convert_to_rgb
            pixels = convert(frame, height, width)
        return np.ascontiguousarray(np.rot90(pixels, self._quarter_turns) if self._quarter_turns else pixels, np.uint8)
