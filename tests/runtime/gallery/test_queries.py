"""Queries do not write, and in-memory indexes follow other connections' writes."""

from contextlib import closing

import numpy as np
import pytest

from mslg import Gallery, Tracker
from mslg.runtime.gallery import identities, tracklets
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.tracklets import TrackletState
from mslg.runtime.identity.search_index import SearchIndex
from mslg.runtime.pipeline.resolution.identity_cache import IdentityCache, update_appearances
from tests.support.footage import get_person_crop, make_walk, track_walks
from tests.support.tracklets import CONFIG


def search_ids(gallery, person_index, **criteria):
    return [match.identity for match in gallery.search(get_person_crop(person_index), **criteria)]


@pytest.mark.slow
def test_search_loads_only_changed_recordings(gallery_file, monkeypatch):
    loaded_ids, add_recordings = [], SearchIndex.add_recordings

    def record_loads(index, recordings):
        loaded_ids.extend(recording.id for recording in recordings)
        add_recordings(index, recordings)

    monkeypatch.setattr(SearchIndex, "add_recordings", record_loads)
    with Gallery(gallery_file) as gallery, Gallery(gallery_file) as editor:
        assert (search_ids(gallery, 0, camera="tuesday"), loaded_ids) == ([], [2])
        assert (search_ids(gallery, 0), search_ids(gallery, 3), loaded_ids) == ([1], [], [2, 1])
        with Tracker(gallery_file) as tracker:
            track_walks(tracker, [make_walk(3, 0, 2, 10, 200)], np.arange(0, 2, 0.2))
        assert (search_ids(gallery, 3), loaded_ids) == ([4], [2, 1, 3])
        editor.name(4, "Ada")
        assert (search_ids(gallery, 0, camera="tuesday"), loaded_ids) == ([], [2, 1, 3])
        editor.merge(1, 4)
        assert (search_ids(gallery, 3), loaded_ids) == ([1], [2, 1, 3, 3])
        editor.forget(3)
        assert (search_ids(gallery, 2), loaded_ids) == ([], [2, 1, 3, 3, 2])
        assert len(gallery._searcher._index) == tracklets.count_tracklets(gallery.database)
        gallery.forget(1, 2)
        assert len(gallery._searcher._index) == 0


@pytest.mark.slow
def test_queries_do_not_write_and_report_unresolved_tracklets(gallery_file, tmp_path, caplog):
    with Gallery(gallery_file) as gallery:
        gallery.database.execute("UPDATE tracklets SET person = NULL, log_odds = NULL WHERE person = 3")
        gallery.database.execute("UPDATE people SET appearance = NULL")
    content = gallery_file.read_bytes()
    with Gallery(gallery_file) as gallery:
        assert [person.identity for person in gallery.people() if person.sightings] == [1, 2]
        assert search_ids(gallery, 0) == [1]
        gallery.report(tmp_path / "report")
        gallery.clip(2, tmp_path / "clip.mp4", camera="tuesday")
        gallery.export(tmp_path / "dataset")
        IdentityCache(gallery.database).refresh()
    assert gallery_file.read_bytes() == content
    assert caplog.text.count("1 recording(s) have tracklets without ids") == 5


def test_identity_cache_sees_a_change_after_the_latest_revision_is_erased(gallery_file):
    with Gallery(gallery_file) as gallery:
        database, cache = gallery.database, IdentityCache(gallery.database)
        identities.invalidate_appearances(database, [1])
        update_appearances(database, CONFIG)
        assert cache.refresh() == {1, 2, 3}
        gallery.forget(1)
        update_appearances(database, CONFIG)
        assert (cache.refresh(), cache.get_ids(), cache.refresh()) == ({2}, {2, 3}, set())


def test_stored_tracklet_states(gallery_file):
    with closing(Database(gallery_file)) as database:
        database.execute("UPDATE tracklets SET person = NULL, log_odds = NULL WHERE id = 1")
        database.execute("UPDATE tracklets SET log_odds = NULL WHERE id = 4")
        tracklets.hold_tracklets(database, tracklets.load_tracklets_by_id(database, [2]))
        states = [tracklet.state for tracklet in tracklets.load_tracklets_by_id(database, [1, 2, 3, 4])]
    assert states == [TrackletState.UNRESOLVED, TrackletState.HELD, TrackletState.MATCHED, TrackletState.CONFIRMED]
