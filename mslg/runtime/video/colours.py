"""Conversion of decoded frames to the RGB that a player shows on an SDR display."""

from functools import cache
from typing import Any

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

# Matrix and transfer codes from ITU-T H.273, which FFmpeg uses.
_BT_709, _BT_601, _YCGCO, _BT_2020 = 1, 6, 8, 9
_CONVERTIBLE_MATRICES = (0, _BT_709, 4, 5, _BT_601, 7, _BT_2020)
_PQ, _HLG = 16, 18
_FULL_RANGE = 2

_MAX_SD_WIDTH, _MAX_SD_HEIGHT = 1279, 576
_YCGCO_TO_RGB = np.array([[1, -1, 1], [1, 1, 0], [1, -1, -1]])
_BT_2020_TO_709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_WHITE_NITS, _HLG_PEAK_NITS = 203, 1000  # ITU-R BT.2408
_KNEE = 0.6  # fraction of reference white; higher luminance is compressed into the remaining range
_DISPLAY_GAMMA = 2.4


class ColourConverter:
    """Scales frames and converts them to RGB.

    Initialisation is slow, so an instance is reused, but only for one output size and on one thread at a time.
    """

    def __init__(self) -> None:
        self._scaler, self._converter = VideoReformatter(), VideoReformatter()

    def convert_to_rgb(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        """Return `frame` as (height, width, 3) uint8 RGB, tone-mapped if it is HDR.

        Call `set_colour_matrix` on the frame first. Downscaling precedes the colour conversion, since subsampled YUV is
        as little as half the size of RGB.
        """
        transfer, primaries = frame.color_trc, frame.color_primaries
        # Scaling and converting in a single FFmpeg call takes twice as long.
        if height < frame.height and frame.format.name.startswith("yuv"):
            frame = self._scaler.reformat(frame, width, height, threads=1)
        pixels = self._converter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
        return _apply_tone_mapping(pixels, transfer, primaries == _BT_2020) if transfer in (_PQ, _HLG) else pixels

    def convert_ycgco_to_rgb(self, frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
        """Return a YCgCo `frame` as (height, width, 3) uint8 RGB. FFmpeg can scale YCgCo, but not convert it."""
        planes = self._scaler.reformat(frame, width, height, "yuv444p", threads=1).to_ndarray()
        black_level, luma_range, chroma_range = (0, 255, 255) if frame.color_range == _FULL_RANGE else (16, 219, 224)
        matrix = _YCGCO_TO_RGB * 255 / [luma_range, chroma_range, chroma_range]
        return cv2.transform(cv2.merge(list(planes)), np.column_stack([matrix, -matrix @ [black_level, 128, 128]]))


def set_colour_matrix(frame: av.VideoFrame) -> bool:
    """Tag `frame`, in place, with a matrix that FFmpeg can convert, and return whether it was tagged as YCgCo.

    A missing or unsupported matrix is inferred from the resolution, as players do, or is BT.2020 for HDR.
    """
    tagged_matrix = frame.colorspace
    if tagged_matrix not in _CONVERTIBLE_MATRICES:
        is_hd = frame.width > _MAX_SD_WIDTH or frame.height > _MAX_SD_HEIGHT
        frame.colorspace = _BT_709 if is_hd else _BT_601
        if frame.color_trc in (_PQ, _HLG) or tagged_matrix > _BT_2020:
            frame.colorspace = _BT_2020
    return tagged_matrix == _YCGCO


def _apply_tone_mapping(pixels: Any, transfer: int, is_wide_gamut: bool) -> np.ndarray:
    linear = cv2.LUT(pixels, _make_linearisation_table(transfer))
    if is_wide_gamut:
        linear = cv2.threshold(cv2.transform(linear, _BT_2020_TO_709), 0, 0, cv2.THRESH_TOZERO)[1]
    # A square root is fast, and the remaining gamma curve is flat enough for a 256-entry lookup table.
    return cv2.LUT(cv2.convertScaleAbs(cv2.sqrt(linear), alpha=255), _make_gamma_table())


@cache
def _make_linearisation_table(transfer: int) -> np.ndarray:
    """Return the tone-mapped linear light, from 0 to 1, of each 8-bit level, using the ITU-R BT.2100 curves."""
    signal = np.linspace(0, 1, 256)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = _HLG_PEAK_NITS * scene**1.2
    excess = np.maximum(nits / _WHITE_NITS - _KNEE, 0) / (1 - _KNEE)
    return (np.minimum(nits / _WHITE_NITS, _KNEE) + (1 - _KNEE) * excess / (1 + excess)).astype(np.float32)


@cache
def _make_gamma_table() -> np.ndarray:
    """Return a lookup table from the 8-bit square root of linear light to the gamma-encoded level."""
    return np.round(255 * np.linspace(0, 1, 256) ** (2 / _DISPLAY_GAMMA)).astype(np.uint8)
