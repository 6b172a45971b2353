"""Association of detections into tracklets.

An ambiguous match or a lasting change of appearance starts a new tracklet. Identity resolution can merge two tracklets,
but cannot split a mixed one.
"""

from itertools import count

import numpy as np

from mslg.assignment import solve_assignment
from mslg.detections import Detections
from mslg.rerank import l2_normalize
from mslg.runtime.tracking import motion
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.frame_features import FrameFeatures
from mslg.runtime.tracking.open_tracklet import OpenTracklet
from mslg.runtime.tracking.tracklet import (
    MAX_ABSENCE_S,
    MAX_GAP_S,
    MAX_TRACKLET_S,
    TIME,
)
from mslg.stopwatch import time_stage


class Associator:
    """Associates one camera's detections across frames.

    After `update`, `detection_tracklets` holds each detection's tracklet, or None for an unmatched detection of low
    confidence.
    """

    def __init__(self, config: TrackingConfig) -> None:
        self._config = config
        self.track_numbers = count(1)
        self.open_tracklets: list[OpenTracklet] = []
        self.detection_tracklets: list[OpenTracklet | None] = []

    @time_stage("link")
    def update(self, features: FrameFeatures) -> list[OpenTracklet]:
        """Associate the detections of the next sampled frame, and return the tracklets that have ended."""
        detections, rows = features.detections, features.to_tracklet_rows()
        positions = motion.get_positions(rows)
        ended = self.end_tracklets(
            [tracklet for tracklet in self.open_tracklets if self._is_expired(tracklet, features.time_s)]
        )
        if detections.track_id is None:
            ended += self._match_by_similarity(detections, positions)
        else:
            self._match_by_track_id(detections, detections.track_id.tolist())
        for index, tracklet in enumerate(self.detection_tracklets):
            if tracklet:
                tracklet.add_detection(detections, index, rows[index], positions[index])
                if row_index := tracklet.find_person_change():
                    successor = self.detection_tracklets[index] = self._start_tracklet(
                        detections, next(self.track_numbers)
                    )
                    tracklet.move_rows(row_index, successor)
                    successor.add_crop(detections, index)
                    ended += self.end_tracklets([tracklet])
        return ended

    def _match_by_similarity(self, detections: Detections, positions: np.ndarray) -> list[OpenTracklet]:
        """Set `detection_tracklets` by motion and appearance, and end and return the ambiguous tracklets."""
        assert detections.embedding is not None
        unmatched = [tracklet for tracklet in self.open_tracklets if not tracklet.is_external]
        ambiguous_tracklets = []
        self.detection_tracklets = [None] * len(detections)
        # Low-confidence detections are matched only to the tracklets that high-confidence ones leave unmatched.
        for indices in (np.flatnonzero(detections.is_high_confidence), np.flatnonzero(~detections.is_high_confidence)):
            if not unmatched or not len(indices):
                continue
            states = np.array([tracklet.state for tracklet in unmatched])
            appearances = np.array([tracklet.recent_appearance for tracklet in unmatched])
            matches, ambiguous = match_detections(
                states, appearances, positions[indices], detections.embedding[indices], self._config
            )
            for row, column in matches.items():
                self.detection_tracklets[indices[column]] = unmatched[row]
            ambiguous_tracklets += [unmatched[row] for row in ambiguous]
            unmatched = [
                tracklet for row, tracklet in enumerate(unmatched) if row not in matches and row not in ambiguous
            ]
        for index, tracklet in enumerate(self.detection_tracklets):
            if tracklet is None and detections.is_high_confidence[index]:
                self.detection_tracklets[index] = self._start_tracklet(detections, next(self.track_numbers))
        return self.end_tracklets(ambiguous_tracklets)

    def _match_by_track_id(self, detections: Detections, track_ids: list[int]) -> None:
        """Set `detection_tracklets` from the caller's `track_ids`. A negative id gets no tracklet."""
        tracklets = self.get_external_tracklets()
        self.detection_tracklets = [
            None if id < 0 else tracklets.get(id) or self._start_tracklet(detections, id, is_external=True)
            for id in track_ids
        ]

    def _start_tracklet(self, detections: Detections, number: int, is_external: bool = False) -> OpenTracklet:
        assert detections.embedding is not None
        self.open_tracklets.append(OpenTracklet(detections.embedding.shape[1], number, self._config, is_external))
        return self.open_tracklets[-1]

    def get_external_tracklets(self) -> dict[int, OpenTracklet]:
        """Return the open tracklets of the caller's own tracks, by track id."""
        return {tracklet.number: tracklet for tracklet in self.open_tracklets if tracklet.is_external}

    def _is_expired(self, tracklet: OpenTracklet, time_s: float) -> bool:
        gap_s = time_s - tracklet.state[motion.POSITION_TIME]
        max_gap_s = MAX_ABSENCE_S if tracklet.is_external else MAX_GAP_S
        # At a low frame rate, the previous frame's tracklets remain candidates however long the gap is.
        is_lost = gap_s > max_gap_s and tracklet not in self.detection_tracklets
        return is_lost or time_s - tracklet.rows[0][TIME] > MAX_TRACKLET_S

    def end_tracklets(self, tracklets: list[OpenTracklet]) -> list[OpenTracklet]:
        """Remove `tracklets` from `open_tracklets` and return them."""
        self.open_tracklets = [tracklet for tracklet in self.open_tracklets if tracklet not in tracklets]
        return tracklets

    def finish(self) -> list[OpenTracklet]:
        """End all open tracklets and return them."""
        return self.end_tracklets(self.open_tracklets)


def match_detections(
    states: np.ndarray, appearances: np.ndarray, positions: np.ndarray, embeddings: np.ndarray, config: TrackingConfig
) -> tuple[dict[int, int], list[int]]:
    """Match n tracklets to m detections by motion and appearance.

    Args:
        states: (n, 7) motion states of the tracklets.
        appearances: (n, d) appearance vectors of the tracklets, which need not be normalized.
        positions: (m, 4) positions of the detections, from `motion.get_positions`.
        embeddings: (m, d) L2-normalized embeddings of the detections.
        config: Supplies the motion model, and the weight and thresholds of a match.

    Returns:
        The detection index for each unambiguously matched tracklet index, and the indices of ambiguous tracklets.
    """
    cosines = l2_normalize(appearances) @ embeddings.T
    scores = config.motion.compute_log_density(states[:, None], positions) + config.appearance_weight * (cosines - 1)
    gain = np.maximum(scores - config.min_association_score, 0)
    rows, columns = solve_assignment(gain)
    row_gain = np.zeros(len(states))
    column_gain = np.zeros(len(positions))
    assigned_columns = np.full(len(states), -1)
    row_gain[rows] = column_gain[columns] = gain[rows, columns]
    assigned_columns[rows] = columns
    matches, ambiguous = {}, []
    for row, column in zip(rows.tolist(), columns.tolist(), strict=True):
        # The alternatives are a swap of detections with another tracklet, or a match to an unassigned detection.
        swap_gains = gain[:, column] + np.where(assigned_columns >= 0, gain[row, assigned_columns], 0) - row_gain
        swap_gains[row] = -np.inf
        second_best_gain = max(swap_gains[gain[:, column] > 0].max(), gain[row, column_gain == 0].max(initial=-np.inf))
        if gain[row, column] - second_best_gain >= config.association_margin:
            matches[row] = column
        else:
            ambiguous.append(row)
    return matches, ambiguous
