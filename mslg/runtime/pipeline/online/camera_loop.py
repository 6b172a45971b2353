"""The loop that feeds live streams to one tracker."""

import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from threading import Event
from typing import NamedTuple

from mslg.runtime.inference.batch_scheduler import NO_WAIT, BatchWait
from mslg.runtime.inference.threads import get_thread_count
from mslg.runtime.pipeline.online.tracker import PendingFrame, TrackedPerson, Tracker
from mslg.runtime.tracking.frame_features import FrameFeatures
from mslg.runtime.tracking.sampling import GridSampler
from mslg.runtime.tracking.tracklet import MAX_ABSENCE_S, SAMPLE_PERIOD_S
from mslg.runtime.video.frames import Pixels
from mslg.runtime.video.streams import Stream

_POLL_INTERVAL_S = 0.005
_BATCH_TIMEOUT_S = 0.07  # one frame period at 15 frames per second, in which every camera delivers its sample


class TrackedFrame(NamedTuple):
    """A frame that the tracker has just processed. All times in this module are seconds since `tracker.start`."""

    camera: str
    time_s: float
    people: list[TrackedPerson]
    frame_size: tuple[int, int]


class ConnectionChange(NamedTuple):
    camera: str
    time_s: float
    connected: bool


class OfflineTick(NamedTuple):
    """The passage of time on a disconnected camera, whose tracklets have been flushed."""

    camera: str
    time_s: float


CameraUpdate = TrackedFrame | ConnectionChange | OfflineTick


class _Submission(NamedTuple):
    time_s: float
    pending: PendingFrame
    features: Future[FrameFeatures]


def track_streams(streams: Mapping[str, Stream], tracker: Tracker, stop: Event) -> Iterator[CameraUpdate]:
    """Feed `streams`, by camera name, to `tracker`, and yield what happens until `stop` is set.

    Worker threads run the models, while the calling thread tracks and resolves identities.
    """
    assert tracker.start
    monotonic_start_s = time.monotonic() - (time.time() - tracker.start.timestamp())
    feeds = [_CameraFeed(name, stream, tracker, monotonic_start_s) for name, stream in streams.items()]
    should_batch = len(streams) > 1 and tracker.models.detector.merges_requests()
    if should_batch:
        # Sampling all cameras on one time grid fills a batch in one frame period, instead of one sample period.
        for stream in streams.values():
            stream.should_sample = GridSampler(1 / SAMPLE_PERIOD_S, tracker.tracking_config).should_sample
    with ThreadPoolExecutor(len(streams) if should_batch else get_thread_count()) as executor:
        while not stop.wait(_POLL_INTERVAL_S):
            active_count = sum(feed.needs_detector() for feed in feeds)
            wait = BatchWait(_BATCH_TIMEOUT_S, max(active_count, 1)) if should_batch else NO_WAIT
            for feed in feeds:
                feed.submit_frame(executor, wait)
            for feed in feeds:
                yield from feed.collect_updates()


class _CameraFeed:
    """Passes one stream's sampled frames through the tracker, one at a time."""

    def __init__(self, camera: str, stream: Stream, tracker: Tracker, monotonic_start_s: float) -> None:
        self._camera = camera
        self._stream = stream
        self._tracker = tracker
        self._monotonic_start_s = monotonic_start_s
        self._connected = self._has_open_tracks = False
        self._submission: _Submission | None = None
        self._last_person_s = -math.inf
        self._last_pixels: Pixels | None = None
        self._is_repeating = False  # whether the stream repeated `_last_pixels`, for a quiet frame
        self._empty_features: FrameFeatures | None = None  # of the last frame, if it had no detections

    def needs_detector(self) -> bool:
        """Return whether the next frame is likely to join a batch."""
        return self._stream.connected and not self._is_repeating

    def submit_frame(self, executor: Executor, wait: BatchWait) -> None:
        """Start feature extraction for the newest frame, unless the previous one is unfinished."""
        if self._submission or not (received := self._stream.take_frame()):
            return
        # The first frames of a burst may have timestamps before `tracker.start`.
        if (time_s := received.monotonic_s - self._monotonic_start_s) >= 0:
            pending = self._tracker.begin_frame(received.rgb, received.size, time_s, self._camera)
            self._is_repeating = received.rgb is self._last_pixels
            if self._is_repeating and self._empty_features:
                features = Future[FrameFeatures]()
                features.set_result(
                    self._empty_features._replace(number=pending.frame.number, time_s=pending.frame.time_s)
                )
            else:
                features = executor.submit(pending.camera_input.detect_and_extract, pending.frame, wait)
            self._last_pixels = received.rgb
            self._submission = _Submission(time_s, pending, features)

    def collect_updates(self) -> Iterator[CameraUpdate]:
        """Yield what has happened since the previous call, without blocking."""
        now_s = time.monotonic() - self._monotonic_start_s
        if self._connected != self._stream.connected:
            self._connected = not self._connected
            yield ConnectionChange(self._camera, now_s, self._connected)
        if self._submission and self._submission.features.done():
            (time_s, pending, features), self._submission = self._submission, None
            people = self._tracker.finish_frame(pending, features.result())
            self._has_open_tracks = True
            self._update_idle_state(time_s, features.result())
            self._stream.health.record_sample(time_s + self._monotonic_start_s)
            yield TrackedFrame(self._camera, time_s, people, pending.camera_input.frame_size)
        elif not self._connected and not self._submission:
            if self._has_open_tracks:
                self._tracker.flush(self._camera)
                self._has_open_tracks = False
            yield OfflineTick(self._camera, now_s)

    def _update_idle_state(self, time_s: float, features: FrameFeatures) -> None:
        if len(features.detections) or len(features.ignored):
            self._last_person_s, self._empty_features = time_s, None
        else:
            self._empty_features = features
        self._stream.is_idle = time_s - self._last_person_s > MAX_ABSENCE_S
