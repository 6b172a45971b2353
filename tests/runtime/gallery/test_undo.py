"""Undo of edits to people. The footage is synthetic tracklets."""

import time
from contextlib import suppress

import numpy as np
import pytest

from mslg import ConflictError, Gallery, MslgError
from mslg.images import decode_image
from mslg.runtime.gallery import masks, tracklets
from mslg.runtime.tracking.occlusion import sweep_tracklet
from tests.support.events import Walk
from tests.support.footage import get_person_crop

# People 1 and 2 are in view together. Person 3 arrives 1 s after person 1 has left, and person 1 returns later.
WALKS = [Walk(0, 0, 3), Walk(1, 0.2, 2), Walk(2, 4, 7), Walk(0, 12, 15), Walk(3, 20, 23)]


@pytest.fixture
def gallery(site, model_cache):
    site.index_file(WALKS, 0, 30)
    with Gallery(site=site.site, model_cache=model_cache) as gallery:
        gallery.database.execute("PRAGMA synchronous = OFF")
        yield gallery


def dump_gallery(gallery):
    """Return everything that an edit can change, except the event log and the redirects of withdrawn ids."""
    database = gallery.database
    tables = ("tracklets", "crops", "masks", "tags", "different", "enrolled_photos", "edits", "edit_tracklets")
    rows = {table: sorted(database.execute(f"SELECT * FROM {table}"), key=repr) for table in tables}
    people = database.execute("SELECT id, name, pinned FROM people ORDER BY id")
    return rows | {"people": people, "versions": [gallery.get_version(id) for id, *_ in people]}


def get_start_times(gallery):
    """Return each person's sightings, by id, as whole seconds from the start of the first recording."""
    origin = gallery.recordings()[0].start
    return {
        person.identity: [round((sighting.start - origin).total_seconds()) for sighting in person.sightings]
        for person in gallery.people()
    }


def apply_random_edit(gallery, rng):
    people = gallery.people(thumbnails=False)
    person, *others = (people[index] for index in rng.integers(len(people), size=3))
    sighting = person.sightings[rng.integers(len(person.sightings))] if person.sightings else None
    name, tag = str(rng.choice(["Ada", "Zoë", ""])), str(rng.choice(["staff", "watch"]))
    match rng.choice(["name", "tag", "untag", "enroll", "merge", "merge", "split", "cut", "cut", "part", "review"]):
        case "name":
            gallery.name(person.identity, name)
        case "tag":
            gallery.tag(person.identity, tag)
        case "untag":
            gallery.untag(person.identity, tag)
        case "enroll":
            gallery.enroll(name, get_person_crop(rng.integers(4)), tags=[tag])
        case "merge":
            other_ids = [other.identity for other in others[: rng.integers(1, 3)]]
            gallery.merge(person.identity, *other_ids, force=rng.random() < 0.7)
        case "split" if sighting:
            gallery.split(person.identity, [sighting.id])
        case "cut" if sighting:
            gallery.split(person.identity, [sighting.id], rng.uniform(sighting.start_s, sighting.end_s))
        case "part" if sighting:
            gallery.split(person.identity, tracklets=[sighting.parts[-1].tracklet])
        case "review" if sighting:
            gallery.review(sighting.id, same=rng.random() < 0.3)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_edits_undone_in_reverse_restore_each_earlier_state(site, gallery, seed):
    rng = np.random.default_rng(seed)
    site.index_file([Walk(1, 28, 33), Walk(4, 29, 34)], 26, 36, camera="yard")
    masked = tracklets.load_tracklet(gallery.database, 1)
    masks.extend_mask(gallery.database, masked.id, masked.rows, sweep_tracklet(masked.rows))
    site.settle()
    states, redirects = [dump_gallery(gallery)], [[]]
    for step in range(1000):
        if step >= 30 and len(states) == 1:
            break
        if len(states) > 1 and (step >= 30 or rng.random() < 0.2):
            gallery.undo()
            del states[-1], redirects[-1]
        else:
            with suppress(MslgError):
                apply_random_edit(gallery, rng)
            if len(gallery.history(100)) == len(states):
                states.append(dump_gallery(gallery))
                redirects.append(gallery.database.execute("SELECT * FROM merges"))
        assert dump_gallery(gallery) == states[-1]  # also after a refused edit
        assert set(redirects[-1]) <= set(gallery.database.execute("SELECT * FROM merges"))
        if rng.random() < 0.3:
            site.assert_replay_matches_csv()
    site.assert_replay_matches_csv()
    assert step > 30
    with pytest.raises(MslgError, match="no edit to undo"):
        gallery.undo()


