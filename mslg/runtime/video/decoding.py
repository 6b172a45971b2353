"""Demuxing and decoding, with optional skipping of the frames that the caller does not need."""

from bisect import insort
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, pairwise
from typing import NamedTuple

import av
from av.codec.context import Flags

from mslg.runtime.video.deferred import DecoderFactory, DeferredGroup, decode_image
from mslg.runtime.video.frames import MAX_PIXELS
from mslg.runtime.video.lost_references import ReferenceLossMonitor
from mslg.runtime.video.packets import is_complete_jpeg

_SKIPPABLE_CODECS = ("h264", "hevc")
_MAX_CONSECUTIVE_DEMUX_ERRORS = 1000
_AVI_CHUNK_HEADER_BYTES = 8


class DecodedFrame(NamedTuple):
    timestamp_s: float | None
    frame: av.VideoFrame | None  # None if decoding was skipped or deferred
    decode_deferred: Callable[[], tuple[av.VideoFrame, bool]] | None = None  # as `DeferredGroup.decode_frame`
    is_quiet: bool = False


def configure_decoder(stream: av.VideoStream) -> None:
    """Limit the frame size, and keep the H.265 frames that have lost a reference, as FFmpeg does for H.264."""
    decoder = stream.codec_context
    decoder.options = {"max_pixels": str(2 * MAX_PIXELS)}
    if decoder.name == "hevc":
        decoder.flags |= Flags.output_corrupt


def lacks_key_frame(stream: av.VideoStream, first_frame: av.VideoFrame) -> bool:
    """Return whether a decoder's `first_frame` precedes any key frame, so that it is noise on a grey background."""
    return stream.codec_context.name == "hevc" and first_frame.is_corrupt and not first_frame.key_frame


def can_skip(stream: av.VideoStream, first_frame: av.VideoFrame) -> bool:
    """Return whether `stream` is MJPEG, or has B-frames and packets that carry their presentation times.

    Interlaced video is excluded, since one frame may span two packets.
    """
    decoder = stream.codec_context
    if decoder.name == "mjpeg":
        return not first_frame.interlaced_frame
    # In an MPEG program stream, only the first frame that starts in each pack has a timestamp.
    has_presentation_times = first_frame.pts is not None and stream.container.format.name not in ("avi", "mpeg")
    return (
        decoder.name in _SKIPPABLE_CODECS
        and decoder.has_b_frames
        and has_presentation_times
        and not first_frame.interlaced_frame
    )


def read_packets(container: av.container.InputContainer, stream: av.VideoStream) -> Iterator[av.Packet | None]:
    """Yield the packets of `stream`, and None where a demuxing error makes part of the file unreadable."""
    consecutive_errors = 0
    restore_timestamps = _AviClock(stream).restore_timestamps if container.format.name == "avi" else None
    while consecutive_errors < _MAX_CONSECUTIVE_DEMUX_ERRORS:
        try:
            for packet in container.demux(stream):
                consecutive_errors = 0
                if restore_timestamps and restore_timestamps(packet):
                    yield None
                yield packet
            return
        except av.FFmpegError as error:
            if not consecutive_errors:
                yield None
            if not isinstance(error, av.InvalidDataError):  # such as an I/O error, after which nothing can be read
                return
            consecutive_errors += 1


class _AviClock:
    """FFmpeg derives an AVI's timestamps by counting chunks, so they are early after a damaged part of the file."""

    def __init__(self, stream: av.VideoStream) -> None:
        self._entries = stream.index_entries
        self._next_index = 0
        self._lost_frame_count = 0

    def restore_timestamps(self, packet: av.Packet) -> bool:
        """Give `packet` the time that the file's index has for it, and return whether frames were lost before it."""
        if packet.pos is None or packet.dts is None:
            return False
        chunk_offset, previous_count = packet.pos - _AVI_CHUNK_HEADER_BYTES, self._lost_frame_count
        while self._next_index < len(self._entries) and (entry := self._entries[self._next_index]).pos <= chunk_offset:
            self._next_index += 1
            if entry.pos == chunk_offset and entry.size == packet.size:
                self._lost_frame_count = max(entry.timestamp - packet.dts, previous_count)
        packet.dts += self._lost_frame_count
        if packet.pts is not None:
            packet.pts += self._lost_frame_count
        return self._lost_frame_count > previous_count


