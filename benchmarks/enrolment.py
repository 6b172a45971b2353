"""Measure how often footage is matched rightly and wrongly to people who were enrolled from another camera's crops.

python -m benchmarks enrolment CLIPS_DIRECTORY [DATASET PEOPLE]

A visit is one person on one camera. It is matched if any of its boxes gets an enrolled id, even if a live camera
corrects that later. On the terrace, half of the people are enrolled at a time. Of the data set's people, 20 visitors
and 20 who never appear are enrolled at a time.
"""

import heapq
import random
import shutil
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import closing
from itertools import batched
from pathlib import Path

import numpy as np
from clips import generate_labelled_crops
from visitors import index_videos, load_image_paths, write_visitor_videos

import mslg
from mslg.geometry import compute_iou
from mslg.runtime.detection.box_files import read_mot
from mslg.runtime.detection.stored_detections import StoredDetections
from mslg.runtime.gallery.database import Database
from mslg.runtime.gallery.tracklets import load_tracklets
from mslg.runtime.pipeline.resolution.stored import resolve_stored_tracklets
from mslg.runtime.tracking.tracklet import BOX, FRAME
from mslg.runtime.video.reader import VideoFile

LIST_SIZE, LIST_COUNT = 20, 3  # enrolled visitors at a time, and the number of such lists
PHOTO_COUNTS = 1, 3
LIVE_FPS = 5


class Footage:
    """Videos with ground truth, which are embedded once and then matched to any number of enrolments."""

    def __init__(self, videos, scratch, model_cache):
        self._scratch, self._model_cache, self._videos = scratch, model_cache, videos
        self._truth = {video.stem: read_mot(video.with_suffix(".gt.txt")) for video in videos}
        self.visits = {(int(true_id), camera) for camera, rows in self._truth.items() for true_id in rows[:, 1]}
        self._embeddings = {}  # by camera and frame number
        self._unresolved_path = Path(tempfile.mkdtemp(dir=scratch), "people.db")
        index_videos(videos, gallery=self._unresolved_path, model_cache=model_cache)
        self._resolved_path = shutil.copy(self._unresolved_path, self._unresolved_path.with_name("resolved.db"))
        with closing(Database(self._unresolved_path)) as database:
            database.execute("UPDATE tracklets SET person = NULL, log_odds = NULL")
            database.execute("DELETE FROM people")

    def _open_gallery(self, path):
        gallery = mslg.Gallery(path, create=True, model_cache=self._model_cache)
        gallery.database.execute("PRAGMA synchronous = OFF")
        return gallery

    def _find_true_id(self, camera, frame_number, box):
        """Return the id of the only annotated person whom `box` overlaps, or None."""
        annotations = self._truth[camera][self._truth[camera][:, 0] == frame_number]
        corners = np.column_stack([annotations[:, 2:4], annotations[:, 2:4] + annotations[:, 4:6]])
        ious = compute_iou(np.array([box]), corners)[0]
        is_unambiguous = ious.max(initial=0) >= 0.5 and np.count_nonzero(ious > 0.3) == 1
        return int(annotations[ious.argmax(), 1]) if is_unambiguous else None

    def match_files(self, photos_by_person):
        """Return the (enrolled true id, visitor's true id, camera) of each match in the recordings."""
        with self._open_gallery(shutil.copy(self._unresolved_path, self._scratch / "files.db")) as gallery:
            true_ids = {gallery.enroll(str(person), *photos): person for person, photos in photos_by_person.items()}
            resolve_stored_tracklets(gallery.database)
            return self._list_matches(gallery, true_ids)

    def match_earlier_files(self, photos_by_person):
        """Like `match_files`, for people who are enrolled after the recordings were indexed."""
        with self._open_gallery(shutil.copy(self._resolved_path, self._scratch / "files.db")) as gallery:
            true_ids = {gallery.enroll(str(person), *photos): person for person, photos in photos_by_person.items()}
            return self._list_matches(gallery, true_ids)

    def _list_matches(self, gallery, true_ids):
        return {
            (true_ids[tracklet.person], self._find_true_id(recording.name, row[FRAME], row[BOX]), recording.name)
            for recording in gallery.recordings()
            for tracklet in load_tracklets(gallery.database, recording.id)
            if tracklet.person in true_ids
            for row in tracklet.rows
        }

    def match_live(self, photos_by_person):
        """Like `match_files`, for the ids that a tracker returns frame by frame."""
        (path := self._scratch / "live.db").unlink(missing_ok=True)
        with self._open_gallery(path) as gallery:
            true_ids = {gallery.enroll(str(person), *photos): person for person, photos in photos_by_person.items()}
        matches = set()
        with mslg.Tracker(path, model_cache=self._model_cache) as tracker, mslg.Embedder() as embedder:
            tracker.database.execute("PRAGMA synchronous = OFF")
            for time_s, camera, number, image, boxes in heapq.merge(*map(generate_frames, self._videos)):
                if (camera, number) not in self._embeddings:
                    self._embeddings[camera, number] = embedder.embed_boxes(image, boxes)
                matches |= {
                    (true_ids[person.identity], self._find_true_id(camera, number, person.box), camera)
                    for person in tracker.update(image, time_s, boxes, camera, None, self._embeddings[camera, number])
                    if person.identity in true_ids
                }
        return matches