def test_undo_of_a_merge_restores_both_names_and_sightings_and_corrects_the_stream(site, gallery):
    gallery.name(1, "Ada")
    gallery.name(3, "Bob")
    gallery.tag(3, "Staff")
    site.settle()
    preview = gallery.preview_merge(1, 3)
    assert (preview.name, preview.lost_names, preview.tags, preview.conflicts) == ("Ada", {3: "Bob"}, ["staff"], [])
    gallery.merge(1, 3, versions=preview.versions)
    assert get_start_times(gallery) == {1: [0, 12], 2: [0], 4: [20]}
    assert gallery.people()[0].tags == ["staff"]
    site.settle()
    log_query = "SELECT sequence, body FROM events ORDER BY sequence"
    logged = site.database.execute(log_query)

    with Gallery(site=site.site) as other_client:
        assert other_client.undo().description == "Merge person 3 (Bob) into person 1 (Ada)"
    assert get_start_times(gallery) == {1: [0, 12], 2: [0], 3: [4], 4: [20]}
    assert [(person.name, person.tags) for person in gallery.people()[:3]] == [
        ("Ada", []),
        ("", []),
        ("Bob", ["staff"]),
    ]
    site.assert_replay_matches_csv()
    assert site.database.execute(log_query)[: len(logged)] == logged


def test_undo_of_a_merge_appends_a_corrected_event(site, gallery):
    site.settle()
    gallery.merge(1, 4)
    site.settle()
    gallery.undo()
    assert [(event["was"], event["identity"]) for event in site.settle() if event["event"] == "corrected"] == [(1, 4)]


def test_forced_merge_of_people_in_view_together_can_be_split_by_tracklet(gallery, tmp_path):
    assert "both in view of door" in gallery.preview_merge(1, 2).conflicts[0]
    with pytest.raises(MslgError, match=r"both in view of door.*--force"):
        gallery.merge(1, 2)
    gallery.merge(1, 2, force=True)
    assert [person.identity for person in gallery.report(tmp_path / "report")] == [1, 3, 4]
    _, second_part = gallery.people()[0].sightings[0].parts
    with pytest.raises(MslgError, match="Person 3 has no tracklet"):
        gallery.split(3, tracklets=[second_part.tracklet])
    assert gallery.split(1, tracklets=[second_part.tracklet]) == 5
    assert get_start_times(gallery) == {1: [0, 12], 3: [4], 4: [20], 5: [0]}


@pytest.mark.parametrize("source", ["file", "live"])
@pytest.mark.parametrize("merged_ids", [(1, 4), (4, 1)])
def test_footage_since_a_merge_goes_to_the_right_person_on_undo(site, gallery, source, merged_ids):
    gallery.merge(*merged_ids)
    (site.index_file if source == "file" else site.watch_walks)([Walk(0, 300, 303)], 300, 310)
    assert get_start_times(gallery)[merged_ids[0]] == [0, 12, 20, 300]
    site.settle()
    gallery.undo()
    assert get_start_times(gallery) == {1: [0, 12, 300], 2: [0], 3: [4], 4: [20]}
    assert not any(sighting.doubtful for person in gallery.people() for sighting in person.sightings[1:])
    site.assert_replay_matches_csv()


@pytest.mark.parametrize("edit", ["merge", "split"])
def test_live_camera_follows_an_undo_while_the_person_is_in_view(site, gallery, edit):
    walks = [Walk(3, 300, 320)]
    with site.watch(300) as process_frame:
        for step in range(125):
            process_frame(walks, 300 + step / 5)
            if step == 40 and edit == "merge":
                gallery.merge(1, 4)
            elif step == 40:
                gallery.split(4, [gallery.people()[3].sightings[1].id])
            elif step == 60:
                gallery.undo()
    assert get_start_times(gallery) == {1: [0, 12], 2: [0], 3: [4], 4: [20, 300]}
    assert gallery.people()[3].sightings[1].end_s == pytest.approx(20)
    site.assert_replay_matches_csv()


