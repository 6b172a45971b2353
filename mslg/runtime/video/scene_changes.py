"""Evidence from pixels that nothing happens between two key frames, at a fraction of the cost of decoding.

Key frames show what has come or gone. Between them, a few packets are sampled and decoded without the packets that
they refer to. That does not give their true frames, but it shows where each of them changes the picture. Where
either shows a faint change, the span is scanned: all its packets are decoded, but no frame is converted or searched.
"""

from collections.abc import Sequence

import av
import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from mslg.runtime.video.activity import ActivityThresholds
from mslg.runtime.video.deferred import DecoderFactory
from mslg.runtime.video.flicker import FlickerMap, is_faint
from mslg.runtime.video.motion_vectors import MACROBLOCK_PIXELS, MovingObjects, confirm_objects, find_moving_objects
from mslg.runtime.video.overlays import OverlayMask
from mslg.runtime.video.packets import PacketInspector

_BLOCK_PIXELS = 4  # the side of the blocks over which differences are averaged, to suppress noise
_MIN_WINDOW_FRAMES = 3  # at a lower frame rate, sampling one packet of each window saves too little
_MAX_FPS = 60  # some streams declare their clock rate as their frame rate
_SCAN_OPTIONS = {"skip_loop_filter": "nointra", "flags": "+output_corrupt"}
_SAMPLING_OPTIONS = _SCAN_OPTIONS | {"flags2": "+export_mvs"}


