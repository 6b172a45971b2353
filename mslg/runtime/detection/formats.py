"""Supported detector formats: the preprocessing that each requires, and the decoding of its outputs to boxes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.geometry import MAX_DETECTIONS_PER_FRAME, convert_centres_to_corners
from mslg.images import IMAGENET, RAW_PIXELS, resize_image
from mslg.runtime.detection.cells import STRIDES, decode_boxes, make_cell_grid

Size = tuple[int, int]  # height, width
OutputShapes = dict[str, tuple[int, ...]]  # by output name, without the batch axis

DEFAULT_INPUT_PIXELS = 384 * 640  # maximum area of a scaled frame, for a network with a dynamic input size
MIN_SCORE = 0.03  # the lowest score that counts toward AP
_PADDING_COLOUR = (114, 114, 114)


class InputLayout(NamedTuple):
    """The scaling and padding that map a frame to a network's input. Sizes are (height, width) in pixels."""

    frame_size: Size
    scaled_size: Size  # the scaled frame is at the top left of the input
    input_size: Size

    def resize(self, rgb: np.ndarray) -> np.ndarray:
        """Resize `rgb`, the frame at any scale, to `scaled_size`."""
        return rgb if rgb.shape[:2] == self.scaled_size else resize_image(rgb, self.scaled_size)

    def apply(self, rgb: np.ndarray) -> np.ndarray:
        """Resize `rgb`, the frame at any scale, to `scaled_size` and pad it to `input_size`."""
        scaled = self.resize(rgb)
        if self.scaled_size == self.input_size:
            return scaled
        bottom_padding, right_padding = (
            self.input_size[0] - self.scaled_size[0],
            self.input_size[1] - self.scaled_size[1],
        )
        return cv2.copyMakeBorder(
            scaled, 0, bottom_padding, 0, right_padding, cv2.BORDER_CONSTANT, value=_PADDING_COLOUR
        )


@dataclass(frozen=True)
class Format:
    """The preprocessing, output decoding and score thresholds of one detector family.

    Attributes:
        name: The name that selects the format in a `:FORMAT` suffix.
        decode: Maps one image's outputs, the input size and a class index to that class's (n, 5) corners and scores, in
            input pixels.
        recognise: Maps a graph's output shapes and input size to the names of the outputs to decode, or to an empty
            list if the graph does not have this format.
        letterbox: Whether frames are padded to preserve their aspect ratio, instead of stretched.
        statistics: Per-channel mean and standard deviation, for pixel values from 0 to 1.
        bgr: Whether the network takes BGR channel order.
        min_aspect_ratio: Width over height below which a stretched frame is padded, so that people are not widened too
            much. 0 disables this padding.
        person: The index of the person class.
        sure_score: The high-confidence threshold, from which a box may start a track.
        weak_score: The low-confidence threshold, from which a box may continue a track.
    """

    name: str
    decode: Callable[[list[np.ndarray], Size, int], np.ndarray]
    recognise: Callable[[OutputShapes, Size], list[str]] = lambda shapes, size: []
    letterbox: bool = False
    statistics: tuple[tuple[float, ...], tuple[float, ...]] = ((0, 0, 0), (1, 1, 1))
    bgr: bool = False
    min_aspect_ratio: float = 0
    person: int = 0
    sure_score: float = 0.4
    weak_score: float = 0.2

    def compute_input_layout(
        self, frame: Size, size: Size | None = None, longest_side: int | None = None
    ) -> InputLayout:
        """Return the layout of a frame in the network's input.

        Args:
            frame: The frame's height and width in pixels.
            size: A fixed input height and width. By default the input has the frame's aspect ratio and at most about
                `DEFAULT_INPUT_PIXELS`, since area determines the cost, rounded to the largest stride.
            longest_side: The input's longer side in pixels, which replaces the area limit. It is ignored with `size`.
        """
        height, width = frame
        if size is None:
            area_scale = min((DEFAULT_INPUT_PIXELS / (height * width)) ** 0.5, 1)
            scale = (longest_side / max(frame) if longest_side else area_scale) / STRIDES[-1]
            size = max(round(height * scale), 1) * STRIDES[-1], max(round(width * scale), 1) * STRIDES[-1]
        if not self.letterbox:
            width_fraction = min(width / height / self.min_aspect_ratio, 1) if self.min_aspect_ratio else 1
            return InputLayout(frame, (size[0], max(round(size[1] * width_fraction), 1)), size)
        scale = min(size[0] / height, size[1] / width)
        return InputLayout(frame, (max(round(height * scale), 1), max(round(width * scale), 1)), size)

    def decode_detections(
        self, outputs: list[np.ndarray], layout: InputLayout, min_score: float = MIN_SCORE
    ) -> Detections:
        """Return one image's detections in frame pixels after NMS, by descending score.

        Args:
            outputs: The network's outputs, without the batch axis.
            layout: The layout that produced the network's input.
            min_score: The score below which detections are dropped.
        """
        float_outputs = [np.asarray(output, np.float32) for output in outputs]
        rows = self.decode(float_outputs, layout.input_size, self.person).astype(np.float32)
        detections = Detections.from_rows(rows, self.sure_score)
        detections = detections[detections.confidence >= min_score]
        scales = np.tile(np.divide(layout.frame_size, layout.scaled_size)[::-1], 2)
        detections = replace(detections, xyxy=(detections.xyxy * scales).astype(np.float32))
        return detections.apply_nms()[:MAX_DETECTIONS_PER_FRAME]


