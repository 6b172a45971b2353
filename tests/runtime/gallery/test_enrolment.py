"""Tags and enrolled people."""

import numpy as np
import pytest

import mslg
from mslg import Gallery, MslgError
from mslg.runtime.gallery import enrolled_photos
from mslg.runtime.gallery.tags import find_tagged_people
from tests.support.events import Walk
from tests.support.footage import get_person_crop, make_walk, track_walks
from tests.support.tracklets import APPEARANCES


@pytest.fixture
def enrolled_file(tmp_path, model_cache):
    """Return a gallery whose only person is the scenes' person 2, who is enrolled as Cy and tagged."""
    with Gallery(tmp_path / "people.db", create=True, model_cache=model_cache) as gallery:
        assert gallery.enroll("Cy", get_person_crop(2), tags=["watch"]) == 1
    return tmp_path / "people.db"


@pytest.fixture
def gallery(enrolled_file, model_cache):
    with Gallery(enrolled_file, model_cache=model_cache) as gallery:
        yield gallery


@pytest.fixture
def index_tuesday(enrolled_file, tuesday, model_cache):
    return lambda: mslg.reid(tuesday[0], detections=[tuesday[1]], gallery=enrolled_file, model_cache=model_cache)


def list_people(gallery):
    return [(person.identity, person.name, person.tags, len(person.sightings)) for person in gallery.people()]


def load_traces(gallery):
    """Return byte strings of the enrolment that must not outlive it."""
    blobs = [blob for row in gallery.database.execute("SELECT jpeg, embedding FROM enrolled_photos") for blob in row]
    return [b'"Cy" from', b"watch", *(blob[-40:] for blob in blobs)]


def test_enrolled_person_is_listed_and_later_recordings_get_their_name(gallery, index_tuesday):
    assert list_people(gallery) == [(1, "Cy", ["watch"], 0)]
    index_tuesday()
    assert list_people(gallery) == [(1, "Cy", ["watch"], 1), (2, "", [], 1)]
    assert gallery.people()[0].sightings[0].start_s == 1


def test_enrolment_names_the_stored_person_who_matches_the_photo(gallery_file, model_cache):
    with Gallery(gallery_file, model_cache=model_cache) as gallery:
        people_before = list_people(gallery)
        assert gallery.enroll("Ada", get_person_crop(0), tags=["watch"]) == 1
        with mslg.Tracker(gallery_file, model_cache=model_cache) as tracker:
            assert track_walks(tracker, [make_walk(0, 0, 3, 10, 300)], np.arange(0, 3, 0.2))[0][-1] == 1
        assert list_people(gallery) == [(1, "Ada", ["watch"], 3), *people_before[1:]]
        gallery.undo()
        assert (list_people(gallery)[0], gallery.enrolled()) == ((1, "", [], 3), [])


def test_running_tracker_matches_a_person_who_is_enrolled_meanwhile(gallery, enrolled_file, model_cache):
    with mslg.Tracker(enrolled_file, model_cache=model_cache) as tracker:
        track_walks(tracker, [make_walk(0, 0, 1, 10, 100)], np.arange(0, 1, 0.2))
        identity = gallery.enroll("Bob", get_person_crop(1))
        walks = [make_walk(1, 5, 7, 10, 150), make_walk(2, 5, 7, 420, 300)]
        assigned_ids = track_walks(tracker, walks, np.arange(5, 7, 0.2))
    assert (assigned_ids[1][-1], assigned_ids[2][-1]) == (identity, 1)


def test_reembedding_recomputes_the_enrolled_embeddings_from_their_crops(gallery, index_tuesday):
    expected = enrolled_photos.load_photo_embeddings(gallery.database, 1)
    enrolled_photos.set_photo_embedding(gallery.database, 1, np.ones(7))
    gallery.database.execute("UPDATE people SET appearance = zeroblob(28), weight = 1, revision = 1")
    gallery.database.execute("UPDATE model SET weights_hash = 'other weights'")
    with pytest.raises(MslgError, match="other weights"):
        gallery.enroll("Bob", get_person_crop(1))
    gallery.reembed()
    assert enrolled_photos.load_photo_embeddings(gallery.database, 1) == expected
    assert [person.name for person in index_tuesday().people] == ["Cy", ""]


