"""Gives Ultralytics' trackers the embeddings of the model.onnx in this directory.

`mslg export --for ultralytics` copies this file to its output. It needs ONNX Runtime, and does not import mslg.
"""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import onnxruntime


def attach_reid(yolo: Any, graph_path: Path | str | None = None) -> Any:
    """Make `yolo.track` use the exported embedder as its appearance model, and return `yolo`.

    Use it with tracker="tracktrack.yaml". The default tracker is designed for YOLO's own feature maps, and may do worse
    with these embeddings than without.

    Args:
        yolo: An `ultralytics.YOLO` model.
        graph_path: The exported graph. The default is model.onnx in this file's directory.
    """
    providers = [
        provider
        for provider in ("CUDAExecutionProvider", "CPUExecutionProvider")
        if provider in onnxruntime.get_available_providers()
    ]
    session = onnxruntime.InferenceSession(graph_path or Path(__file__).with_name("model.onnx"), providers=providers)

    def add_embeddings(predictor: Any) -> None:
        if predictor.args.mode != "track":
            return
        for tracker in predictor.trackers:
            tracker.with_reid = tracker.args.with_reid = True
            if hasattr(tracker, "encoder"):  # older versions pass `result.feats` through this function
                tracker.encoder = lambda embeddings, boxes: list(embeddings)
        for result in predictor.results:
            result.feats = embed_boxes(session, result.orig_img, result.boxes.cpu().numpy().xyxy)

    # The tracker runs in a callback of the same event, so this one must come first.
    yolo.callbacks["on_predict_postprocess_end"].insert(0, add_embeddings)
    return yolo


def embed_boxes(session: onnxruntime.InferenceSession, image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return unit embeddings (n, size) of `boxes` (n, 4: left, top, right, bottom) in a uint8 BGR `image`."""
    if not len(boxes):
        return np.empty((0, session.get_outputs()[0].shape[1]), np.float32)
    [graph_input] = session.get_inputs()
    height, width = graph_input.shape[2:]
    crops = []
    for left, top, right, bottom in np.maximum(boxes, 0).round().astype(int):
        left, top = min(left, image.shape[1] - 1), min(top, image.shape[0] - 1)
        crops.append(cv2.resize(image[top : max(bottom, top + 1), left : max(right, left + 1)], (width, height)))
    rgb_nchw = np.stack(crops)[..., ::-1].transpose(0, 3, 1, 2)
    return session.run(None, {graph_input.name: rgb_nchw.astype(np.float32, order="C") / 255})[0]
