"""Provisional live ids, and late merges of two ids that prove to be one person. The footage is synthetic."""

import numpy as np
import pytest

from mslg.runtime.identity.config import IdentityConfig
from mslg.runtime.tracking.open_tracklet import OpenTracklet
from tests.support.events import Walk, replay

pytestmark = pytest.mark.slow  # each test loads the models

FIRST_VISIT = Walk(0, 0, 4)
DISGUISED_VISIT = Walk(0, 10, 32, disguise_s=7)  # for longer than a tracklet is revisable


@pytest.fixture(autouse=True)
def disable_tracklet_splits(monkeypatch):
    """Keep a disguised walk in one tracklet. A split would correct its id without a merge."""
    monkeypatch.setattr(OpenTracklet, "find_person_change", lambda self: None)


def watch_with_edit(site, walks, end_s, edit=None, edit_s=17):
    """Watch `walks` live, call `edit` at `edit_s`, and return the live `corrected` events."""
    with site.watch() as process_frame:
        for time_s in np.arange(5 * end_s) / 5:
            process_frame(walks, time_s)
            if edit and time_s == edit_s:
                edit()
    site.assert_replay_matches_csv()
    return [message for message in site.received if message["event"] == "corrected"]


def get_names(site):
    return {person.identity: person.name for person in site.gallery.people(thumbnails=False)}


def test_ids_are_merged_after_the_revision_period(site):
    [correction] = watch_with_edit(site, [FIRST_VISIT, DISGUISED_VISIT], 33)
    assert {correction["was"], correction["identity"]} == {1, 2}
    assert correction["time_s"] > DISGUISED_VISIT.start_s + IdentityConfig.live_revision_s
    assert list(get_names(site)) == [correction["identity"]]
    assert {event["identity"] for event in replay(site.received).values()} == {correction["identity"]}


def test_id_from_an_earlier_run_survives_a_merge(site):
    site.index_file([Walk(0, -7200, -7196)], -7200, -7190)
    [correction] = watch_with_edit(site, [DISGUISED_VISIT], 33)
    assert (correction["was"], correction["identity"], list(get_names(site))) == (2, 1, [1])


@pytest.mark.parametrize("named_id", [1, 2])
def test_named_id_survives_a_merge(site, named_id):
    watch_with_edit(site, [FIRST_VISIT, DISGUISED_VISIT], 33, lambda: site.gallery.name(named_id, "Ada"))
    assert get_names(site) == {named_id: "Ada"}


def test_merge_of_an_id_from_an_earlier_run_is_announced_without_a_track(site):
    site.index_file([Walk(0, -7200, -7196)], -7200, -7190)
    corrections = watch_with_edit(site, [DISGUISED_VISIT], 33, lambda: site.gallery.name(2, "Ada"))
    assert [(c["was"], c["identity"], c["track"]) for c in corrections if "recording" not in c] == [(1, 2, None)]
    assert get_names(site) == {2: "Ada"}


def test_ids_that_a_user_has_split_are_not_merged(site):
    def split_second_visit():
        site.gallery.split(1, [site.gallery.people()[0].sightings[1].id])

    watch_with_edit(site, [FIRST_VISIT, Walk(0, 10, 25)], 26, split_second_visit, edit_s=12)
    assert list(get_names(site)) == [1, 2]


def test_ids_that_were_seen_together_in_an_earlier_run_are_not_merged(site):
    site.index_file([Walk(0, -7200, -7196), Walk(1, -7200, -7196, (750, 50), lookalike_s=9)], -7200, -7190)
    watch_with_edit(site, [Walk(0, 0, 12)], 13)
    assert list(get_names(site)) == [1, 2]


def test_confident_detection_has_an_id_in_its_first_frame(site):
    with site.watch() as process_frame:
        assert [(event["event"], event["identity"]) for event in process_frame([FIRST_VISIT], 0)] == [("appeared", 1)]


@pytest.mark.parametrize("end_s", [1, 5], ids=["run ends", "run continues"])
def test_provisional_id_of_a_single_detection_is_withdrawn(site, end_s):
    [correction] = watch_with_edit(site, [Walk(0, 0, 0.1)], end_s)
    assert (correction["was"], correction["identity"]) == (1, None)
    assert not get_names(site)
    assert not replay(site.received)


def test_reflections_get_no_id_once_the_mirror_is_known(site):
    people = [Walk(true_id, 5 * true_id, 5 * true_id + 3, (100, 400)) for true_id in range(7)]
    reflections = [walk._replace(xs=(900, 600), score=0.9) for walk in people]
    site.watch_walks(people + reflections, 0, 35)
    site.assert_replay_matches_csv()
    arrivals = [event for event in site.received if event["event"] == "appeared" and event["time_s"] >= 15]
    assert [event["box"][0] < 500 for event in arrivals] == [True] * 4


def test_users_merge_of_a_young_track_is_not_revised(site):
    site.index_file([Walk(0, -7200, -7196)], -7200, -7190)
    watch_with_edit(site, [Walk(1, 0, 8)], 9, lambda: site.gallery.merge(1, 2), edit_s=2)
    assert list(get_names(site)) == [1]
