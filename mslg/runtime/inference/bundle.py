"""Bundles: directories of graphs and engines, described by a versioned manifest."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, PositiveInt, ValidationError
from safetensors.numpy import load_file

from mslg.errors import MslgError, format_validation_error
from mslg.filesystem import ASSETS, hash_file
from mslg.rerank import l2_normalize
from mslg.runtime.inference.checkpoint_header import read_header
from mslg.runtime.inference.hub import is_hub_id
from mslg.urls import require_local_path

BUNDLE_FORMAT = 1
BUNDLED = {"embedder": ASSETS / "edge", "detector": ASSETS / "detector"}
MANIFEST, CHECKPOINT, REFERENCE = "manifest.json", "model.safetensors", "reference.npz"
TRAINING_STATE = "state.safetensors"
NATIVE = "native"  # a model in OpenVINO's format, at its original precision
MIN_COSINE = {"fp32": 0.99999, "fp16": 0.999, "int8": 0.98, "int8-symmetric": 0.98, NATIVE: 0.98}
_SINGLE_PERSON_NORM = 25.0  # approximate L2 norm of the score-weighted distances for one person


class EngineTarget(BaseModel, frozen=True):
    """The properties that must all match for a serialised TensorRT engine to be reused."""

    library: str
    platform: str
    gpu: str
    graph_hash: str
    largest_input: tuple[int, ...]


class Parity(BaseModel):
    """The agreement of an exported graph or engine with the original model."""

    worst_cosine: float | None  # None if the exporting machine could not run it
    map_change: float | None = None


class Manifest(BaseModel):
    """The contents of a bundle's manifest.json."""

    format: int = BUNDLE_FORMAT
    kind: Literal["embedder", "detector"] = "embedder"
    input_size: tuple[PositiveInt, PositiveInt]
    descriptor_size: PositiveInt | None = None  # embedding dimension; None for a detector
    max_batch: PositiveInt
    weights_hash: str
    compact: bool = False  # the float graphs take their weights from the checkpoint
    files: dict[str, str] = {}  # name: SHA-256
    engines: dict[str, EngineTarget] = {}
    parity: dict[str, Parity] = {}
    int8_speedup: float | None = None  # over FP32, with ONNX Runtime on the exporting CPU; None if not measured


