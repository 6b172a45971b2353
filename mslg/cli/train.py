from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mslg.errors import guard_import


def train(
    datasets: Annotated[
        list[Path],
        Argument(
            metavar="DATASET...",
            help="Directories or CSV files; for `adapt`, footage; for `detector`, footage or annotated images.",
        ),
    ],
    out: Annotated[Path, Option(help="The run's directory. The checkpoint is model.safetensors in it.")],
    preset: Annotated[str, Option(help="edge, finetune, adapt, detector, mhn6-ide, mhn6-pcb, ide or pcb.")] = "edge",
    config: Annotated[Path | None, Option(help="A TOML file of settings that override the preset.")] = None,
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="One setting, as in loss.sft=0. May be repeated.")
    ] = None,
    epochs: Annotated[int | None, Option(help="Passes over the data.")] = None,
    max_steps: Annotated[int | None, Option(help="End the schedule after this many batches.")] = None,
    teacher: Annotated[
        list[str] | None,
        Option(help="Distil from a checkpoint, a bundle or a .npz. The detector takes several, as --detector does."),
    ] = None,
    unlabelled: Annotated[
        list[str] | None, Option(metavar="PATH", help="Crops, images or videos for the teacher. May be repeated.")
    ] = None,
    init: Annotated[
        str | None,
        Option(help="Start from a checkpoint, a bundle, a torchreid or fast-reid .pth, `bundled`, or `random`."),
    ] = None,
    seed: int | None = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out.")] = False,
) -> None:
    """Train or fine-tune a model."""
    with guard_import("train"):
        from mslg.training import loop
    from mslg.training.config import load_config

    settings = load_config(
        preset,
        config,
        overrides or [],
        epochs=epochs,
        max_steps=max_steps,
        teachers=teacher,
        unlabelled=unlabelled,
        init=init,
        seed=seed,
    )
    print(loop.train(datasets, out, settings, resume))
