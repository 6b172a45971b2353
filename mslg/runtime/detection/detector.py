"""The person detector, which maps RGB frames to scored boxes."""

import logging
from collections.abc import Sequence
from copy import copy
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Protocol

import numpy as np

from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.runtime.detection.detector_validation import filter_plausible, load_validation_image
from mslg.runtime.detection.formats import MSLG, InputLayout, Size
from mslg.runtime.inference.backends.interface import Network
from mslg.runtime.inference.backends.registry import BackendValidator, OpenedBackend
from mslg.runtime.inference.batch_scheduler import NO_WAIT, BatchQueue, BatchScheduler, BatchWait, validate_batch_size
from mslg.runtime.inference.bundle import MANIFEST, TRAINING_STATE, Bundle
from mslg.runtime.inference.networks import open_network, validate_bundle

log = logging.getLogger(__name__)
DEFAULT_BATCH_SIZE, _MAX_BATCH_SIZE = 16, 256
# On a GPU, smaller inputs are padded to the first of these that holds them, so that cameras of different shapes share
# batches and engines. They fit the default input of 16:9, 4:3 and square frames, in either orientation.
_GPU_INPUT_SIZES = ((384, 672), (672, 384), (512, 512), (448, 608), (608, 448))


class DetectorLike(Protocol):
    """What indexing needs of a `Detector`, which may be in another process."""

    def compute_input_layout(self, frame_size: Size) -> InputLayout: ...

    def detect_scaled(
        self, frames: Sequence[np.ndarray], layout: InputLayout, wait: BatchWait = NO_WAIT
    ) -> list[Detections]: ...


