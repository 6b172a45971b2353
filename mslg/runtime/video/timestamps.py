"""Strictly increasing frame times, for files and live streams whose timestamps may be missing, jump or reset."""

import math
from collections import deque

_REORDER_TOLERANCE_FRAMES = 5  # a smaller backward step is an out-of-order frame, not a reset
_PAUSE_WINDOW_S = 60  # how long a pause in the stream affects max_delay_s
_MAX_EXTRA_DELAY_S = 1.0  # tolerated beyond max_delay_s before the clock is resynchronised
_MAX_EXTRA_STEP_S = 10.0  # tolerated between two timestamps, beyond the time spent waiting
_MAX_SLEW_FRACTION = 0.5  # of each timestamp step, used to correct times that are ahead of the clock


class TimestampNormalizer:
    """Converts a file's timestamps to strictly increasing times, and records discontinuities in `jumps_s`.

    Args:
        period_s: The nominal frame interval.
        first_s: The time of the first frame.
        max_gap_s: A larger forward step is a discontinuity, and advances the time by only `period_s`.
    """

    def __init__(self, period_s: float, first_s: float = 0, max_gap_s: float = math.inf) -> None:
        self.period_s = period_s
        self.time_s = first_s - period_s
        self.jumps_s: list[float] = []
        self.offset_s: float | None = None  # added to a timestamp to give its time
        self._max_gap_s = max(max_gap_s, _REORDER_TOLERANCE_FRAMES * period_s)

    def normalize_timestamp(self, timestamp_s: float | None, next_timestamp_s: float | None = None) -> float:
        """Return the time of the next frame. `next_timestamp_s` distinguishes a single outlier from a jump."""
        if timestamp_s is not None and self.offset_s is None:
            self.offset_s = self.time_s + self.period_s - timestamp_s
            self.time_s += self.period_s
            return self.time_s
        if timestamp_s is None or self.offset_s is None:
            self.time_s += self.period_s
            return self.time_s
        step_s = timestamp_s + self.offset_s - self.time_s
        next_step_s = math.inf if next_timestamp_s is None else next_timestamp_s + self.offset_s - self.time_s
        tolerance_s = _REORDER_TOLERANCE_FRAMES * self.period_s
        if 0 < next_step_s <= tolerance_s < abs(step_s):
            # The next timestamp is consistent with the previous one, so only this one is an outlier.
            self.time_s += next_step_s / 2
        elif step_s < -min(tolerance_s, 1) or step_s > self._max_gap_s:
            self.time_s += self.period_s
            self.offset_s = self.time_s - timestamp_s
            self.jumps_s.append(self.time_s)
        elif step_s > 0:
            self.time_s = timestamp_s + self.offset_s
        else:
            # The frame is out of order. Adjusting offset_s for it would delay every later frame.
            self.time_s += self.period_s / 100
        return self.time_s


class StreamClock:
    """Maps stream timestamps to strictly increasing monotonic times, all later than `latest_s`.

    Frame intervals follow the timestamps, so network jitter is not mistaken for motion and a burst of frames keeps its
    duration.
    """

    def __init__(self, latest_s: float = -math.inf) -> None:
        self._latest_s = latest_s  # the last time returned, possibly on an earlier connection
        self._previous_timestamp_s: float | None = None
        self._offset_s = 0.0
        self._pauses: deque[tuple[float, float]] = deque()  # (end time, duration), longest first

    @property
    def max_delay_s(self) -> float:
        """The frame delay that is attributable to the stream's bursts: twice the longest recent pause."""
        return 2 * self._pauses[0][1] if self._pauses else 0

    def map_timestamp(self, timestamp_s: float | None, now_s: float, waited_s: float) -> float:
        """Return the monotonic time of a frame, in seconds.

        Args:
            timestamp_s: The frame's stream timestamp, or None to use its arrival time.
            now_s: The monotonic time at which the frame arrived.
            waited_s: How long the reader was blocked on the network for this frame.
        """
        self._record_pause(now_s, waited_s)
        min_time_s = self._latest_s + 1e-6
        if timestamp_s is None:
            self._latest_s = max(now_s, min_time_s)
            return self._latest_s
        step_s = math.inf if self._previous_timestamp_s is None else timestamp_s - self._previous_timestamp_s
        delay_s = now_s - timestamp_s - self._offset_s
        has_jumped = not -_MAX_EXTRA_DELAY_S < step_s < waited_s + _MAX_EXTRA_STEP_S
        if has_jumped or delay_s > self.max_delay_s + _MAX_EXTRA_DELAY_S:
            self._offset_s = max(now_s, min_time_s) - timestamp_s
        elif delay_s < 0:
            # An awaited frame cannot be in the future: the first frames were stale, or the camera's clock is fast.
            self._offset_s -= min(-delay_s, waited_s, _MAX_SLEW_FRACTION * max(step_s, 0))
        self._previous_timestamp_s = timestamp_s
        self._latest_s = max(timestamp_s + self._offset_s, min_time_s)
        return self._latest_s

    def _record_pause(self, now_s: float, duration_s: float) -> None:
        while self._pauses and self._pauses[-1][1] <= duration_s:
            self._pauses.pop()
        self._pauses.append((now_s, duration_s))
        while now_s - self._pauses[0][0] > _PAUSE_WINDOW_S:
            self._pauses.popleft()
