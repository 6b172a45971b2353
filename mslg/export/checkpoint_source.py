"""An mslg checkpoint as an export source, with the interface of `inference.third_party.OnnxEmbedder`."""

from pathlib import Path

import numpy as np
import onnx

from mslg.errors import guard_import, import_optional
from mslg.runtime.detection.formats import MSLG
from mslg.runtime.inference.bundle import CHECKPOINT, locate_checkpoint, normalize_outputs
from mslg.runtime.inference.checkpoint_header import read_header


class CheckpointSource:
    """An embedder or a detector in PyTorch, from which graphs are traced."""

    has_dynamic_batch = True

    def __init__(self, model: Path | str, directory: Path, compact: bool) -> None:
        """Copy the checkpoint into `directory`. With `compact`, its weight matrices and kernels are stored as FP16."""
        import_optional("onnxscript", "export")
        with guard_import("export"):
            from mslg.export import trace
            from mslg.models.checkpoint import load_network, read_tensors, write_tensors

        self._trace = trace
        original, self._compact = locate_checkpoint(model), compact
        config, (tensors, header) = load_network(original).config, read_tensors(original)
        if compact:
            tensors = {name: tensor.half() if tensor.ndim > 1 else tensor for name, tensor in tensors.items()}
        write_tensors(
            directory / CHECKPOINT,
            tensors,
            config,
            **{key: header[key] for key in ("training", "step") if key in header},
        )
        self._network = load_network(directory / CHECKPOINT)
        self.kind, self.weights_hash = config.kind, read_header(directory / CHECKPOINT)["weights_hash"]
        # A detector accepts any input size. Its parity checks and engines use the size for 16:9 frames.
        self.input_size: tuple[int, int] = getattr(
            config, "input_size", MSLG.compute_input_layout((1080, 1920)).input_size
        )

    def run(self, crops: np.ndarray) -> np.ndarray:
        from mslg.models.deploy import run_eagerly

        return normalize_outputs(run_eagerly(self._network, crops))

    def build_graph(self, half: bool) -> onnx.ModelProto:
        return self._trace.trace_network(self._network, half)

    def prepare_for_storage(self, graph: onnx.ModelProto) -> onnx.ModelProto:
        """Return `graph`, without the weights that the checkpoint stores if the bundle is compact."""
        return self._trace.strip_weights(graph, self._network) if self._compact else graph
