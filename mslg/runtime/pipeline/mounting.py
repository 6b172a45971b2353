"""Warnings for a camera that is not upright, or whose frames are a mosaic, with the site key that corrects it."""

import json
import logging
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from threading import Event, Thread

import cv2
import numpy as np

from mslg.config import Site
from mslg.detections import NO_DETECTIONS, Detections
from mslg.errors import MslgError
from mslg.geometry import compute_iou
from mslg.runtime.detection.detector import Detector
from mslg.runtime.pipeline.planning.plan import Step
from mslg.runtime.video.reader import open_recording
from mslg.runtime.video.seams import find_seams
from mslg.runtime.video.streams import Stream
from mslg.viewport import FULL_VIEWPORT, Viewport

log = logging.getLogger(__name__)
_ROTATIONS = (0, 180, 90, 270)
_MAX_FRAMES = 8  # that are read from a file, and whose evidence is kept for a stream
_MIN_SCORE_MARGIN = 1 / 3  # fraction of the way from the detector's high-confidence threshold to 1
_MIN_PEOPLE, _MIN_PEOPLE_RATIO = 2, 2.5  # the detections at the best rotation, and their ratio to those without any
_MIN_PEOPLE_WITHOUT_QUARTER_TURNS = 3
_SAME_OBJECT_IOU = 0.6  # a stationary object counts once, however many frames show it
_THUMBNAIL_SIZE, _CHANGED_LEVELS, _MIN_CHANGED_PIXELS = (160, 120), 25, 8
_FIRST_INTERVAL_S, _MAX_INTERVAL_S, _INTERVAL_GROWTH = 1.0, 30.0, 1.2  # between a live camera's frames


