"""Training and scoring of the papers' table of results."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mslg.errors import MslgError
from mslg.evaluation.evaluator import evaluate, load_test_dataset
from mslg.filesystem import require_empty, write_atomically
from mslg.tables import to_csv
from mslg.training.config import load_config
from mslg.training.loop import train

log = logging.getLogger(__name__)
TABLE = "table.csv"
_PROTOCOL = ("holdout=0", "model.mirror=true")  # the papers train on every identity, and embed mirror images too
_BENCHMARK_BY_SIZES = {(12_936, 3_368): "Market-1501", (16_522, 2_228): "DukeMTMC-reID"}  # training and query images


class _Row(NamedTuple):
    """A model's recipe, and its published Rank-1 and mAP in percent."""

    preset: str
    overrides: tuple[str, ...]
    market: tuple[float, float]
    duke: tuple[float, float]


# `mslg` is from the MSLG paper. The others are from MHN's README and supplement, whose models have no SFT.
ROWS = {
    "ide": _Row("ide", (), (89.9, 75.6), (82.7, 68.1)),
    "mslg": _Row("mhn6-ide", (), (90, 71), (82, 65)),
    "mhn6-ide-no-adversary": _Row("mhn6-ide", ("loss.sft=0", "loss.adversary=0"), (91.8, 80.0), (85.5, 70.8)),
    "mhn6-ide": _Row("mhn6-ide", ("loss.sft=0",), (93.6, 83.6), (87.5, 75.2)),
    "mhn6-pcb-no-adversary": _Row("mhn6-pcb", ("loss.sft=0", "loss.adversary=0"), (93.9, 83.2), (87.7, 75.4)),
    "mhn6-pcb": _Row("mhn6-pcb", ("loss.sft=0",), (95.1, 85.0), (89.1, 77.1)),
}


def reproduce_table(
    root: Path, out: Path, row_names: Sequence[str] = (), overrides: Sequence[str] = (), resume: bool = False
) -> list[dict[str, object]]:
    """Train and score each row, and return its scores beside the published ones. `out`/table.csv gets the same.

    Args:
        root: Market-1501 or DukeMTMC-reID. Any other data set is shown beside the published Market-1501 figures.
        out: A new directory, which gets a run's directory for each row.
        row_names: Keys of `ROWS`. The default is all.
        overrides: `key=value` settings for every row.
        resume: Whether to continue the runs in `out`. Finished rows are only scored.
    """
    if unknown_names := set(row_names) - set(ROWS):
        raise MslgError(f"There is no row {min(unknown_names)!r}. Choose from: {', '.join(ROWS)}.")
    rows = {name: ROWS[name] for name in row_names or ROWS}
    configs = {
        name: load_config(row.preset, None, [*_PROTOCOL, *row.overrides, *overrides]) for name, row in rows.items()
    }
    if not resume:
        require_empty(out, "Add --resume to continue those runs, or choose another --out.")
    dataset = load_test_dataset(root)
    benchmark = _BENCHMARK_BY_SIZES.get((len(dataset.train), len(dataset.query)))
    caveats = [f"--set {override} changes the published recipe" for override in overrides]
    if not benchmark:
        caveats.insert(0, f"{root} is not a complete Market-1501 or DukeMTMC-reID, and Market-1501's figures are shown")
    table: list[dict[str, object]] = []
    for number, (name, row) in enumerate(rows.items(), 1):
        log.info(f"Row {number} of {len(rows)}: {name}")
        scores = evaluate(root, train([root], out / name, configs[name], resume), "torch-fp32").as_dict()
        published_rank1, published_map = row.duke if benchmark == "DukeMTMC-reID" else row.market
        table.append(
            {
                "model": name,
                "rank1": scores["rank1"],
                "published_rank1": published_rank1,
                "mAP": scores["mAP"],
                "mAP_trapezoid": scores["mAP_trapezoid"],
                "published_mAP": published_map,
                "comparable": not caveats,
            }
        )
        write_atomically(out / TABLE, to_csv([list(table[0]), *(list(entry.values()) for entry in table)]))
    if caveats:
        log.warning(f"These scores are not comparable with the published ones: {'; '.join(caveats)}.")
    return table
