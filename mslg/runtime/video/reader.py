"""Reading video files, including damaged, concatenated and still growing ones."""

import hashlib
import logging
import math
import re
import stat
from collections.abc import Callable, Generator, Iterable, Iterator
from datetime import datetime
from functools import cached_property, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, cast

import av
import numpy as np

from mslg.errors import MslgError
from mslg.filesystem import hash_file
from mslg.images import is_image_name
from mslg.runtime.video import decoding, gpu
from mslg.runtime.video.activity import ActivityThresholds
from mslg.runtime.video.containers import allows_discontinuities, get_video_stream, has_timestamps, has_video, open_file
from mslg.runtime.video.damage import DamageLog, describe_times, measure_lead_in_s
from mslg.runtime.video.deferred import DeferredGroup
from mslg.runtime.video.frame_samples import decode_ranges, select_active_ranges
from mslg.runtime.video.frames import (
    DEFAULT_FPS,
    NO_FRAMES,
    Frame,
    Pixels,
    QuietFrame,
    check_size,
)
from mslg.runtime.video.image_sequences import ImageSequence, list_frame_files
from mslg.runtime.video.packets import can_inspect
from mslg.runtime.video.quiet_groups import QuietGroupFinder
from mslg.runtime.video.signature import Signature
from mslg.runtime.video.timestamps import TimestampNormalizer
from mslg.runtime.video.truncation import is_truncated
from mslg.runtime.video.viewport_frames import ViewportNormalizer
from mslg.times import find_datetime
from mslg.urls import require_local_path
from mslg.viewport import FULL_VIEWPORT, Viewport

log = logging.getLogger(__name__)
_MIN_PARALLEL_DECODE_PIXELS = 10**6  # smaller frames are decoded on one thread, and never on a GPU
_MIN_CREATION_YEAR = 2001  # a device whose clock was never set writes 1904, 1970 or 2000
_REORDER_MARGIN_FRAMES = 16  # at the end of a growing file, where reordered frames may not be written yet
_MAX_PAUSE_S = 3600  # in a format that allows discontinuities, a longer gap is a timestamp jump, not a pause