@pytest.mark.parametrize("method", ["retention", "remove"])
def test_enrolled_person_outlives_their_sightings_until_forgotten(gallery, enrolled_file, index_tuesday, method):
    index_tuesday()
    gallery.tag(2, "staff")
    traces = load_traces(gallery)
    assert (gallery.forget(older_than_days=0) if method == "retention" else gallery.remove(1)) == 1
    assert list_people(gallery) == [(1, "Cy", ["watch"], 0)]
    assert b"staff" not in enrolled_file.read_bytes()
    assert gallery.forget(1) == 1
    assert not any(trace in enrolled_file.read_bytes() for trace in traces)


@pytest.mark.parametrize("is_seen", [False, True])
def test_undo_of_an_enrolment_erases_it_and_keeps_later_sightings(gallery, enrolled_file, index_tuesday, is_seen):
    traces = load_traces(gallery)
    if is_seen:
        index_tuesday()
    gallery.undo()
    assert list_people(gallery) == ([(1, "", [], 1), (2, "", [], 1)] if is_seen else [])
    assert not any(trace in enrolled_file.read_bytes() for trace in traces)


def test_only_sighting_of_an_enrolled_person_can_be_rejected(gallery, index_tuesday):
    index_tuesday()
    assert gallery.review(gallery.people()[0].sightings[0].id, same=False) == 3
    assert list_people(gallery) == [(1, "Cy", ["watch"], 0), (2, "", [], 1), (3, "", [], 1)]


def test_enrolling_a_name_again_adds_photos_and_a_merge_keeps_them(gallery, index_tuesday):
    index_tuesday()
    assert gallery.enroll(" Cy ", get_person_crop(2), get_person_crop(2)[:, ::-1]) == 1
    assert enrolled_photos.list_photo_ids(gallery.database, 1) == [1, 2]
    gallery.name(2, "Robert")
    assert gallery.enroll("Bob", get_person_crop(1)) == 3
    assert [match.identity for match in gallery.search_enrolled(3)] == [2]
    gallery.name(2, "")
    gallery.merge(2, 3)
    assert (gallery.enrolled(), gallery.people()[1].name) == ([1, 2], "Bob")
    gallery.name(2, "Cy")
    with pytest.raises(MslgError, match="People 1, 2 are all named 'Cy'"):
        gallery.enroll("Cy", get_person_crop(2))


@pytest.mark.parametrize(
    ("name", "photo_count", "options", "message"),
    [
        (" ", 1, {}, "needs a name"),
        ("Bob", 0, {}, "at least one photo"),
        ("Bob", 2, {"box": (0, 0, 20, 50)}, "single photo"),
        ("Bob", 1, {"tags": [""]}, "A tag must be"),
    ],
)
def test_invalid_enrolment_changes_nothing(gallery, name, photo_count, options, message):
    with pytest.raises(MslgError, match=message):
        gallery.enroll(name, *[get_person_crop(1)] * photo_count, **options)
    assert (len(gallery.people()), len(gallery.history())) == (1, 1)


def test_tags_are_normalized_and_validated(site):
    site.index_file([Walk(0, 0, 2)], 0, 5)
    for tag in ("Café  Staff ", "CAFE\u0301 STAFF", "'); DROP TABLE tags;--"):
        site.gallery.tag(1, tag)
    assert site.gallery.people()[0].tags == ["'); drop table tags;--", "café staff"]
    assert find_tagged_people(site.database, ["Café Staff", "other"]) == {1}
    for tag in ("", "x" * 51, "a\x1b", "\udc80"):
        with pytest.raises(MslgError, match="A tag must be"):
            site.gallery.tag(1, tag)
    with pytest.raises(MslgError, match=r"no tag 'staff'.*café staff"):
        site.gallery.untag(1, "staff")


def test_tagged_person_survives_reindexing_that_misses_them(site):
    site.index_file([Walk(0, 0, 2), Walk(1, 0, 2), Walk(2, 0, 2)], 0, 5)
    site.gallery.tag(2, "staff")
    site.index_file([Walk(0, 0, 2)], 0, 5)
    assert list_people(site.gallery) == [(1, "", [], 1), (2, "", ["staff"], 0)]


def test_early_live_match_to_an_enrolled_person_is_corrected_and_they_stay_enrolled(site):
    identity = site.database.insert("people", name="Ada", pinned=True)
    enrolled_photos.add_photo(site.database, identity, b"jpeg", APPEARANCES[0])
    site.watch_walks([Walk(1, 0, 5, lookalike_s=0.5)], 0, 10)
    assert [(event["event"], event["identity"]) for event in site.read()[:1]] == [("appeared", 1)]
    assert list_people(site.gallery) == [(1, "Ada", [], 0), (2, "", [], 1)]
    site.assert_replay_matches_csv()
