"""Loading of unlabelled person crops, from existing crop files or from detections in whole scenes."""

from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.data.scenes import load_scenes
from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.geometry import get_sizes
from mslg.images import crop_image, resize_image
from mslg.progress import track_progress
from mslg.runtime.detection.detector import Detector

# An image with at least this ratio of height to width, and at most this width in pixels, is treated as a crop.
_MIN_CROP_ASPECT, _MAX_CROP_WIDTH = 1.5, 256
_MIN_UPRIGHT_ASPECT = 1.4  # height / width; a wider box contains a head and shoulders or a person lying down
_MIN_HEIGHT = 48
_MIN_SCORE = 0.5
_MAX_CROPS_PER_SCENE = 8  # so that a few crowded scenes do not dominate the data


class Crops(NamedTuple):
    names: list[Path]  # a crop's path; for a detection, SCENE_PATH/FRAME-INDEX
    images: np.ndarray


def load_crops(source: Path, size: tuple[int, int]) -> Crops:
    """Return the person crops from a video or a directory of images and videos, resized to `size` (height, width)."""
    scenes = load_scenes(source)
    crops: dict[Path, np.ndarray] = {}
    with closing(Detector()) as detector, track_progress(f"Finding people in {source}", len(scenes)) as update_progress:
        for completed_count, scene in enumerate(scenes, 1):
            image = scene.read()
            height, width, _ = image.shape
            if not scene.frame and height >= _MIN_CROP_ASPECT * width and width <= _MAX_CROP_WIDTH:
                crops[scene.path] = resize_image(image, size)
            else:
                [detections] = detector.detect([image], _MIN_SCORE)
                for box_index, box in enumerate(_select_boxes(detections)):
                    crops[scene.path / f"{scene.frame}-{box_index}"] = resize_image(crop_image(image, box), size)
            update_progress(completed_count)
    if not crops:
        raise MslgError(f"{source}: contains no upright person at least {_MIN_HEIGHT} pixels tall. Omit it.")
    return Crops(list(crops), np.stack(list(crops.values())))


def _select_boxes(detections: Detections) -> np.ndarray:
    """Return the boxes (n, 4) of the highest-scoring detections that are upright and tall enough."""
    widths, heights = get_sizes(detections.xyxy).T
    usable = detections[(heights >= _MIN_HEIGHT) & (heights >= _MIN_UPRIGHT_ASPECT * widths)]
    return usable.xyxy[np.argsort(-usable.confidence, kind="stable")[:_MAX_CROPS_PER_SCENE]]
