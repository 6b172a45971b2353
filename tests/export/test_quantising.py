import numpy as np
import onnx

from mslg.export.equalise import equalise_channels
from mslg.export.rounding import capture_tensors, round_compensated
from mslg.runtime.inference.onnx_builder import GraphBuilder, make_float_output, make_image_input

RNG = np.random.default_rng(0)


def sample_weights(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def test_equalisation_scales_down_outlier_channel_and_preserves_output():
    graph, channel_scales = GraphBuilder(), np.float32([100, *[1] * 9]).reshape(-1, 1, 1, 1)
    pixels = graph.add_node("Transpose", graph.add_node("Cast", "images", to=onnx.TensorProto.FLOAT), perm=[0, 3, 1, 2])
    skip = graph.add_node("Relu", graph.add_node("Conv", pixels, sample_weights(10, 3, 1, 1), sample_weights(10)))
    residual_sum = graph.add_node(
        "Add",
        skip,
        graph.add_node("Conv", skip, channel_scales * sample_weights(10, 1, 1, 1), sample_weights(10), group=10),
    )
    graph.add_node("Flatten", graph.add_node("Conv", residual_sum, sample_weights(2, 10, 1, 1)), output="out")
    model = graph.build_model([make_image_input(1, 4, 4)], [make_float_output("out", 1, 32)])
    images = RNG.integers(256, size=(1, 4, 4, 3), dtype=np.uint8)
    before, after = (
        next(capture_tensors(variant, [residual_sum, "out"], images))
        for variant in (model, equalise_channels(model, images))
    )
    np.testing.assert_allclose(after["out"], before["out"], rtol=1e-3)
    assert np.abs(after[residual_sum]).max() < np.abs(before[residual_sum]).max() / 5


def test_compensated_rounding_reduces_error_on_correlated_inputs():
    inputs, scaled_weights = (
        sample_weights(500, 4) @ sample_weights(4, 32) + 0.1 * sample_weights(500, 32),
        20 * sample_weights(8, 32),
    )
    compensated = round_compensated(scaled_weights, 127, inputs.T @ inputs)
    errors = [
        np.linalg.norm(inputs @ (rounded - scaled_weights).T) for rounded in (compensated, scaled_weights.round())
    ]
    assert errors[0] < errors[1] / 2
