"""Video decoding on an NVIDIA GPU, enabled only after its output has been validated against the CPU's."""

import logging
import os
from functools import cache
from itertools import islice
from typing import Any

import av
import numpy as np
from av.codec.hwaccel import HWAccel

from mslg.filesystem import ASSETS

log = logging.getLogger(__name__)
# The tolerance is in 8-bit levels. It is not 0 because GPU frames are converted to RGB from another pixel format.
_VALIDATION_FRAME_COUNT, _MAX_MEAN_DIFFERENCE = 12, 1.0


def get_decoding_options() -> dict[str, Any]:
    """Return keyword arguments for `av.open`. A codec or resolution that the GPU lacks falls back to the CPU."""
    return {} if find_gpu_decoding_error() else {"hwaccel": HWAccel("cuda", allow_software_fallback=True)}


@cache
def find_gpu_decoding_error() -> str:
    """Return the reason why GPU decoding is disabled, or an empty string if it is enabled."""
    if os.environ.get("MSLG_GPU_DECODING") == "0":
        return "MSLG_GPU_DECODING is 0"
    try:
        actual = _decode_sample_frames(hwaccel=HWAccel("cuda", allow_software_fallback=False))
    except (av.FFmpegError, RuntimeError, NotImplementedError) as error:
        return f"FFmpeg cannot use a GPU ({error})"
    expected = _decode_sample_frames()
    if actual.shape != expected.shape or np.abs(actual - expected).mean((1, 2, 3)).max() > _MAX_MEAN_DIFFERENCE:
        log.warning("The GPU decodes the sample clip incorrectly, so video is decoded on the CPU.")
        return "its decoded frames differ from the CPU's"
    return ""


def _decode_sample_frames(**options: Any) -> np.ndarray:
    with av.open(f"file:{ASSETS / 'sample.mp4'}", "r", **options) as container:
        frames = islice(container.decode(video=0), _VALIDATION_FRAME_COUNT)
        return np.array([frame.to_ndarray(format="rgb24") for frame in frames], np.int16)
