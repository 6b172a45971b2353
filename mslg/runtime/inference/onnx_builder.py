"""Construction and editing of ONNX graphs without torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from mslg.errors import MslgError

OPSET = 18
IR_VERSION = 9  # onnx defaults to a newer version than ONNX Runtime and TensorRT support


class GraphBuilder:
    """Accumulates ONNX nodes and constants. `prefix` is prepended to every generated name."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add_constant(self, value: Any) -> str:
        """Append `value` as an initializer and return its name."""
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"{self._prefix}c{len(self.constants)}"))
        return self.constants[-1].name

    def add_node(self, op_type: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Append a node and return its output's name, which is generated unless `output` is given.

        A string input names a tensor, and any other becomes a constant, as in `add_node("Add", name, array)`.
        """
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = output or f"{self._prefix}{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [output], name=output, **attributes))
        return output

    def add_normalisation(self, images: str, mean: Any, standard_deviation: Any) -> str:
        """Append nodes that convert uint8 NHWC `images` to normalised FP32 NCHW, and return the output's name.

        The statistics are per channel, for pixel values from 0 to 1. TensorRT requires the Cast to come first.
        """
        nchw = self.add_node("Transpose", self.add_node("Cast", images, to=onnx.TensorProto.FLOAT), perm=[0, 3, 1, 2])
        mean, standard_deviation = (255 * np.asarray(values, np.float32) for values in (mean, standard_deviation))
        # ONNX Runtime would move a Sub and a Mul before the Transpose, where they are ten times slower.
        ones = np.ones(3, np.float32)
        return self.add_node("BatchNormalization", nchw, ones, 0 * ones, mean, standard_deviation**2, epsilon=0.0)

    def build_model(self, inputs: list[onnx.ValueInfoProto], outputs: list[onnx.ValueInfoProto]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "mslg", inputs, outputs, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION)


def make_image_input(*shape: int | str) -> onnx.ValueInfoProto:
    """Declare the uint8 input "images", of `shape` (batch, height, width) and 3 channels."""
    return helper.make_tensor_value_info("images", onnx.TensorProto.UINT8, [*shape, 3])


def make_float_output(name: str, *shape: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)


def load_graph(path: Path) -> onnx.ModelProto:
    """Load a third-party graph with its weights embedded, and remove initializers from its list of inputs."""
    try:
        model = onnx.load(path, format="protobuf")
    except (OSError, DecodeError, onnx.checker.ValidationError) as error:
        raise MslgError(f"{path}: not a readable ONNX file ({error}).") from error
    weight_names = {tensor.name for tensor in model.graph.initializer}
    for weight_input in [value for value in model.graph.input if value.name in weight_names]:
        model.graph.input.remove(weight_input)
    if not model.graph.input or len(get_shape(model.graph.input[0])) != 4:
        raise MslgError(f"{path}: its first input must be images of shape (batch, 3, height, width).")
    model.ir_version = min(max(model.ir_version, 7), IR_VERSION + 1)
    return model


def get_shape(value: onnx.ValueInfoProto) -> list[int]:
    """Return a tensor's declared shape, with 0 for each dynamic dimension."""
    return [max(dimension.dim_value, 0) for dimension in value.type.tensor_type.shape.dim]


def add_uint8_input(
    model: onnx.ModelProto, shape: tuple[int | str, ...], mean: Any, standard_deviation: Any, bgr: bool
) -> None:
    """Modify a graph that takes normalised float NCHW, in place, to take uint8 RGB NHWC.

    Args:
        model: The graph, whose first input is the image.
        shape: The new input's batch, height and width. A string names a dynamic dimension.
        mean: Per-channel mean, for pixel values from 0 to 1.
        standard_deviation: Per-channel standard deviation, on the same scale.
        bgr: Whether the original input has BGR channel order.
    """
    builder = GraphBuilder("mslg.in.")
    release_names(model, "images", "mslg.in.")
    original_input = model.graph.input[0]
    nchw = builder.add_normalisation("images", mean, standard_deviation)
    if bgr:
        nchw = builder.add_node("Gather", nchw, [2, 1, 0], axis=1)
    builder.add_node("Cast", nchw, to=original_input.type.tensor_type.elem_type)
    replace_input(model, builder, make_image_input(*shape))


def replace_input(model: onnx.ModelProto, builder: GraphBuilder, new_input: onnx.ValueInfoProto) -> None:
    """Replace the first input, in place, with `new_input` and `builder`'s nodes, whose last computes the old input."""
    graph = model.graph
    builder.nodes[-1].output[0] = graph.input[0].name
    for index, node in enumerate(builder.nodes):
        graph.node.insert(index, node)
    graph.initializer.extend(builder.constants)
    _remove_value_info(graph, graph.input[0].name)
    graph.input[0].CopyFrom(new_input)


def _remove_value_info(graph: onnx.GraphProto, name: str) -> None:
    for value in [value for value in graph.value_info if value.name == name]:
        graph.value_info.remove(value)


def add_embedding_output(model: onnx.ModelProto, batch_dimension: int | str) -> None:
    """Replace the outputs, in place, with the first one flattened to L2-normalised FP32 rows."""
    graph, builder = model.graph, GraphBuilder("mslg.out.")
    release_names(model, "mslg.out.")
    # An axis of 0 gives one row whatever the output's rank, as for a graph that squeezes its batch axis of size 1.
    flattened = builder.add_node("Flatten", graph.output[0].name, axis=0 if batch_dimension == 1 else 1)
    rows = builder.add_node("Cast", flattened, to=onnx.TensorProto.FLOAT)
    norm = builder.add_node("Max", builder.add_node("ReduceL2", rows, [1]), np.float32(1e-12))
    embeddings = builder.add_node("Div", rows, norm)
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.constants)
    for field_name in ("output", "value_info"):  # they may declare a fixed batch size
        graph.ClearField(field_name)
    graph.output.append(make_float_output(embeddings, batch_dimension, "size"))