SOURCES = {"files": Footage.match_files, "earlier files": Footage.match_earlier_files, "live": Footage.match_live}


def generate_frames(video):
    video_file = VideoFile(video)
    detections, stride = StoredDetections(video.with_suffix(".det.txt"), video_file.size), video_file.fps / LIVE_FPS
    for number, time_s, read_rgb, _ in video_file.read_frames():
        if (number - 1) % round(stride) == 0:
            yield time_s, video.stem, number, read_rgb(), detections.get_raw_detections(number).to_rows()


def select_evenly(photos, count):
    """Return up to `count` of `photos`, from the middles of equal parts of the sequence."""
    return [photos[index] for index in sorted({int((part + 0.5) * len(photos) / count) for part in range(count)})]


def print_rates(title, trials):
    """Print the outcomes of `trials`, each of which is a `Footage` and the enrolled people's photos by true id."""
    for photo_count in PHOTO_COUNTS:
        for source, find_matches in SOURCES.items():
            counts = Counter()
            for footage, photos_by_person in trials:
                selected = {person: select_evenly(photos, photo_count) for person, photos in photos_by_person.items()}
                matches = [(enrolled, visitor) for enrolled, visitor, _ in find_matches(footage, selected) if visitor]
                counts.update("right" if enrolled == visitor else "wrong" for enrolled, visitor in matches)
                counts["enrolled"] += sum(visitor in selected for visitor, _ in footage.visits)
                counts["all"] += len(footage.visits)
            print(
                f"{title}, {photo_count} photo(s), {source}: right in {counts['right']} of {counts['enrolled']} "
                f"enrolled visits, wrong in {counts['wrong']} of all {counts['all']} visits",
                flush=True,
            )


def make_terrace_trials(clips_directory, scratch, model_cache):
    trials = []
    for clip, photo_clip in (("terrace-c0", "terrace-c1"), ("terrace-c1", "terrace-c0")):
        footage, photos = Footage([clips_directory / f"{clip}.mp4"], scratch, model_cache), defaultdict(list)
        for person, _, crop in generate_labelled_crops(clips_directory, photo_clip):
            if len(crop) > 1.8 * crop.shape[1]:
                photos[person].append(crop)
        trials += [(footage, {person: photos[person] for person in sorted(photos)[half::2]}) for half in (0, 1)]
    return trials


def make_visitor_trials(dataset, visitor_count, scratch, model_cache):
    image_paths = load_image_paths(dataset)
    footage = Footage(write_visitor_videos(image_paths, scratch, visitor_count, 1.2), scratch, model_cache)
    photos = {
        person: [
            path
            for camera, paths in by_camera.items()
            if (person, f"c{camera}") not in footage.visits
            for path in paths
        ]
        for person, by_camera in image_paths.items()
    }
    visitors, candidates = {visitor for visitor, _ in footage.visits}, {person for person in photos if photos[person]}
    rng = random.Random(0)
    present, absent = (
        batched(rng.sample(sorted(people), LIST_SIZE * LIST_COUNT), LIST_SIZE)
        for people in (candidates & visitors, candidates - visitors)
    )
    return [
        (footage, {person: photos[person] for person in (*present_list, *absent_list)})
        for present_list, absent_list in zip(present, absent, strict=True)
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, mslg.ModelCache() as cache:
        print_rates("terrace", make_terrace_trials(Path(sys.argv[1]), Path(directory), cache))
        if sys.argv[3:]:
            visitor_trials = make_visitor_trials(Path(sys.argv[2]), int(sys.argv[3]), Path(directory), cache)
            print_rates(f"{sys.argv[3]} visitors", visitor_trials)
