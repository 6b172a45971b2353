"""Third-party embedders in ONNX or OpenVINO files, and their conversion to a bundle's graph interface."""

import hashlib
import logging
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, version_converter

from mslg.errors import MslgError
from mslg.filesystem import hash_file
from mslg.rerank import l2_normalize
from mslg.runtime.inference import onnx_builder, openvino_builder
from mslg.runtime.inference.backends.onnx_runtime import create_session
from mslg.runtime.inference.bundle import MIN_COSINE, NATIVE, compute_min_cosine
from mslg.runtime.inference.preprocessing import (
    Normalisation,
    Preprocessing,
    find_normalisation,
    load_identity_crops,
)

log = logging.getLogger(__name__)


def _compute_weights_hash(content_hash: str, input_size: tuple[int, int], normalisation: Normalisation) -> str:
    return hashlib.sha256(repr((content_hash, input_size, *normalisation)).encode()).hexdigest()


class OpenVinoEmbedder:
    """An embedder in OpenVINO's format, with the normalisation that `find_normalisation` selects."""

    kind = "embedder"
    has_dynamic_batch = True  # the backend splits each batch into single crops

    def __init__(self, path: Path, preprocessing: Preprocessing) -> None:
        self._model = openvino_builder.load_model(path)
        self.input_size = preprocessing.resolve_input_size(path, openvino_builder.get_input_shape(self._model))
        openvino_builder.set_input_size(self._model, path, self.input_size)
        self.normalisation = find_normalisation(path, self._run_normalised, self.input_size, preprocessing)
        content_hash = hash_file(path) + hash_file(path.with_suffix(".bin"))
        self.weights_hash = _compute_weights_hash(content_hash, self.input_size, self.normalisation)

    def run(self, crops: np.ndarray) -> np.ndarray:
        """Return the unmodified model's L2-normalised embeddings of uint8 RGB `crops` (n, *input_size, 3)."""
        return self._run_normalised(self.normalisation.convert_crops(crops))

    def _run_normalised(self, batch: np.ndarray) -> np.ndarray:
        return l2_normalize(openvino_builder.run_once(self._model, batch)[0].reshape(len(batch), -1))

    def write(self, directory: Path) -> None:
        """Write the model to `directory`, with a uint8 input and an L2-normalised output."""
        model = openvino_builder.add_uint8_input(self._model, *self.normalisation)
        xml, weights = openvino_builder.serialise_model(openvino_builder.normalize_output(model))
        (directory / f"{NATIVE}.xml").write_bytes(xml)
        (directory / f"{NATIVE}.bin").write_bytes(weights)


