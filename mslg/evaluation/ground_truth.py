"""Parsing of MOTChallenge ground truth, as the benchmark and CVAT write it."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.data.classes import is_distractor_class, is_person_class
from mslg.errors import MslgError
from mslg.runtime.detection.box_files import convert_mot_to_corners, read_mot
from mslg.tables import read_text

log = logging.getLogger(__name__)
SEQUENCE_TRUTH = "gt/gt.txt"  # within a MOTChallenge sequence's directory
_CLASS_NAMES_FILE = "labels.txt"
_DISTRACTOR_CLASSES = (2, 7, 8, 12)  # MOT16's riders, static people, distractors and reflections
_VEHICLE_CLASS = 6  # non-motorised vehicles, which MOT20 also treats as distractors


class Annotations(NamedTuple):
    """Parallel arrays with one entry per box, sorted by frame."""

    frames: np.ndarray
    ids: np.ndarray
    boxes: np.ndarray
    is_counted: np.ndarray
    is_distractor: np.ndarray  # a detection of these is not a false positive
    is_person: np.ndarray  # true also for people who are flagged as not counted
    visibility: np.ndarray  # from 0 to 1

    def select_frame(self, frame: float) -> "Annotations":
        rows = slice(*self.frames.searchsorted([frame, frame + 1]))
        return Annotations(*(column[rows] for column in self))


def is_sequence_truth(path: Path) -> bool:
    """Return whether `path` is in MOTChallenge's own layout, NAME/gt/gt.txt."""
    return path.name == "gt.txt"


def get_sequence_name(path: Path) -> str:
    """Return NAME for a ground-truth file named NAME.gt.txt, NAME.txt or NAME/gt/gt.txt."""
    return path.absolute().parent.parent.name if is_sequence_truth(path) else path.stem.removesuffix(".gt")


def list_truth_files(path: Path) -> list[Path]:
    """Return `path` if it is a file, or else the ground truth of the MOTChallenge sequences in that directory."""
    if not path.is_dir():
        return [path]
    patterns = ("gt.txt", SEQUENCE_TRUTH, f"*/{SEQUENCE_TRUTH}")
    if not (files := sorted(file for pattern in patterns for file in path.glob(pattern))):
        raise MslgError(f"{path}: has no {SEQUENCE_TRUTH} or NAME/{SEQUENCE_TRUTH}. Give the ground-truth file.")
    return files


def read_predictions(path: Path) -> Annotations:
    """Read a tracker's results, in which every box is a person."""
    rows = _read_sorted_rows(path)
    is_person = np.ones(len(rows), bool)
    boxes = convert_mot_to_corners(rows)
    return Annotations(rows[:, 0], rows[:, 1], boxes, is_person, ~is_person, is_person, np.ones(len(rows)))


def read_annotations(path: Path, person_classes: Collection[str] = ()) -> Annotations:
    """Read ground truth. Its classes are MOT16's, or the lines of a labels.txt beside it, which CVAT writes.

    `person_classes` names the lines of labels.txt that are people. The default is the usual names.
    """
    rows = _read_sorted_rows(path)
    names_path = path.with_name(_CLASS_NAMES_FILE)
    # MOT16 and later end in class and visibility. MOT15's ten columns end in world coordinates.
    has_classes = rows.shape[1] in (8, 9)
    classes = rows[:, 7] if has_classes else np.ones(len(rows))
    visibility = rows[:, 8] if rows.shape[1] == 9 and rows[:, 8].any() else np.ones(len(rows))
    if has_classes and names_path.is_file():
        is_person, is_distractor = _classify_by_name(path, names_path, classes, person_classes)
    else:
        is_person, is_distractor = np.isin(classes, (1, -1)), np.isin(classes, _DISTRACTOR_CLASSES)
    if any(name.upper().startswith("MOT20") for name in path.absolute().parts[-3:]):
        is_distractor |= (classes == _VEHICLE_CLASS) & ~is_person
    return Annotations(
        frames=rows[:, 0],
        ids=rows[:, 1],
        boxes=convert_mot_to_corners(rows),
        is_counted=is_person & (rows[:, 6] != 0 if rows.shape[1] > 6 else True),
        is_distractor=is_distractor,
        is_person=is_person,
        visibility=np.where(visibility < 0, 1, visibility),
    )


def require_people(path: Path, annotations: Annotations) -> None:
    if not annotations.is_counted.any():
        raise MslgError(
            f"{path}: contains no annotated person. People have a non-zero seventh column, and class 1 in the eighth, "
            f"or the class that a {_CLASS_NAMES_FILE} beside the file names `person`."
        )


def _read_sorted_rows(path: Path) -> np.ndarray:
    rows = read_mot(path)
    return rows[np.argsort(rows[:, 0], kind="stable")]


def _classify_by_name(
    path: Path, names_path: Path, classes: np.ndarray, person_classes: Collection[str]
) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the people and of the distractors. Class 1 is the first line of `names_path`."""
    lines = filter(None, map(str.strip, read_text(names_path).splitlines()))
    names: dict[float, str] = dict(enumerate(lines, 1))
    if unknown_classes := set(classes.tolist()) - {*names, -1}:
        raise MslgError(
            f"{path} has class {min(unknown_classes):g}, but {names_path} names classes 1 to {len(names)}. "
            "Export both files again."
        )
    person_ids = [number for number, name in names.items() if is_person_class(name, person_classes)]
    distractor_ids = [number for number, name in names.items() if is_distractor_class(name)]
    is_person = np.isin(classes, [*person_ids, -1])
    if len(classes) and not is_person.any():
        raise MslgError(
            f"{names_path}: no box has a class for people. The classes are {', '.join(names.values())}. "
            "Rename the people's class to `person` in that file."
        )
    if other_names := [names[number] for number in np.unique(classes[~is_person])]:
        log.info(f"{path}: these classes are not counted as people: {', '.join(other_names)}.")
    return is_person, np.isin(classes, distractor_ids) & ~is_person
