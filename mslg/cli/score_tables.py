"""Formatting of scores for stdout."""

import json
from collections.abc import Mapping, Sequence


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Return aligned text with a header line. The first column is aligned left and the others right; None is a dash."""
    lines = [list(rows[0]), *(["-" if value is None else str(value) for value in row.values()] for row in rows)]
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([name.ljust(name_width), *map(str.rjust, cells, widths)]) for name, *cells in lines)


def print_scores(
    key: str, names: Sequence[str | None], all_scores: Sequence[Mapping[str, float]], as_json: bool
) -> None:
    """Print one model's scores as a list, or several as a table whose column `key` holds `names`."""
    if len(all_scores) == 1:
        [scores] = all_scores
        print(json.dumps(scores) if as_json else "\n".join(f"{name:14}{value}" for name, value in scores.items()))
        return
    rows = [{key: name, **scores} for name, scores in zip(names, all_scores, strict=True)]
    print(json.dumps(rows) if as_json else format_table(rows))
