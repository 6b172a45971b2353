"""A score for how well a crop shows a single person."""

import numpy as np

from mslg import geometry
from mslg.detections import Detections
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.tracklet import FOOT_LEVEL_TOLERANCE


def compute_crop_quality(detections: Detections, frame_size: tuple[int, ...], config: TrackingConfig) -> np.ndarray:
    """Return a quality in (0, 1] for each of the `detections`, highest for a large, whole, unoccluded person.

    Only high-confidence detections count as occluders.
    """
    clipped = detections.xyxy.clip(0, [frame_size[1], frame_size[0]] * 2)
    width, height = geometry.get_sizes(clipped).T
    coverage = geometry.compute_intersections(clipped, clipped) / (width * height)[:, None]
    np.fill_diagonal(coverage, 0)
    coverage[:, ~detections.is_high_confidence] = 0
    # The person whose foot point is lower in the frame is nearer to the camera.
    is_in_front = clipped[:, 3] > clipped[:, 3:4] - FOOT_LEVEL_TOLERANCE * height[:, None]
    coverage *= np.where(is_in_front, 1, config.occlusion_from_behind)
    visibility = (1 - coverage).prod(1)
    aspect = width / height
    aspect_score = np.minimum(aspect / config.min_box_aspect, config.max_box_aspect / aspect).clip(max=1)
    size_score = np.minimum(height / config.full_quality_pixels, 1)
    return np.maximum((visibility * aspect_score) ** 2 * size_score, config.min_quality)
