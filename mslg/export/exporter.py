"""Bundle export. A bundle is published atomically, and only after it passes the parity checks."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import onnx

from mslg.data.dataset import Dataset, load_dataset
from mslg.errors import MslgError, import_optional
from mslg.evaluation.retrieval import compute_similarities, score_rankings
from mslg.export import calibration_data, parity
from mslg.export.checkpoint_source import CheckpointSource
from mslg.export.int8_benchmark import measure_int8_speedup
from mslg.filesystem import replace_atomically, require_empty
from mslg.images import read_batch
from mslg.progress import track_progress
from mslg.runtime.inference import hub_embedders
from mslg.runtime.inference.backends import cuda, engines
from mslg.runtime.inference.bundle import (
    NATIVE,
    Bundle,
    Manifest,
    Parity,
    get_graph_name,
    tile_images,
    write_manifest,
    write_reference,
)
from mslg.runtime.inference.hub import is_hub_id
from mslg.runtime.inference.preprocessing import Preprocessing
from mslg.runtime.inference.third_party import OnnxEmbedder, OpenVinoEmbedder

log = logging.getLogger(__name__)
PRECISIONS = ("fp32", "fp16", "int8")
_MAX_DETECTOR_BATCH = 16  # frames
_CHUNK_SIZE = 16  # images between progress updates
_OMIT_PRECISION = "No bundle was written. Name the other precisions with --precision to export without it."
Source = CheckpointSource | OnnxEmbedder | OpenVinoEmbedder


def export(
    model: Path | str,
    out: Path | str,
    *,
    trt: bool = False,
    target: str | None = None,
    int8: bool = False,
    data: Path | str | None = None,
    precisions: Sequence[str] | None = None,
    max_batch: int = 64,
    compact: bool = False,
    preprocessing: Preprocessing | None = None,
) -> Manifest:
    """Write a bundle, and return its manifest.

    Args:
        model: The checkpoint of an embedder or a detector, `bundled`, `bundled-detector`, an embedder's ONNX or
            OpenVINO file, or a hub id.
        out: A new directory.
        trt: Whether to add a TensorRT FP16 engine.
        target: A GPU to build for without having it, such as sm89.
        int8: With `trt`, whether to add an INT8 engine too.
        data: What to calibrate INT8 on: a data set or, for a detector, images or videos.
        precisions: The graphs to write, each of which must pass. The default is all three; INT8, and a third-party
            graph's FP16, are then omitted with a warning if they fail.
        max_batch: An engine's maximum batch size. A detector's is at most 16.
        compact: Whether to store the float weights once, as FP16.
        preprocessing: The input that an ONNX or OpenVINO file expects. What it omits is found by validation.
    """
    out = Path(out)
    if is_hub_id(str(model)):
        model = hub_embedders.download_model(str(model))
    is_graph = Path(model).suffix in (".onnx", ".xml")
    optional_precisions = set() if precisions else {"fp16", "int8"} if is_graph else {"int8"}
    precisions = precisions or PRECISIONS
    if Path(model).suffix == ".xml":
        if trt or int8:
            raise MslgError(f"{model} runs only on OpenVINO, as it is. For --trt or --int8, give its ONNX file.")
        precisions = [NATIVE]
    require_empty(out)
    _check_options(trt, target, set(precisions) - {NATIVE}, is_graph, compact, preprocessing)
    engine_precisions = (["fp16", "int8-symmetric"] if int8 else ["fp16"]) if trt else []
    graph_precisions = list(dict.fromkeys([*precisions, *(["int8"] if int8 else []), *engine_precisions]))
    optional_precisions -= {*engine_precisions, *(["int8"] if int8 else [])}
    with replace_atomically(out) as directory:
        directory.mkdir()
        source: Source
        if is_graph:
            source_class = OpenVinoEmbedder if NATIVE in precisions else OnnxEmbedder
            source = source_class(Path(model), preprocessing or Preprocessing())
        else:
            source = CheckpointSource(model, directory, compact)
        dataset = None
        if source.kind == "detector":
            max_batch = min(max_batch, _MAX_DETECTOR_BATCH)
            probes, calibration, reference = calibration_data.load_detector_inputs(
                Path(data) if data else None, source.input_size
            )
        else:
            dataset = load_dataset(data) if data else None
            probes, calibration, reference = calibration_data.load_embedder_inputs(dataset, source.input_size)
        log.info(f"Running the original on {len(probes)} images")
        expected = _run_in_chunks(source.run, probes, "Running the original")
        reference_outputs = source.run(tile_images(reference, source.input_size))
        write_reference(directory, reference, reference_outputs)
        graph_precisions = _write_graphs(directory, source, graph_precisions, optional_precisions, calibration)
        manifest = Manifest(
            kind=source.kind,
            input_size=source.input_size,
            descriptor_size=expected.shape[1] if source.kind == "embedder" else None,
            max_batch=max_batch if source.has_dynamic_batch else 1,
            weights_hash=source.weights_hash,
            compact=compact,
        )
        bundle = write_manifest(directory, manifest)
        runners = {}
        for precision in graph_precisions:
            name = get_graph_name(precision)
            log.info(f"Checking {name}")
            try:
                run = parity.make_graph_runner(bundle, precision)
                # The graphs share one structure, so checking one at max_batch reveals any error that depends on the
                # batch size.
                checked_batch_size = max_batch if precision == graph_precisions[0] else min(max_batch, len(probes))
                cosine = parity.check_parity(name, precision, run, probes, expected, checked_batch_size)
                parity.check_parity(name, precision, run, *bundle.load_reference(), 1)
            except MslgError as error:
                if precision not in optional_precisions:
                    raise MslgError(f"{model}: {error} {_OMIT_PRECISION}") from error
                log.warning(f"{error} The bundle omits it.")
                (directory / name).unlink()
            else:
                runners[precision], manifest.parity[name] = run, Parity(worst_cosine=cosine)
        if source.kind == "embedder" and {"fp32", "int8"} <= runners.keys():
            manifest.int8_speedup = measure_int8_speedup(bundle, probes)
        for precision in engine_precisions:
            _add_engine(directory, manifest, precision, target, probes, expected)
        if dataset and dataset.query:
            for precision, map_change in _compute_map_changes(dataset, source.run, runners, source.input_size).items():
                manifest.parity[get_graph_name(precision)].map_change = map_change
        write_manifest(directory, manifest)
    return manifest


def _run_in_chunks(run: parity.Run, images: np.ndarray, label: str) -> np.ndarray:
    outputs = []
    with track_progress(label, len(images)) as update_progress:
        for start in range(0, len(images), _CHUNK_SIZE):
            outputs.append(run(images[start : start + _CHUNK_SIZE]))
            update_progress(start + _CHUNK_SIZE)
    return np.concatenate(outputs)


def _check_options(
    trt: bool, target: str | None, precisions: Collection[str], is_graph: bool, compact: bool, preprocessing: object
) -> None:
    if precisions:
        import_optional("onnxruntime", "cpu")
    if unknown_precisions := set(precisions) - set(PRECISIONS):
        raise MslgError(f"There is no precision {min(unknown_precisions)!r}. Choose from {', '.join(PRECISIONS)}.")
    if target and not trt:
        raise MslgError(f"--target {target} names the GPU for an engine, so it needs --trt.")
    if compact if is_graph else preprocessing:
        raise MslgError(
            "--compact is for checkpoints; --input-size, --mean, --std and --bgr are for ONNX or OpenVINO files."
        )
    if trt:
        engines.require_supported_version(engines.import_tensorrt(ahead_of_time=target is not None))
    if trt and not target:
        try:
            cuda.get_architecture()
        except MslgError as error:
            raise MslgError(f"--trt found no GPU: {error} To build without one, add --target, as in sm89.") from error


def _write_graphs(
    directory: Path,
    source: Source,
    graph_precisions: list[str],
    optional_precisions: Collection[str],
    crops: np.ndarray,
) -> list[str]:
    """Write a graph for each precision, and return those written. An invalid graph is an error unless optional."""
    if isinstance(source, OpenVinoEmbedder):
        source.write(directory)
        return graph_precisions
    from mslg.export.quantise import quantise_graph

    log.info("Tracing the model")
    fp32_graph, written_precisions = source.build_graph(half=False), []
    for precision in graph_precisions:
        log.info(f"Writing {precision}.onnx")
        if precision.startswith("int8"):
            graph = quantise_graph(
                fp32_graph, crops, symmetric=precision != "int8", is_sensitive=source.kind == "detector"
            )
        else:
            graph = source.build_graph(half=True) if precision == "fp16" else fp32_graph
        try:
            onnx.checker.check_model(graph, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            cause = f"The {precision} graph is invalid: {str(error).strip()}"
            if precision not in optional_precisions:
                raise MslgError(f"{cause} {_OMIT_PRECISION}") from error
            log.warning(f"{cause} The bundle omits it.")
            continue
        if isinstance(source, CheckpointSource) and precision.startswith("fp"):
            graph = source.prepare_for_storage(graph)
        onnx.save(graph, directory / f"{precision}.onnx")
        written_precisions.append(precision)
    return written_precisions


def _add_engine(
    directory: Path, manifest: Manifest, precision: str, gpu: str | None, probes: np.ndarray, expected: np.ndarray
) -> None:
    """Build a TensorRT engine and add it to `manifest`. Parity is not checked if `gpu` names a build target."""
    bundle = Bundle(directory)
    graph = bundle.read_graph(precision)
    engine_target = engines.make_engine_target(graph, bundle.largest_input, gpu)
    name = f"{precision.removesuffix('-symmetric')}-{engine_target.gpu}.engine"
    log.info(f"Building {name}")
    (directory / name).write_bytes(engines.build_engine(graph, bundle.largest_input, gpu))
    manifest.engines[name] = engine_target
    cosine = None if gpu else parity.check_engine(write_manifest(directory, manifest), precision, probes, expected)
    manifest.parity[name] = Parity(worst_cosine=cosine)


def _compute_map_changes(
    dataset: Dataset, original: parity.Run, runners: dict[str, parity.Run], size: tuple[int, int]
) -> dict[str, float]:
    """Return the change in mAP from the original, in percentage points, for the FP32 and INT8 graphs.

    The result is only reported. Strict FP16 and symmetric INT8 are omitted, as they are too slow on a CPU for a test
    set.
    """
    scored_runners = {"original": original} | {name: run for name, run in runners.items() if name in ("fp32", "int8")}
    paths = [sample.path for sample in dataset.query + dataset.gallery]
    log.info(f"Scoring {len(paths):,} test images with {', '.join(scored_runners)}")
    embeddings: dict[str, list[np.ndarray]] = {name: [] for name in scored_runners}
    with track_progress("Scoring", len(paths)) as update_progress:
        for start in range(0, len(paths), _CHUNK_SIZE):
            batch = read_batch(paths[start : start + _CHUNK_SIZE], size)
            for name, run in scored_runners.items():
                embeddings[name].append(run(batch))
            update_progress(start + _CHUNK_SIZE)
    scores = {}
    for name, chunks in embeddings.items():
        query, gallery = np.split(np.concatenate(chunks), [len(dataset.query)])
        scores[name] = score_rankings(compute_similarities(query, gallery), dataset.query, dataset.gallery).mean_ap
    return {name: round(score - scores["original"], 2) for name, score in scores.items() if name != "original"}
