"""Unit tests of clustering, confidence flags, false-positive rejection and id revision."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mslg.rerank import l2_normalize
from mslg.runtime.identity.clustering import Clusterer, Nodes
from mslg.runtime.identity.false_positives import ViewStatistics, is_false_positive
from mslg.runtime.identity.priors.tracklet_gaps import TrackletGap
from mslg.runtime.identity.resolver import resolve_identities
from mslg.runtime.identity.revision import inherit_ids, transfer_person_ids
from mslg.runtime.identity.sighting_flags import is_low_confidence_match
from mslg.runtime.identity.similarity import Appearance, GalleryIdentities
from mslg.runtime.identity.view_analysis import View
from tests.support.tracklets import APPEARANCES, CONFIG, make_tracklet


def make_similar_embedding(cosine, direction_index=1):
    """Return a unit vector at `cosine` to `APPEARANCES[0]`, rotated toward `APPEARANCES[direction_index]`."""
    orthogonal = l2_normalize(
        APPEARANCES[direction_index] - (APPEARANCES[0] @ APPEARANCES[direction_index]) * APPEARANCES[0]
    )
    return cosine * APPEARANCES[0] + np.sqrt(1 - cosine**2) * orthogonal


def cluster_embeddings(embeddings, gallery_nodes=(), cannot_links=(), gap=None, other_identity_count=0):
    """Return the sorted groups of node indices, and each node's log odds."""
    nodes = Nodes(
        np.array(embeddings),
        np.full(len(embeddings), 20.0),
        np.isin(range(len(embeddings)), gallery_nodes),
        [[]] * len(embeddings),
    )
    clusterer = Clusterer(nodes, 0.3, CONFIG, other_identity_count)
    clusterer.add_cannot_links(np.array(cannot_links).reshape(-1, 2))
    if gap:
        clusterer.add_edges(0, 1, [gap])
    while clusterer.run_round(CONFIG.min_merge_log_odds):
        pass
    return sorted(map(sorted, clusterer.members.values())), clusterer.log_odds


def test_best_merge_is_applied_first_and_cannot_link_is_respected():
    assert cluster_embeddings([make_similar_embedding(0.8), APPEARANCES[0], APPEARANCES[0]], cannot_links=[(0, 1)])[
        0
    ] == [[0], [1, 2]]


def test_gallery_identities_never_merge():
    assert cluster_embeddings([APPEARANCES[0], APPEARANCES[0], make_similar_embedding(0.9)], gallery_nodes=[0, 1])[
        0
    ] in (
        [[0, 2], [1]],
        [[0], [1, 2]],
    )


def test_common_appearance_needs_higher_similarity_to_merge():
    pair, impostors = (
        [APPEARANCES[0], make_similar_embedding(0.62)],
        [make_similar_embedding(0.58, direction_index) for direction_index in range(2, 12)],
    )
    assert [0, 1] in cluster_embeddings([*pair, *APPEARANCES[2:12]], other_identity_count=400)[0]
    assert [0] in cluster_embeddings([*pair, *impostors], other_identity_count=400)[0]


def test_many_tracks_of_one_identity_are_not_treated_as_impostors():
    assert (
        len(cluster_embeddings([make_similar_embedding(0.82, direction_index) for direction_index in range(1, 31)])[0])
        == 1
    )


def test_continuous_motion_favours_merge_and_position_jump_prevents_it():
    assert (
        len(cluster_embeddings([APPEARANCES[0], make_similar_embedding(0.3)], gap=TrackletGap(0, 1, 0.2, 30, 0.02))[0])
        == 1
    )
    assert (
        len(cluster_embeddings([APPEARANCES[0], make_similar_embedding(0.62)], gap=TrackletGap(0, 1, 0.2, 0, 0.02))[0])
        == 2
    )


@pytest.mark.parametrize(("cosine", "expected"), [(0.62, True), (0.9, False)])
def test_marginal_merge_is_flagged_as_low_confidence(cosine, expected):
    groups, log_odds = cluster_embeddings([APPEARANCES[0], make_similar_embedding(cosine)])
    assert len(groups) == 1
    assert is_low_confidence_match([log_odds.min()]) == expected


def test_confident_or_user_assigned_tracklet_clears_low_confidence_flag():
    assert [is_low_confidence_match(odds) for odds in ([1, 0.6], [1, 5], [1, None])] == [True, False, False]


