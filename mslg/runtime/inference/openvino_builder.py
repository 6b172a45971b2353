"""Loading and wrapping of models in OpenVINO's format."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from mslg.errors import MslgError
from mslg.images import RAW_PIXELS
from mslg.runtime.inference.backends.openvino import get_core, import_openvino


def load_model(path: Path) -> Any:
    """Load a model from the .xml file `path` and the .bin file with the same stem."""
    if not (weights_path := path.with_suffix(".bin")).is_file():
        raise MslgError(f"{path}: its weights, {weights_path.name}, are not beside it. Copy both files.")
    try:
        model = get_core().read_model(path, weights_path)
    except RuntimeError as error:
        raise MslgError(f"{path}: not a readable OpenVINO model ({str(error).strip().splitlines()[-1]}).") from error
    if len(model.inputs) != 1 or len(get_input_shape(model)) != 4 or get_input_shape(model)[1] != 3:
        raise MslgError(f"{path}: its only input must be images of shape (batch, 3, height, width).")
    return model


def get_input_shape(model: Any) -> list[int]:
    """Return the first input's shape, with 0 for each dynamic dimension."""
    return [dimension.get_length() if dimension.is_static else 0 for dimension in model.inputs[0].get_partial_shape()]


def set_input_size(model: Any, path: Path, size: tuple[int, int]) -> None:
    """Reshape `model` in place for one image of `size` (height, width). `path` is for the error message."""
    try:
        model.reshape([1, 3, *size])
    except RuntimeError as error:
        raise MslgError(f"{path}: cannot run on one {size[1]}x{size[0]} image: {error}") from error


def run_once(model: Any, batch: np.ndarray) -> list[np.ndarray]:
    """Compile the unwrapped `model` in FP32 and return its outputs for an NCHW batch, run one image at a time."""
    compiled = get_core().compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    outputs = [compiled([image[None]]).to_tuple() for image in batch]
    return [np.concatenate(output) for output in zip(*outputs, strict=True)]


def add_uint8_input(model: Any, mean: Any, standard_deviation: Any, bgr: bool) -> Any:
    """Return a copy of `model` that takes uint8 RGB NHWC.

    The statistics are per channel, for pixel values from 0 to 1. `bgr` says that `model` takes BGR channel order.
    """
    openvino = import_openvino()
    processor = openvino.preprocess.PrePostProcessor(model.clone())
    processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
    processor.input().model().set_layout(openvino.Layout("NCHW"))
    preprocess_steps = processor.input().preprocess().convert_element_type(openvino.Type.f32)
    if (mean, standard_deviation) != RAW_PIXELS:
        preprocess_steps.mean([255 * value for value in mean]).scale([255 * value for value in standard_deviation])
    if bgr:
        preprocess_steps.reverse_channels()
    return processor.build()


def select_outputs(model: Any, outputs: list[Any]) -> Any:
    return import_openvino().Model(outputs, model.get_parameters())


def normalize_output(model: Any) -> Any:
    """Return a model whose only output is the first output of `model`, flattened to one L2-normalised row."""
    ops = import_openvino().opset13
    row = ops.reshape(model.get_results()[0].input_value(0), np.array([1, -1]), False)
    return select_outputs(model, [ops.normalize_l2(ops.convert(row, "f32"), np.array([1]), 1e-24, "max")])


def serialise_model(model: Any) -> tuple[bytes, bytes]:
    """Return the model's XML and its weights."""
    with tempfile.TemporaryDirectory() as directory:
        xml_path = Path(directory, "model.xml")
        import_openvino().save_model(model, xml_path, compress_to_fp16=False)
        return xml_path.read_bytes(), xml_path.with_suffix(".bin").read_bytes()
