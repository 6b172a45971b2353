"""Selection of the groups of pictures that need not be decoded, in a file and in a live stream."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, pairwise
from statistics import median
from typing import NamedTuple

import av

from mslg.runtime.video.activity import ActivityThresholds, PacketSizeMonitor
from mslg.runtime.video.deferred import DecoderFactory, DeferredGroup
from mslg.runtime.video.packets import PacketInspector
from mslg.runtime.video.scene_changes import SceneMonitor

_MIN_GROUP_FRAMES = 5  # in a shorter group, the key frame is most of the work
_MAX_STEP_RATIO = 1.75  # to the median step between timestamps; a longer step may mean that a packet was lost
_MAX_LIVE_GROUP_FRAMES = 125  # bounds the time that a live stream needs to catch up
# After this many groups in a row in which sampling found a change, only one group in each period is sampled.
_BUSY_GROUP_COUNT, _BUSY_SAMPLING_PERIOD = 6, 4


class _Group(NamedTuple):
    packets: list[av.Packet]
    timestamps: list[int | None]


class QuietGroupFinder:
    """Finds the quiet groups in a file's `stream`, for which `packets.can_inspect` must be true.

    A group is quiet if its packet sizes are or, where they cannot decide, its sampled packets, and if the key frames
    around it look the same. A scan of its frames can overrule a faint change. The first and last groups never are.
    """

    def __init__(self, stream: av.VideoStream, fps: float, thresholds: ActivityThresholds) -> None:
        self._inspector, self._decoder_factory = PacketInspector(stream), DecoderFactory(stream)
        self._size_monitor = PacketSizeMonitor(fps, thresholds)
        self._scene_monitor = SceneMonitor(stream, self._inspector, fps, thresholds)
        self._max_span_frames = thresholds.max_comparison_period_s * fps
        self._max_key_size_change = thresholds.max_key_size_change
        self._span: list[_Group] = []  # consecutive groups that are quiet unless the next key frame has changed
        self._was_span_quiet = False
        self._busy_group_count = 0
        self._is_avi = stream.container.format.name == "avi"
        self._has_b_frames = stream.codec_context.has_b_frames

    def defer_groups(self, packets: Iterable[av.Packet | None]) -> Iterator[av.Packet | DeferredGroup | None]:
        """Yield the output of `decoding.read_packets`, with a `DeferredGroup` for the packets of each quiet group."""
        buffered: list[av.Packet] = []
        for packet, next_packet in pairwise(chain(packets, [None])):
            if packet is None or not packet.size:
                self._size_monitor.reject_group()
            else:
                summary = self._inspector.summarize_packet(packet)
                if summary.is_key_frame and summary.is_regular and not _is_leading_picture(next_packet, packet):
                    yield from self._end_group(buffered, packet)
                    buffered = []
                    self._size_monitor.start_group()
                else:
                    self._size_monitor.add_packet(summary.slice_bytes)
                    if not summary.is_regular:
                        self._size_monitor.reject_group()
            if packet is not None:
                buffered.append(packet)
            if self._size_monitor.is_rejected:
                yield from self._release_group(buffered)
                buffered = []
            if packet is None:
                yield None
        yield from self._release_group(buffered)

    def _end_group(self, packets: list[av.Packet], next_key_packet: av.Packet) -> Iterator[av.Packet | DeferredGroup]:
        """Judge the group of `packets`, which is not rejected, and yield whatever that decides."""
        if len(packets) < _MIN_GROUP_FRAMES or not (timestamps := self._list_timestamps(packets, next_key_packet)):
            yield from self._release_group(packets)
        elif self._size_monitor.is_quiet:
            self._span.append(_Group(packets, timestamps))
            is_long = sum(len(group.packets) for group in self._span) + len(packets) > self._max_span_frames
            has_new_key_size = abs(next_key_packet.size / packets[0].size - 1) > self._max_key_size_change
            if is_long or has_new_key_size or not self._was_span_quiet:
                yield from self._end_span(next_key_packet)
        else:
            yield from self._end_span(packets[0])
            self._busy_group_count += 1
            yield from self._inspect_group(_Group(packets, timestamps), next_key_packet)

    def _inspect_group(self, group: _Group, next_key_packet: av.Packet) -> Sequence[av.Packet | DeferredGroup]:
        """Judge a `group` whose packet sizes are not quiet, and return it as `_end_span` does."""
        if self._has_b_frames or _should_back_off(self._busy_group_count):
            return group.packets
        if _do_sizes_show_activity(self._size_monitor, self._scene_monitor):
            return group.packets
        if not self._scene_monitor.sample_packets(group.packets, self._size_monitor.compute_deviations()):
            return group.packets
        self._span.append(group)
        return self._end_span(next_key_packet)

    def _release_group(self, packets: list[av.Packet]) -> Iterator[av.Packet | DeferredGroup]:
        """Yield the groups before `packets`, and then `packets`, which have to be decoded."""
        if packets:
            yield from self._end_span(packets[0])
            yield from packets

    def _end_span(self, next_key_packet: av.Packet) -> Sequence[av.Packet | DeferredGroup]:
        """Remove the span's groups, and return them as deferred groups if they are quiet, or else as packets."""
        span, self._span = self._span, []
        if not span:
            return []
        packets = [packet for group in span for packet in group.packets]
        key_frame = self._scene_monitor.start_span(packets[0])
        self._was_span_quiet = key_frame is not None and self._scene_monitor.end_span(next_key_packet, packets)
        if not (key_frame and self._was_span_quiet):
            return packets
        self._busy_group_count = 0
        return [DeferredGroup(*group, key_frame, group is span[0], self._decoder_factory) for group in span]

    def _list_timestamps(self, packets: list[av.Packet], next_key_packet: av.Packet) -> list[int | None]:
        """Return the timestamps that the decoder would give the frames, or none if they are in any doubt."""
        timestamps = [packet.dts if self._is_avi else packet.pts for packet in (*packets, next_key_packet)]
        present = [timestamp for timestamp in timestamps if timestamp is not None]
        if self._has_b_frames and (self._is_avi or not present):
            return []
        if not present:  # a raw stream
            return timestamps[:-1]
        if len(present) < len(timestamps):
            return []
        if self._has_b_frames:
            present[1:-1] = sorted(present[1:-1])
        steps = [later - earlier for earlier, later in pairwise(present)]
        return [*present[:-1]] if min(steps) > 0 and max(steps) <= _MAX_STEP_RATIO * median(steps) else []


