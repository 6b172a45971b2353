"""What identity resolution learns from each camera alone: its calibration, and the reflections that it shows."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.identity.concurrency import ConcurrentPairs, find_concurrent_pairs
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.mirrors import Mirror
from mslg.runtime.identity.reflections import CropLoader, SimilarPair, find_floor_reflections, find_mirror_reflections
from mslg.runtime.tracking.tracklet import SAMPLE_PERIOD_S, Tracklet

_PAIR_BLOCK_SIZE = 4096  # bounds the memory that the features of a crowd's pairs take


def get_best_crop(tracklet: Tracklet) -> bytes | None:
    return tracklet.crops[0].jpeg if tracklet.crops else None


class View(NamedTuple):
    """A continuous segment of one camera's video, with its tracklets on one time axis."""

    camera: Hashable  # views of one camera share a calibration
    tracklets: Sequence[Tracklet]
    sample_period_s: float = SAMPLE_PERIOD_S
    duration_s: float = np.inf
    start_s: float | None = None  # on the clock that the cameras share; None if unknown
    now_s: float | None = None  # the current time of a live camera, whose latest tracklets may get provisional ids
    mirrors: Sequence[Mirror] = ()  # that earlier resolutions found
    load_crop: CropLoader = get_best_crop


class AnalysedView(NamedTuple):
    """A view with at least one tracklet."""

    view: View
    pairs: ConcurrentPairs
    features: np.ndarray  # (n, d) embeddings of its tracklets, without the camera's offset

    def compute_pair_cosines(self) -> np.ndarray:
        blocks = np.array_split(self.pairs.indices, len(self.pairs.indices) // _PAIR_BLOCK_SIZE + 1)
        return np.concatenate([np.einsum("nd,nd->n", *self.features[block.T]) for block in blocks])


def analyse_views(
    views: Sequence[View], config: IdentityConfig
) -> tuple[list[AnalysedView], dict[Hashable, Calibration]]:
    """Return the analysis of each view that has tracklets, and the calibration of each of their cameras."""
    views = [view for view in views if view.tracklets]
    view_pairs = [find_concurrent_pairs(view.tracklets) for view in views]
    tracklets_by_camera: dict[Hashable, list[Tracklet]] = defaultdict(list)
    negative_pairs_by_camera = defaultdict(list)
    for view, pairs in zip(views, view_pairs, strict=True):
        negative_pairs_by_camera[view.camera].append(pairs.negative_indices + len(tracklets_by_camera[view.camera]))
        tracklets_by_camera[view.camera] += view.tracklets
    calibrations = {
        camera: Calibration.fit(tracklets, np.concatenate(negative_pairs_by_camera[camera]), config)
        for camera, tracklets in tracklets_by_camera.items()
    }
    analysed_views = [
        AnalysedView(view, pairs, calibrations[view.camera].compute_features(view.tracklets))
        for view, pairs in zip(views, view_pairs, strict=True)
    ]
    return analysed_views, calibrations


def calibrate_cameras(views: Sequence[View], config: IdentityConfig) -> dict[Hashable, Calibration]:
    """Return a calibration for each camera that has tracklets."""
    return analyse_views(views, config)[1]


def find_reflections(
    views: Sequence[AnalysedView], config: IdentityConfig
) -> tuple[list[Tracklet], dict[Hashable, list[Mirror]]]:
    """Return the tracklets that are reflections, and the mirrors of each camera."""
    similar_pairs_by_camera: dict[Hashable, list[SimilarPair]] = defaultdict(list)
    reflected_spans: list[tuple[Tracklet, float]] = []  # with their durations in seconds
    for analysed in views:
        similar_pairs_by_camera[analysed.view.camera] += _generate_similar_pairs(analysed, config)
        reflected_spans += find_floor_reflections(analysed.view.tracklets, analysed.pairs, config)
    mirrors = {}
    for camera, view in {analysed.view.camera: analysed.view for analysed in views}.items():
        pairs = similar_pairs_by_camera[camera]
        spans, mirrors[camera] = find_mirror_reflections(pairs, view.mirrors, view.load_crop, config)
        reflected_spans += spans
    reflected_s: dict[Tracklet, float] = defaultdict(float)
    for tracklet, duration_s in reflected_spans:
        reflected_s[tracklet] += duration_s + SAMPLE_PERIOD_S
    reflections = [
        tracklet
        for tracklet, duration_s in reflected_s.items()
        if duration_s >= config.min_reflected_fraction * (tracklet.end_s - tracklet.start_s)
    ]
    return reflections, mirrors


def _generate_similar_pairs(analysed: AnalysedView, config: IdentityConfig) -> Iterator[SimilarPair]:
    """Yield the view's negative pairs that are similar enough to be a person and their reflection."""
    tracklets, pairs, cosines = analysed.view.tracklets, analysed.pairs, analysed.compute_pair_cosines()
    for index in np.flatnonzero((cosines >= config.min_reflection_cosine) & ~pairs.is_same_body):
        first, second = pairs.indices[index]
        yield SimilarPair(
            (tracklets[first], tracklets[second]), pairs.boxes[index], pairs.durations_s[index], cosines[index]
        )
