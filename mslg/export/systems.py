"""What each target of `mslg export --for` feeds to an embedder, and the configuration that it needs."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from mslg.images import IMAGENET, RAW_PIXELS
from mslg.runtime.inference.preprocessing import UNIT_PIXELS, Normalisation

INPUT_NAME, OUTPUT_NAME = "images", "embeddings"
_GRAPH_FILE, _TRITON_MODEL = "model.onnx", "mslg"


class GraphSpec(NamedTuple):
    """The properties of an exported graph that a configuration states."""

    directory: Path  # absolute
    input_size: tuple[int, int]  # height, width
    embedding_size: int
    max_batch: int

    def quote_path(self, name: str) -> str:
        """Return the absolute path of the file `name` as a string literal for Python or YAML."""
        return json.dumps(str(self.directory / name), ensure_ascii=False)


class System(NamedTuple):
    """A system that loads an ONNX embedder."""

    normalisation: Normalisation | None  # what it applies to produce float NCHW; None if it passes on uint8 NHWC
    render_files: Callable[[GraphSpec], dict[str, str]]  # maps relative paths to contents
    render_usage: Callable[[GraphSpec], str]
    graph_file: str = _GRAPH_FILE
    precisions: tuple[str, ...] = ("fp32", "fp16", "int8")


def _render_boxmot_files(spec: GraphSpec) -> dict[str, str]:
    # Without this sidecar file, BoxMOT assumes 256x128 and warns when it finds another size in the graph.
    metadata = {"schema_version": 1, "model_kwargs": {"img_size": spec.input_size}}
    return {f"{_GRAPH_FILE}.metadata.json": json.dumps(metadata) + "\n"}


def _render_boxmot_usage(spec: GraphSpec) -> str:
    return f"from boxmot import OccluBoost\ntracker = OccluBoost(reid_weights={spec.quote_path(_GRAPH_FILE)})"


def _render_ultralytics_files(spec: GraphSpec) -> dict[str, str]:
    tracker_config = f"""\
        # For Ultralytics 8.4.257 or older. Version 8.4.277 ignores `model`: use mslg_reid.py there.
        tracker_type: tracktrack
        with_reid: True
        model: {spec.quote_path(_GRAPH_FILE)}
        # These keys are required. The values are Ultralytics' defaults.
        track_high_thresh: 0.6
        track_low_thresh: 0.25
        track_buffer: 30
        """
    callback_source = Path(__file__).with_name("ultralytics_callback.py").read_text(encoding="utf-8")
    return {"tracker.yaml": dedent(tracker_config), "mslg_reid.py": callback_source}


def _render_ultralytics_usage(spec: GraphSpec) -> str:
    return dedent(f"""\
        import sys; sys.path.append({spec.quote_path("")})
        from mslg_reid import attach_reid
        from ultralytics import YOLO
        results = attach_reid(YOLO("yolo26n.pt")).track("video.mp4", classes=[0], tracker="tracktrack.yaml")""")


def _render_deepstream_files(spec: GraphSpec) -> dict[str, str]:
    height, width = spec.input_size
    # DeepStream saves the engine under this name, and rebuilds it at every start unless modelEngineFile matches.
    engine_file = f"{_GRAPH_FILE}_b{spec.max_batch}_gpu0_fp32.engine"
    reid_section = f"""\
        # Replace the whole ReID section of the tracker's configuration with this one.
        ReID:
          reidType: 2  # NvDCF's re-association. For NvDeepSORT, use 1.
          onnxFile: {spec.quote_path(_GRAPH_FILE)}
          modelEngineFile: {spec.quote_path(engine_file)}
          networkMode: 0  # FP32. In mode 1, TensorRT may choose FP16 for layers that overflow it.
          batchSize: {spec.max_batch}
          workspaceSize: 1000
          inputOrder: 0  # NCHW
          inferDims: [3, {height}, {width}]
          colorFormat: 0  # RGB
          offsets: [0.0, 0.0, 0.0]  # the graph normalises its input
          netScaleFactor: 1.0
          keepAspc: 0
          reidFeatureSize: {spec.embedding_size}
          reidHistorySize: 100
          addFeatureNormalization: 0  # the graph outputs unit vectors
        """
    return {"reid.yml": dedent(reid_section)}


def _render_deepstream_usage(spec: GraphSpec) -> str:
    return (
        f"Copy DeepStream's config_tracker_NvDCF_accuracy.yml to {spec.directory / 'tracker.yml'}, and replace its "
        "ReID section with reid.yml. Then, under [tracker] in the application's configuration:\n"
        f"ll-config-file={spec.directory / 'tracker.yml'}"
    )


def _render_triton_files(spec: GraphSpec) -> dict[str, str]:
    height, width = spec.input_size
    model_config = f"""\
        name: "{_TRITON_MODEL}"
        backend: "onnxruntime"
        max_batch_size: {spec.max_batch}
        # RGB crops, stretched to this height and width
        input [{{ name: "{INPUT_NAME}", data_type: TYPE_UINT8, dims: [{height}, {width}, 3] }}]
        # Unit vectors
        output [{{ name: "{OUTPUT_NAME}", data_type: TYPE_FP32, dims: [{spec.embedding_size}] }}]
        dynamic_batching {{}}
        """
    return {f"{_TRITON_MODEL}/config.pbtxt": dedent(model_config)}


def _render_triton_usage(spec: GraphSpec) -> str:
    return f"tritonserver --model-repository={shlex.quote(str(spec.directory))}"


SYSTEMS = {
    "boxmot": System(Normalisation(*IMAGENET), _render_boxmot_files, _render_boxmot_usage),
    "ultralytics": System(Normalisation(*UNIT_PIXELS), _render_ultralytics_files, _render_ultralytics_usage),
    # DeepStream builds a weakly typed engine, which need not keep the precision of each layer in the graph.
    "deepstream": System(
        Normalisation(*RAW_PIXELS), _render_deepstream_files, _render_deepstream_usage, precisions=("fp32",)
    ),
    "triton": System(None, _render_triton_files, _render_triton_usage, f"{_TRITON_MODEL}/1/{_GRAPH_FILE}"),
}