class VideoFile:
    """A video file. After `read_frames` is exhausted, `decode_errors` describes the parts that could not be read.

    If `fps` is given, frame times are computed from it instead of from the file's timestamps. `size` and the
    frames' pixels are those of `viewport`.
    """

    def __init__(self, path: Path, fps: float | None = None, viewport: Viewport = FULL_VIEWPORT) -> None:
        self.path = path
        self._read_errors: list[str] = []
        self._deferred_error_times_s: list[float] = []
        with self._open_container() as container:
            stream = get_video_stream(container)
            self._native_fps = float(stream.guessed_rate or stream.average_rate or DEFAULT_FPS)
            self.is_rate_assumed = not fps and not has_timestamps(container)
            self._format_name = container.format.name
            self._allows_discontinuities = allows_discontinuities(container)
            self._declared_duration_s = _read_declared_duration_s(container, stream)
            self.created = _read_creation_time(container)
            packets = decoding.read_packets(container, stream)
            first_packet = next(packets, None)
            first_frame = next(filter(None, decoding.decode_frames(stream, chain([first_packet], packets))), None)
            if first_frame is None or first_frame.frame is None:
                raise MslgError(f"{path}: no frame can be decoded. Check that it plays in a video player.")
            self._frame_normalizer = ViewportNormalizer(stream, first_frame.frame, viewport)
            self._first_timestamp_s = first_frame.timestamp_s or 0
            self._can_skip = decoding.can_skip(stream, first_frame.frame) and not fps
        self._lead_in_s = 0.0
        if not (first_packet and first_packet.is_keyframe):
            with self._open_container() as container:
                packets = decoding.read_packets(container, get_video_stream(container))
                self._lead_in_s = measure_lead_in_s(packets, first_frame.timestamp_s, self._native_fps)
        self._fps_override, self.fps = fps, fps or self._native_fps
        self.playback_ratio = self.fps / self._native_fps  # seconds of playback per second of real time
        self.lead_in_s = self._lead_in_s / self.playback_ratio  # cannot be decoded, and precedes the frame at time 0
        self.size = self._frame_normalizer.size
        self.source_size = self._frame_normalizer.source_size  # without the viewport
        check_size(path, self.source_size[1], self.source_size[0])

    @property
    def decode_errors(self) -> list[str]:
        """The parts that could not be read. Damage inside a frame that is never decoded may go unnoticed."""
        times_s = self._deferred_error_times_s
        return [f"damaged frames {describe_times(times_s)}", *self._read_errors] if times_s else self._read_errors

    @cached_property
    def duration_s(self) -> float | None:
        """The duration in seconds, computed from the packets if the declared duration is missing or unreliable."""
        if self._declared_duration_s and not self._allows_discontinuities and not self._fps_override:
            return self._declared_duration_s
        with self._open_container() as container:
            packets = (packet for packet in decoding.read_packets(container, get_video_stream(container)) if packet)
            timestamps_s = [decoding.get_decode_time_s(packet) for packet in packets if packet.size]
        if self._fps_override:
            return len(timestamps_s) / self._fps_override
        normalizer = self._make_timestamp_normalizer()
        for timestamp_s, next_timestamp_s in pairwise([*timestamps_s, None]):
            normalizer.normalize_timestamp(timestamp_s, next_timestamp_s)
        return normalizer.time_s + normalizer.period_s

    def _make_timestamp_normalizer(self, first_s: float = 0) -> TimestampNormalizer:
        return TimestampNormalizer(
            1 / self._native_fps, first_s, _MAX_PAUSE_S if self._allows_discontinuities else math.inf
        )

    def _open_container(self, **options: Any) -> av.container.InputContainer:
        path = self.path
        if not path.exists():
            raise MslgError(f"{path}: no such file. Check the path.")
        if not path.stat().st_size:
            raise MslgError(f"{path}: the file is empty. Copy the video again.")
        if is_image_name(path.name):
            raise MslgError(f"{path}: an image, not a video. To search for this person, pass it with --query.")
        try:
            container = open_file(path, **options)
        except av.FFmpegError as error:
            raise MslgError(
                f"{path}: not a readable video ({error.strerror}). "
                "Check that a player opens it. An MP4 whose recording was interrupted lacks its index (the moov atom), "
                "which a repair tool such as untrunc can rebuild."
            ) from error
        try:
            if not has_video(container):
                raise MslgError(f"{path}: has no video stream. Give a video file or a directory of frames.")
            stream = get_video_stream(container)
            if stream.codec_context is None:
                raise MslgError(f"{path}: its video codec is not supported. Convert it to H.264.")
            check_size(path, stream.codec_context.width, stream.codec_context.height)
        except MslgError:
            container.close()
            raise
        decoding.configure_decoder(stream)
        return container

    def compute_content_hash(self) -> str:
        return hash_file(self.path)

    def compute_signature(self, max_frames: int | None = None) -> Signature:
        """Hash the first `max_frames` video packets or, by default, all but the last."""
        with self._open_container() as container:
            packets = (packet for packet in decoding.read_packets(container, get_video_stream(container)) if packet)
            hashes = [hashlib.sha256(packet).digest() for packet in islice(packets, max_frames) if packet.size]
        # The last packet may be partially written.
        return Signature.from_hashes(hashes if max_frames else hashes[:-1] or hashes)

    def read_frames(
        self,
        should_decode: Callable[[float], bool] | None = None,
        indexed_frame_times: np.ndarray = NO_FRAMES,
        activity_thresholds: ActivityThresholds | None = None,
    ) -> Generator[Frame, None, None]:
        """Yield the frames in presentation order.

        Args:
            should_decode: Takes a frame's time in seconds. If it returns False, the frame may have `decoded=False`.
            indexed_frame_times: The times in seconds, shape (n,), of the frames that an earlier run indexed. Reading
                resumes at a key frame shortly before their end.
            activity_thresholds: If given, each frame of a group of pictures within these limits is a `QuietFrame`.
        """
        self._deferred_error_times_s = []
        number = self._find_last_key_frame(indexed_frame_times) if len(indexed_frame_times) else 0
        normalizer = self._make_timestamp_normalizer(indexed_frame_times[number] * self.playback_ratio if number else 0)
        damage_log = DamageLog(self._native_fps)

        def should_decode_timestamp(timestamp_s: float) -> bool:
            assert should_decode
            return should_decode(
                timestamp_s + (-self._first_timestamp_s if normalizer.offset_s is None else normalizer.offset_s)
            )

        def filter_decoded(decoded: Iterator[decoding.DecodedFrame | None]) -> Iterator[decoding.DecodedFrame]:
            has_frame = False
            for current in decoded:
                if current:
                    has_frame = True
                    yield current
                elif has_frame or not self._lead_in_s:  # the lead-in is reported by itself
                    damage_log.record_error(max(normalizer.time_s, 0))

        is_large = self.source_size[0] * self.source_size[1] >= _MIN_PARALLEL_DECODE_PIXELS
        with self._open_container(**gpu.get_decoding_options() if is_large else {}) as container:
            stream = get_video_stream(container)
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.thread_count = 0 if is_large else 1
            packets = islice(decoding.read_packets(container, stream), number, None)
            remaining_packets: Iterable[av.Packet | DeferredGroup | None] = packets
            if activity_thresholds and can_inspect(stream):
                finder = QuietGroupFinder(stream, self.fps, activity_thresholds)
                remaining_packets = finder.defer_groups(packets)
            decoded = filter_decoded(
                decoding.decode_frames(
                    stream, remaining_packets, should_decode_timestamp if should_decode and self._can_skip else None
                )
            )
            for current, following in pairwise(chain(decoded, [decoding.DecodedFrame(None, None)])):
                previous_time_s = normalizer.time_s
                time_s = normalizer.normalize_timestamp(current.timestamp_s, following.timestamp_s)
                number += damage_log.count_frames(previous_time_s, time_s)
                time_s = (number - 1) / self._fps_override if self._fps_override else time_s
                if current.decode_deferred:
                    frame_type = QuietFrame if current.is_quiet else Frame
                    yield frame_type(number, time_s, self._make_deferred_pixels(current.decode_deferred, time_s))
                    continue
                yield Frame(
                    number,
                    time_s,
                    partial(self._frame_normalizer.convert_to_rgb, cast(av.VideoFrame, current.frame)),
                    bool(current.frame),
                )
        self._record_decode_errors(normalizer, damage_log)

    def sample_frames(self, count: int) -> Generator[np.ndarray, None, None]:
        """Yield up to `count` RGB frames from different parts of the file, preferably with motion, at little cost."""
        with self._open_container() as container:
            ranges = select_active_ranges(decoding.read_packets(container, get_video_stream(container)), count)
        with self._open_container() as container:
            for frame in decode_ranges(container, get_video_stream(container), ranges):
                yield self._frame_normalizer.convert_to_rgb(frame)

    def _make_deferred_pixels(self, decode: Callable[[], tuple[av.VideoFrame, bool]], time_s: float) -> Pixels:
        decoded_frames: list[av.VideoFrame] = []

        def convert_to_rgb(size: tuple[int, int] | None = None) -> np.ndarray:
            if not decoded_frames:
                frame, is_intact = decode()
                decoded_frames.append(frame)
                if not is_intact:
                    self._deferred_error_times_s.append(time_s)
            return self._frame_normalizer.convert_to_rgb(decoded_frames[0], size)

        return convert_to_rgb

    def _record_decode_errors(self, normalizer: TimestampNormalizer, damage_log: DamageLog) -> None:
        self._read_errors = []
        if self.lead_in_s:
            self._read_errors.append(f"no key frame in the first {self.lead_in_s:.1f} s")
        if normalizer.jumps_s and not self._fps_override:
            log.warning(
                f"{self.path}: its timestamps jump at {normalizer.jumps_s[0]:.1f} s. Time is assumed to be continuous."
            )
        self._read_errors += damage_log.describe_damage(normalizer.jumps_s, self.playback_ratio)
        end_s = self._lead_in_s + normalizer.time_s
        if (
            self._declared_duration_s
            and not normalizer.jumps_s
            and end_s < self._declared_duration_s - max(0.5, 3 * normalizer.period_s)
        ):
            self._read_errors.append(
                f"truncated at {end_s / self.playback_ratio:.1f} s "
                f"of {self._declared_duration_s / self.playback_ratio:.1f} s"
            )
        elif is_truncated(self.path, self._format_name):
            self._read_errors.append(f"truncated at {end_s / self.playback_ratio:.1f} s, or still being written")

    def _find_last_key_frame(self, indexed_frame_times: np.ndarray) -> int:
        """Return the index of the last key frame whose time matches its entry in `indexed_frame_times`, or 0."""
        key_frame_index = 0
        with self._open_container() as container:
            stream = get_video_stream(container)
            stable_packets = islice(
                decoding.read_packets(container, stream), max(len(indexed_frame_times) - _REORDER_MARGIN_FRAMES, 0)
            )
            for index, packet in enumerate(stable_packets):
                if packet and packet.is_keyframe and packet.pts is not None:
                    time_s = float(packet.pts * (stream.time_base or 0)) - self._first_timestamp_s
                    key_frame_index = (
                        index
                        if abs(time_s / self.playback_ratio - indexed_frame_times[index]) < 0.25 / self.fps
                        else key_frame_index
                    )
        return key_frame_index


