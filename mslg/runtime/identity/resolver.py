"""Identity resolution: clustering tracklets into people, for both recordings and live cameras."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mslg.runtime.identity.calibration import Calibration
from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.identity.false_positives import ViewStatistics, is_false_positive
from mslg.runtime.identity.mirrors import Mirror
from mslg.runtime.identity.pinned_ids import PinnedIds
from mslg.runtime.identity.similarity import GalleryIdentities
from mslg.runtime.identity.tracklet_graph import TrackletGraph
from mslg.runtime.identity.view_analysis import View, analyse_views, find_reflections
from mslg.runtime.tracking.tracklet import QUALITY, SCORE, Tracklet


class Identity(NamedTuple):
    """The previously unassigned tracklets that belong to one person."""

    person: int | None  # None for a new identity
    tracklets: list[Tracklet]
    log_odds: list[float]  # for each tracklet, that it belongs to this identity
    is_false_positive: bool


class DuplicateIds(NamedTuple):
    """Two existing ids that show one person."""

    heavier: int  # the id with more evidence
    lighter: int
    log_odds: float


class Resolution(NamedTuple):
    """The result of `resolve_identities`."""

    identities: list[Identity]  # in order of first appearance, followed by the reflections
    calibrations: dict[Hashable, Calibration]  # by camera
    mirrors: dict[Hashable, list[Mirror]]  # by camera
    duplicates: list[DuplicateIds]  # most probable first; each id is in at most one pair
    assigned_reflections: list[Tracklet]  # that were given a person before they proved to be reflections


def resolve_identities(
    views: Sequence[View],
    config: IdentityConfig,
    gallery: GalleryIdentities | None = None,
    sft: bool = True,
    duplicate_queries: Mapping[int, Collection[int]] | None = None,
    pinned_ids: PinnedIds | None = None,
) -> Resolution:
    """Cluster the tracklets whose `person` is None, and match the clusters to existing identities.

    Args:
        views: The tracklets of each view. One that has a person contributes to that person's appearance, and any
            tracklet that overlaps it in time belongs to someone else.
        config: The thresholds and priors.
        gallery: The identities from other footage.
        sft: Whether to apply the spectral feature transformation to the graph of tracklets.
        duplicate_queries: The ids in `views` for which to search a duplicate, each with the ids that cannot be one.
        pinned_ids: The ids for which a match needs stronger evidence. Only live cameras pass it.
    """
    duplicate_queries = duplicate_queries or {}
    analysed_views, calibrations = analyse_views(views, config)
    all_reflections, mirrors = find_reflections(analysed_views, config)
    reflections = dict.fromkeys(tracklet for tracklet in all_reflections if tracklet.person is None)  # an ordered set
    assigned_reflections = [tracklet for tracklet in all_reflections if tracklet.person is not None]
    if reflections:
        views = [view._replace(tracklets=[t for t in view.tracklets if t not in reflections]) for view in views]
        analysed_views, calibrations_without_reflections = analyse_views(views, config)
        calibrations |= calibrations_without_reflections
    rejected = [Identity(None, [tracklet], [np.inf], True) for tracklet in reflections]
    person_ids = {tracklet.person for view in views for tracklet in view.tracklets}
    if person_ids.isdisjoint([None, *duplicate_queries]):
        return Resolution(rejected, calibrations, mirrors, [], assigned_reflections)

    gallery = gallery or GalleryIdentities()
    graph = TrackletGraph(analysed_views, gallery, duplicate_queries.keys(), config, sft, pinned_ids)
    graph.cluster_nodes()
    identities = _build_identities(graph, [analysed.view for analysed in analysed_views], config)
    duplicates = _find_duplicates(graph, duplicate_queries, config)
    return Resolution(identities + rejected, calibrations, mirrors, duplicates, assigned_reflections)


def _build_identities(graph: TrackletGraph, views: Sequence[View], config: IdentityConfig) -> list[Identity]:
    """Return an identity for each cluster of `graph` that has unassigned tracklets, in order of first appearance."""
    statistics = [
        ViewStatistics.from_tracklets(view.tracklets, view.sample_period_s, view.duration_s, config) for view in views
    ]
    by_arrival = {}
    for group, members in graph.clusterer.members.items():
        if not (nodes := [node for node in members if node not in graph.person_by_node]):
            continue
        person, indices = graph.person_by_node.get(group), graph.unassigned[nodes]
        tracklets = [graph.tracklets[index] for index in indices]
        view_index = graph.view_indices[indices[0]]
        is_rejected = person is None and is_false_positive(tracklets, statistics[view_index], config)
        if is_rejected and _is_likely_person(tracklets, views[view_index], statistics[view_index], config):
            # The id is provisional. It is withheld from a track that may yet prove to be a known person.
            is_rejected = bool(graph.clusterer.find_best_match(group, config.max_provisional_log_odds))
        arrival = min((graph.view_indices[index], graph.tracklets[index].start_s, index) for index in indices)
        by_arrival[arrival] = Identity(person, tracklets, graph.clusterer.log_odds[nodes].tolist(), is_rejected)
    return [by_arrival[arrival] for arrival in sorted(by_arrival)]


def _is_likely_person(
    tracklets: Sequence[Tracklet], view: View, statistics: ViewStatistics, config: IdentityConfig
) -> bool:
    """Return whether live `tracklets` that are too brief to confirm a person are detected as confidently as one."""
    if view.now_s is None or view.now_s - max(tracklet.end_s for tracklet in tracklets) > config.provisional_id_s:
        return False
    rows = np.concatenate([tracklet.rows for tracklet in tracklets])
    max_deficit = config.provisional_score_deficit_factor * (1 - statistics.median_score)
    return (
        rows[:, QUALITY].sum() >= config.min_provisional_weight
        and 1 - rows[:, SCORE].max() <= max(max_deficit, config.min_score_deficit)
        and not is_false_positive(tracklets, statistics._replace(min_sample_count=0), config)
    )


def _find_duplicates(
    graph: TrackletGraph, queries: Mapping[int, Collection[int]], config: IdentityConfig
) -> list[DuplicateIds]:
    """Return the disjoint pairs of existing ids that match. `queries` is as for `resolve_identities`."""
    clusterer, node_by_person = graph.clusterer, graph.node_by_person
    new_groups = clusterer.members.keys() - graph.person_by_node.keys()
    matches = []
    for person in queries.keys() & node_by_person.keys():
        node = node_by_person[person]
        excluded = new_groups | {node_by_person[other] for other in queries[person] if other in node_by_person}
        if match := clusterer.find_best_match(node, config.live_merge_log_odds, excluded):
            lighter, heavier = sorted((node, match.group), key=clusterer.weights.__getitem__)
            matches.append(DuplicateIds(graph.person_by_node[heavier], graph.person_by_node[lighter], match.log_odds))
    duplicates: list[DuplicateIds] = []
    for pair in sorted(matches, key=lambda pair: -pair.log_odds):
        if not any({pair.heavier, pair.lighter} & {other.heavier, other.lighter} for other in duplicates):
            duplicates.append(pair)
    return duplicates
