"""COCO's detection format."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from pydantic import BaseModel, FiniteFloat, ValidationError

from mslg.errors import MslgError, format_validation_error
from mslg.runtime.detection.box_validation import find_geometry_error
from mslg.training.detection.annotations.boxes import NamedBox, read_image_size

_MAX_ASPECT_ERROR = 0.02  # rounding in a resized image


class _Image(BaseModel):
    id: int | str
    file_name: str
    width: float | None = None
    height: float | None = None


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool | None = None
    ignore: bool | None = None


class _Category(BaseModel):
    id: int | str
    name: str


class CocoDocument(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


def read_document(path: Path) -> CocoDocument | None:
    """Return the file's contents, or None if it is some other JSON, such as COCO's captions."""
    content = path.read_bytes()
    try:
        document = json.loads(content)
    except ValueError as error:
        if content and not any(f'"{key}"'.encode() in content for key in CocoDocument.model_fields):
            return None
        raise MslgError(f"{path}: not valid JSON ({error}). Export it again.") from error
    if not isinstance(document, dict) or "annotations" not in document:
        return None
    if "categories" not in document and b'"bbox"' not in content:
        return None
    try:
        return CocoDocument.model_validate(document)
    except ValidationError as error:
        raise MslgError(
            f"{path}: not valid COCO boxes ({format_validation_error(error)[:200]}). Export it again."
        ) from error


def read_boxes(path: Path, document: CocoDocument, image_paths: Sequence[Path]) -> dict[Path, list[NamedBox]]:
    """Return the boxes of each image that `document`, read from `path`, lists. Its files are among `image_paths`."""
    names = {str(category.id): category.name for category in document.categories}
    annotations_by_id: dict[str, list[_Annotation]] = {str(image.id): [] for image in document.images}
    if len(annotations_by_id) < len(document.images):
        raise MslgError(f"{path}: two images have the same id. Renumber them.")
    for annotation in document.annotations:
        if str(annotation.image_id) not in annotations_by_id or str(annotation.category_id) not in names:
            raise MslgError(
                f"{path}: a box has image_id {annotation.image_id} and category_id {annotation.category_id}, "
                "but the file does not list both. Export it again."
            )
        annotations_by_id[str(annotation.image_id)].append(annotation)
    paths_by_name = defaultdict(list)
    for image_path in image_paths:
        paths_by_name[image_path.name].append(image_path)
    boxes_by_image, boxes_and_sizes = {}, []
    for image in document.images:
        image_path, annotations = _locate_image(path, image.file_name, paths_by_name), annotations_by_id[str(image.id)]
        height, width = read_image_size(image_path)
        boxes = np.reshape([annotation.bbox for annotation in annotations], (-1, 4))
        corners = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]) * _compute_scale(path, image, height, width)
        boxes_and_sizes.append((corners, (height, width)))
        boxes_by_image[image_path] = [
            NamedBox(names[str(annotation.category_id)], box, bool(annotation.iscrowd or annotation.ignore))
            for annotation, box in zip(annotations, corners.tolist(), strict=True)
        ]
    _validate_geometry(path, boxes_and_sizes)
    return boxes_by_image


def _locate_image(path: Path, file_name: str, paths_by_name: dict[str, list[Path]]) -> Path:
    """Return the image with the longest matching path suffix, since tools store paths from their own machines."""
    parts = PurePosixPath(file_name.replace("\\", "/")).parts or ("",)

    def compute_match_score(candidate: Path) -> tuple[int, bool, bool]:
        suffix_length = max(
            length for length in range(1, len(parts) + 1) if candidate.parts[-length:] == parts[-length:]
        )
        # Splits may reuse file names: instances_val.json describes val/, or the images below its own directory.
        is_named = any(path.stem.endswith(name) for name in candidate.parts[-3:-1])
        return suffix_length, candidate.is_relative_to(path.parent), is_named

    if not (candidates := sorted(paths_by_name.get(parts[-1], []), key=compute_match_score, reverse=True)):
        raise MslgError(
            f"{path}: the image {file_name!r} was not found. Give the directory that holds it and this file."
        )
    if len(candidates) > 1 and compute_match_score(candidates[0]) == compute_match_score(candidates[1]):
        raise MslgError(
            f"{path}: {file_name!r} may be {candidates[0]} or {candidates[1]}. Add its directory to file_name."
        )
    return candidates[0]


def _compute_scale(path: Path, image: _Image, height: int, width: int) -> np.ndarray:
    """Return the factors (4,) from the annotated size to the file's, which differ if it was resized afterwards."""
    scales = np.array([width / (image.width or width), height / (image.height or height)])
    if abs(scales[0] / scales[1] - 1) > _MAX_ASPECT_ERROR:
        raise MslgError(
            f"{path}: {image.file_name} was annotated at {image.width or width:g}x{image.height or height:g}, but is "
            f"{width}x{height} after any EXIF rotation. Give the images as they were annotated."
        )
    return np.tile(scales, 2)


def _validate_geometry(path: Path, boxes_and_sizes: Sequence[tuple[np.ndarray, tuple[int, int]]]) -> None:
    """Reject boxes in fractions or as corners, judged on the images of the size that has the most boxes."""
    boxes_by_size: dict[tuple[int, int], list[list[float]]] = defaultdict(list)
    for boxes, size in boxes_and_sizes:
        boxes_by_size[size] += boxes.tolist()
    size, rows = max(boxes_by_size.items(), key=lambda item: len(item[1]), default=((0, 0), []))
    if rows and (error := find_geometry_error(np.array(rows), size)):
        raise MslgError(f"{path}: {error.partition('. ')[0]}. A COCO bbox is left, top, width and height, in pixels.")
