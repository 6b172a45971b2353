"""Readers for box files: MOTChallenge text, tables with named columns, and YOLO label directories."""

import io
import logging
import re
from pathlib import Path

import numpy as np

from mslg.directories import list_entries
from mslg.errors import MslgError
from mslg.tables import Table, read_table, read_text

log = logging.getLogger(__name__)
_EXPECTED_ROW_FORMAT = (
    "frame, id, left, top, width, height, score, all numeric, with the same column count on each line"
)
_NAMES = {
    "frame": r"frame(id|idx|index|no|num|number)?",
    "id": r"(track|tracker|object|person)?id",
    "left": r"(bb|bbox|box)?(left|x|x1|xmin|xtl)",
    "top": r"(bb|bbox|box)?(top|y|y1|ymin|ytl)",
    "width": r"(bb|bbox|box)?(width|w)",
    "height": r"(bb|bbox|box)?(height|h)",
    "right": r"(bb|bbox|box)?(right|x2|xmax|xbr)",
    "bottom": r"(bb|bbox|box)?(bottom|y2|ymax|ybr)",
    "centre x": r"cx|xc|xcent(er|re)|cent(er|re)x",
    "centre y": r"cy|yc|ycent(er|re)|cent(er|re)y",
    "score": r"score|conf|confidence|prob|probability",
    "class": r"class|cls|classid|categoryid|category|label|classname|name",
}
_MOT_COLUMNS = ["frame", "id", "left", "top", "width", "height"]
_PERSON_CLASS_NAMES = ("person", "people", "pedestrian", "human")


def read_mot(path: Path) -> np.ndarray:
    """Return a box file as (n, 6 or more) rows of frame, id, left, top, width, height and any further columns.

    As in MOTChallenge, frame numbers and pixel coordinates are 1-based.
    """
    rows = _read_box_table(path)
    if len(invalid_frames := rows[(rows[:, 0] < 1) | (rows[:, 0] % 1 != 0), 0]):
        raise MslgError(f"{path}: frame numbers must be integers from 1, got {invalid_frames[0]:g}. Renumber them.")
    return rows


def read_detections(path: Path, frame_size: tuple[int, int]) -> np.ndarray:
    """Return rows in the layout of `read_mot`, also accepting YOLO labels and 0-based frame numbers.

    Args:
        path: A box file, or a directory of YOLO label files. If it has a frame 0, all frame numbers are raised by 1.
        frame_size: Height and width in pixels, which scale YOLO's relative coordinates.
    """
    rows = _read_yolo_labels(path, frame_size) if path.is_dir() else _read_box_table(path)
    if len(invalid_frames := rows[(rows[:, 0] < 0) | (rows[:, 0] % 1 != 0), 0]):
        raise MslgError(
            f"{path}: invalid frame {invalid_frames[0]:g}. The first column must be the frame number, from 1."
        )
    rows[:, 0] += (rows[:, 0] == 0).any()
    return rows


def convert_mot_to_corners(rows: np.ndarray) -> np.ndarray:
    """Return the boxes of MOTChallenge rows as (n, 4) left, top, right and bottom in 0-based pixels."""
    return np.column_stack([rows[:, 2:4], rows[:, 2:4] + rows[:, 4:6]]) - 1


def _read_box_table(path: Path) -> np.ndarray:
    table = read_table(path, allow_spaces=True)
    first_line, first_cells = next(table.iterate_rows(), (0, []))
    if not first_cells:
        return np.empty((0, 7))
    columns = _find_column_indices(first_cells)
    if "frame" in columns and [columns.get(name) for name in _MOT_COLUMNS] != list(range(6)):
        return _parse_named_columns(path, table, columns)
    return _parse_numeric_rows(path, table.skip_to_after(first_line) if "frame" in columns else table)


def _find_column_indices(header: list[str]) -> dict[str, int]:
    """Return the index of the first header cell that matches each pattern in `_NAMES`."""
    normalized_header = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    matches = {
        name: [index for index, cell in enumerate(normalized_header) if re.fullmatch(pattern, cell)]
        for name, pattern in _NAMES.items()
    }
    return {name: indices[0] for name, indices in matches.items() if indices}


def _parse_numeric_rows(path: Path, table: Table) -> np.ndarray:
    text = re.sub(r"(?m)^#.*|[ \t,;]+$", "", table.text)
    if not text.strip():
        return np.empty((0, 7))
    delimiter = None if table.separator == " " else table.separator
    try:
        rows = np.loadtxt(io.StringIO(table.normalize_decimal_marks(text)), delimiter=delimiter, quotechar='"', ndmin=2)
    except ValueError:
        rows = np.empty((0, 0))
    if rows.shape[1] < 6 or not np.isfinite(rows[:, :7]).all():
        raise MslgError(
            f"{path}, {_describe_first_invalid_line(table)}: expected {_EXPECTED_ROW_FORMAT}; "
            "or a first row that names the columns."
        )
    return rows