class OnnxEmbedder:
    """An embedder in an ONNX file, with the normalisation that `find_normalisation` selects."""

    kind = "embedder"

    def __init__(self, path: Path, preprocessing: Preprocessing) -> None:
        self._path, self._model = path, onnx_builder.load_graph(path)
        shape = onnx_builder.get_shape(self._model.graph.input[0])
        if shape[1] not in (0, 3) or len(self._model.graph.input) > 1:
            raise MslgError(
                f"{path}: its only input must be images of shape (batch, 3, height, width): got "
                f"{len(self._model.graph.input)}, the first of shape {shape}. Export it with that input."
            )
        self._traced_batch_size = max(shape[0], 1)
        self.input_size = preprocessing.resolve_input_size(path, shape)
        try:
            self._session = create_session(self._model.SerializeToString())
        except MslgError as error:
            raise MslgError(f"{path}: {error}") from error
        self.normalisation = find_normalisation(path, self._run_normalised, self.input_size, preprocessing)
        self.weights_hash = _compute_weights_hash(hash_file(path), self.input_size, self.normalisation)

    def run(self, crops: np.ndarray) -> np.ndarray:
        """Return the unmodified graph's L2-normalised embeddings of uint8 RGB `crops` (n, *input_size, 3)."""
        return self._run_normalised(self.normalisation.convert_crops(crops))

    def _run_normalised(self, batch: np.ndarray) -> np.ndarray:
        """Run an NCHW `batch` at the batch size that the graph declares, or else one crop at a time."""
        graph_input, chunk_size = self._model.graph.input[0], self._traced_batch_size
        dtype = helper.tensor_dtype_to_np_dtype(graph_input.type.tensor_type.elem_type)
        outputs = []
        for start in range(0, len(batch), chunk_size):
            chunk = batch.take(range(start, start + chunk_size), axis=0, mode="wrap").astype(dtype)
            try:
                outputs.append(self._session.run(None, {graph_input.name: chunk})[0].reshape(chunk_size, -1))
            except Exception as error:  # ONNX Runtime's errors share no narrower base
                raise MslgError(f"{self._path} cannot run on crops of {self.input_size}: {error}") from error
        return l2_normalize(np.concatenate(outputs)[: len(batch)].astype(np.float32))

    @property
    def has_dynamic_batch(self) -> bool:
        """Whether the graphs from `build_graph` take any batch size. Otherwise they take only 1."""
        return self._batching[1]

    def build_graph(self, half: bool) -> onnx.ModelProto:
        """Return the graph with a uint8 NHWC input and an L2-normalised FP32 output. `half` converts it to FP16."""
        return self._wrap_graph(*self._batching, half=half)

    @cached_property
    def _batching(self) -> tuple[onnx.ModelProto, bool]:
        """The unwrapped graph to export, and whether it gives correct results at any batch size.

        Tracing at a fixed batch size stores that size in the graph's constants, usually only in Reshape nodes.
        """
        model = self._convert_opset()
        crops = load_identity_crops(self.input_size)[0][::25]
        expected = self.run(crops)
        for candidate in (model, onnx_builder.make_reshapes_dynamic(model, self._traced_batch_size)):
            try:
                session = create_session(self._wrap_graph(candidate, True).SerializeToString())
                cosines = [
                    compute_min_cosine(session.run(None, {"images": crops[:count]})[0], expected[:count])
                    for count in (1, len(crops))
                ]
            except Exception:  # ONNX Runtime's errors share no narrower base
                continue
            if min(cosines) >= MIN_COSINE["fp16"]:
                return candidate, True
        if self._traced_batch_size > 1:
            raise MslgError(
                f"{self._path} runs only at batch size {self._traced_batch_size}. "
                "Export it with a dynamic batch size, or with a batch size of 1."
            )
        log.warning(f"{self._path} runs only at batch size 1. With a dynamic batch size, it is faster on a GPU.")
        return model, False

    def _convert_opset(self) -> onnx.ModelProto:
        opset = next(entry.version for entry in self._model.opset_import if entry.domain in ("", "ai.onnx"))
        if opset >= onnx_builder.OPSET:
            return self._model
        try:
            return version_converter.convert_version(self._model, onnx_builder.OPSET)
        except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
            raise MslgError(
                f"{self._path}: cannot convert opset {opset} ({error}). Export it with opset {onnx_builder.OPSET}."
            ) from error

    def _wrap_graph(self, original: onnx.ModelProto, has_dynamic_batch: bool, half: bool = False) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(original)
        for index, node in enumerate(model.graph.node):
            node.name = f"{node.name or node.op_type}.{index}"  # quantisation selects nodes by name
        if half:
            from onnxruntime.transformers.float16 import convert_float_to_float16
            from onnxruntime.transformers.onnx_model import OnnxModel

            converted = OnnxModel(convert_float_to_float16(model, keep_io_types=True))
            converted.topological_sort()
            model = converted.model
        batch_dimension: int | str = "batch" if has_dynamic_batch else 1
        onnx_builder.add_uint8_input(model, (batch_dimension, *self.input_size), *self.normalisation)
        onnx_builder.add_embedding_output(model, batch_dimension)
        return model
