"""Intel's Open Model Zoo re-identification models, as baselines and as a teacher. Requires: pip install openvino"""

import sys

import numpy as np

from mslg.images import resize_image
from mslg.rerank import l2_normalize

sys.modules.setdefault("openvino_telemetry", None)  # OpenVINO then falls back to a stub that sends nothing
import openvino  # noqa: E402


class OmzEmbedder:
    """Runs an OMZ model in throughput mode, with one crop per core. `settings` are OpenVINO properties."""

    def __init__(self, model_xml, **settings):
        model = openvino.Core().read_model(model_xml)
        processor = openvino.preprocess.PrePostProcessor(model)
        input_tensor = processor.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        input_tensor.set_color_format(openvino.preprocess.ColorFormat.RGB)
        processor.input().preprocess().convert_element_type().convert_color(openvino.preprocess.ColorFormat.BGR)
        processor.input().model().set_layout(openvino.Layout("NCHW"))
        compiled = openvino.Core().compile_model(
            processor.build(), "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"} | settings
        )
        self.precision = compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        self.queue = openvino.AsyncInferQueue(compiled)
        self.queue.set_callback(
            lambda request, embedding: np.copyto(embedding, request.get_output_tensor().data.ravel())
        )

    def embed(self, crops):
        """Return L2-normalized (n, 256) float32 embeddings of the RGB `crops`."""
        embeddings = np.empty((len(crops), 256), np.float32)
        for crop, embedding in zip(crops, embeddings, strict=True):
            self.queue.start_async({0: resize_image(crop, (256, 128))[None]}, embedding)
        self.queue.wait_all()
        return l2_normalize(embeddings)