def test_undo_of_a_split_returns_later_footage_and_redirects_the_id(site, gallery):
    gallery.merge(1, 4)
    new_id = gallery.split(1, [gallery.people()[0].sightings[2].id])
    site.index_file([Walk(3, 300, 303)], 300, 310)
    assert get_start_times(gallery)[new_id] == [20, 300]
    gallery.undo()
    assert get_start_times(gallery)[1] == [0, 12, 20, 300]
    with pytest.raises(MslgError, match="merged into person 1"):
        gallery.name(new_id, "Ada")
    gallery.undo()
    assert get_start_times(gallery)[4] == [20, 300]


def test_undo_of_a_split_is_refused_once_both_people_are_seen_together(site, gallery):
    gallery.merge(1, 4)
    gallery.split(1, [gallery.people()[0].sightings[2].id])
    site.index_file([Walk(3, 300, 303), Walk(0, 300, 303)], 300, 310)
    expected = dump_gallery(gallery)
    with pytest.raises(ConflictError, match="later footage has both people in view of door"):
        gallery.undo()
    assert dump_gallery(gallery) == expected


def test_reindexing_keeps_names_and_tags_and_blocks_only_the_undo_of_a_merge(site, gallery):
    gallery.name(2, "Ada")
    gallery.merge(1, 4)
    gallery.tag(2, "staff")
    gallery.split(3, [gallery.people()[2].sightings[0].id], from_s=6.5)
    site.index_file(WALKS, 0, 30, noise_seed=1)
    assert [(person.name, person.tags) for person in gallery.people()[:2]] == [("", []), ("Ada", ["staff"])]
    while gallery.history()[0].kind != "merge":
        gallery.undo()
    assert get_start_times(gallery) == {1: [0, 12, 20], 2: [0], 3: [4]}
    with pytest.raises(ConflictError, match=r"indexed again.*--discard"):
        gallery.undo()
    assert (gallery.undo(discard=True).kind, gallery.undo().kind) == ("merge", "name")
    assert get_start_times(gallery)[1] == [0, 12, 20]


@pytest.mark.parametrize("undo_step", [None, 40, 74])
def test_live_camera_follows_the_later_part_of_a_cut_tracklet(site, gallery, undo_step):
    with site.watch(300) as process_frame:
        for step in range(75):
            process_frame([Walk(3, 300, 310)], 300 + step / 5)
            if step == 20:  # its crossings have stored part of the tracklet
                sighting = gallery.people()[3].sightings[1]
                new_id = gallery.split(4, [sighting.id], from_s=1)
            elif step == undo_step:
                gallery.undo()
    rows_by_person = {
        tracklet.person: tracklet.rows
        for tracklet in tracklets.load_tracklets(site.database, gallery.recordings()[-1].id)
    }
    times_s = {person: (5 * rows[:, 1]).round().tolist() for person, rows in rows_by_person.items()}
    assert times_s == ({4: list(range(51))} if undo_step else {4: list(range(5)), new_id: list(range(5, 51))})
    site.assert_replay_matches_csv()


def erase_source_of_merge(gallery, method):
    """Erase the person whom the recording at 300 s shows, and who has been merged into person 1."""
    recording_id = gallery.recordings()[1].id
    if method == "forget":
        gallery.forget(1)
    elif method == "split and forget":
        gallery.forget(gallery.split(1, [gallery.people()[0].sightings[-1].id]))
    elif method == "remove":
        gallery.remove(recording_id)
    else:
        gallery.database.execute("UPDATE tracklets SET added_at = 0 WHERE recording = ?", recording_id)
        gallery.forget(older_than_days=10_000)


@pytest.mark.parametrize("is_reindexed", [False, True])
@pytest.mark.parametrize("method", ["forget", "split and forget", "remove", "retention"])
def test_erasure_removes_a_person_from_the_history_bytes(site, gallery, method, is_reindexed):
    site.index_file([Walk(4, 300, 303)], 300, 310)
    gallery.name(2, "Unrelated")
    gallery.name(1, "Ada")
    gallery.name(5, "Secret First")
    gallery.tag(5, "secret tag")
    gallery.untag(5, "secret tag")
    gallery.name(5, "Secret Second")
    gallery.merge(1, 5)
    if is_reindexed:
        site.index_file([Walk(4, 300, 303)], 300, 310, noise_seed=1)
    secrets = [b"Secret First", b"Secret Second", b"secret tag"]
    assert all(secret in site.path.read_bytes() for secret in secrets)
    erase_source_of_merge(gallery, method)
    assert not any(secret in site.path.read_bytes() for secret in secrets)
    assert [edit.description for edit in gallery.history()] == ['Name person 2 "Unrelated"']
    assert gallery.database.execute("SELECT person FROM edit_people UNION ALL SELECT 0 FROM edit_tracklets") == [(2,)]