def _should_back_off(busy_group_count: int) -> bool:
    """Return whether to decode a group uninspected, if it is the latest of `busy_group_count` since a quiet one."""
    return busy_group_count > _BUSY_GROUP_COUNT and busy_group_count % _BUSY_SAMPLING_PERIOD != 0


def _do_sizes_show_activity(size_monitor: PacketSizeMonitor, scene_monitor: SceneMonitor) -> bool:
    """Return whether the group has to be decoded without sampling. Steady sizes are the more sensitive evidence."""
    return size_monitor.is_rejected or (size_monitor.has_broken_steady_run and not scene_monitor.has_overlay)


def _is_leading_picture(packet: av.Packet | None, key_packet: av.Packet) -> bool:
    """Return whether `packet` is presented before `key_packet`, and so may refer to the previous group."""
    if packet is None or packet.pts is None or key_packet.pts is None:
        return False
    return packet.pts < key_packet.pts


class LiveDecoder:
    """Decodes a live `stream`, for which `packets.can_inspect` must be true, and holds back its quiet packets."""

    def __init__(self, stream: av.VideoStream, fps: float, thresholds: ActivityThresholds) -> None:
        self._stream, self._inspector = stream, PacketInspector(stream)
        self._size_monitor = PacketSizeMonitor(fps, thresholds)
        self._scene_monitor = SceneMonitor(stream, self._inspector, fps, thresholds)
        self._group_packets: list[av.Packet] = []  # empty unless all of the group so far is quiet
        self._decoded_count = 0  # of those packets, by the stream's own decoder
        self._group_frame_count = 0
        self._busy_group_count = 0
        self._span_packets: list[av.Packet] = []  # the whole group so far, if the scene monitor has seen its key frame

    def decode_packet(self, packet: av.Packet, may_defer: bool) -> list[av.VideoFrame] | None:
        """Return the frames that `packet` completes, or None if its frame is taken to look like the last one returned.

        When a packet is not quiet, or `may_defer` is False, the packets that were held back are decoded first.
        """
        summary = self._inspector.summarize_packet(packet)
        if summary.is_key_frame and summary.is_regular:
            return self._start_group(packet, may_defer)
        self._group_frame_count += 1
        self._size_monitor.add_packet(summary.slice_bytes)
        if not summary.is_regular or packet.pts is None or self._group_frame_count > _MAX_LIVE_GROUP_FRAMES:
            self._size_monitor.reject_group()
        if self._span_packets and self._group_frame_count <= _MAX_LIVE_GROUP_FRAMES:
            self._span_packets.append(packet)
        if not self._group_packets:
            return self._stream.decode(packet)
        self._group_packets.append(packet)
        is_quiet = self._is_group_quiet()
        if may_defer and is_quiet:
            return None
        deferred_packets, self._decoded_count = self._group_packets[self._decoded_count : -1], len(self._group_packets)
        if not is_quiet:
            self._group_packets = []
        for deferred_packet in deferred_packets:
            with suppress(av.InvalidDataError):  # damage lasts only until the next key frame
                self._stream.decode(deferred_packet)
        return self._stream.decode(packet)

    def _is_group_quiet(self) -> bool:
        if self._size_monitor.is_quiet:
            return True
        if _do_sizes_show_activity(self._size_monitor, self._scene_monitor):
            return False
        if not self._scene_monitor.has_unsampled_window(self._group_packets):
            return True
        is_sampled = self._scene_monitor.sample_packets(self._group_packets, self._size_monitor.compute_deviations())
        return is_sampled and not self._scene_monitor.has_unmasked_change

    def _start_group(self, packet: av.Packet, may_defer: bool) -> list[av.VideoFrame]:
        has_usable_length = _MIN_GROUP_FRAMES <= self._group_frame_count <= _MAX_LIVE_GROUP_FRAMES
        if self._decoded_count < len(self._group_packets):
            self._stream.codec_context.flush_buffers()
        # The count restarts after a group that stayed quiet, and while someone is in view.
        self._busy_group_count = 1 if self._group_packets or not may_defer else self._busy_group_count + 1
        # A group that was decoded may be scanned too, so that the monitor learns which specks to ignore.
        is_unchanged = not (self._span_packets and may_defer) or self._scene_monitor.end_span(
            packet, self._span_packets if has_usable_length else ()
        )
        self._span_packets = []
        self._group_packets, self._decoded_count, self._group_frame_count = [], 0, 1
        self._size_monitor.start_group()
        # A decoder that reorders frames returns them late, so its stream is decoded in full.
        can_defer = may_defer and has_usable_length and not self._stream.codec_context.has_b_frames
        if can_defer and not _should_back_off(self._busy_group_count):
            key_frame = self._scene_monitor.start_span(packet)
            self._span_packets = [packet] if key_frame else []
            if key_frame and is_unchanged:
                key_frame.time_base = packet.time_base
                self._group_packets = [packet]
                return [key_frame]
        return self._stream.decode(packet)
