"""Reading of text, TOML and delimited input files, and writing of CSV."""

import csv
import io
import re
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mslg.errors import MslgError
from mslg.urls import require_local_path

_COMMENT = re.compile(r"#\s")
_GROUPED_THOUSANDS = re.compile(r"\d+[.,]\d{3}[.,]\d+|\b[1-9]\d{0,2}\.\d{3}\b")


def read_text(path: Path) -> str:
    """Read a UTF-8 file with an optional byte order mark. Raises MslgError if it cannot be read."""
    try:
        return require_local_path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MslgError(f"{path}: {error.strerror}. Check the path.") from error
    except UnicodeDecodeError as error:
        raise MslgError(f"{path}: not UTF-8 text. Save it with the UTF-8 encoding.") from error


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise MslgError(f"{path}: not valid TOML: {error}") from error


class Table(NamedTuple):
    """Delimited text. Skipped lines are blanked instead of removed, to preserve line numbers."""

    path: Path
    text: str
    separator: str
    has_decimal_commas: bool

    def iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the 1-based line number and stripped cells of each row, skipping empty rows and `#` comments."""
        reader = csv.reader(io.StringIO(self.text), delimiter=self.separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and not _COMMENT.match(self.separator.join(row)):
                    yield reader.line_num, cells
        except csv.Error as error:
            raise MslgError(
                f"{self.path}, line {reader.line_num}: {error}. Save it as comma-separated text."
            ) from error

    def skip_to_after(self, line_number: int) -> "Table":
        """Return a copy in which the lines up to and including the 1-based `line_number` are blank."""
        return self._replace(text="\n" * line_number + "".join(self.text.split("\n", line_number)[line_number:]))

    def normalize_decimal_marks(self, numbers: str) -> str:
        """Replace decimal commas in `numbers` with points. Raises MslgError for a number that may have either mark."""
        if not self.has_decimal_commas:
            return numbers
        if ambiguous := _GROUPED_THOUSANDS.search(numbers):
            line_number = self.text.count("\n", 0, self.text.find(ambiguous[0])) + 1
            raise MslgError(
                f"{self.path}, line {line_number}: the file has both commas and points in its numbers, so "
                f"{ambiguous[0]} is ambiguous. Save it without thousands separators."
            )
        return numbers.replace(",", ".")


def read_table(path: Path, allow_spaces: bool = False) -> Table:
    """Read a delimited file and detect its separator. `allow_spaces` also allows spaces as the separator.

    Spreadsheets save CSV with commas, semicolons or tabs, depending on the locale. Excel may declare the separator in
    an initial `sep=` line.
    """
    text = read_text(path)
    declaration = re.match(r'"?sep=(.)"?[,;\t ]*\n', text)
    separator = declaration[1] if declaration else _detect_separator(text, allow_spaces)
    has_decimal_commas = separator != "," and bool(re.search(r"(?m)^[^#\n]*\d,\d", text))
    table = Table(path, text, separator, has_decimal_commas)
    return table.skip_to_after(1) if declaration else table


def _detect_separator(text: str, allow_spaces: bool) -> str:
    sample = re.sub(r"(?m)^#.*", "", text[:4000])
    # Commas have half the weight, since they may be decimal marks.
    counts = {";": 2 * sample.count(";"), "\t": 2 * sample.count("\t"), ",": sample.count(",")}
    if allow_spaces:
        counts[" "] = 2 * len(re.findall(r"\d +[-\d]", sample))
    return max(counts, key=counts.__getitem__)


def to_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Encode `rows` as UTF-8 CSV. Text that a spreadsheet would evaluate as a formula is prefixed with `'`."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode(errors="replace")
