"""Selection and decoding of a few frames of a file in which something is likely to move."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import av
import cv2
import numpy as np

from mslg.runtime.video.decoding import read_packets
from mslg.runtime.video.deferred import DecoderFactory, decode_key_frame

_SMOOTHING_FRAMES = 8  # evens out the sizes of P-frames and B-frames
_MIN_PEAK_RATIO = 1.5  # to the median packet size, from which a frame is worth more than its key frame
_MAX_RANGE_FRAMES = 300


def select_active_ranges(packets: Iterable[av.Packet | None], count: int) -> list[range]:
    """Return up to `count` ascending ranges of indices into the non-empty `packets`, each from a key frame.

    The first is only the first key frame, which is cheapest and often suffices. Each other ends where the packets in
    one part of the file are largest or, if they are all alike, at the key frame.
    """
    rows = [(packet.size, packet.is_keyframe) for packet in packets if packet and packet.size]
    sizes, is_key = np.reshape(rows, (-1, 2)).T
    if not is_key.any():
        return [range(min(len(sizes), _MAX_RANGE_FRAMES))]
    indices = np.arange(len(sizes))
    key_indices = np.maximum.accumulate(np.where(is_key, indices, -1))
    median_size = np.median(sizes)
    inter_sizes = np.where(is_key & (not is_key.all()), median_size, sizes)
    activity = cv2.blur(inter_sizes[None], (_SMOOTHING_FRAMES, 1), borderType=cv2.BORDER_REFLECT)[0]
    usable_indices = indices[(key_indices >= 0) & (indices - key_indices < _MAX_RANGE_FRAMES)]
    min_peak = _MIN_PEAK_RATIO * np.median(activity)
    peaks = [part[activity[part].argmax()] for part in np.array_split(usable_indices, count - 1) if len(part)]
    last_indices = {peak if activity[peak] >= min_peak else key_indices[peak] for peak in peaks}
    return [range(key_indices[index], index + 1) for index in sorted({usable_indices[0], *last_indices})]


def decode_ranges(
    container: av.container.InputContainer, stream: av.VideoStream, ranges: Sequence[range]
) -> Iterator[av.VideoFrame]:
    """Yield a frame from the end of each of `ranges`, from `select_active_ranges`. Other packets are not decoded."""
    packets = enumerate(packet for packet in read_packets(container, stream) if packet and packet.size)
    decoder = stream.codec_context
    decoder.thread_count, decoder.skip_frame = 1, "NONREF"
    for packet_range, next_range in zip(ranges, [*ranges[1:], None], strict=True):
        frames: list[av.VideoFrame] = []
        for index, packet in packets:
            if index in packet_range:
                with suppress(av.FFmpegError):  # indexing reports the damage
                    frames = decoder.decode(packet) or frames
            if index == packet_range[-1]:
                break
        if not next_range or next_range.start != packet_range.start:
            with suppress(av.FFmpegError):
                frames = decoder.decode(None) or frames
            decoder.flush_buffers()
        elif not frames and len(packet_range) == 1:  # the decoder delays its output, and the next range needs its state
            frames = list(filter(None, [decode_key_frame(DecoderFactory(stream).make_decoder(), packet)]))
        yield from (frame for frame in frames[-1:] if not frame.is_corrupt)
