from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mslg.data.layouts import Sample
from mslg.evaluation.retrieval import compute_similarities, score_rankings
from mslg.rerank import find_top_indices, l2_normalize


def make_samples(people, cameras):
    return [
        Sample(Path(str(row)), str(person), str(camera))
        for row, (person, camera) in enumerate(zip(people, cameras, strict=True))
    ]


def test_retrieval_metrics_match_worked_example():
    gallery = make_samples("AXAYA", "12222")  # the first is from the query's camera, so matches rank 2nd and 4th
    scores = score_rankings(iter([np.array([9.0, 8, 7, 6, 5])]), make_samples("A", "1"), gallery)
    assert scores.cmc[:2].tolist() == [0, 100]
    assert (scores.mean_ap, scores.mean_inp) == (50, 50)
    assert scores.trapezoid_ap == pytest.approx(100 * ((0 + 1 / 2) / 2 + (1 / 3 + 1 / 2) / 2) / 2)


def test_tied_scores_count_against_the_model():
    assert score_rankings(iter([np.ones(3)]), make_samples("A", "1"), make_samples("AXY", "222")).cmc[0] == 0


def test_single_camera_excludes_only_the_query_image():
    all_samples = make_samples("AAB", "111")
    scores = score_rankings(iter(np.array([[1, 0.2, 0.5], [0.2, 1, 0.1], [0.5, 0.1, 1]])), all_samples, all_samples)
    assert (scores.queries, scores.mean_ap) == (2, 75)


@given(st.integers(0, 1000))
def test_scores_equal_a_full_sort(seed):
    rng = np.random.default_rng(seed)
    people, cameras, scores = rng.integers(4, size=50), rng.integers(3, size=50), rng.random((10, 40))
    precisions = []
    for row, order in enumerate(np.argsort(-scores) + 10):
        hits = [people[g] == people[row] for g in order if (people[g], cameras[g]) != (people[row], cameras[row])]
        if any(hits):
            precisions.append(np.mean([sum(hits[: r + 1]) / (r + 1) for r, hit in enumerate(hits) if hit]))
    actual = score_rankings(
        iter(scores), make_samples(people[:10], cameras[:10]), make_samples(people[10:], cameras[10:])
    )
    assert actual.mean_ap == pytest.approx(100 * np.mean(precisions))
    assert actual.trapezoid_ap <= actual.mean_ap


@given(size=st.integers(1, 5000), count=st.integers(1, 60))
def test_top_indices_equal_a_full_sort(size, count):
    scores = np.random.default_rng(size).integers(500, size=size).astype(float)
    assert find_top_indices(scores, count).tolist() == np.argsort(-scores, kind="stable")[:count].tolist()


def test_sft_reorders_only_the_top_results():
    rows = l2_normalize(np.random.default_rng(0).normal(size=(31, 4)))
    query, gallery = rows[:1], rows[1:]
    cosine_order = np.argsort(-gallery @ query[0])
    weights = np.exp(gallery[cosine_order[:10]] @ gallery[cosine_order[:10]].T / 0.1)
    sft_scores = weights / weights.sum(1, keepdims=True) @ gallery[cosine_order[:10]] @ query[0]
    actual = np.argsort(-next(compute_similarities(query, gallery, "sft", top=10)))
    assert actual.tolist() == [*cosine_order[np.argsort(-sft_scores)], *cosine_order[10:]]


def test_k_reciprocal_matches_set_based_reference():
    rows = l2_normalize(np.random.default_rng(0).normal(size=(70, 6)))
    distance = 1 - rows @ rows.T
    distance /= distance.max(1, keepdims=True)
    order = np.argsort(distance)

    def find_reciprocal_set(row, k):
        return {other for other in order[row, : k + 1] if row in order[other, : k + 1]}

    vectors = np.zeros((70, 70))
    for row in range(70):
        reciprocal_set = find_reciprocal_set(row, 20)
        half_sets = [find_reciprocal_set(other, 10) for other in reciprocal_set]
        members = list(
            reciprocal_set.union(*(group for group in half_sets if len(group & reciprocal_set) > 2 / 3 * len(group)))
        )
        vectors[row, members] = np.exp(-distance[row, members]) / np.exp(-distance[row, members]).sum()
    vectors = vectors[order[:, :6]].mean(1)
    jaccard = 1 - np.minimum(vectors[:5, None], vectors).sum(2) / np.maximum(vectors[:5, None], vectors).sum(2)
    expected = -(0.7 * jaccard + 0.3 * distance[:5])[:, 5:]
    np.testing.assert_allclose(list(compute_similarities(rows[:5], rows[5:], "k-reciprocal")), expected, atol=1e-9)