class MountingCheck:
    """Gathers evidence from one camera's frames, until `is_finished`. `warnings` then holds what it found.

    A site file that sets `rotate = 0` or `crop = [0, 0, 1, 1]` turns the corresponding check off.

    Args:
        camera: The camera's name.
        viewport: The viewport that has been applied to the frames.
        site: The site configuration.
        detector: Finds upright people far more often than rotated ones.
    """

    def __init__(self, camera: str, viewport: Viewport, site: Site, detector: Detector) -> None:
        self._camera, self._viewport, self._detector = camera, viewport, detector
        explicit_keys = site.cameras[camera].model_fields_set if camera in site.cameras else set()
        self._checks_seams = viewport.is_cropped or "crop" not in explicit_keys
        self._checks_rotation = bool(viewport.rotate) or "rotate" not in explicit_keys
        self._boxes = {rotation: deque[np.ndarray](maxlen=_MAX_FRAMES) for rotation in _ROTATIONS}  # by frame
        self._thumbnail: np.ndarray | None = None
        self.warnings: list[str] = []

    @property
    def is_finished(self) -> bool:
        return not (self._checks_seams or self._checks_rotation)

    def add_frame(self, rgb: np.ndarray) -> None:
        """Examine a frame, unless it looks like the previous one."""
        if self.is_finished or not self._has_changed(rgb):
            return
        if self._checks_seams and rgb[::8, ::8].std() > _CHANGED_LEVELS / 5:  # a blank frame shows no seam
            self._checks_seams = False
            if any(seams := find_seams(rgb)):
                self.warnings.append(self._describe_mosaic(*seams))
        if self._checks_rotation and (rotation := self._find_rotation(rgb)) is not None:
            self._checks_rotation = False
            if rotation:
                self.warnings.append(self._describe_rotation(rotation))

    def _has_changed(self, rgb: np.ndarray) -> bool:
        thumbnail = cv2.resize(rgb, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        if self._thumbnail is not None:
            is_changed = cv2.absdiff(thumbnail, self._thumbnail).max(-1) > _CHANGED_LEVELS
            if np.count_nonzero(is_changed) < _MIN_CHANGED_PIXELS:
                return False
        self._thumbnail = thumbnail
        return True

    def _find_rotation(self, rgb: np.ndarray) -> int | None:
        """Add the people in `rgb` at each rotation. Return the rotation that makes them upright, once that is clear."""
        counts = {}
        for rotation, earlier_boxes in self._boxes.items():
            boxes = self._detect_rotated(rgb, rotation).xyxy
            overlaps = compute_iou(boxes, np.concatenate([boxes[:0], *earlier_boxes]))
            earlier_boxes.append(boxes[overlaps.max(1, initial=0) < _SAME_OBJECT_IOU])
            counts[rotation] = sum(map(len, earlier_boxes))
            # The quarter turns cost the most, and most cameras are upright.
            if rotation == 180 and counts[0] >= max(_MIN_PEOPLE_WITHOUT_QUARTER_TURNS, _MIN_PEOPLE_RATIO * counts[180]):
                return 0
        best_rotation = max(counts, key=counts.__getitem__)
        rival_count = counts[0] if best_rotation else max(counts[rotation] for rotation in _ROTATIONS[1:])
        is_clear = counts[best_rotation] >= max(_MIN_PEOPLE, _MIN_PEOPLE_RATIO * rival_count)
        return best_rotation if is_clear else None

    def _detect_rotated(self, rgb: np.ndarray, rotation: int) -> Detections:
        """Return the confident detections in `rgb` after a clockwise `rotation`, in the rotated frame's pixels.

        A quarter turn is examined in square tiles, each padded to the shape of `rgb`: another input shape would make
        a GPU build another engine.
        """
        sure_score = self._detector.format.sure_score
        min_score = sure_score + _MIN_SCORE_MARGIN * (1 - sure_score)
        rotated = Viewport(rotation).transform_image(rgb)
        if rotated.shape == rgb.shape:
            return self._detector.detect([rotated], min_score)[0]
        side, parts = min(rgb.shape[:2]), [NO_DETECTIONS]
        last_corner = np.array(rotated.shape[1::-1]) - side
        for left, top in np.linspace(0, last_corner, math.ceil(max(rgb.shape[:2]) / side)).astype(int):
            padded = np.zeros_like(rgb)
            padded[:side, :side] = rotated[top : top + side, left : left + side]
            parts.append(self._detector.detect([padded], min_score)[0].translate(np.array([left, top])))
        return Detections.concatenate(parts).apply_nms()

    def _describe_rotation(self, rotation: int) -> str:
        total_rotation = (self._viewport.rotate + rotation) % 360
        position = "upside down" if rotation == 180 else "on its side"
        return (
            f"Camera {self._camera} appears to be {position}, so most people are missed. "
            f"Set `rotate = {total_rotation}` under [cameras.{self._get_key()}] in a site file."
        )

    def _describe_mosaic(self, xs: Sequence[float], ys: Sequence[float]) -> str:
        crops = [
            f"`crop = [{left:.3g}, {top:.3g}, {right:.3g}, {bottom:.3g}]`"
            for top, bottom in pairwise([0, *ys, 1])
            for left, right in pairwise([0, *xs, 1])
        ]
        examples = f", such as {' and '.join(crops[:2])}" if self._viewport == FULL_VIEWPORT else ""
        return (
            f"Camera {self._camera} appears to be a mosaic of several cameras, so one person is counted in each. In a "
            f"site file, make each a camera with the same `folder` or `url` and its own `crop`{examples}."
        )

    def _get_key(self) -> str:
        """Return the camera's name as a TOML key."""
        return (
            self._camera
            if re.fullmatch(r"[A-Za-z0-9_-]+", self._camera)
            else json.dumps(self._camera, ensure_ascii=False)
        )


def check_files(steps: Sequence[Step], site: Site, detector: Detector, stop: Event) -> list[str]:
    """Return the warnings for each camera of `steps`, from a few frames of its largest file that is to be indexed."""
    steps_by_camera = defaultdict(list)
    for step in steps:
        if step.job:
            steps_by_camera[step.camera].append(step)
    warnings = []
    for camera, camera_steps in steps_by_camera.items():
        step = max(camera_steps, key=lambda step: int(step.file_state.partition(" ")[0] or 0))
        check = MountingCheck(camera, step.viewport, site, detector)
        with (
            suppress(MslgError),  # indexing reports it
            closing(open_recording(step.source.path, viewport=step.viewport).sample_frames(_MAX_FRAMES)) as frames,
        ):
            while not (check.is_finished or stop.is_set()) and (rgb := next(frames, None)) is not None:
                check.add_frame(rgb)
        warnings += check.warnings
    return warnings


@contextmanager
def monitor_streams(streams: Mapping[str, Stream], site: Site, detector: Detector) -> Iterator[None]:
    """Within the block, examine the latest frames of `streams` less and less often, and log any warnings."""
    checks = {name: MountingCheck(name, stream.viewport, site, detector) for name, stream in streams.items()}
    stop = Event()

    def run_checks() -> None:
        interval_s = _FIRST_INTERVAL_S
        while checks and not stop.wait(interval_s):
            interval_s = min(interval_s * _INTERVAL_GROWTH, _MAX_INTERVAL_S)
            for name, check in list(checks.items()):
                if (latest := streams[name].latest) and not stop.is_set():
                    with suppress(MslgError):  # tracking reports it
                        check.add_frame(latest.rgb())
                while check.warnings:
                    log.warning(check.warnings.pop(0))
                if check.is_finished:
                    del checks[name]

    thread = Thread(target=run_checks, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
