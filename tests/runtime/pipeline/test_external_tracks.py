"""Ids for the tracks and embeddings of the caller's own pipeline."""

from types import SimpleNamespace

import numpy as np
import pytest

import mslg
from tests.support.footage import get_person_crop, make_walk, render_scene

pytestmark = pytest.mark.slow  # each test loads the models

CROSSING = [make_walk(0, 0, 4, 10, 400), make_walk(1, 0, 4, 420, 20, top=70)]


def run_tracker(tracker, walks, times, convert, camera="door"):
    """Map each true person to the set of (track, identity) that they get, from their first identity on.

    `convert(frame, boxes, true_ids, time_s)` returns the keyword arguments of `update`.
    """
    answers = {}
    for time_s in times:
        frame, rows = render_scene(walks, time_s)
        boxes = np.array([(x, y, x + w, y + h) for _, x, y, w, h in rows], np.float32).reshape(-1, 4)
        true_ids = np.array([row[0] for row in rows], int)
        arguments = {"frame": frame, "boxes": boxes} | convert(frame, boxes, true_ids, time_s)
        for person in tracker.update(time_s=time_s, camera=camera, **arguments):
            if person.identity or true_ids[person.index] in answers:
                answers.setdefault(true_ids[person.index], set()).add((person.track, person.identity))
    return answers


def use_true_ids(frame, boxes, true_ids, time_s):
    return {"track_ids": true_ids}


def make_track_rows(boxes, true_ids, *extra_columns):
    """Return rows of a box, a track id, a score and a class, and add a car."""
    rows = np.column_stack([boxes, true_ids, np.full(len(boxes), 0.9), 0 * true_ids, *extra_columns])
    return np.vstack([rows, [0, 0, 90, 40, 77, 0.9, 2, *[0] * len(extra_columns)]])


def make_supervision_detections(boxes, true_ids):
    supervision = pytest.importorskip("supervision")
    class_names = {"class_name": np.array(["person"] * len(boxes))}
    return supervision.Detections(boxes, class_id=0 * true_ids + 1, tracker_id=true_ids, data=class_names)


def make_ultralytics_result(boxes, true_ids):
    rows = pytest.importorskip("torch").tensor(make_track_rows(boxes, true_ids), requires_grad=True)
    return SimpleNamespace(orig_shape=(240, 480), boxes=SimpleNamespace(data=rows))


@pytest.mark.parametrize(
    "make_boxes",
    [
        make_track_rows,
        lambda boxes, true_ids: make_track_rows(boxes, true_ids, np.arange(len(boxes))),
        make_supervision_detections,
        make_ultralytics_result,
    ],
)
def test_other_libraries_tracks_keep_their_ids(make_boxes):
    with mslg.Tracker() as tracker:
        answers = run_tracker(
            tracker, CROSSING, np.arange(0, 4, 0.1), lambda _, boxes, ids, time_s: {"boxes": make_boxes(boxes, ids)}
        )
    assert answers == {0: {(0, 1)}, 1: {(1, 2)}}


def test_track_stays_one_person_across_gaps_tracklet_limits_and_changes_of_appearance(tmp_path):
    # One track shows three different people, so only the track id can hold it together.
    walks = [make_walk(0, 0, 8, 10, 300), make_walk(1, 10, 29, 20, 400), make_walk(2, 29.1, 33, 30, 90)]
    walks.append(make_walk(3, 45.3, 47, 300, 200))
    with mslg.Tracker(tmp_path / "g.db") as tracker:
        times = [*np.arange(0, 45, 0.2), *np.arange(45.05, 47, 0.1)]
        answers = run_tracker(tracker, walks, times, lambda _, boxes, ids, time_s: {"track_ids": 0 * ids + 2**40})
    assert set.union(*answers.values()) == {(2**40, 1)}
    assert len(answers) == 4
    with mslg.Gallery(tmp_path / "g.db") as gallery:
        assert [len(person.sightings) for person in gallery.people()] == [2]


def test_new_track_id_gets_the_same_person_after_an_absence_and_on_another_camera():
    with mslg.Tracker() as tracker:
        first = run_tracker(tracker, CROSSING, np.arange(0, 9, 0.2), use_true_ids)
        for camera in ("door", "hall"):
            answers = run_tracker(
                tracker,
                [make_walk(1, 20, 23, 30, 200)],
                np.arange(20, 23, 0.2),
                lambda _, boxes, ids, time_s: {"track_ids": ids + 50},
                camera,
            )
            assert answers == {1: {(51, identity) for _, identity in first[1]}}