def _read_creation_time(container: av.container.InputContainer) -> datetime | None:
    match = find_datetime(container.metadata.get("creation_time", ""), "ymd")
    return match.value if match and match.value.year >= _MIN_CREATION_YEAR else None


def _read_declared_duration_s(container: av.container.InputContainer, stream: av.VideoStream) -> float | None:
    """Return the video stream's declared duration, or None. The container's duration may include longer audio."""
    if container.format.name == "avi" and stream.frames and stream.time_base:
        return float(stream.frames * stream.time_base)  # FFmpeg shortens `duration` to fit a truncated AVI
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    if tag := re.fullmatch(r"(\d+):(\d+):([\d.]+)", stream.metadata.get("DURATION", "")):  # Matroska
        end_s = 3600 * int(tag[1]) + 60 * int(tag[2]) + float(tag[3])
        return end_s - float((stream.start_time or 0) * (stream.time_base or 0))
    return None


VideoSource = VideoFile | ImageSequence


def get_file_state(path: Path) -> str:
    """Return a string of size and modification time, to detect changes without reading the file.

    A directory's size is its number of frames. The string is empty if `path` cannot be accessed.
    """
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    size = len(list_frame_files(path)) if stat.S_ISDIR(status.st_mode) else status.st_size
    return f"{size} {status.st_mtime_ns}"


def open_recording(path: Path, fps: float | None = None, viewport: Viewport = FULL_VIEWPORT) -> VideoSource:
    """Open a video file or a directory of frames.

    Args:
        path: The file or directory.
        fps: The real frame rate, which overrides any timestamps.
        viewport: The crop and rotation that are applied to each frame.
    """
    source_type = ImageSequence if require_local_path(path).is_dir() else VideoFile
    return source_type(path, fps, viewport)
