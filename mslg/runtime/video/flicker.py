"""Tolerance for the specks that change faintly in an empty scene, such as aliased edges and distant reflections.

In a sampled packet, a speck looks like a person of low contrast. Only fully decoded frames can tell them apart.
"""

import cv2
import numpy as np

from mslg.runtime.video.activity import ActivityThresholds

_WINDOW_BLOCKS = (10, 10)  # holds the smallest person that the detector finds
_NEIGHBOURHOOD = np.ones((3, 3), np.uint8)
_LIFETIME_COMPARISONS = 300


def is_faint(differences: np.ndarray, thresholds: ActivityThresholds) -> bool:
    """Return whether the uint8 `differences` between the blocks of two exact frames are too faint to be a person."""
    changes = cv2.threshold(differences, thresholds.changed_levels, 0, cv2.THRESH_TOZERO)[1]
    window_sums = cv2.boxFilter(changes, cv2.CV_32S, _WINDOW_BLOCKS, normalize=False, borderType=cv2.BORDER_CONSTANT)
    return bool(window_sums.max() <= thresholds.max_faint_level_sum)


class FlickerMap:
    """The blocks of a frame of `shape` (rows, columns) in which faint changes are ignored.

    The map is cleared periodically, and whenever it would cover more of the frame than an overlay may.
    """

    def __init__(self, shape: tuple[int, ...], thresholds: ActivityThresholds) -> None:
        self._thresholds = thresholds
        self._tolerances = np.zeros(shape, np.uint8)  # in grey levels
        self._comparison_count = 0

    def find_changes(self, differences: np.ndarray, changed_levels: int) -> np.ndarray:
        """Return a boolean map of the blocks whose `differences` exceed both `changed_levels` and their tolerance."""
        return (differences > changed_levels) & (differences > self._tolerances)

    def add_blocks(self, is_flickering: np.ndarray) -> None:
        """Tolerate faint changes in the blocks of the boolean map `is_flickering`, and in their neighbours."""
        is_near_flicker = cv2.dilate(is_flickering.view(np.uint8), _NEIGHBOURHOOD).view(bool)
        self._tolerances[is_near_flicker] = self._thresholds.flicker_levels
        if np.count_nonzero(self._tolerances) > self._thresholds.max_overlay_fraction * self._tolerances.size:
            self._tolerances[:] = 0

    def count_comparison(self) -> None:
        """Count a comparison of two key frames toward the map's lifetime."""
        self._comparison_count += 1
        if self._comparison_count % _LIFETIME_COMPARISONS == 0:
            self._tolerances[:] = 0
