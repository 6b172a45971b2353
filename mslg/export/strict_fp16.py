"""CPU execution of an FP16 graph that detects overflow.

ONNX Runtime's CPU provider keeps FP16 values in FP32 between nodes. Running one node at a time forces every value to be
stored as FP16, as on a GPU, whose tensor cores also accumulate in FP32.
"""

from collections import Counter

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mslg.runtime.inference.backends.onnx_runtime import create_session


def run_strictly(model: onnx.ModelProto, crops: np.ndarray) -> np.ndarray:
    """Return the graph's first output for `crops`. Raises OverflowError if a node outputs an FP16 infinity."""
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    values[model.graph.input[0].name] = crops
    consumer_counts = Counter(name for node in model.graph.node for name in set(node.input))
    for node in model.graph.node:
        feed = {name: values[name] for name in node.input if name}
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
            for name, value in feed.items()
        ]
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        graph = helper.make_graph([node], "node", inputs, outputs)
        node_model = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
        results = create_session(node_model.SerializeToString()).run(None, feed)
        if any(result.dtype == np.float16 and _has_infinity(result) for result in results):
            # A later sigmoid or ReLU could turn the infinity into a plausible number.
            raise OverflowError(f"{node.op_type} node {node.name!r} overflows FP16")
        values |= {output.name: result for output, result in zip(outputs, results, strict=True)}
        consumer_counts.subtract(feed.keys())
        for name in feed:
            if not consumer_counts[name]:
                del values[name]
    return values[model.graph.output[0].name]


def _has_infinity(values: np.ndarray) -> bool:
    """Return whether FP16 `values` contain an infinity. Testing the bits is several times faster than np.isinf."""
    return bool(((values.view(np.uint16) & 0x7FFF) == 0x7C00).any())
