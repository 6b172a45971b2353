"""ONNX conversion of DETR, RT-DETR and D-FINE models that are published without a graph."""

import hashlib
import logging
from pathlib import Path

import torch
from transformers import AutoModelForObjectDetection

from mslg.errors import MslgError
from mslg.export.trace import export_to_onnx
from mslg.filesystem import get_cache_directory, write_to_cache

log = logging.getLogger(__name__)


class _LogitsAndBoxes(torch.nn.Module):
    def __init__(self, detector: torch.nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        outputs = self.detector(pixel_values=pixels)
        return outputs.logits, outputs.pred_boxes


def convert_hub_detector(source: str, side: int) -> Path:
    """Return the path of the cached ONNX graph of `source`, converting the model on first use.

    `source` is a Hugging Face model id or a saved model's directory. The input is `side` x `side` pixels.
    """
    versions = [(file.name, file.stat().st_mtime_ns) for file in sorted(Path(source).glob("*.safetensors"))]
    key = hashlib.sha256(repr((source, side, versions)).encode()).hexdigest()[:16]
    cache_file = get_cache_directory() / f"detector-{key}.onnx"
    if not cache_file.is_file():
        log.info(f"Converting {source} to ONNX, once.")
        try:
            detector, loading_info = AutoModelForObjectDetection.from_pretrained(
                source, use_safetensors=True, output_loading_info=True
            )
        except OSError as error:
            raise MslgError(f"Cannot load the weights of {source}: {error}") from error
        if loading_info["missing_keys"]:
            raise MslgError(
                f"{source} lacks weights such as {min(loading_info['missing_keys'])}. Upgrade transformers."
            )
        example = torch.zeros(1, 3, side, side)
        graph = export_to_onnx(_LogitsAndBoxes(detector).eval(), example, output_names=["logits", "pred_boxes"])
        write_to_cache(cache_file, graph.SerializeToString())
    return cache_file
