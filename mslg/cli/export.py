import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option


def export(
    checkpoint: Annotated[
        str, Argument(help="A checkpoint, `bundled`, `bundled-detector`, a hub id, or a graph: .onnx or .xml.")
    ],
    out: Annotated[Path, Option(help="A new directory for the bundle.")],
    system: Annotated[
        str | None,
        Option(
            "--for", metavar="SYSTEM", help="Write what boxmot, ultralytics, deepstream or triton loads, not a bundle."
        ),
    ] = None,
    trt: Annotated[bool, Option("--trt", help="Also build a TensorRT FP16 engine.")] = False,
    target: Annotated[str | None, Option(help="Build for this GPU, such as sm89, which need not be installed.")] = None,
    int8: Annotated[bool, Option("--int8", help="With --trt, also build an INT8 engine.")] = False,
    data: Annotated[Path | None, Option(help="Calibrate on this data set or, for a detector, this footage.")] = None,
    precision: Annotated[list[str] | None, Option(help="Only these graphs: fp32, fp16, int8. May be repeated.")] = None,
    max_batch: Annotated[int, Option(min=1, max=1024, help="The maximum batch size of an engine.")] = 64,
    compact: Annotated[bool, Option("--compact", help="Store the float weights once, as FP16.")] = False,
    input_size: Annotated[str | None, Option(metavar="HxW", help="For a graph: its input size.")] = None,
    mean: Annotated[str | None, Option(metavar="R,G,B", help="For a graph. [default: detected]")] = None,
    std: Annotated[str | None, Option(metavar="R,G,B", help="For a graph. [default: detected]")] = None,
    bgr: Annotated[bool | None, Option("--bgr/--rgb", help="For a graph. [default: detected]")] = None,
) -> None:
    """Write a bundle of ONNX graphs and engines, validated against the original model."""
    from mslg.export import exporter, integrations
    from mslg.runtime.inference.preprocessing import Preprocessing

    preprocessing = None
    if input_size or mean or std or bgr is not None:
        if not (size_match := re.fullmatch(r"(?:([1-9]\d*)x([1-9]\d*))?", input_size or "")):
            raise BadParameter(f"--input-size must be HEIGHTxWIDTH, as in 256x128: got {input_size!r}.")
        preprocessing = Preprocessing(
            (int(size_match[1]), int(size_match[2])) if input_size else None,
            _parse_channel_values(mean) if mean else None,
            _parse_channel_values(std) if std else None,
            bgr,
        )
        if preprocessing.deviation and 0 in preprocessing.deviation:
            raise BadParameter(f"--std must be above 0: got {std!r}.")
    if system is not None:
        if trt or target or int8 or compact or len(precision or ()) > 1:
            raise BadParameter(
                "--for writes one ONNX graph, so it takes at most one --precision, and none of --trt, --target, "
                "--int8 and --compact."
            )
        result = integrations.export_for_system(
            system,
            checkpoint,
            out,
            precision=precision[0] if precision else "fp32",
            data=data,
            max_batch=max_batch,
            preprocessing=preprocessing,
        )
        print(f"{result.graph_path.name}: worst cosine {result.worst_cosine:.6f}\nWrote {out}\n\n{result.usage}")
        return
    manifest = exporter.export(
        checkpoint,
        out,
        trt=trt,
        target=target,
        int8=int8,
        data=data,
        precisions=precision,
        max_batch=max_batch,
        compact=compact,
        preprocessing=preprocessing,
    )
    for name, parity in manifest.parity.items():
        cosine, map_change = parity.worst_cosine, parity.map_change
        status = "unverified; it is checked when it is loaded" if cosine is None else f"worst cosine {cosine:.6f}"
        print(f"{name}: {status}" + ("" if map_change is None else f", mAP {map_change:+.2f}"))
    if manifest.int8_speedup is not None:
        print(f"INT8 has {manifest.int8_speedup:.2f} times the speed of FP32 on this CPU")
    print(f"Wrote {out}")


def _parse_channel_values(text: str) -> tuple[float, ...]:
    if (
        not re.fullmatch(r"(\d*\.?\d+\s*,\s*){2}\d*\.?\d+", text)
        or max(values := tuple(map(float, text.split(",")))) > 1
    ):
        raise BadParameter(f"{text!r}: --mean and --std must each be three numbers from 0 to 1, as in 0.5,0.5,0.5.")
    return values
