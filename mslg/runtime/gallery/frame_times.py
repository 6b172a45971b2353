"""Delta encoding of a recording's frame times. The deltas repeat, so they compress well."""

import zlib
from functools import lru_cache

import numpy as np


def pack_times(times: np.ndarray) -> bytes:
    """Encode `times` (n,), in seconds, as zlib-compressed little-endian int64 deltas in microseconds."""
    return zlib.compress(np.diff(np.round(times * 1e6).astype("<i8"), prepend=0).astype("<i8").tobytes())


def unpack_times(packed: bytes) -> np.ndarray:
    """Decode the output of `pack_times` to times (n,) in seconds."""
    return np.cumsum(np.frombuffer(zlib.decompress(packed), "<i8")) / 1e6


_unpack_times_cached = lru_cache(1)(unpack_times)


def get_frame_time(packed: bytes, frame_number: int, frame_period_s: float) -> float:
    """Return the time of the 1-based `frame_number`. Live recordings store no times, so `frame_period_s` is used."""
    times = _unpack_times_cached(packed)
    index = max(frame_number - 1, 0)
    return float(times[min(index, len(times) - 1)]) if len(times) else index * frame_period_s


def compute_duration(times: np.ndarray) -> float:
    """Return the end time of the last frame in seconds, using the median frame period. Return 0 for under 2 frames."""
    return float(times[-1] + np.median(np.diff(times))) if len(times) > 1 else 0.0
