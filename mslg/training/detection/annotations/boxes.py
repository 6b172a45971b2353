"""Conversion of boxes with named classes to training labels."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from mslg.data.classes import is_distractor_class, is_person_class
from mslg.data.scenes import IGNORED, PERSON, LabelledScene, Scene
from mslg.errors import MslgError
from mslg.geometry import get_sizes
from mslg.images import read_image

log = logging.getLogger(__name__)
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class NamedBox(NamedTuple):
    class_name: str
    corners: Sequence[float]  # left, top, right and bottom, in pixels
    is_ignored: bool = False


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the height and width of `read_image`'s result, from the file's header where possible."""
    try:
        with Image.open(path) as image:
            width, height = image.size
            # A PNG has to be decoded to find its EXIF block, unless that precedes the pixels.
            orientation = image.getexif().get(ExifTags.Base.Orientation) if "exif" in image.info else None
    except (OSError, ValueError, Image.DecompressionBombError):
        height, width, _ = read_image(path).shape
        return height, width
    return (width, height) if orientation in _TRANSPOSING_ORIENTATIONS else (height, width)


def make_labels(boxes: np.ndarray, is_counted: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return (n, 5) labels of the `boxes` (n, 4) that keep an area when clipped to `size` (height, width)."""
    labels = np.column_stack([boxes.clip(0, 2 * size[::-1]), np.where(is_counted, PERSON, IGNORED)])
    return labels[(get_sizes(labels) > 0).all(1)].astype(np.float32)


def label_images(
    source: Path, boxes_by_image: dict[Path, list[NamedBox]], person_classes: Collection[str]
) -> list[LabelledScene]:
    """Return a scene for each image. Boxes of other classes than people and distractors are background."""
    names = {box.class_name for boxes in boxes_by_image.values() for box in boxes}
    person_names = {name for name in names if is_person_class(name, person_classes)}
    kept_names = person_names | set(filter(is_distractor_class, names))
    if names and not person_names:
        raise MslgError(
            f"{source}: no box has a class for people. The classes are {', '.join(sorted(names)[:20])}. "
            f"Name the people's classes, as in --set \"person_classes=['{min(names)}']\"."
        )
    if background_names := sorted(names - kept_names):
        log.warning(
            f"{source}: people are {', '.join(sorted(person_names))}, and these classes are background: "
            f"{', '.join(background_names[:20])}. If some are people, list all such classes in person_classes."
        )
    scenes = []
    for path, boxes in boxes_by_image.items():
        kept = [box for box in boxes if box.class_name in kept_names]
        is_counted = np.array([box.class_name in person_names and not box.is_ignored for box in kept], bool)
        corners = np.reshape([box.corners for box in kept], (-1, 4))
        scenes.append(LabelledScene(Scene(path), make_labels(corners, is_counted, read_image_size(path))))
    return scenes
