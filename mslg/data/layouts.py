"""Detection and parsing of the on-disk layouts of data sets."""

import logging
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

from mslg.directories import SkippedFile, describe_skipped, list_files, list_subdirectories
from mslg.errors import MslgError
from mslg.images import is_image_name
from mslg.tables import read_table, read_text

log = logging.getLogger(__name__)


class Sample(NamedTuple):
    path: Path
    person: str
    camera: str  # empty if unknown


Splits = dict[str, list[Sample]]
SPLITS = ("train", "query", "gallery")
UNSPLIT = "unsplit"
_MARKET_PREFIX = "bounding_box_"
_SPLIT_BY_MARKET_SUBSET = {"train": "train", "val": "train", "validation": "train", "test": "gallery"}
_MARKET_NAME = re.compile(r"(-?\d+)(?:\.0)?_c(\d+)")  # CVAT's numeric attributes are floats
_CAMERA_IN_NAME = re.compile(r"(?:^|[_\-])c(?:am(?:era)?)?(\d+)", re.IGNORECASE)


def read_layout(root: Path) -> tuple[str, Splits]:
    """Return the name of the layout at `root`, and its samples by split. Data without splits has the key UNSPLIT."""
    if root.is_file():
        return "CSV", _read_csv(root)
    if not root.is_dir():
        raise MslgError(f"{root}: no such data set. Give a directory or a CSV file.")
    directories = list_subdirectories(root)
    names = {directory.name for directory in directories}
    if any(name.startswith(_MARKET_PREFIX) for name in names):
        return "Market-1501", _read_market_splits(root)
    if (root / "list_train.txt").is_file():
        return "MSMT17", _read_msmt17(root)
    if {"labeled", "detected"} <= names:
        raise MslgError(f"{root} holds both CUHK03-NP sets. Give {root / 'labeled'} or {root / 'detected'}.")
    if names & set(SPLITS):
        if unknown_names := names - set(SPLITS):
            raise MslgError(
                f"{root}: unknown split directory {min(unknown_names)!r}. Name the splits {', '.join(SPLITS)}."
            )
        return "directory for each person", {
            split: _read_person_directories(root / split) for split in SPLITS if split in names
        }
    if len(directories) == 1 and list_subdirectories(directories[0]):
        return read_layout(directories[0])  # archives often unpack into a single subdirectory
    return "directory for each person", {UNSPLIT: _read_person_directories(root)}


def _list_images(directory: Path) -> list[Path]:
    if not directory.is_dir():
        return []
    files, skipped = list_files(directory)
    _log_skipped(skipped + [SkippedFile(file, "not an image") for file in files if not is_image_name(file.name)])
    return [file for file in files if is_image_name(file.name)]


def _log_skipped(skipped: list[SkippedFile]) -> None:
    for line in describe_skipped(skipped):
        log.warning(line)


def _read_market_splits(root: Path) -> Splits:
    """Read query/ and each bounding_box_SUBSET/. CVAT names a subset `default` unless its user chose a name."""
    splits: Splits = {"train": [], "query": _read_market(root / "query"), "gallery": []}
    unassigned: list[Sample] = []
    for directory in list_subdirectories(root):
        if directory.name.startswith(_MARKET_PREFIX):
            split = _SPLIT_BY_MARKET_SUBSET.get(directory.name.removeprefix(_MARKET_PREFIX).lower())
            (splits[split] if split else unassigned).extend(_read_market(directory))
    if not any(splits.values()):
        return {UNSPLIT: unassigned}
    splits["gallery" if splits["query"] and not splits["gallery"] else "train"] += unassigned
    return splits


def _read_market(directory: Path) -> list[Sample]:
    samples = []
    for path in _list_images(directory):
        if not (name_match := _MARKET_NAME.match(path.name)):
            raise MslgError(f"{path}: the name must start with the person and camera, as in 0002_c1.")
        if name_match[1] != "-1":  # -1 marks junk; distractors (0000) are kept as negatives
            samples.append(Sample(path, str(int(name_match[1])), str(int(name_match[2]))))
    return samples


def _read_msmt17(root: Path) -> Splits:
    splits: Splits = {}
    for split in SPLITS:
        part = "train" if split == "train" else "test"
        directory = root / f"mask_{part}_v2" if (root / f"mask_{part}_v2").is_dir() else root / part
        listings = [root / f"list_{split}.txt"]
        if split == "train" and (root / "list_val.txt").is_file():
            listings.append(root / "list_val.txt")  # published scores are of models trained on both
        splits[split] = []
        for listing, line in (
            (list_file, line) for list_file in listings for line in read_text(list_file).splitlines() if line.strip()
        ):
            if not (entry := re.fullmatch(r"(\S*\d+_\d+_(\d\d)_\S+)\s+(\d+)", line.strip())):
                raise MslgError(f"{listing}: {line!r} is not an MSMT17 file name and identity.")
            # Training and test identities are both numbered from 0.
            splits[split].append(Sample(directory / entry[1], f"{part}{entry[3]}", entry[2]))
    return splits


def _read_person_directories(root: Path) -> list[Sample]:
    samples, skipped = [], []
    for path in _list_images(root):
        person, *remaining_parts = path.relative_to(root).parts
        if not remaining_parts:
            skipped.append(SkippedFile(path, "not in a person's directory"))
            continue
        camera_match = _CAMERA_IN_NAME.search(path.stem)
        camera = path.parent.name if len(remaining_parts) > 1 else str(int(camera_match[1])) if camera_match else ""
        samples.append(Sample(path, person, camera))
    _log_skipped(skipped)
    return samples


def _read_csv(path: Path) -> Splits:
    (_, header), *rows = list(read_table(path).iterate_rows()) or [(1, [])]
    columns = [name.lower() for name in header]
    if not {"path", "person"} <= set(columns):
        raise MslgError(
            f"{path}: the first row must name the columns path, person and (if known) camera and split. "
            f"It is {','.join(header)[:80]!r}."
        )
    splits: Splits = {}
    for line_number, cells in rows:
        row = dict(zip(columns, cells, strict=False))
        if len(cells) < len(columns) or any(cells[len(columns) :]) or not row["path"] or not row["person"]:
            raise MslgError(
                f"{path}, line {line_number}: {cells} must fill path and person, and fit the columns {columns}."
            )
        split = row["split"].lower() if "split" in row else UNSPLIT
        if "split" in row and split not in SPLITS:
            raise MslgError(f"{path}, line {line_number}: the split is {split!r}. Use {', '.join(SPLITS)}.")
        image_path = path.parent / row["path"].replace("\\", "/")
        person, camera = (unicodedata.normalize("NFC", row.get(column, "")) for column in ("person", "camera"))
        splits.setdefault(split, []).append(Sample(image_path, person, camera))
    return splits
