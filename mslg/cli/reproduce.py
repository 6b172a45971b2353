import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mslg.cli.options import Json
from mslg.cli.score_tables import format_table
from mslg.errors import guard_import


def reproduce(
    dataset: Annotated[Path, Argument(help="Market-1501 or DukeMTMC-reID.")],
    out: Annotated[Path, Option(help="A new directory for each row's run and table.csv.")],
    rows: Annotated[
        list[str] | None,
        Option("--row", metavar="NAME", help="Only this row, such as mslg or mhn6-ide. May be repeated."),
    ] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting for every row. May be repeated.")
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the runs in --out.")] = False,
    as_json: Json = False,
) -> None:
    """Train and score the papers' models, and print the results beside the published ones. This needs a GPU."""
    with guard_import("train"):
        from mslg.training.reproduction import reproduce_table

    table = reproduce_table(dataset, out, rows or [], overrides or [], resume)
    print(json.dumps(table) if as_json else format_table(table))