class Bundle:
    """An exported model's directory. It implements the `Network` protocol."""

    def __init__(self, directory: Path) -> None:
        self.directory, self.name = directory, str(directory)
        try:
            manifest_data = json.loads((directory / MANIFEST).read_bytes())
            if manifest_data["format"] > BUNDLE_FORMAT:
                raise MslgError(
                    f"{directory}: written by a newer mslg (format {manifest_data['format']}). Upgrade mslg."
                )
            self.manifest = Manifest.model_validate(manifest_data)
        except (OSError, ValueError, KeyError, TypeError) as error:
            cause = format_validation_error(error) if isinstance(error, ValidationError) else error
            raise MslgError(
                f"{directory / MANIFEST}: missing or damaged ({cause}). Run `mslg export` again."
            ) from error
        self.largest_input: tuple[int, ...] = (self.manifest.max_batch, *self.manifest.input_size, 3)
        self.precisions = [name for name in MIN_COSINE if get_graph_name(name) in self.manifest.files]

    @property
    def is_int8_slower(self) -> bool:
        """Whether the export measured INT8 to be no faster than FP32 on a CPU, so that FP32 should be the default."""
        return self.manifest.int8_speedup is not None and self.manifest.int8_speedup <= 1

    def get_verified_file(self, name: str) -> Path:
        """Return the path of file `name` after checking its SHA-256 against the manifest."""
        path = self.directory / name
        if not path.is_file() or hash_file(path) != self.manifest.files.get(name):
            raise MslgError(f"{path}: missing or damaged. Copy the whole bundle again, or rerun `mslg export`.")
        return path

    def read_graph(self, precision: str) -> bytes:
        graph = self.get_verified_file(get_graph_name(precision)).read_bytes()
        if precision == NATIVE:
            return graph + b"\0" + self.get_verified_file(f"{NATIVE}.bin").read_bytes()
        if self.manifest.compact and precision.startswith("fp"):
            return _fill_weights(graph, load_file(self.get_verified_file(CHECKPOINT)))
        return graph

    def list_engines(self) -> dict[EngineTarget, Path]:
        return {target: self.directory / name for name, target in self.manifest.engines.items()}

    def find_checkpoint(self) -> Path | None:
        return self.get_verified_file(CHECKPOINT) if CHECKPOINT in self.manifest.files else None

    def load_reference(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the reference images and the original model's outputs for them, as L2-normalised rows."""
        with np.load(self.get_verified_file(REFERENCE)) as archive:
            return tile_images(archive["crops"], self.manifest.input_size), archive["descriptors"]

    def validate_outputs(self, run: Callable[[np.ndarray], list[np.ndarray]], backend: str, precision: str) -> None:
        """Raise MslgError unless `run` reproduces the reference outputs to within `MIN_COSINE[precision]`.

        The results of engines and INT8 kernels depend on the hardware, which may differ from that used to validate the
        export. `backend` is the name for the error message.
        """
        images, expected = self.load_reference()
        if (cosine := compute_min_cosine(normalize_outputs(run(images)[0]), expected)) < MIN_COSINE[precision]:
            raise MslgError(
                f"{self.name} gives wrong results on {backend}: cosine {cosine:.5f} to its reference "
                f"outputs, below {MIN_COSINE[precision]}. Choose another backend, or export again here."
            )


def write_manifest(directory: Path, manifest: Manifest) -> Bundle:
    """Record the hash of every file of `directory` in `manifest`, write it, and return the opened bundle."""
    manifest.files = {file.name: hash_file(file) for file in sorted(directory.iterdir()) if file.name != MANIFEST}
    (directory / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n")
    return Bundle(directory)


def write_reference(directory: Path, images: np.ndarray, outputs: np.ndarray) -> None:
    """Store the `images` and the original model's `outputs` that `Bundle.load_reference` returns."""
    np.savez_compressed(directory / REFERENCE, crops=images, descriptors=outputs)


def get_graph_name(precision: str) -> str:
    return f"{precision}.{'xml' if precision == NATIVE else 'onnx'}"


def tile_images(images: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Repeat NHWC `images` to fill `size` (height, width), since a detector's reference image is stored smaller."""
    return np.tile(images, (1, size[0] // images.shape[1], size[1] // images.shape[2], 1))


def normalize_outputs(outputs: np.ndarray) -> np.ndarray:
    """Return a network's outputs as the L2-normalised rows that parity checks compare.

    An embedder's (n, size) outputs are returned unchanged. In a detector's (n, cells, 5) outputs, the distances are
    weighted by their scores, so that both matter where a person is detected. An appended constant keeps noise from
    dominating the row of an empty image.
    """
    if outputs.ndim == 2:
        return outputs
    weighted = (outputs[..., :4] * outputs[..., 4:]).reshape(len(outputs), -1)
    return l2_normalize(np.column_stack([weighted, np.full(len(outputs), _SINGLE_PERSON_NORM, np.float32)]))


def _fill_weights(graph: bytes, weights: dict[str, np.ndarray]) -> bytes:
    """Return a compact graph with its initializers filled in. Each one's `doc_string` is its key in `weights`."""
    import onnx

    model = onnx.load_from_string(graph)
    for tensor in model.graph.initializer:
        if tensor.doc_string:
            tensor.raw_data = (
                weights[tensor.doc_string].astype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).tobytes()
            )
    return model.SerializeToString()


def locate_model(model: Path | str | None, kind: str | None = None) -> Path:
    """Return the path of a bundle directory or checkpoint file.

    Args:
        model: A bundle, a checkpoint, a training run's directory, a hub id, "bundled" or "bundled-detector". None
            means "bundled". A hub model's ONNX graph is wrapped as a bundle, and a torchreid or fast-reid checkpoint
            is converted.
        kind: "embedder" or "detector". If given, it selects the bundled model, and the other kind is rejected.
    """
    if model in (None, "bundled", "bundled-detector"):
        model = BUNDLED["detector" if model == "bundled-detector" else kind or "embedder"]
    path = require_local_path(str(model))
    if is_hub_id(str(model)):
        from mslg.runtime.inference import hub_embedders  # imports this module, and onnx

        path = hub_embedders.download_model(str(model))
        if path.suffix == ".onnx":
            path = hub_embedders.wrap_graph(path)
    if not path.exists():
        raise MslgError(
            f"{path}: no such model. Give a checkpoint from `mslg train`, a bundle from `mslg export`, "
            "or a hub id such as owner/name."
        )
    if path.suffix in (".onnx", ".xml"):
        raise MslgError(f"{path} is a bare graph. Give its bundle's directory, or wrap it with `mslg export`.")
    if (path / TRAINING_STATE).is_file():
        path /= CHECKPOINT
    if _is_pickled_checkpoint(path):
        path = _import_pickled_checkpoint(path, kind)
    if kind and kind != (Bundle(path).manifest.kind if path.is_dir() else read_header(path)["kind"]):
        remedy = "a detector. Give it to --detector" if kind == "embedder" else "an embedder. Give it to --model"
        raise MslgError(f"{path} is {remedy}.")
    return path


def _is_pickled_checkpoint(path: Path) -> bool:
    """Return whether `torch.save` wrote `path`. In a safetensors file, a JSON header follows the first eight bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return start.startswith((b"PK\x03\x04", b"\x80")) and not start.endswith(b"{")


def _import_pickled_checkpoint(path: Path, kind: str | None) -> Path:
    from mslg.runtime.inference.backends.registry import import_pytorch_backend  # imports this module

    if kind == "detector":
        raise MslgError(f"{path}: not an mslg detector. Export it to ONNX, and give that as --detector or --teacher.")
    return import_pytorch_backend().import_checkpoint(path)


def locate_checkpoint(model: Path | str | None, kind: str | None = None) -> Path:
    """Return the checkpoint file of the model that `locate_model` resolves."""
    path = locate_model(model, kind)
    checkpoint = Bundle(path).find_checkpoint() if path.is_dir() else path
    if checkpoint is None:
        raise MslgError(f"{path} wraps a graph and has no PyTorch weights. Give an mslg checkpoint.")
    return checkpoint


def compute_min_cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the minimum cosine similarity between corresponding unit rows of two (n, size) arrays.

    It is computed from the squared distance, so a row with a norm above 1 lowers it. It is -1 if the shapes differ
    or `actual` is not finite.
    """
    if actual.shape != expected.shape or not np.isfinite(actual).all():
        return -1
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    return float(1 - np.square(actual - expected).sum(1).max() / 2)
