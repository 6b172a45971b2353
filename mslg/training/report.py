"""The files that describe a run: its settings, metrics, curves and model card."""

import csv
import io
import shlex
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

import tomlkit
import torch
from matplotlib.figure import Figure

from mslg.errors import MslgError
from mslg.filesystem import write_atomically
from mslg.models.config import ModelConfig
from mslg.runtime.inference.bundle import CHECKPOINT
from mslg.runtime.inference.checkpoint_header import read_header
from mslg.tables import read_text, to_csv
from mslg.training.config import TrainConfig
from mslg.training.task import Task

SETTINGS, METRICS, CURVES, MODEL_CARD = "settings.toml", "metrics.csv", "curves.png", "MODEL_CARD.md"
_AXIS_COLUMNS = ("step", "epoch")


class RunReport:
    """Writes a run's description to `directory`. Metrics after `first_step` are dropped, as a resumed run repeats them.

    `sources` are the training data's paths. The card names them without their directories, so that it can be published.
    """

    def __init__(
        self, directory: Path, task: Task, config: TrainConfig, sources: Sequence[Path], first_step: int
    ) -> None:
        self._directory, self._task, self._config = directory, task, config
        self._source_names = [source.absolute().name for source in sources]
        self._rows: list[dict[str, float]] = []
        if (directory / METRICS).exists():
            self._rows = [row for row in _read_metrics(directory / METRICS) if row["step"] <= first_step]
        write_atomically(directory / SETTINGS, tomlkit.dumps(config.model_dump(exclude_none=True)).encode())

    def add_metrics(self, step: int, epoch: float, metrics: Mapping[str, float]) -> None:
        self._rows.append({"step": step, "epoch": epoch, **metrics})

    def write_metrics(self) -> None:
        columns = self._list_columns()
        cells = [[float(f"{row[name]:.6g}") if name in row else "" for name in columns[1:]] for row in self._rows]
        rows = [[int(row["step"]), *row_cells] for row, row_cells in zip(self._rows, cells, strict=True)]
        write_atomically(self._directory / METRICS, to_csv([columns, *rows]))

    def write_summary(self, step_count: int) -> None:
        """Write the curves and the model card, once a checkpoint exists. `step_count` is the length of the schedule."""
        if not (self._directory / CHECKPOINT).exists():
            return
        image = io.BytesIO()
        self._draw_curves().savefig(image, format="png", dpi=110)
        write_atomically(self._directory / CURVES, image.getvalue())
        write_atomically(self._directory / MODEL_CARD, self._format_card(step_count).encode(errors="replace"))

    def _list_columns(self) -> list[str]:
        return list(dict.fromkeys([*_AXIS_COLUMNS, *(name for row in self._rows for name in row)]))

    def _draw_curves(self) -> Figure:
        score_name = self._task.score_name
        names = self._list_columns()[len(_AXIS_COLUMNS) :]
        panels = {"Loss terms": [name for name in names if name != score_name]}
        if score_name in names:
            panels["Validation (%)"] = [score_name]
        figure = Figure((5 * len(panels), 3.5), layout="constrained")
        for index, (title, panel_names) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), index, title=title, xlabel="Epoch")
            for name in panel_names:
                epochs, values = zip(*((row["epoch"], row[name]) for row in self._rows if name in row), strict=True)
                axes.plot(epochs, values, label=name, marker="." if len(values) < 100 else "")
            axes.grid(alpha=0.3)
            if panel_names:
                axes.legend()
        return figure

    def _format_card(self, step_count: int) -> str:
        config, network, score_name = self._config, self._task.network, self._task.score_name
        header = read_header(self._directory / CHECKPOINT)
        step = int(header["step"])
        score = next((row.get(score_name) for row in self._rows if row["step"] == step), None)
        facts = {"Backbone": f"`{config.model.backbone}`"}
        if isinstance(config.model, ModelConfig):
            facts |= {
                "Attention orders": ", ".join(map(str, config.model.orders)) or "none",
                "Input": "uint8 RGB person crops, resized to {} x {} pixels".format(*config.model.input_size),
                "Output": f"L2-normalised embeddings of size {config.model.descriptor_size:,}",
            }
        facts |= {
            "Parameters": f"{sum(weight.numel() for weight in network.parameters()):,}",
            "Initial weights": f"`{Path(config.init).name}`",
            "Data": f"{', '.join(f'`{name}`' for name in self._source_names)}: {self._task.data_summary}",
            "Saved at step": f"{step:,} of {step_count:,}",
            f"Validation, {score_name}": "not measured" if score is None else f"{score:.1f}%",
            "Weights hash": f"`{header['weights_hash']}`",
            "Software": f"mslg {version('mslg')}, PyTorch {torch.__version__}",
        }
        preset = " --preset detector" * (config.task == "detector")
        return "\n".join(
            [
                f"# {self._directory.absolute().name}: a person {config.task}\n",
                "| Property | Value |\n|---|---|",
                *(f"| {name} | {value} |" for name, value in facts.items()),
                "\nValidation uses a held-out part of the training data. For accuracy on other cameras, run",
                "`mslg evaluate`. The terms of the data and of the initial weights apply to the model.",
                f"\n![Training curves]({CURVES})\n",
                f"[{METRICS}]({METRICS}) has these values. To repeat the run:\n",
                f"    mslg train {shlex.join(self._source_names)}{preset} --config {SETTINGS} --out NEW_DIRECTORY\n",
            ]
        )


def _read_metrics(path: Path) -> list[dict[str, float]]:
    try:
        rows = csv.DictReader(io.StringIO(read_text(path)))
        return [
            {"step": float(row["step"])} | {name: float(cell) for name, cell in row.items() if cell} for row in rows
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise MslgError(f"{path}: not as the run wrote it ({error!r}). Move it away, and resume again.") from error
