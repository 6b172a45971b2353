from dataclasses import replace

import numpy as np
import pytest

from mslg.rerank import l2_normalize
from mslg.runtime.tracking.association import Associator
from mslg.runtime.tracking.config import TrackingConfig
from tests.support.tracklets import APPEARANCES, make_frame_features


def associate_frames(*frames, period_s=0.2):
    """Associate the detections in `frames`, and return a sorted list of each tracklet's left edges."""
    associator = Associator(TrackingConfig())
    ended = [
        tracklet
        for number, people in enumerate(frames)
        for tracklet in associator.update(make_frame_features(number * period_s, *people))
    ]
    return sorted(tracklet.take_snapshot().rows[:, 2].tolist() for tracklet in ended + associator.finish())


def test_crossing_people_keep_their_tracklets():
    rightward, leftward = list(range(0, 101, 20)), list(range(100, -1, -20))
    assert associate_frames(*([(0, a, 1), (1, b, 1)] for a, b in zip(rightward, leftward, strict=True))) == [
        rightward,
        leftward,
    ]


def test_ambiguous_match_starts_new_tracklets():
    assert associate_frames([(0, 100, 1), (0, 110, 1)], [(0, 104, 1), (0, 106, 1)]) == [[100], [104], [106], [110]]


def test_tracklet_continues_across_short_gap_only():
    detections = [(0, 50, 1)]
    assert associate_frames(detections, [], [], detections) == [[50, 50]]
    assert associate_frames(detections, [], [], [], detections) == [[50], [50]]
    assert associate_frames(detections, detections, period_s=2) == [[50, 50]]


def test_different_appearance_at_same_position_is_not_associated():
    assert associate_frames([(0, 50, 1)], [(1, 51, 1)]) == [[50], [51]]


def test_low_confidence_detection_only_extends_unmatched_tracklet():
    assert associate_frames([(0, 50, 1), (1, 300, 0)], [(0, 55, 0)], [(0, 60, 0), (0, 64, 1)]) == [[50, 55, 64]]


def test_tracklet_ends_at_max_duration_with_three_spaced_crops():
    associator = Associator(TrackingConfig())
    [first] = [
        tracklet
        for time_s in np.arange(0, 40, 0.2)
        for tracklet in associator.update(make_frame_features(time_s, (0, 50, 1)))
    ]
    assert 29.7 < first.take_snapshot().end_s < 30.1
    assert [crop.time_s for crop in first.take_snapshot().crops] == [0, 1, 2]


def track_embeddings(embeddings, track_id=None):
    """Return the tracklets of one stationary box that has each of `embeddings` in turn."""
    associator, ended = Associator(TrackingConfig()), []
    for number, embedding in enumerate(embeddings):
        features = make_frame_features(0.2 * number, (0, 50, 1))
        detections = replace(features.detections, embedding=l2_normalize(embedding)[None], track_id=track_id)
        ended += associator.update(features._replace(detections=detections))
    return [tracklet.take_snapshot() for tracklet in ended + associator.finish()]


# Their cosine of about 0.4 is high enough for a box that has not moved to be associated.
FIRST_PERSON, SECOND_PERSON = l2_normalize(0.8 * APPEARANCES[0] + APPEARANCES[[1, 2]])


@pytest.mark.parametrize("change_index", [9, 15, 27])
def test_tracklet_is_split_at_the_row_where_its_person_changes(change_index):
    first, second = track_embeddings([FIRST_PERSON] * change_index + [SECOND_PERSON] * 10)
    assert (len(first.rows), len(second.rows)) == (change_index, 10)
    assert (first.weight, second.weight) == pytest.approx((change_index, 10))
    np.testing.assert_allclose([first.embedding, second.embedding], [FIRST_PERSON, SECOND_PERSON], atol=1e-5)
    for tracklet in first, second:
        assert tracklet.crops
        assert all(tracklet.start_s <= crop.time_s <= tracklet.end_s for crop in tracklet.crops)


def test_one_outlying_crop_does_not_split_a_tracklet():
    assert len(track_embeddings([FIRST_PERSON] * 10 + [SECOND_PERSON] + [FIRST_PERSON] * 10)) == 1


def test_brief_different_start_does_not_split_a_tracklet():
    assert len(track_embeddings([FIRST_PERSON] * 3 + [SECOND_PERSON] * 20)) == 1


def test_external_track_is_not_split():
    assert len(track_embeddings([FIRST_PERSON] * 10 + [SECOND_PERSON] * 10, track_id=np.array([7]))) == 1