def _describe_first_invalid_line(table: Table) -> str:
    column_count = None
    for line_number, cells in table.iterate_rows():
        non_empty_cells = [cell for cell in cells if cell]
        column_count = column_count or len(non_empty_cells)
        try:
            values = [float(table.normalize_decimal_marks(cell).encode()) for cell in cells[: len(non_empty_cells)]]
        except ValueError:
            values = []
        if len(values) < 6 or len(values) != column_count or not np.isfinite(values[:7]).all():
            return f"line {line_number} ({table.separator.join(cells)[:60]!r})"
    return "unknown line"


def _parse_named_columns(path: Path, table: Table, columns: dict[str, int]) -> np.ndarray:
    """Return (n, 7) MOTChallenge rows from a table that has a header row and 0-based pixel coordinates."""
    (_, header), *rows = table.iterate_rows()

    def get_cells(name: str) -> list[str]:
        if name not in columns:
            raise MslgError(f"{path}: the header has no column for the box's {name}. Got {header}.")
        return [row[columns[name]] if columns[name] < len(row) else "" for _, row in rows]

    def parse_column(name: str) -> np.ndarray:
        values = np.array([_parse_float(table.normalize_decimal_marks(cell)) for cell in get_cells(name)])
        if len(invalid_indices := np.flatnonzero(~np.isfinite(values))):
            raise MslgError(f"{path}, line {rows[invalid_indices[0]][0]}: {header[columns[name]]} is not a number.")
        return values

    def parse_start_and_size(start: str, end: str, size: str, centre: str) -> tuple[np.ndarray, np.ndarray]:
        if centre in columns:
            return parse_column(centre) - parse_column(size) / 2, parse_column(size)
        return parse_column(start), parse_column(end) - parse_column(start) if end in columns else parse_column(size)

    left, width = parse_start_and_size("left", "right", "width", "centre x")
    top, height = parse_start_and_size("top", "bottom", "height", "centre y")
    ids = (
        np.nan_to_num([_parse_float(cell) for cell in get_cells("id")], nan=-1)
        if "id" in columns
        else -np.ones(len(rows))
    )
    scores = parse_column("score") if "score" in columns else np.ones(len(rows))
    mot_rows = np.column_stack([parse_column("frame"), ids, left + 1, top + 1, width, height, scores])
    return mot_rows[_compute_person_mask(path, get_cells("class"))] if "class" in columns and rows else mot_rows


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def _compute_person_mask(path: Path, classes: list[str]) -> np.ndarray:
    """Return a mask of the rows whose class is person: by name, or else the first present of ids 0, 1 and -1."""
    class_ids = np.array([_parse_float(name) for name in classes])
    for is_person in (
        np.isin(np.char.lower(classes), _PERSON_CLASS_NAMES),
        class_ids == 0,
        class_ids == 1,
        class_ids == -1,
    ):
        if is_person.any():
            if other_classes := sorted(set(np.array(classes)[~is_person].tolist())):
                log.info(f"{path}: ignoring the boxes of these classes: {', '.join(map(repr, other_classes[:20]))}.")
            return is_person
    raise MslgError(f"{path}: no box has the class person, 0 or 1. If all are people, remove the class column.")


def list_label_files(directory: Path) -> list[Path]:
    """Return the .txt files in `directory` whose stems end in a frame number."""
    return [directory / entry.name for entry in list_entries(directory) if re.search(r"\d\.txt$", entry.name)]


def _read_yolo_labels(directory: Path, frame_size: tuple[int, int]) -> np.ndarray:
    """Return (n, 7) MOTChallenge rows for class 0 from a directory with one label file per frame.

    A file's stem ends in its frame number. A line holds a class, a relative centre and size, and optionally a score and
    a track id.
    """
    stem_parts = [re.split(r"(\d+)$", file.stem) for file in list_label_files(directory)]
    if len({parts[0] for parts in stem_parts}) != 1:
        raise MslgError(f"{directory}: must hold one video's YOLO labels, as VIDEO_1.txt, VIDEO_2.txt and so on.")
    rows = []
    for file, parts in zip(list_label_files(directory), stem_parts, strict=True):
        for line_number, text in enumerate(read_text(file).splitlines(), 1):
            values = [_parse_float(cell) for cell in text.split()]
            if values and (len(values) not in (5, 6, 7) or not np.isfinite(values).all() or max(values[1:5]) > 2):
                raise MslgError(f"{file}, line {line_number}: expected a class, and a centre and size as fractions.")
            if values[:1] == [0]:
                # The sixth value may be a track id instead of a score, so it is capped at 1.
                rows.append([int(parts[1]), -1, *values[1:5], min([*values[5:6], 1])])
    mot_rows = np.reshape(rows, (-1, 7)) * [1, 1, *2 * frame_size[::-1], 1]
    mot_rows[:, 2:4] += 1 - mot_rows[:, 4:6] / 2
    return mot_rows
