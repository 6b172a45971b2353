"""Third-party embedder graphs for tests."""

import numpy as np
import onnx
from onnx import helper

from mslg.images import IMAGENET
from mslg.runtime.inference.bundle import BUNDLED, Bundle
from mslg.runtime.inference.onnx_builder import GraphBuilder, make_float_output


def write_trained_graph(path, normalisation):
    """Write the bundled embedder as a float NCHW graph that needs `normalisation`, and return `path`.

    ImageNet's statistics replace its instance normalisation, which would accept any pixel scale.
    """
    model, builder = onnx.load_from_string(Bundle(BUNDLED["embedder"]).read_graph("fp32")), GraphBuilder("test.")
    nodes = list(model.graph.node)
    norm = next(node for node in nodes if node.op_type == "InstanceNormalization")
    transpose = next(node for node in nodes if norm.input[0] in node.output)
    cast = next(node for node in nodes if "images" in node.input and node.op_type == "Cast")
    mean, deviation, imagenet_mean, imagenet_deviation = np.float32([*normalisation[:2], *IMAGENET]).reshape(4, 3, 1, 1)
    rgb = builder.add_node("Gather", "images", [2, 1, 0], axis=1) if normalisation.bgr else "images"
    scaled = builder.add_node("Mul", rgb, deviation / imagenet_deviation)
    builder.add_node("Add", scaled, (mean - imagenet_mean) / imagenet_deviation, output=norm.output[0])
    graph = helper.make_graph(
        builder.nodes + [node for node in nodes if not any(node is removed for removed in (cast, transpose, norm))],
        "trained",
        [make_float_output("images", "batch", 3, 128, 64)],
        model.graph.output,
        [*model.graph.initializer, *builder.constants],
    )
    onnx.save(helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), path)
    return path


def write_random_graph(path, batch_size=1, head="reshape", inner_name="features", opset=11):
    """Write two random convolutions for (batch_size, 3, 32, 16) inputs, and return `path`.

    `head` is how the batch size is stored: in a "reshape", as OSNet's exports have it, or in a "concat" of constants,
    as a vision transformer's class token has it. `inner_name` names an intermediate tensor.
    """
    rng, builder = np.random.default_rng(0), GraphBuilder()
    traced_batch_size = batch_size if isinstance(batch_size, int) else 1
    features = builder.add_node("Conv", "input", rng.normal(size=(8, 3, 3, 3)).astype(np.float32))
    features = builder.add_node("Relu", features, output=inner_name)
    features = builder.add_node("Conv", features, rng.normal(size=(6, 8, 3, 3)).astype(np.float32))
    pooled = builder.add_node("GlobalAveragePool", features)
    if head == "concat":
        pooled = builder.add_node("Concat", pooled, np.ones((traced_batch_size, 1, 1, 1), np.float32), axis=1)
    builder.add_node("Reshape", pooled, [traced_batch_size, -1], output="output")
    model = builder.build_model(
        [make_float_output("input", batch_size, 3, 32, 16)], [make_float_output("output", batch_size, "size")]
    )
    model.opset_import[0].version = opset
    onnx.save(model, path)
    return path