def make_reshapes_dynamic(model: onnx.ModelProto, batch_size: int) -> onnx.ModelProto:
    """Return a copy in which each Reshape whose constant shape starts with `batch_size` keeps its input's first axis.

    That axis need not be the batch axis, so the caller must validate the result.
    """
    result, builder = onnx.ModelProto(), GraphBuilder("mslg.shape.")
    result.CopyFrom(model)
    release_names(result, "mslg.shape.")
    graph = result.graph
    constants = {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if node.op_type == "Constant" and node.attribute[0].name == "value"
    }
    for node in graph.node:
        if node.op_type == "Reshape" and node.input[1] in constants:
            shape = numpy_helper.to_array(constants[node.input[1]]).tolist()
            if shape[:1] == [batch_size]:
                node.input[1] = builder.add_constant(np.array([0, *shape[1:]], np.int64))
                node.ClearField("attribute")  # without allowzero, a 0 copies the input's dimension
    graph.initializer.extend(builder.constants)
    return result


def release_names(model: onnx.ModelProto, *prefixes: str) -> None:
    """Rename, in place, every tensor and node whose name starts with one of `prefixes`, so that it can be reused."""
    graphs = list(_iterate_graphs(model.graph))
    nodes = [node for graph in graphs for node in graph.node]
    named_parts: list[Any] = [
        part for graph in graphs for part in (*graph.input, *graph.output, *graph.value_info, *graph.initializer)
    ]
    used_names = {part.name for part in named_parts + nodes} | {name for node in nodes for name in node.output}

    def get_new_name(name: str) -> str:
        if name.startswith(prefixes):
            while name in used_names:
                name = f"inner.{name}"
        return name

    for part in named_parts + nodes:
        part.name = get_new_name(part.name)
    for node in nodes:
        node.input[:], node.output[:] = map(get_new_name, list(node.input)), map(get_new_name, list(node.output))


def _iterate_graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and the bodies of its If, Loop and Scan nodes, recursively."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _iterate_graphs(attribute.g)
