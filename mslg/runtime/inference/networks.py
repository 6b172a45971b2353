"""Opening of a user-specified model, which is either a bundle or a bare checkpoint."""

import json
from pathlib import Path

from mslg.errors import MslgError
from mslg.runtime.inference.backends.registry import OpenedBackend
from mslg.runtime.inference.bundle import Bundle, EngineTarget, locate_model
from mslg.runtime.inference.checkpoint_header import read_header


class BareCheckpoint:
    """A `Network` that has a checkpoint but no graphs, so only the PyTorch backend can run it."""

    def __init__(self, path: Path) -> None:
        header = read_header(path)
        self._path, self.name, self.weights_hash = path, str(path), header["weights_hash"]
        self.precisions: list[str] = []
        self.largest_input: tuple[int, ...] = (64, *json.loads(header["model"]).get("input_size", (0, 0)), 3)

    def read_graph(self, precision: str) -> bytes:
        raise MslgError(f"{self._path} has no ONNX graph. Make one with `mslg export`.")

    def list_engines(self) -> dict[EngineTarget, Path]:
        return {}

    def find_checkpoint(self) -> Path:
        return self._path


def open_network(model: Path | str | None, kind: str = "embedder") -> Bundle | BareCheckpoint:
    """Open `model` as resolved by `locate_model`. It must be of `kind`: "embedder" or "detector"."""
    path = locate_model(model, kind)
    return Bundle(path) if path.is_dir() else BareCheckpoint(path)


def validate_bundle(network: object, opened: OpenedBackend) -> None:
    """Check a backend against a bundle's reference outputs. Other networks have none, and are skipped."""
    if isinstance(network, Bundle):
        network.validate_outputs(opened.backend.run, opened.name, opened.precision)
