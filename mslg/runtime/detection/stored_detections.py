"""An external detector's boxes for one video, loaded from a file."""

import logging
from pathlib import Path

import numpy as np

from mslg.detections import Detections
from mslg.errors import MslgError
from mslg.geometry import MAX_DETECTIONS_PER_FRAME
from mslg.runtime.detection.box_files import convert_mot_to_corners, read_detections
from mslg.runtime.detection.box_validation import find_geometry_error
from mslg.runtime.detection.scores import ScoreScale

log = logging.getLogger(__name__)


class StoredDetections:
    """Detections indexed by 1-based frame number.

    Args:
        path: A box file, or a directory of YOLO label files.
        frame_size: The video's height and width in pixels.
    """

    def __init__(self, path: Path, frame_size: tuple[int, int]) -> None:
        rows = read_detections(path, frame_size)
        rows = rows[np.lexsort((rows[:, 3], rows[:, 2], rows[:, 0]))]
        has_scores = rows.shape[1] > 6 and len(np.unique(rows[:, 6])) > 1
        self.path, self._frame_numbers = path, rows[:, 0].astype(np.int64)
        corners = convert_mot_to_corners(rows)
        scores = (rows[:, 6] if has_scores else np.ones(len(rows))).astype(np.float32)
        self._detections = Detections(corners.astype(np.float32), scores, np.ones(len(rows), bool))
        self.last_frame = int(self._frame_numbers.max(initial=0))
        unique_frames, starts, counts = np.unique(self._frame_numbers, return_index=True, return_counts=True)
        # A file is sparse if its detector ran on only some of the frames.
        self.is_sparse = bool(len(unique_frames) > 1 and np.median(np.diff(unique_frames)) > 1)
        self._scale = ScoreScale(1, 0, 0)
        if not len(rows):
            log.warning(f"{path} holds no boxes.")
            return
        if counts.max() > MAX_DETECTIONS_PER_FRAME:
            raise MslgError(
                f"{path}: {counts.max():,} boxes in a frame; the limit is {MAX_DETECTIONS_PER_FRAME:,}. Filter them."
            )
        self._scale = ScoreScale.from_scores(np.maximum.reduceat(scores, starts), float(scores.min()))
        if error := find_geometry_error(corners, frame_size):
            raise MslgError(f"{path}: {error}")

    def get_raw_detections(self, frame_number: int) -> Detections:
        """Return the frame's detections, unfiltered and on the file's score scale."""
        start, end = np.searchsorted(self._frame_numbers, [frame_number, frame_number + 1])
        return self._detections[start:end]

    def get_scored_detections(self, frame_number: int) -> Detections:
        """Return the frame's detections that pass the low threshold, with normalised scores."""
        return self._scale.normalize_scores(self.get_raw_detections(frame_number))

    def count_frames_to_next(self, frame_number: int) -> float:
        """Return the distance to the first frame with boxes at or after `frame_number`, or infinity if none."""
        index = np.searchsorted(self._frame_numbers, frame_number)
        return self._frame_numbers[index] - frame_number if index < len(self._frame_numbers) else np.inf