@pytest.mark.parametrize(
    ("tracklet", "median_score", "expected"),
    [
        pytest.param(make_tracklet(0, 0), 0.99, True, id="single sample"),
        pytest.param(make_tracklet(0, 0.4), 0.99, False, id="brief and unoccluded"),
        pytest.param(make_tracklet(0, 1, quality=0.1), 0.99, True, id="brief and occluded"),
        pytest.param(make_tracklet(0, 2, quality=0.1), 0.99, False, id="longer and occluded"),
        pytest.param(make_tracklet(0, 9, height=27, quality=0.2, score=0.86), 0.99, True, id="static object"),
        pytest.param(
            make_tracklet(0, 9, height=27, quality=0.2, score=0.45),
            0.8,
            True,
            id="static object with lower median score",
        ),
        pytest.param(
            make_tracklet(0, 9, height=27, quality=0.2, score=0.86, speed=9), 0.99, False, id="small moving person"
        ),
        pytest.param(make_tracklet(0, 9, score=0.45), 0.8, True, id="upright static object"),
        pytest.param(make_tracklet(0, 9, score=0.45, speed=20), 0.8, False, id="walking person with a low score"),
        pytest.param(make_tracklet(0, 9, score=0.45), 0.45, False, id="stationary person among low scores"),
        pytest.param(make_tracklet(0, 9, score=0.86), 0.99, False, id="stationary standing person"),
        pytest.param(
            make_tracklet(0, 9, height=70, quality=0.2, score=0.45), 0.9, False, id="stationary seated person"
        ),
    ],
)
def test_false_positive_classification(tracklet, median_score, expected):
    assert is_false_positive([tracklet], ViewStatistics(2, median_score), CONFIG) == expected


@pytest.mark.parametrize("visitors", [[], [make_tracklet(20, 23, 1, speed=100, score=0.8)]], ids=["empty", "one visit"])
@pytest.mark.parametrize(("score", "expected"), [(0.38, True), (0.7, False)], ids=["tripod", "standing person"])
def test_static_object_does_not_set_the_typical_score_of_a_quiet_scene(visitors, score, expected):
    static = make_tracklet(0, 29, score=score)
    statistics = ViewStatistics.from_tracklets([static, *visitors], 0.2, 60, CONFIG)
    assert is_false_positive([static], statistics, CONFIG) == expected


def test_tracklet_matches_identity_in_large_gallery():
    embeddings = l2_normalize(np.random.default_rng(1).normal(size=(3000, 256))).astype(np.float32)
    embeddings[1234] = APPEARANCES[0]
    gallery = GalleryIdentities((person, Appearance(10 * embedding, 20)) for person, embedding in enumerate(embeddings))
    identities = resolve_identities(
        [View("door", [make_tracklet(0, 3), make_tracklet(0, 3, true_id=1, left=200)])], CONFIG, gallery
    ).identities
    assert [identity.person for identity in identities] == [1234, None]


@given(st.lists(st.tuples(st.integers(1, 6), st.none() | st.integers(0, 39)), max_size=30))
def test_gallery_identities_behave_like_dict(changes):
    gallery, expected = GalleryIdentities(), {}
    for person, true_id in changes:
        if true_id is None:
            gallery.discard(person)
            expected.pop(person, None)
        else:
            gallery[person], expected[person] = Appearance(2 * APPEARANCES[true_id], true_id), true_id
    assert {person: gallery[person].weight for person in gallery.get_ids()} == expected
    assert all(
        np.allclose(gallery[person].total, 2 * APPEARANCES[true_id], atol=1e-6) for person, true_id in expected.items()
    )


def test_id_is_inherited_by_group_with_most_weight():
    groups = [
        [make_tracklet(0, 1, person=7)],
        [make_tracklet(2, 9, person=7), make_tracklet(10, 12, person=8)],
        [make_tracklet(0, 5, person=9)],
    ]
    assert inherit_ids(groups, free_ids={7, 8}) == {1: 7}


def test_carry_over_copies_ids_by_overlap_and_drops_unmatched_boxes_in_erased_span():
    new = [make_tracklet(0, 4, left=3), make_tracklet(0, 4, left=300), make_tracklet(6, 8, left=300)]
    kept = transfer_person_ids([make_tracklet(0, 4, person=5)], new, erased=[(1, 21)])
    assert [(tracklet.start_s, tracklet.person) for tracklet in kept] == [(0, 5), (6, None)]


def count_identities(first, second, cosine):
    second.embedding = make_similar_embedding(cosine).astype(np.float32)
    return len(resolve_identities([View("door", [first, second])], CONFIG).identities)


@pytest.mark.parametrize(
    ("height", "start_s", "expected"),
    [(100, 30, 1), (50, 30, 2), (50, 4.4, 1)],
    ids=["large, later", "small, later", "small, continuing"],
)
def test_small_people_merge_by_motion_but_not_by_appearance_alone(height, start_s, expected):
    first = make_tracklet(0, 4, speed=30, height=height)
    assert (
        count_identities(first, make_tracklet(start_s, start_s + 4, left=132, speed=30, height=height), 0.9) == expected
    )


@pytest.mark.parametrize(("speed", "left", "expected"), [(0, 0, 1), (0, 300, 2), (40, 160, 2)])
def test_standing_person_keeps_their_id_through_a_long_occlusion(speed, left, expected):
    assert count_identities(make_tracklet(0, 4, speed=speed), make_tracklet(9, 13, left=left), 0.65) == expected
