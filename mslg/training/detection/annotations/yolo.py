"""YOLO's format: a text file for each image, as Ultralytics, Darknet, Roboflow, CVAT and LabelImg arrange them."""

import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np
import yaml
from pydantic import BaseModel, ValidationError

from mslg.directories import is_system_file
from mslg.errors import MslgError, format_validation_error
from mslg.geometry import convert_centres_to_corners
from mslg.tables import read_text
from mslg.training.detection.annotations.boxes import NamedBox, read_image_size

log = logging.getLogger(__name__)
YAML_SUFFIXES = (".yaml", ".yml")
_NAME_LIST_PATTERNS = ("*.names", "classes.txt", "_darknet.labels")
_SEARCHED_PARENT_COUNT = 3  # from labels/train/NAME.txt to the data set's root
_MAX_COORDINATE = 2  # above 1, because a box may extend past the image


class DatasetFile(BaseModel, coerce_numbers_to_str=True):
    """Ultralytics' data.yaml. `train` and `val` name directories of images, or text files that list images."""

    names: list[str] | dict[int, str]
    kpt_shape: tuple[int, int] | None = None
    path: str | None = None
    train: str | list[str] | None = None
    val: str | list[str] | None = None

    def get_class_name(self, class_id: int) -> str | None:
        return (self.names if isinstance(self.names, dict) else dict(enumerate(self.names))).get(class_id)


def read_dataset_file(path: Path) -> DatasetFile | None:
    """Return the file's contents, or None if it is some other YAML, without `names`."""
    if "names" not in (text := read_text(path)):
        return None
    try:
        document = yaml.safe_load(text)
        return DatasetFile.model_validate(document) if isinstance(document, dict) and "names" in document else None
    except (yaml.YAMLError, ValidationError) as error:
        cause = format_validation_error(error) if isinstance(error, ValidationError) else str(error)
        if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
            cause = f"line {error.problem_mark.line + 1}: {error.problem}"
        raise MslgError(f"{path}: not a valid YOLO data set file ({cause}). Correct it.") from error


def locate_split(path: Path, dataset: DatasetFile, entry: str) -> Path:
    """Return the directory or list that `entry` names. `dataset.path` may be stale, and Roboflow adds `../`."""
    entry = entry.replace("\\", "/")
    candidates = path.parent / entry.removeprefix("../"), path.parent / entry
    for candidate in (path.parent / (dataset.path or "") / entry.removeprefix("../"), *candidates):
        if candidate.exists():
            return candidate
    raise MslgError(f"{path}: {entry} was not found. Correct `path`, or give the data set's directory.")


def read_boxes(image_paths: Sequence[Path], dataset: DatasetFile | None = None) -> dict[Path, list[NamedBox]]:
    """Return the boxes of each image that has a label file. Without `dataset`, class names are searched for."""
    find_class_names = cache(_find_class_names)
    return {
        image_path: _read_label_file(file, dataset or find_class_names(file.parent), read_image_size(image_path))
        for image_path in image_paths
        if (file := _find_label_file(image_path))
    }


def _find_label_file(image_path: Path) -> Path | None:
    """Return the image's .txt file in the `labels` directory that mirrors `images`, or else beside the image."""
    file = image_path.absolute().with_suffix(".txt")
    mirrored = [
        parent.with_name("labels") / file.relative_to(parent)
        for parent in file.parents
        if parent.name.lower() == "images"
    ]
    return next(filter(Path.is_file, [*mirrored[:1], file]), None)


def _find_class_names(label_directory: Path) -> DatasetFile | None:
    for directory in [label_directory, *label_directory.parents][:_SEARCHED_PARENT_COUNT]:
        for file in _list_visible_files(directory, [f"*{suffix}" for suffix in YAML_SUFFIXES]):
            if dataset := read_dataset_file(file):
                log.info(f"{label_directory}: the class names are those in {file}.")
                return dataset
        for file in _list_visible_files(directory, _NAME_LIST_PATTERNS):
            log.info(f"{label_directory}: the class names are those in {file}.")
            return DatasetFile(names=list(filter(None, map(str.strip, read_text(file).splitlines()))))
    log.warning(f"{label_directory}: no data.yaml, classes.txt or .names file names its classes, so class 0 is people.")
    return None


def _list_visible_files(directory: Path, patterns: Sequence[str]) -> list[Path]:
    return [file for pattern in patterns for file in sorted(directory.glob(pattern)) if not is_system_file(file.name)]


def _read_label_file(file: Path, dataset: DatasetFile | None, size: tuple[int, int]) -> list[NamedBox]:
    boxes = []
    for line_number, line in enumerate(read_text(file).splitlines(), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            class_id, corners = _parse_line(line, has_keypoints=bool(dataset and dataset.kpt_shape))
        except ValueError as error:
            raise MslgError(
                f"{file}, line {line_number} ({line[:60]!r}): expected a class number, then a centre and size, or a "
                "polygon, as fractions of the image and separated by spaces. If these files are not YOLO labels, "
                "set annotations=false."
            ) from error
        name = dataset.get_class_name(class_id) if dataset else "person" if class_id == 0 else str(class_id)
        if name is None:
            raise MslgError(f"{file}, line {line_number}: class {class_id} has no name. Add it to the class names.")
        boxes.append(NamedBox(name, (corners * np.tile(size[::-1], 2)).tolist()))
    return boxes


def _parse_line(line: str, has_keypoints: bool) -> tuple[int, np.ndarray]:
    """Return a line's class and its box (4,) as relative corners. Raises ValueError if it is invalid."""
    class_id, *values = map(float, line.split())
    if len(values) in (4, 5) or has_keypoints:  # a fifth value is a score
        corners = convert_centres_to_corners(np.reshape(values[:4], (1, 4)))[0]
    else:
        points = np.reshape(values, (-1, 2))
        corners = np.concatenate([points.min(0), points.max(0)])
    is_box_valid = (np.abs(corners) <= _MAX_COORDINATE).all() and (corners[2:] >= corners[:2]).all()
    if len(values) < 4 or not is_box_valid or not class_id.is_integer() or class_id < 0:
        raise ValueError(line)
    return int(class_id), corners