def test_merge_stays_undoable_when_part_of_its_footage_expires(gallery):
    gallery.merge(4, 1)
    gallery.database.execute("UPDATE tracklets SET added_at = 0 WHERE id = ?", gallery.people()[-1].sightings[0].id)
    gallery.forget(older_than_days=10_000)
    gallery.undo()
    assert get_start_times(gallery) == {1: [12], 2: [0], 3: [4], 4: [20]}


def test_retention_erases_old_history_entries(site, gallery):
    gallery.name(1, "Secret")
    gallery.name(1, "Ada")
    gallery.database.execute("UPDATE edits SET made_at = ?", time.time() - 10_001 * 86400)
    gallery.tag(1, "staff")
    gallery.forget(older_than_days=10_000)
    assert [edit.kind for edit in gallery.history()] == ["tag"]
    assert b"Secret" not in site.path.read_bytes()


STALE_EDITS = {
    "name": lambda gallery, version: gallery.name(1, "Ada", version=version),
    "tag": lambda gallery, version: gallery.tag(1, "watch", version=version),
    "untag": lambda gallery, version: gallery.untag(1, "staff", version=version),
    "merge": lambda gallery, version: gallery.merge(4, 1, versions={1: version}),
    "split": lambda gallery, version: gallery.split(1, [4], version=version),
    "review": lambda gallery, version: gallery.review(4, False, version=version),
    "forget": lambda gallery, version: gallery.forget(1, versions={1: version}),
}


@pytest.mark.parametrize("apply_edit", STALE_EDITS.values(), ids=STALE_EDITS)
def test_edit_with_a_stale_version_changes_nothing(gallery, apply_edit):
    gallery.tag(1, "staff")
    stale_version = gallery.get_version(1)
    gallery.merge(1, 3)  # which lengthens a sighting, and adds none
    expected = dump_gallery(gallery)
    with pytest.raises(ConflictError, match="Person 1 has been edited"):
        apply_edit(gallery, stale_version)
    assert dump_gallery(gallery) == expected
    apply_edit(gallery, gallery.get_version(1))
    assert dump_gallery(gallery) != expected


def test_version_changes_with_a_new_sighting_but_not_as_it_grows(site, gallery):
    versions = [gallery.get_version(4)]
    with site.watch(300) as process_frame:
        for step in range(175):
            process_frame([Walk(3, 300, 335)], 300 + step / 5)
            versions.append(gallery.get_version(4))
    assert len(gallery.people()[3].sightings[1].parts) > 1
    assert len({*versions, gallery.get_version(4)}) == 2


def test_undo_of_an_edit_that_is_no_longer_the_latest_is_refused(gallery):
    gallery.name(1, "Ada")
    seen_id = gallery.last_edit.id
    gallery.name(2, "Bob")
    with pytest.raises(ConflictError, match='The latest is edit 2: Name person 2 "Bob"'):
        gallery.undo(seen_id)
    gallery.undo(2)
    gallery.undo(seen_id)
    with pytest.raises(ConflictError, match="history is empty"):
        gallery.undo(seen_id)


@pytest.mark.slow
def test_crop_that_a_cut_extracts_shows_the_person_and_is_deleted_by_undo(gallery_file):
    with Gallery(gallery_file) as gallery:
        expected, sighting = dump_gallery(gallery), gallery.people()[0].sightings[1]
        crop_times_s = [crop.time_s for crop in tracklets.load_tracklet(gallery.database, sighting.id).crops]
        cut_s = sighting.end_s if sighting.end_s not in crop_times_s else sighting.start_s + 0.1
        gallery.split(1, [sighting.id], from_s=cut_s)
        new_crops = {row[2] for row in dump_gallery(gallery)["crops"]} - {row[2] for row in expected["crops"]}
        [extracted_jpeg] = new_crops
        assert np.abs(decode_image(extracted_jpeg) - get_person_crop(0).astype(int)).mean() < 10
        gallery.undo()
        assert dump_gallery(gallery) == expected
