"""The clustering problem of one resolution: its nodes, and the evidence between them."""

from collections.abc import Container, Hashable, Sequence
from itertools import accumulate

import numpy as np

from mslg.geometry import get_sizes
from mslg.rerank import l2_normalize
from mslg.runtime.identity.calibration import (
    compute_contributions,
    compute_reliability,
    fit_cross_mode_scale,
    fit_threshold,
)
from mslg.runtime.identity.clustering import Clusterer, Nodes
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.pinned_ids import PinnedIds, PinnedIdThresholds
from mslg.runtime.identity.priors.ground_plane import GroupedTracklet, compute_ground_plane_evidence
from mslg.runtime.identity.priors.tracklet_gaps import find_tracklet_gaps
from mslg.runtime.identity.priors.transition_prior import PresenceInterval, merge_presence_intervals
from mslg.runtime.identity.similarity import Appearance, GalleryIdentities, apply_spectral_transform
from mslg.runtime.identity.view_analysis import AnalysedView
from mslg.runtime.tracking.tracklet import BOX, Tracklet

_MAX_SAMPLED_IDENTITIES = 100


class TrackletGraph:
    """Builds a `clusterer` whose nodes are the unassigned tracklets of `views`, followed by candidate identities.

    Args:
        views: The views, whose tracklets are concatenated in `tracklets`.
        gallery: The identities from other footage. Those that resemble an unassigned tracklet are candidates.
        query_ids: The people in `views` whose most similar gallery identities are candidates too.
        config: The thresholds and priors.
        sft: Whether to apply the spectral feature transformation to the unassigned tracklets.
        pinned_ids: The ids for which a match needs stronger evidence.

    Attributes:
        unassigned: The index in `tracklets` of each unassigned tracklet, by node.
        view_indices: The index in `views` of each of `tracklets`.
    """

    def __init__(
        self,
        views: Sequence[AnalysedView],
        gallery: GalleryIdentities,
        query_ids: Container[int],
        config: IdentityConfig,
        sft: bool,
        pinned_ids: PinnedIds | None = None,
    ) -> None:
        self._views, self._config = [analysed.view for analysed in views], config
        self.tracklets = [tracklet for view in self._views for tracklet in view.tracklets]
        self.unassigned = np.flatnonzero([tracklet.person is None for tracklet in self.tracklets])
        tracklet_counts = [len(view.tracklets) for view in self._views]
        self.view_indices = np.repeat(np.arange(len(views)), tracklet_counts)
        camera_indices: dict[Hashable, int] = {}
        self._camera_indices = [camera_indices.setdefault(view.camera, len(camera_indices)) for view in self._views]
        offset_views = list(zip(views, accumulate(tracklet_counts[:-1], initial=0), strict=True))
        negative_pairs = np.concatenate([view.pairs.negative_indices + offset for view, offset in offset_views])
        weights = np.array([tracklet.weight for tracklet in self.tracklets])
        features = np.concatenate([view.features for view in views])
        if sft and len(self.unassigned):
            features[self.unassigned] = apply_spectral_transform(
                features, self.unassigned, compute_reliability(weights, config), negative_pairs, config
            )

        candidates = self._collect_candidates(gallery, features, query_ids)
        self.person_by_node = dict(enumerate(candidates, len(self.unassigned)))
        self.node_by_person = {person: node for node, person in self.person_by_node.items()}
        self._nodes = np.array(
            [-1 if tracklet.person is None else self.node_by_person[tracklet.person] for tracklet in self.tracklets]
        )
        self._nodes[self.unassigned] = np.arange(len(self.unassigned))
        unassigned_tracklets = [self.tracklets[index] for index in self.unassigned]
        pinned_thresholds = (
            PinnedIdThresholds(pinned_ids, unassigned_tracklets, self.person_by_node, config) if pinned_ids else None
        )
        self.clusterer = Clusterer(
            self._build_nodes(features, weights, list(candidates.values()), gallery),
            fit_threshold(features, weights, negative_pairs, config),
            config,
            other_identity_count=len(gallery) - sum(person in gallery for person in candidates),
            pinned_thresholds=pinned_thresholds,
        )
        self.clusterer.add_cannot_links(self._nodes[negative_pairs])
        for view, offset in offset_views:
            self._add_view_evidence(view, offset)

    def cluster_nodes(self) -> None:
        """Make the high-confidence merges, fit the ground planes to them, and then make the other merges."""
        self.clusterer.run_round(self._config.high_confidence_merge_log_odds)
        evidence = compute_ground_plane_evidence(self._list_synchronised_tracklets(), self._config)
        self.clusterer.add_position_evidence(evidence)
        while self.clusterer.run_round(self._config.min_merge_log_odds):
            pass

    def _collect_candidates(
        self, gallery: GalleryIdentities, features: np.ndarray, query_ids: Container[int]
    ) -> dict[int, Appearance]:
        """Return the appearances of the identities in `tracklets` and of the candidates from `gallery`, by id."""
        is_query = [tracklet.person is None or tracklet.person in query_ids for tracklet in self.tracklets]
        candidates = {person: gallery[person] for person in gallery.find_candidates(features[is_query], self._config)}
        for tracklet, feature in zip(self.tracklets, features, strict=True):
            if (person := tracklet.person) is not None:
                appearance = candidates.get(person) or gallery.get(person, len(feature))
                candidates[person] = appearance.add_tracklet(feature, tracklet.weight)
        return candidates

    def _build_nodes(
        self, features: np.ndarray, weights: np.ndarray, candidates: Sequence[Appearance], gallery: GalleryIdentities
    ) -> Nodes:
        node_count = len(self.unassigned) + len(candidates)
        node_weights = np.concatenate([weights[self.unassigned], [candidate.weight for candidate in candidates]])
        mode_weights = self._compute_mode_weights(node_weights, gallery)
        heights = np.zeros(node_count)
        np.maximum.at(heights, self._nodes, [_get_typical_height(tracklet) for tracklet in self.tracklets])
        heights[[node for node, person in self.person_by_node.items() if person in gallery]] = np.inf
        unassigned_totals = compute_contributions(features[self.unassigned], weights[self.unassigned])
        return Nodes(
            totals=np.vstack([unassigned_totals, *(candidate.total for candidate in candidates)]),
            weights=node_weights,
            is_in_gallery=np.arange(node_count) >= len(self.unassigned),
            presence_intervals=self._build_presence_intervals(node_count),
            mode_weights=mode_weights,
            heights=heights,
            cross_mode_scale=self._fit_cross_mode_scale(features, gallery) if mode_weights.any(0).all() else 1,
        )

    def _compute_mode_weights(self, node_weights: np.ndarray, gallery: GalleryIdentities) -> np.ndarray:
        """Return the (nodes, 2) parts of `node_weights` that are known to be colour and monochrome."""
        mode_weights = np.zeros((len(node_weights), 2))
        for tracklet, node in zip(self.tracklets, self._nodes.tolist(), strict=True):
            mode_weights[node, int(tracklet.is_monochrome)] += tracklet.weight
        for person, node in self.node_by_person.items():
            if person in gallery:  # whose stored tracklets include those in the views
                mode_weights[node] = np.maximum(mode_weights[node], gallery.load_mode_weights(person))
        return mode_weights * np.minimum(node_weights / mode_weights.sum(1).clip(min=1e-6), 1)[:, None]

    def _fit_cross_mode_scale(self, features: np.ndarray, gallery: GalleryIdentities) -> float:
        """Fit the scale to the tracklets' `features`, and to a sample of the people who were stored in one mode."""
        samples, is_monochrome = [features], [tracklet.is_monochrome for tracklet in self.tracklets]
        for person in gallery.sample_ids(_MAX_SAMPLED_IDENTITIES):
            colour_weight, monochrome_weight = gallery.load_mode_weights(person)
            if bool(colour_weight) != bool(monochrome_weight):
                samples.append(l2_normalize(gallery[person].total))
                is_monochrome.append(bool(monochrome_weight))
        return fit_cross_mode_scale(np.vstack(samples), np.array(is_monochrome), self._config)

    def _build_presence_intervals(self, node_count: int) -> list[list[PresenceInterval]]:
        intervals_by_node: list[list[PresenceInterval]] = [[] for _ in range(node_count)]
        for tracklet, node, view_index in zip(
            self.tracklets, self._nodes.tolist(), self.view_indices.tolist(), strict=True
        ):
            view_start_s, camera = self._views[view_index].start_s, self._camera_indices[view_index]
            clock, start_s = (view_index, 0.0) if view_start_s is None else (-1, view_start_s)
            intervals_by_node[node].append(
                PresenceInterval(clock, start_s + tracklet.start_s, start_s + tracklet.end_s, camera)
            )
        return [merge_presence_intervals(intervals, self._config) for intervals in intervals_by_node]

    def _add_view_evidence(self, analysed: AnalysedView, offset: int) -> None:
        """Add the boxes on one body and the tracklet gaps of a view whose first tracklet has the index `offset`."""
        pairs = analysed.pairs
        same_body_nodes = self._nodes[pairs.indices[pairs.is_same_body] + offset]
        same_body_log_odds = self._config.same_body_log_odds_per_s * pairs.durations_s[pairs.is_same_body]
        self.clusterer.add_position_evidence(
            (first, second, log_odds)
            for (first, second), log_odds in zip(same_body_nodes.tolist(), same_body_log_odds.tolist(), strict=True)
            if first != second
        )
        for gap in find_tracklet_gaps(analysed.view.tracklets, offset, self._config):
            self.clusterer.add_edges(int(self._nodes[gap.before]), int(self._nodes[gap.after]), [gap])

    def _list_synchronised_tracklets(self) -> list[GroupedTracklet]:
        """Return the tracklets of the views that share a clock, with their current groups.

        A few undated views are assumed to start simultaneously. If they did not, no homography will fit them.
        """
        include_undated = sum(view.start_s is None for view in self._views) <= self._config.max_undated_views
        group_by_node = {node: group for group, members in self.clusterer.members.items() for node in members}
        return [
            GroupedTracklet(tracklet, self._camera_indices[view_index], start_s or 0, group_by_node[node])
            for tracklet, node, view_index in zip(
                self.tracklets, self._nodes.tolist(), self.view_indices.tolist(), strict=True
            )
            if (start_s := self._views[view_index].start_s) is not None or include_undated
        ]


def _get_typical_height(tracklet: Tracklet) -> float:
    """Return the upper quartile of the tracklet's box heights, in pixels."""
    return float(np.sort(get_sizes(tracklet.rows[:, BOX])[:, 1])[3 * len(tracklet.rows) // 4])