class Detector:
    """Detects people in frames. An instance is thread-safe.

    Args:
        source: A bundle or checkpoint of an mslg detector, an ONNX or OpenVINO file, or a hub id, optionally followed
            by `:FORMAT`. The default is the bundled detector.
        backend: A backend name, as for `Embedder`.
        longest_side: The network's input size in pixels along a frame's longer side.
        validate: Whether to reject a detector that detects no person in the validation image.
        batch_size: The maximum number of frames in one call to the network. A graph with a fixed batch size ignores it.
        scheduler: Loads and owns the network. By default the detector has a scheduler of its own.
    """

    def __init__(
        self,
        source: str | None = None,
        backend: str | None = None,
        longest_side: int | None = None,
        validate: bool = True,
        batch_size: int | None = None,
        scheduler: BatchScheduler | None = None,
    ) -> None:
        validate_batch_size(batch_size, _MAX_BATCH_SIZE)
        self._scheduler = scheduler or BatchScheduler()
        self._backend_name = _derive_detector_backend(backend)
        # The bundled detector is already checked against its reference outputs for an image of people.
        self._needs_validation = validate and source not in (None, "bundled", "bundled-detector")
        self._longest_side = longest_side
        self._queues_by_size: dict[Size, BatchQueue] = {}
        self._lock = Lock()
        self._network: Network
        self._fixed_size: Size | None = None
        if source is None or _is_mslg_model(source):
            self._network, self.format = open_network(source, "detector"), MSLG
        else:
            from mslg.runtime.detection.third_party.loading import load_third_party_detector

            self._network = third_party = load_third_party_detector(source, longest_side)
            self.format, self._fixed_size = (
                third_party.format,
                (third_party.largest_input[1], third_party.largest_input[2]),
            )
        graph_batch_size = self._network.largest_input[0]
        self._batch_size = 1 if graph_batch_size == 1 else batch_size or min(graph_batch_size, DEFAULT_BATCH_SIZE)
        self.name = source or "the bundled model"

    def compute_input_layout(self, frame_size: Size) -> InputLayout:
        """Return how frames of `frame_size` (height, width) are scaled and padded for this detector."""
        return self.format.compute_input_layout(frame_size, self._fixed_size, self._longest_side)

    def detect(self, frames: Sequence[np.ndarray], min_score: float | None = None) -> list[Detections]:
        """Return each frame's detections, by descending score.

        Args:
            frames: RGB uint8 arrays that all have the same (height, width, 3) shape.
            min_score: The score threshold. The default is the format's high-confidence threshold, `sure_score`.
        """
        if not frames:
            return []
        layout = self.compute_input_layout(frames[0].shape[:2])
        return self._run_network(frames, layout, self.format.sure_score if min_score is None else min_score, NO_WAIT)

    def detect_scaled(
        self, frames: Sequence[np.ndarray], layout: InputLayout, wait: BatchWait = NO_WAIT
    ) -> list[Detections]:
        """Return each frame's detections, including those of low confidence, in the pixels of `layout.frame_size`.

        Args:
            frames: RGB uint8 arrays at any scale. Those of `layout.scaled_size` need no resizing.
            layout: The frames' scaling and padding.
            wait: How long the frames may wait to share a batch with other cameras'.
        """
        return self._run_network(frames, layout, self.format.weak_score, wait) if frames else []

    def merges_requests(self) -> bool:
        """Return whether concurrent calls can share a batch. This loads the network."""
        return self._get_first_queue().max_batch_size > 1

    def _run_network(
        self, frames: Sequence[np.ndarray], layout: InputLayout, min_score: float, wait: BatchWait
    ) -> list[Detections]:
        if self._get_first_queue().opened.uses_gpu and not self._fixed_size and not self._longest_side:
            layout = layout._replace(input_size=_select_gpu_input_size(layout.input_size))
        images = np.stack([layout.apply(frame) for frame in frames])
        outputs = self._get_queue(layout.input_size).submit(images, wait).result()
        return [
            self.format.decode_detections(list(frame_outputs), layout, min_score)
            for frame_outputs in zip(*outputs, strict=True)
        ]

    def _get_first_queue(self) -> BatchQueue:
        """Select and validate the backend on first use. Other input sizes reuse its name."""
        with self._lock:
            if not self._queues_by_size:
                size = self._fixed_size or _GPU_INPUT_SIZES[0]
                if isinstance(self._network, Bundle):  # its reference outputs are for this size
                    size = self._network.manifest.input_size
                self._backend_name = self._load_network(size, partial(self._validate_backend, size)).opened.name
                log.info(f"Detector: {self.name} on {self._backend_name}")
            return next(iter(self._queues_by_size.values()))

    def _get_queue(self, size: Size) -> BatchQueue:
        """Return the queue of a backend that accepts inputs of `size`, opening it on first use."""
        if (first_queue := self._get_first_queue()).opened.has_dynamic_shape:
            return first_queue
        with self._lock:
            return self._queues_by_size.get(size) or self._load_network(size, lambda opened: None)

    def _load_network(self, size: Size, validate_backend: BackendValidator) -> BatchQueue:
        resized_network = copy(self._network)
        resized_network.largest_input = (self._batch_size, *size, 3)
        self._queues_by_size[size] = self._scheduler.load_network(resized_network, self._backend_name, validate_backend)
        return self._queues_by_size[size]

    def _validate_backend(self, size: Size, opened: OpenedBackend) -> None:
        validate_bundle(self._network, opened)
        if not self._needs_validation:
            return
        image = load_validation_image()
        layout = self.format.compute_input_layout(image.shape[:2], size)
        outputs = [output[0] for output in opened.backend.run(layout.apply(image)[None])]
        if not len(filter_plausible(self.format.decode_detections(outputs, layout, self.format.weak_score))):
            remedy = "It may need more training" if self.format is MSLG else "Choose another backend"
            raise MslgError(f"{self.name} detects no person in the validation image, on {opened.name}. {remedy}.")

    def close(self) -> None:
        """Close the scheduler, with every network that it has loaded."""
        self._scheduler.close()
        self._queues_by_size.clear()


def _select_gpu_input_size(size: Size) -> Size:
    return next((padded for padded in _GPU_INPUT_SIZES if size[0] <= padded[0] and size[1] <= padded[1]), size)


def _derive_detector_backend(backend: str | None) -> str | None:
    """Return the detector's backend name, or None for automatic selection, given the embedder's."""
    family, _, precision = (backend or "").partition("-")
    if family in ("", "torch"):  # a request for PyTorch applies only to the embedder
        return None
    # FP32 is the only precision that means the same for both networks.
    return backend if precision == "fp32" else family


def _is_mslg_model(source: str) -> bool:
    if source in ("bundled", "bundled-detector") or source.endswith(".safetensors"):
        return True
    return any(Path(source, name).is_file() for name in (MANIFEST, TRAINING_STATE))