def _decode_edge_distances(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode one row per cell: four distances to the box's edges, and a score."""
    candidate_indices = np.flatnonzero(outputs[0][:, 4] >= MIN_SCORE)
    rows = outputs[0][candidate_indices]
    return np.column_stack([decode_boxes(make_cell_grid(size)[candidate_indices], rows), rows[:, 4]])


def _decode_softmax_logits(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode softmax class logits, and relative centres and sizes."""
    logits, boxes = outputs
    exponentials = np.exp(logits - logits.max(1, keepdims=True))
    return np.column_stack(
        [convert_centres_to_corners(boxes) * (2 * size[::-1]), exponentials[:, person_class] / exponentials.sum(1)]
    )


def _decode_sigmoid_logits(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode independent (sigmoid) class logits, and relative centres and sizes."""
    logits, boxes = outputs
    return np.column_stack(
        [convert_centres_to_corners(boxes) * (2 * size[::-1]), 0.5 + 0.5 * np.tanh(logits[:, person_class] / 2)]
    )


def _decode_labelled_boxes(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode labels, boxes and scores, as output by RT-DETR's and D-FINE's official export scripts."""
    labels, boxes, scores = outputs
    return np.column_stack([boxes, scores])[labels == person_class]


def _decode_yolox(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode one row per cell: box, objectness and class scores. In most exports, boxes are relative to cells."""
    rows = outputs[0]
    boxes = rows[:, :4]
    if boxes[:, :2].max() < min(size) / 4:
        grid = make_cell_grid(size)
        boxes = np.column_stack([boxes[:, :2] + grid[:, :2], np.exp(boxes[:, 2:])]) * grid[:, 2:]
    return np.column_stack([convert_centres_to_corners(boxes), rows[:, 4] * rows[:, 5 + person_class]])


def _decode_yolov8(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode one column per cell: box and class scores."""
    return np.column_stack([convert_centres_to_corners(outputs[0][:4].T), outputs[0][4 + person_class]])


def _decode_end_to_end(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode rows of corners, score and class, from which the network has already removed duplicates."""
    return outputs[0][outputs[0][:, 5] == person_class, :5]


def _decode_yolov5(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode one row per anchor of each cell: box, objectness and class scores."""
    rows = outputs[0]
    return np.column_stack([convert_centres_to_corners(rows[:, :4]), rows[:, 4] * rows[:, 5 + person_class]])


def _decode_relative_labels(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode rows of relative centre and size, score and class."""
    rows = outputs[0][outputs[0][:, 5] == person_class]
    return np.column_stack([convert_centres_to_corners(rows) * (2 * size[::-1]), rows[:, 4]])


def _decode_relative_scores(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode rows of relative centre and size, and one score per class."""
    return np.column_stack([convert_centres_to_corners(outputs[0]) * (2 * size[::-1]), outputs[0][:, 4 + person_class]])


def _decode_ssd(outputs: list[np.ndarray], size: Size, person_class: int) -> np.ndarray:
    """Decode rows of image index, class, score and relative corners. An image index of -1 terminates them."""
    rows = outputs[0][0]
    rows = rows[(np.minimum.accumulate(rows[:, 0]) >= 0) & (rows[:, 1] == person_class)]
    return np.column_stack([rows[:, 3:] * (2 * size[::-1]), rows[:, 2]])


def _recognise_ssd_output(shapes: OutputShapes, size: Size) -> list[str]:
    return [name for name, shape in shapes.items() if len(shape) == 3 and (shape[0], shape[2]) == (1, 7)][:1]


def _make_name_recogniser(*names: str) -> Callable[[OutputShapes, Size], list[str]]:
    return lambda shapes, size: list(names) if shapes.keys() >= set(names) else []


def _make_logits_recogniser(class_count: int | None) -> Callable[[OutputShapes, Size], list[str]]:
    """Return a recogniser of (n, class_count) logits and (n, 4) boxes. None accepts any class count."""

    def recognise(shapes: OutputShapes, size: Size) -> list[str]:
        for boxes_name in (name for name, shape in shapes.items() if shape[1:] == (4,)):
            for name, shape in shapes.items():
                if name != boxes_name and shape[:-1] == shapes[boxes_name][:1] and class_count in (None, shape[-1]):
                    return [name, boxes_name]
        return []

    return recognise


def _make_matrix_recogniser(
    matches_shape: Callable[[int, int, int], bool],
) -> Callable[[OutputShapes, Size], list[str]]:
    """Return a recogniser of a 2-D first output for which `matches_shape(rows, columns, cell_count)` is true."""

    def recognise(shapes: OutputShapes, size: Size) -> list[str]:
        name, shape = next(iter(shapes.items()))
        return [name] if len(shape) == 2 and matches_shape(shape[0], shape[1], len(make_cell_grid(size))) else []

    return recognise


MSLG = Format("mslg", _decode_edge_distances, weak_score=0.25)
_RT_DETR = Format("rt-detr", _decode_sigmoid_logits, _make_logits_recogniser(None))
_YOLOX = Format(
    "yolox",
    _decode_yolox,
    _make_matrix_recogniser(lambda rows, columns, cell_count: rows == cell_count and columns > 5),
    True,
    RAW_PIXELS,
    True,
)
# Order is priority: among formats that match a graph's outputs and score about equally, the first is used.
FORMATS = (
    MSLG,
    Format("rt-detr-labels", _decode_labelled_boxes, _make_name_recogniser("labels", "boxes", "scores")),
    # DETR's scores are much higher than other detectors'.
    Format(
        "detr",
        _decode_softmax_logits,
        _make_logits_recogniser(92),
        statistics=IMAGENET,
        person=1,
        sure_score=0.85,
        weak_score=0.7,
    ),
    replace(_RT_DETR, name="deformable-detr", recognise=_make_logits_recogniser(91), statistics=IMAGENET, person=1),
    _RT_DETR,
    _YOLOX,
    replace(_YOLOX, name="yolox-imagenet", statistics=IMAGENET, bgr=False),
    Format(
        "yolov5",
        _decode_yolov5,
        _make_matrix_recogniser(lambda rows, columns, cell_count: rows >= 3 * cell_count and columns > 5),
        letterbox=True,
    ),
    Format(
        "yolov8",
        _decode_yolov8,
        _make_matrix_recogniser(lambda rows, columns, cell_count: columns >= cell_count and rows > 4),
        letterbox=True,
    ),
    Format(
        "yolo-end-to-end",
        _decode_end_to_end,
        _make_matrix_recogniser(lambda rows, columns, cell_count: columns == 6),
        letterbox=True,
    ),
    Format(
        "ultralytics-rt-detr",
        _decode_relative_labels,
        _make_matrix_recogniser(lambda rows, columns, cell_count: columns == 6),
    ),
    Format(
        "ultralytics-rt-detr-scores",
        _decode_relative_scores,
        _make_matrix_recogniser(lambda rows, columns, cell_count: rows <= 1000 and columns > 4),
    ),
    Format(
        "ssd",
        _decode_ssd,
        _recognise_ssd_output,
        statistics=RAW_PIXELS,
        bgr=True,
        min_aspect_ratio=1.3,
        person=1,
        sure_score=0.7,
        weak_score=0.3,
    ),
)


def split_format(source: str) -> tuple[str, Format | None]:
    """Split `NAME:FORMAT` into the name and the format, which is None without a suffix or for an existing path."""
    name, _, format_name = source.rpartition(":")
    if not name or not re.fullmatch(r"[A-Za-z][\w-]*", format_name) or Path(source).exists():
        return source, None
    formats_by_name = {format.name: format for format in FORMATS if format is not MSLG}
    if format_name.lower() not in formats_by_name:
        raise MslgError(f"Unknown detector format {format_name!r}. Choose from: {', '.join(formats_by_name)}.")
    return name, formats_by_name[format_name.lower()]