def get_decode_time_s(packet: av.Packet) -> float | None:
    """Return the packet's decode timestamp in seconds, or None. Unlike presentation timestamps, these are ordered."""
    return None if packet.dts is None or not packet.time_base else float(packet.dts * packet.time_base)


def decode_frames(
    stream: av.VideoStream,
    packets: Iterable[av.Packet | DeferredGroup | None],
    should_decode: Callable[[float], bool] | None = None,
) -> Iterator[DecodedFrame | None]:
    """Yield every frame in presentation order, and None for each corrupt packet or frame.

    Args:
        stream: The stream whose decoder is used.
        packets: The output of `read_packets`, in which a `DeferredGroup` may replace the packets of a group.
        should_decode: Takes a timestamp in seconds. A non-reference frame for which it returns False is not decoded,
            and is yielded with `frame=None`. An MJPEG frame is deferred instead.
    """
    decoder = stream.codec_context
    numerator, denominator = (stream.time_base.numerator, stream.time_base.denominator) if stream.time_base else (0, 1)

    def convert_to_seconds(timestamp: int | None) -> float | None:
        return None if timestamp is None else timestamp * numerator / denominator

    # AVI stores no presentation timestamps, and those that FFmpeg synthesises are out of order with B-frames.
    use_decode_time = stream.container.format.name == "avi"
    skipped_timestamps: list[int] = []
    previous_timestamp: int | None = None
    previous_frame: av.VideoFrame | None = None
    jpeg_decoder_factory = DecoderFactory(stream) if decoder.name == "mjpeg" else None

    def insert_skipped_frames(timestamp: int | None) -> Iterator[DecodedFrame]:
        """Yield the skipped frames between the previous frame and the one at `timestamp`."""
        nonlocal skipped_timestamps, previous_timestamp
        if skipped_timestamps and timestamp is not None and previous_timestamp is not None:
            yield from (
                DecodedFrame(convert_to_seconds(skipped), None)
                for skipped in skipped_timestamps
                if previous_timestamp < skipped < timestamp
            )
            skipped_timestamps = [
                skipped for skipped in skipped_timestamps if not previous_timestamp <= skipped <= timestamp
            ]
        previous_timestamp = timestamp

    def decode_packet(packet: av.Packet | None) -> Iterator[DecodedFrame | None]:
        """Yield the frames that `packet` completes. None drains the decoder."""
        nonlocal previous_frame
        try:
            frames = decoder.decode(packet)
        except av.FFmpegError:
            frames = []
            yield None
        for frame in frames:
            if not previous_frame and lacks_key_frame(stream, frame):
                continue
            if frame.is_corrupt:
                yield None
            previous_frame = frame
            timestamp = frame.dts if use_decode_time else frame.pts
            yield from insert_skipped_frames(timestamp)
            yield DecodedFrame(convert_to_seconds(timestamp), frame)

    is_drained, loss_monitor = True, ReferenceLossMonitor(stream)
    for packet, following in pairwise(chain(packets, [None])):
        if isinstance(packet, DeferredGroup):
            loss_monitor.reset()
            if not is_drained:
                yield from decode_packet(None)
                decoder.flush_buffers()
                is_drained = True
            for index, timestamp in enumerate(packet.timestamps):
                yield from insert_skipped_frames(timestamp)
                yield DecodedFrame(
                    convert_to_seconds(timestamp), None, partial(packet.decode_frame, index), is_quiet=True
                )
            continue
        if packet is None or loss_monitor.follows_loss(packet) or packet.is_corrupt:
            yield None
        if packet is None:
            continue
        if should_decode:
            timestamp_s = convert_to_seconds(packet.pts)
            should_skip = timestamp_s is not None and not should_decode(timestamp_s)
            if not jpeg_decoder_factory:
                # The last frame, which an empty packet follows, is decoded to find out whether it is truncated.
                should_skip &= not (isinstance(following, av.Packet) and not following.size)
                decoder.skip_frame = "NONREF" if should_skip else "DEFAULT"
                if should_skip and packet.pts is not None and not packet.is_discard:
                    insort(skipped_timestamps, packet.pts)
            elif should_skip and previous_frame and not packet.is_discard and is_complete_jpeg(packet):
                yield DecodedFrame(
                    timestamp_s, None, partial(decode_image, jpeg_decoder_factory, packet, previous_frame)
                )
                continue
        is_drained = not packet.size
        yield from decode_packet(packet)
    if not is_drained:  # demuxing ended with an error, and so without the empty packet that drains the decoder
        yield from decode_packet(None)
