"""Detection of one person's zone entries, zone exits and line crossings, from live or stored boxes."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from mslg.geometry import clip_points, get_foot_points
from mslg.regions import CameraRegions, scale_to_pixels

# These define what a crossing is, so stored and live boxes share them. Distances are in body heights.
_BORDER_CLEARANCE = 0.12  # distance beyond a border that confirms a crossing
_BORDER_OVERSHOOT = 0.03  # distance that suffices after _BORDER_CLEARANCE was reached on the previous side
_VERTICAL_DISTANCE_WEIGHT = 0.6  # below 1, because a box's bottom edge has the most jitter
_AXIS_WEIGHTS = np.array([1, _VERTICAL_DISTANCE_WEIGHT], np.float32)


class Crossing(NamedTuple):
    """A zone or line event. `region_name` is the name of the zone or line."""

    event: str  # "entered" or "left" for a zone; "crossed" for a line
    region_name: str
    direction: str  # "left", "right", "up" or "down" in the frame; empty for a zone
    time_s: float


class _Sample(NamedTuple):
    time_s: float
    point: list[float]
    distance: float  # signed, in body heights: positive inside a zone, and to the right of or below a line


@dataclass
class _BorderState:
    """The side of one border that a person is on, with hysteresis so that box jitter does not cause crossings."""

    sign: int
    last_same_side: _Sample
    first_other_side: _Sample | None = None
    was_clear: bool = False

    def update_side(self, sample: _Sample) -> _Sample | None:
        """Return the interpolated time and point of the crossing if `sample` changes the side, and otherwise None."""
        is_clear = abs(sample.distance) >= _BORDER_CLEARANCE
        if (sample.distance >= 0) == (self.sign > 0):
            self.last_same_side, self.first_other_side = sample, None
            self.was_clear |= is_clear
            return None
        before, after = self.last_same_side, self.first_other_side or sample
        self.first_other_side = after
        if not is_clear and not (self.was_clear and abs(sample.distance) >= _BORDER_OVERSHOOT):
            return None
        self.sign, self.last_same_side, self.first_other_side, self.was_clear = -self.sign, sample, None, is_clear
        fraction = before.distance / (before.distance - after.distance)
        point = [start + fraction * (end - start) for start, end in zip(before.point, after.point, strict=True)]
        return _Sample(before.time_s + fraction * (after.time_s - before.time_s), point, 0)


class _Line:
    def __init__(self, endpoints: np.ndarray) -> None:
        self._start, (delta_x, delta_y) = endpoints[0].tolist(), (endpoints[1] - endpoints[0]).tolist()
        self._length = math.hypot(delta_x, delta_y)
        self._tangent = delta_x / self._length, delta_y / self._length
        is_vertical = abs(delta_y) >= abs(delta_x) * _VERTICAL_DISTANCE_WEIGHT
        self.directions = {1: "right", -1: "left"} if is_vertical else {1: "down", -1: "up"}
        normal_sign = math.copysign(1, delta_y if is_vertical else -delta_x)
        self._normal = normal_sign * self._tangent[1], -normal_sign * self._tangent[0]

    def compute_distance(self, point: Sequence[float]) -> float:
        return self._project_point(point, self._normal)

    def contains_projection(self, point: Sequence[float]) -> bool:
        """Return whether the projection of `point` onto the line is between the endpoints, within one pixel."""
        return -1 <= self._project_point(point, self._tangent) <= self._length + 1

    def _project_point(self, point: Sequence[float], axis: tuple[float, float]) -> float:
        return (point[0] - self._start[0]) * axis[0] + (point[1] - self._start[1]) * axis[1]


class CrossingDetector:
    """Detects the crossings of one sighting, given the camera's `regions` and `frame_size` as (height, width)."""

    def __init__(self, regions: CameraRegions, frame_size: Sequence[int]) -> None:
        self._frame_size = frame_size
        self._zones = {
            name: _extend_beyond_frame(scale_to_pixels(points, frame_size), frame_size) * _AXIS_WEIGHTS
            for name, points in regions.zones.items()
        }
        self._lines = {
            name: _Line(scale_to_pixels(points, frame_size) * _AXIS_WEIGHTS) for name, points in regions.lines.items()
        }
        self._border_states: dict[str, _BorderState] = {}
        self._last_s = 0.0

    def update(self, times_s: Sequence[float], boxes: np.ndarray) -> list[Crossing]:
        """Return the crossings caused by the next (n, 4+) `boxes`, at `times_s`, in the order of the boxes."""
        crossings = []
        heights = np.maximum(boxes[:, 3] - boxes[:, 1], 1).tolist()
        points = clip_points(get_foot_points(boxes), self._frame_size) * _AXIS_WEIGHTS
        for time_s, point, height in zip(times_s, points.tolist(), heights, strict=True):
            self._last_s = time_s
            for name, polygon in self._zones.items():
                sample = _Sample(time_s, point, cv2.pointPolygonTest(polygon, point, True) / height)
                if name not in self._border_states and sample.distance >= 0:
                    crossings.append(Crossing("entered", name, "", time_s))
                if crossing_sample := self._update_border(name, sample):
                    crossings.append(
                        Crossing("entered" if sample.distance >= 0 else "left", name, "", crossing_sample.time_s)
                    )
            for name, line in self._lines.items():
                crossing_sample = self._update_border(
                    name, _Sample(time_s, point, line.compute_distance(point) / height)
                )
                if crossing_sample and line.contains_projection(crossing_sample.point):
                    crossings.append(
                        Crossing(
                            "crossed", name, line.directions[self._border_states[name].sign], crossing_sample.time_s
                        )
                    )
        return crossings

    def copy(self) -> "CrossingDetector":
        """Return a detector that continues independently from the same state."""
        duplicate = copy.copy(self)
        duplicate._border_states = {name: copy.copy(state) for name, state in self._border_states.items()}
        return duplicate

    def finish(self) -> list[Crossing]:
        """Return a "left" event for each zone that the person occupies when the sighting ends."""
        occupied_zones = [name for name, state in self._border_states.items() if name in self._zones and state.sign > 0]
        return [Crossing("left", name, "", self._last_s) for name in occupied_zones]

    def _update_border(self, name: str, sample: _Sample) -> _Sample | None:
        if name not in self._border_states:
            self._border_states[name] = _BorderState(1 if sample.distance >= 0 else -1, sample)
        return self._border_states[name].update_side(sample)


def _extend_beyond_frame(polygon: np.ndarray, frame_size: Sequence[int]) -> np.ndarray:
    """Extend `polygon` outward wherever it runs along a frame edge, because truncated foot points lie on that edge."""
    outward_signs = (polygon >= [frame_size[1], frame_size[0]]).astype(np.float32) - (polygon <= 0)
    points = []
    for start, end in pairwise([*range(len(polygon)), 0]):
        points.append(polygon[start])
        if (shift := max(frame_size) * outward_signs[start] * (outward_signs[start] == outward_signs[end])).any():
            points += [polygon[start] + shift, polygon[end] + shift]
    return np.array(points, np.float32)
