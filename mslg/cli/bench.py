import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mslg.cli.options import Backend, Detector, Json, Model

_STAGES = ("decode", "detect", "embed", "link", "identify", "write")


def bench(
    videos: Annotated[
        list[Path] | None, Argument(help="Time `reid` and its stages on these videos, not the backends.")
    ] = None,
    model: Model = None,
    backend: Backend = None,
    detector: Detector = None,
    detections: Annotated[list[Path] | None, Option(help="A detections file. Give one for each video.")] = None,
    batch: Annotated[
        list[int] | None, Option(min=1, max=4096, help="A batch size. Repeatable. [default: 1, 8 and 64]")
    ] = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each batch size.")] = 1,
    plot: Annotated[Path | None, Option(help="Also plot the speeds to this image file.")] = None,
    as_json: Json = False,
) -> None:
    """Time every available backend and precision, including resizing and memory transfers."""
    from mslg.errors import guard_import
    from mslg.evaluation import speed

    if videos:
        figures_by_name = speed.time_stages(videos, model, backend, detector, detections or [])
        print(json.dumps(figures_by_name, indent=2) if as_json else _format_stage_figures(figures_by_name))
        return
    if plot:
        with guard_import("plot"):
            from mslg.evaluation import figures
    rows = speed.time_backends(model, backend, batch or [1, 8, 64], seconds)
    if plot:
        figures.draw_speed_figure(rows).savefig(plot, dpi=130)
    if as_json:
        print(json.dumps({"machine": speed.get_machine_summary(), "results": rows}, indent=2))
        return
    print(speed.get_machine_summary(), f"{'backend':14}" + "".join(f"{key:>13}" for key in list(rows[0])[1:]), sep="\n")
    for name, *values in (row.values() for row in rows):
        print(f"{name:14}" + "".join(f"{'-' if value is None else value:>13}" for value in values))


def _format_stage_figures(figures: dict[str, float]) -> str:
    """Return the output of `speed.time_stages` as a table."""
    lines = [
        f"{figures['frames']:,} frames, {figures['video_s']:,.1f} s of footage",
        f"{'':14}{'seconds':>10}{'frames/s':>12}{'x real time':>14}",
    ]
    for label, duration_key, prefix in (("reid", "total_s", ""), ("decoding only", "decode_only_s", "decode_only_")):
        lines.append(
            f"{label:14}{figures[duration_key]:10.2f}"
            f"{figures[f'{prefix}frames_per_s']:12,.0f}{figures[f'{prefix}x_real_time']:14.1f}"
        )
    lines.append("Stages of reid, which overlap:")
    lines += [f"  {stage:12}{figures[f'{stage}_s']:10.2f}" for stage in _STAGES if f"{stage}_s" in figures]
    return "\n".join(lines)
