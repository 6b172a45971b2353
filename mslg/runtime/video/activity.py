"""Evidence from packet sizes that nothing happens in a group of pictures, and the limits of all such evidence."""

from collections import deque
from dataclasses import dataclass
from statistics import median

import numpy as np

MAX_GROUP_FRAMES = 300  # a longer group of pictures is never quiet, which bounds the packets that are buffered
_NOMINAL_FPS = 25  # at a higher rate, a person adds fewer bytes to each packet
_REFERENCE_UPDATE_RATE = 0.25  # the weight of each quiet group in the reference packet sizes
_STEADY_GROUP_COUNT = 3  # consecutive groups with quiet sizes, after which other sizes mean activity
_HISTORY_GROUP_COUNT = 5  # whose median gives the typical size of each packet


@dataclass(frozen=True)
class ActivityThresholds:
    """The limits within which a group of pictures is quiet.

    They are absolute, and below the effect of the smallest person that the detector finds. They must not adapt to
    noise: evidence that varies by more could hide that person, so those frames have to be decoded.
    """

    # Packet sizes
    tolerance_bytes: float = 4  # deviation from the reference size that each packet is allowed, up to 25 fps
    max_deviation_bytes: float = 60  # limit on the cumulative deviation beyond that tolerance
    max_noise_bytes: float = 10  # limit on the root mean square of the deviations

    # Key frames, which are compared in blocks of 4 x 4 pixels
    changed_levels: int = 12  # grey-level difference above which a block has changed
    changed_pixels: int = 2  # number of changed blocks from which a key frame has changed
    max_comparison_period_s: float = 8  # between two compared key frames, while packet sizes are quiet
    max_key_size_change: float = 0.005  # relative change in a key frame's size from which it is compared at once
    max_overlay_fraction: float = 0.01  # of the frame, for the blocks that change persistently

    # Sampled packets, which are decoded where sizes cannot decide
    packet_sample_period_s: float = 0.3
    outlier_ratio: float = 6  # to the median deviation of sizes, from which a packet is always sampled
    sample_changed_levels: int = 8  # grey-level change that one packet may make in a block
    min_motion_pixels: float = 0.5  # per frame; a shorter motion vector counts as noise

    # Scanned groups, whose frames are all decoded and compared where key frames or samples show a faint change
    scan_period_s: float = 0.2  # between the frames that are compared
    max_faint_level_sum: int = 400  # of the changed blocks in any 40 x 40 pixels; detectable people exceed 1,000
    flicker_levels: int = 32  # the difference that is then ignored in the blocks that changed


class _DeviationTest:
    """A two-sided CUSUM test, and a noise test, of one group's packet sizes against `reference_sizes`."""

    def __init__(self, reference_sizes: list[float], fps: float, thresholds: ActivityThresholds) -> None:
        self._reference_sizes, self._thresholds = reference_sizes, thresholds
        self._tolerance_bytes = thresholds.tolerance_bytes * min(_NOMINAL_FPS / fps, 1)
        self._median_size = median(reference_sizes)
        self._excess_bytes = self._deficit_bytes = self._squared_deviation_sum = 0.0

    def get_reference_size(self, index: int) -> float:
        return self._reference_sizes[index] if index < len(self._reference_sizes) else self._median_size

    def accept_size(self, index: int, size: int) -> bool:
        """Add the `size` of the packet at `index`, and return whether the group is still within the thresholds."""
        deviation = size - self.get_reference_size(index)
        self._excess_bytes = max(self._excess_bytes + deviation - self._tolerance_bytes, 0)
        self._deficit_bytes = max(self._deficit_bytes - deviation - self._tolerance_bytes, 0)
        self._squared_deviation_sum += deviation**2
        noise_bytes = (self._squared_deviation_sum / max(index + 1, len(self._reference_sizes))) ** 0.5
        return (
            max(self._excess_bytes, self._deficit_bytes) <= self._thresholds.max_deviation_bytes
            and noise_bytes <= self._thresholds.max_noise_bytes
        )


class PacketSizeMonitor:
    """Tests whether the packets of each group of pictures have the sizes of a static scene.

    Sizes depend on the distance from the key frame, so they are compared index by index: with the mean of the recent
    quiet groups, and with the previous group, from which a new reference starts when the scene has changed.
    """

    def __init__(self, fps: float, thresholds: ActivityThresholds) -> None:
        self._fps, self._thresholds = fps, thresholds
        self._sizes: list[float] = []
        self._reference_sizes: list[float] = []
        self._tests: list[_DeviationTest] = []  # those that the current group has passed so far
        self._history: deque[list[float]] = deque(maxlen=_HISTORY_GROUP_COUNT)  # the sizes of the latest groups
        self._were_quiet: deque[bool] = deque(maxlen=_STEADY_GROUP_COUNT)
        self.is_rejected = True  # whether the current group has to be decoded, whatever its sizes

    @property
    def is_quiet(self) -> bool:
        """Whether the current group's packets so far match a reference."""
        return bool(self._tests)

    @property
    def has_broken_steady_run(self) -> bool:
        """Whether the current group is the first in a while that is not quiet, which noise is unlikely to explain."""
        return not self._tests and self._were_quiet.count(True) == _STEADY_GROUP_COUNT

    def start_group(self) -> None:
        """End the current group at a key frame."""
        if self._tests and self._sizes:
            reference_sizes = map(self._tests[0].get_reference_size, range(len(self._sizes)))
            self._reference_sizes = [
                reference_size + _REFERENCE_UPDATE_RATE * (size - reference_size)
                for size, reference_size in zip(self._sizes, reference_sizes, strict=True)
            ]
        if self._sizes:
            self._history.append(self._sizes)
        self._were_quiet.append(self.is_quiet)
        references = (self._reference_sizes, self._sizes)
        self._tests = [_DeviationTest(sizes, self._fps, self._thresholds) for sizes in references if sizes]
        self._sizes, self.is_rejected = [], not self._tests

    def add_packet(self, slice_bytes: int) -> None:
        """Add the size of the group's next packet after its key frame."""
        self._tests = [test for test in self._tests if test.accept_size(len(self._sizes), slice_bytes)]
        if len(self._sizes) < MAX_GROUP_FRAMES:
            self._sizes.append(slice_bytes)
        else:
            self.reject_group()

    def reject_group(self) -> None:
        """Mark the current group as not quiet, whatever its sizes."""
        self._tests, self.is_rejected = [], True

    def compute_deviations(self) -> np.ndarray:
        """Return the bytes by which each packet of the group so far exceeds its typical size, unless `is_rejected`."""
        count = len(self._sizes)
        padded_history = [sizes[:count] + sizes[-1:] * (count - len(sizes)) for sizes in self._history]
        return np.array(self._sizes) - np.median(padded_history, axis=0)
