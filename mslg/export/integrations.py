"""Export of an embedder for another system: the graph with that system's input, its configuration and its usage."""

import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from mslg.errors import MslgError, import_optional
from mslg.export import calibration_data, exporter, parity
from mslg.export.systems import INPUT_NAME, OUTPUT_NAME, SYSTEMS, GraphSpec, System
from mslg.filesystem import make_absolute, replace_atomically, require_empty
from mslg.runtime.inference.bundle import Bundle, locate_model
from mslg.runtime.inference.hub import is_hub_id
from mslg.runtime.inference.hub_embedders import download_model
from mslg.runtime.inference.onnx_builder import GraphBuilder, make_float_output, release_names, replace_input
from mslg.runtime.inference.preprocessing import Normalisation, Preprocessing

log = logging.getLogger(__name__)


class SystemExport(NamedTuple):
    """The result of `export_for_system`. `usage` is the code or command that loads the graph."""

    graph_path: Path
    worst_cosine: float
    usage: str


def export_for_system(
    system_name: str,
    model: Path | str,
    out: Path | str,
    *,
    precision: str = "fp32",
    data: Path | str | None = None,
    max_batch: int = 64,
    preprocessing: Preprocessing | None = None,
) -> SystemExport:
    """Write the files that another system loads, if the graph passes the parity check with that system's input.

    Args:
        system_name: boxmot, ultralytics, deepstream or triton.
        model: An embedder, as `exporter.export` takes it. A bundle's graphs are reused, which needs no PyTorch.
        out: A new directory.
        precision: fp32, fp16 or int8.
        data: A data set to calibrate INT8 on.
        max_batch: The maximum batch size, for the parity check and for a system that is configured with one.
        preprocessing: The input that a third-party ONNX file expects.
    """
    out = Path(out)
    if not (system := SYSTEMS.get(system_name)):
        raise MslgError(f"There is no system {system_name!r}. Choose from {', '.join(SYSTEMS)}.")
    if precision not in system.precisions:
        raise MslgError(f"--for {system_name} takes --precision {' or '.join(system.precisions)}: got {precision!r}.")
    import_optional("onnxruntime", "cpu")
    require_empty(out)
    with tempfile.TemporaryDirectory() as scratch:
        bundle = _open_or_export_bundle(model, Path(scratch, "bundle"), precision, data, max_batch, preprocessing)
        graph = _adapt_graph(bundle, precision, system.normalisation)
        if graph.graph.input[0].type.tensor_type.shape.dim[0].dim_value:
            raise MslgError(f"{model} runs only at batch size 1, and --for needs a graph with a dynamic batch size.")
        try:
            worst_cosine = _check_graph(graph, system, bundle, precision, max_batch)
        except MslgError as error:
            raise MslgError(f"{model}: {error} Nothing was written.") from error
    manifest = bundle.manifest
    spec = GraphSpec(make_absolute(out), manifest.input_size, manifest.descriptor_size or 0, max_batch)
    with replace_atomically(out) as directory:
        (directory / system.graph_file).parent.mkdir(parents=True)
        onnx.save(graph, directory / system.graph_file)
        for name, content in system.render_files(spec).items():
            (directory / name).write_text(content, encoding="utf-8")
    return SystemExport(out / system.graph_file, worst_cosine, system.render_usage(spec))


def _open_or_export_bundle(
    model: Path | str,
    directory: Path,
    precision: str,
    data: Path | str | None,
    max_batch: int,
    preprocessing: Preprocessing | None,
) -> Bundle:
    """Return a bundle with graphs in FP32 and `precision`: `model` if it is one, or else a new one in `directory`."""
    precisions = list(dict.fromkeys(["fp32", precision]))
    if is_hub_id(str(model)):
        model = download_model(str(model))
    if Path(model).suffix == ".xml":
        raise MslgError(f"{model} runs only on OpenVINO. For --for, give its ONNX file.")
    if Path(model).suffix != ".onnx":
        path = locate_model(model)
        if path.is_dir() and not (data or preprocessing) and set(precisions) <= set(Bundle(path).precisions):
            return _require_embedder(Bundle(path), model)
    exporter.export(
        model, directory, data=data, precisions=precisions, max_batch=max_batch, preprocessing=preprocessing
    )
    return _require_embedder(Bundle(directory), model)


def _require_embedder(bundle: Bundle, model: Path | str) -> Bundle:
    if bundle.manifest.kind != "embedder":
        raise MslgError(f"{model} is a detector, and --for exports an embedder. Omit --for to write its ONNX graphs.")
    return bundle


def _adapt_graph(bundle: Bundle, precision: str, normalisation: Normalisation | None) -> onnx.ModelProto:
    """Return the bundle's graph with a static output width, and a float NCHW input if there is a `normalisation`."""
    model = onnx.load_from_string(bundle.read_graph(precision))
    graph = model.graph
    batch_dimension = graph.input[0].type.tensor_type.shape.dim[0].dim_value or "batch"
    if normalisation:
        release_names(model, INPUT_NAME, "mslg.system.")
        builder, shape = GraphBuilder("mslg.system."), (batch_dimension, 3, *bundle.manifest.input_size)
        mean, deviation = (255 * np.array(values, np.float32).reshape(3, 1, 1) for values in normalisation[:2])
        # Restore pixels from 0 to 255. The graph's own Cast from uint8 then has no effect.
        pixels = builder.add_node("Add", builder.add_node("Mul", INPUT_NAME, deviation), mean)
        builder.add_node("Transpose", pixels, perm=[0, 2, 3, 1])
        replace_input(model, builder, onnx.helper.make_tensor_value_info(INPUT_NAME, onnx.TensorProto.FLOAT, shape))
    release_names(model, OUTPUT_NAME)
    graph.node.append(onnx.helper.make_node("Identity", [graph.output[0].name], [OUTPUT_NAME], name=OUTPUT_NAME))
    graph.output[0].CopyFrom(make_float_output(OUTPUT_NAME, batch_dimension, bundle.manifest.descriptor_size or 0))
    return model


def _check_graph(graph: onnx.ModelProto, system: System, bundle: Bundle, precision: str, max_batch: int) -> float:
    """Return the minimum cosine of `graph`, given the system's input, to the bundle's FP32 graph and reference."""
    log.info("Checking model.onnx")
    run_graph = parity.make_onnx_runner(graph, strict_fp16=precision == "fp16")

    def run_as_system(crops: np.ndarray) -> np.ndarray:
        return run_graph(system.normalisation.convert_crops(crops) if system.normalisation else crops)

    probes = calibration_data.load_embedder_inputs(None, bundle.manifest.input_size).probes
    expected = parity.make_graph_runner(bundle, "fp32")(probes)
    reference_crops, reference_embeddings = bundle.load_reference()
    return min(
        parity.check_parity("model.onnx", precision, run_as_system, probes, expected, max_batch),
        parity.check_parity("model.onnx", precision, run_as_system, reference_crops, reference_embeddings, 4),
    )