@pytest.mark.parametrize(("should_flush", "return_s"), [(True, 10), (False, 70)])
def test_reused_track_id_is_a_new_person_after_flush_or_a_minute(should_flush, return_s):
    def use_one_id(frame, boxes, true_ids, time_s):
        return {"track_ids": 0 * true_ids}

    with mslg.Tracker() as tracker:
        run_tracker(tracker, CROSSING[:1], np.arange(0, 8, 0.2), use_one_id)
        if should_flush:
            tracker.flush()
        walks = [make_walk(2, return_s, return_s + 3, 30, 200)]
        assert run_tracker(tracker, walks, return_s + np.arange(0, 3, 0.2), use_one_id) == {2: {(0, 2)}}


def test_forgotten_person_is_not_restored_by_their_track_id(tmp_path):
    walks = [make_walk(0, 0, 3, 10, 200), make_walk(0, 9, 12, 10, 200)]
    with mslg.Tracker(tmp_path / "g.db") as tracker:
        assert run_tracker(tracker, walks, np.arange(0, 8, 0.2), use_true_ids) == {0: {(0, 1)}}
        with mslg.Gallery(tmp_path / "g.db") as gallery:
            gallery.forget(1)
        assert run_tracker(tracker, walks, np.arange(8, 12, 0.2), use_true_ids) == {0: {(0, 2)}}


def use_one_hot_embeddings(frame, boxes, true_ids, time_s):
    return {"embeddings": 3 * np.eye(16)[true_ids % 2]}


def test_supplied_embeddings_replace_the_embedder(monkeypatch):
    walks = [*CROSSING, make_walk(2, 9, 12, 30, 200)]  # person 2 has person 0's embedding
    with mslg.Tracker() as tracker:
        monkeypatch.setattr(mslg.Embedder, "embed_resized", None)
        answers = run_tracker(tracker, walks, np.arange(0, 12, 0.2), use_one_hot_embeddings)
        with pytest.raises(mslg.MslgError, match="every frame needs embeddings"):
            run_tracker(tracker, walks, [12], use_true_ids)
    assert [{identity for _, identity in answers[true_id]} for true_id in range(3)] == [{1}, {2}, {1}]


def test_gallery_accepts_only_its_own_models_embeddings(gallery_file):
    with mslg.Embedder(backend="cpu-fp32") as embedder, mslg.Tracker(gallery_file) as tracker:

        def embed_boxes(frame, boxes, true_ids, time_s):
            return {"embeddings": embedder.embed_boxes(frame, boxes), "track_ids": true_ids}

        def shuffle_embeddings(*arguments):
            return {"embeddings": embed_boxes(*arguments)["embeddings"][:, ::-1]}

        for convert in (use_one_hot_embeddings, shuffle_embeddings):
            with pytest.raises(mslg.MslgError, match="not from this tracker's model"):
                run_tracker(tracker, CROSSING, [0], convert)
        assert run_tracker(tracker, CROSSING, np.arange(0, 2, 0.2), embed_boxes) == {0: {(0, 1)}, 1: {(1, 2)}}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"track_ids": [1]}, "one integer for each of the 2 boxes"),
        ({"track_ids": [1, 2.5]}, "one integer for each of the 2 boxes"),
        ({"track_ids": [4, 4]}, "Track id 4 is on 2 people"),
        ({"track_ids": ["a", "b"]}, "track_ids is not a table of numbers"),
        ({"embeddings": np.ones((3, 8))}, "one row for each of the 2 boxes"),
        ({"embeddings": np.eye(2) * [1, 0]}, "zero or not finite"),
        ({"boxes": None, "track_ids": [1]}, "boxes is None"),
    ],
)
def test_invalid_track_ids_and_embeddings_are_rejected(arguments, message):
    with mslg.Tracker() as tracker, pytest.raises(mslg.MslgError, match=message):
        run_tracker(tracker, CROSSING, [0], lambda *_: arguments)


def test_box_without_a_track_gets_no_identity():
    with mslg.Tracker() as tracker:
        answers = run_tracker(tracker, CROSSING, np.arange(0, 2, 0.1), lambda _, b, ids, t: {"track_ids": ids - 1})
    assert answers == {1: {(0, 1)}}


def test_gallery_is_searched_by_embedding(gallery_file):
    with mslg.Embedder() as embedder, mslg.Gallery(gallery_file) as gallery:
        embeddings = embedder.embed([get_person_crop(1), get_person_crop(2)])
        matches = [gallery.search(embeddings[0]), gallery.search((7 * embeddings[1]).tolist())]
        assert [[match.identity for match in person_matches] for person_matches in matches] == [[2], [3]]
        with pytest.raises(mslg.MslgError, match=r"256 values from the gallery's model: got shape \(512,\)"):
            gallery.search(np.ones(512))