class SceneMonitor:
    """Finds changes in one span of a stream after another. A span runs from a key frame to a later one.

    A span starts with `start_span` or `sample_packets`, and ends with `end_span`, which also starts the next one.
    """

    def __init__(self, stream: av.VideoStream, inspector: PacketInspector, fps: float, thresholds: ActivityThresholds):
        self._key_packet: av.Packet | None = None  # of the current span
        self._key_frame: av.VideoFrame | None = None
        self._inspector, self._thresholds = inspector, thresholds
        self._decoder = DecoderFactory(stream).make_decoder(_SAMPLING_OPTIONS)
        self._scan_decoder = DecoderFactory(stream).make_decoder(_SCAN_OPTIONS)
        self._has_motion_vectors = stream.codec_context.name == "h264"
        self._declared_fps = min(fps, _MAX_FPS)
        self._scaler = VideoReformatter()
        self._overlay = OverlayMask((0, 0), thresholds.max_overlay_fraction)
        self._flicker = FlickerMap((0, 0), thresholds)
        self._reference = np.empty((0, 0), np.uint8)  # the blocks of the last key frame that had changed
        self._image = np.empty((0, 0), np.uint8)  # the luma of the last decoded frame, at half size
        self._is_changed = np.empty((0, 0), bool)  # by block, in the span's sampled packets
        self._objects: MovingObjects | None = None  # in the last sampled packet
        self._window_start = self._sample_count = 0
        self._is_decoder_drained = True

    def start_span(self, key_packet: av.Packet) -> av.VideoFrame | None:
        """Start a span at `key_packet`, unless one has started there. Return its exact frame, or None if damaged."""
        if key_packet is not self._key_packet and self._decode_key_frame(key_packet):
            self._reference = _halve_image(self._image)
        return self._key_frame

    def end_span(self, key_packet: av.Packet, packets: Sequence[av.Packet] = ()) -> bool:
        """End the span at `key_packet`, and return whether nothing but an overlay or flicker has changed in it.

        Args:
            key_packet: The key frame that follows the span.
            packets: All the span's packets. If given, they are scanned where a change may be too faint to be a person.
        """
        is_changed_in_samples = self._is_changed
        if not self._decode_key_frame(key_packet):
            return False
        blocks = _halve_image(self._image)
        if blocks.shape != self._reference.shape:
            self._reference = blocks
            return False
        key_differences = cv2.absdiff(blocks, self._reference)
        is_changed_in_key = self._flicker.find_changes(key_differences, self._thresholds.changed_levels)
        self._flicker.count_comparison()
        self._overlay.add_comparison(is_changed_in_key | is_changed_in_samples)
        is_unmasked = ~self._overlay.is_masked
        has_key_changed = np.count_nonzero(is_changed_in_key & is_unmasked) >= self._thresholds.changed_pixels
        is_quiet = not (has_key_changed or (is_changed_in_samples & is_unmasked).any())
        if not is_quiet and packets and self._scan_packets(packets, key_differences):
            self._flicker.add_blocks((is_changed_in_key | is_changed_in_samples) & is_unmasked)
            is_quiet = True
        if is_quiet:  # outside the overlay the reference stays, so that a slow change accumulates
            np.copyto(self._reference, blocks, where=self._overlay.is_masked)
        else:
            self._reference = blocks
        return is_quiet

    def _scan_packets(self, packets: Sequence[av.Packet], key_differences: np.ndarray) -> bool:
        """Return whether the frames of `packets`, from a key frame on, differ only faintly from the reference.

        Each block's largest difference is kept, starting with the next key frame's `key_differences`, so that something
        that moves counts more than a speck that stays.
        """
        is_unmasked, frame_step = ~self._overlay.is_masked, self._count_frames(packets, self._thresholds.scan_period_s)
        max_differences = key_differences * is_unmasked
        if not is_faint(max_differences, self._thresholds):
            return False
        self._scan_decoder.flush_buffers()
        for index, packet in enumerate(packets):
            frames = _decode_packet(self._scan_decoder, packet)
            if len(frames) != 1 or frames[0].is_corrupt:
                return False
            if index % max(frame_step, 1):
                continue
            blocks = _halve_image(self._convert_to_half_size_luma(frames[0]))
            if blocks.shape != self._reference.shape:
                return False
            max_differences = np.maximum(max_differences, cv2.absdiff(blocks, self._reference) * is_unmasked)
            if not is_faint(max_differences, self._thresholds):
                return False
        return True

    @property
    def has_unmasked_change(self) -> bool:
        """Whether the span's sampled packets have changed anything but the overlay that is known so far."""
        return bool((self._is_changed & ~self._overlay.is_masked).any())

    @property
    def has_overlay(self) -> bool:
        return bool(self._overlay.is_masked.any())

    def has_unsampled_window(self, packets: Sequence[av.Packet]) -> bool:
        """Return whether `sample_packets` has work to do for `packets`."""
        return len(packets) > self._window_start + self._count_window_frames(packets)

    def _count_window_frames(self, packets: Sequence[av.Packet]) -> int:
        return self._count_frames(packets, self._thresholds.packet_sample_period_s)

    def _count_frames(self, packets: Sequence[av.Packet], duration_s: float) -> int:
        """Return the frames in `duration_s`. Timestamps correct a declared rate that is too high, as at night."""
        first, last, fps = packets[0], packets[-1], self._declared_fps
        if first.pts is not None and last.pts is not None and last.pts > first.pts:
            fps = min(fps, (len(packets) - 1) / float((last.pts - first.pts) * first.time_base))
        return round(duration_s * fps)

    def sample_packets(self, packets: Sequence[av.Packet], deviations: np.ndarray) -> bool:
        """Decode the packet with the most unusual size in each new window of `packets`, and every outlier.

        Args:
            packets: All of a group's packets so far, from its key frame on.
            deviations: The bytes by which each packet after the key frame exceeds its typical size.

        Returns:
            False if the packets have to be decoded in full: they cannot be sampled, or change more than an overlay may.
        """
        thresholds, window_frames = self._thresholds, self._count_window_frames(packets)
        noise_bytes = float(np.median(np.abs(deviations)))
        # A rigid object on a plain floor shows only in motion vectors, or in packet sizes that are otherwise steady.
        is_sensitive = self._has_motion_vectors or noise_bytes <= thresholds.tolerance_bytes
        if not is_sensitive or window_frames < _MIN_WINDOW_FRAMES:
            return False
        if not self.start_span(packets[0]) or self._is_decoder_drained:
            return False
        outlier_bytes = max(thresholds.outlier_ratio * noise_bytes, thresholds.max_deviation_bytes)
        while self.has_unsampled_window(packets):
            window = deviations[self._window_start :][:window_frames]
            for offset in sorted({window.argmax(), *np.flatnonzero(window > outlier_bytes)}):
                if not self._sample_packet(packets[1:], self._window_start + int(offset)):
                    return False
            self._window_start += window_frames
        return True

    def _sample_packet(self, packets: Sequence[av.Packet], index: int) -> bool:
        """Decode `packets[index]` as if it followed the last sampled one, and mark the blocks that it changes."""
        packet = self._inspector.renumber_packet(packets, index, self._sample_count)
        frames = _decode_packet(self._decoder, packet) if packet else []
        # H.265 flags a frame whose list of references has gaps. It fills them with grey, which shows if it is used.
        if len(frames) != 1 or (frames[0].is_corrupt and self._has_motion_vectors):
            return False
        self._sample_count += 1
        previous_image, self._image = self._image, self._convert_to_half_size_luma(frames[0])
        differences = _halve_image(cv2.absdiff(self._image, previous_image))
        self._is_changed |= self._flicker.find_changes(differences, self._thresholds.sample_changed_levels)
        previous_objects = self._objects
        self._objects = find_moving_objects(frames[0], index, self._thresholds.min_motion_pixels)
        if previous_objects:
            side = MACROBLOCK_PIXELS // _BLOCK_PIXELS
            for left, top in confirm_objects(self._objects, previous_objects) // _BLOCK_PIXELS:
                self._is_changed[top : top + 2 * side, left : left + side] = True
        return not self._overlay.is_too_large(self._is_changed)

    def _decode_key_frame(self, packet: av.Packet) -> bool:
        self._decoder.flush_buffers()
        frames = _decode_packet(self._decoder, packet)
        self._is_decoder_drained = not frames
        frames = frames or _decode_packet(self._decoder, None)  # a decoder that reorders frames has to be drained
        if len(frames) != 1 or frames[0].is_corrupt or frames[0].interlaced_frame:
            self._key_packet = self._key_frame = None
            return False
        self._key_packet, self._key_frame = packet, frames[0]
        self._image = self._convert_to_half_size_luma(frames[0])
        shape = tuple(max(side // 2, 1) for side in self._image.shape)
        if shape != self._overlay.is_masked.shape:
            self._overlay = OverlayMask(shape, self._thresholds.max_overlay_fraction)
            self._flicker = FlickerMap(shape, self._thresholds)
        self._is_changed, self._objects = np.zeros(shape, bool), None
        self._window_start = self._sample_count = 0
        return True

    def _convert_to_half_size_luma(self, frame: av.VideoFrame) -> np.ndarray:
        if frame.format.name not in ("yuv420p", "yuvj420p", "nv12"):
            frame = self._scaler.reformat(frame, format="gray", threads=1)
        plane = frame.planes[0]
        return _halve_image(np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)[: frame.height, : frame.width])


def _decode_packet(decoder: av.VideoCodecContext, packet: av.Packet | None) -> list[av.VideoFrame]:
    """Return the frames that `packet` completes, or none if it is damaged. None drains the decoder."""
    try:
        return decoder.decode(packet)
    except av.FFmpegError:
        return []


def _halve_image(image: np.ndarray) -> np.ndarray:
    """Return the means of the 2 x 2 blocks of a greyscale `image`. An exact factor of 2 is OpenCV's fast path."""
    height, width = (max(side // 2, 1) for side in image.shape)
    return cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
