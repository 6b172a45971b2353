"""Helpers for the annotated clips: a directory with NAME.mp4, NAME.det.txt and NAME.gt.txt for each clip."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from mslg.data.layouts import Sample
from mslg.evaluation.retrieval import compute_similarities, score_rankings
from mslg.evaluation.tracks import score_tracks
from mslg.geometry import compute_iou
from mslg.images import crop_image
from mslg.rerank import l2_normalize
from mslg.runtime.detection.box_files import read_mot
from mslg.runtime.detection.stored_detections import StoredDetections
from mslg.runtime.tracking.config import TrackingConfig
from mslg.runtime.tracking.sampling import Sampler
from mslg.runtime.video.reader import VideoFile

SCENES = {
    "terrace": ["terrace-c0", "terrace-c1"],
    "mot16-09": ["mot16-09"],
    "tud-stadtmitte": ["tud-stadtmitte"],
    "pets09": ["pets09"],
}


def list_scene_files(clips_directory, scene, suffix):
    return [clips_directory / (clip + suffix) for clip in SCENES[scene]]


def score_live_rows(clips_directory, scene, rows):
    """Return tracking metrics for `rows` of clip name, frame number, identity and box."""
    lines = {clip: {} for clip in SCENES[scene]}
    for clip, frame_number, identity, (left, top, right, bottom) in rows:
        if identity:
            lines[clip][frame_number, identity] = (
                f"{frame_number},{identity},{left + 1},{top + 1},{right - left},{bottom - top}\n"
            )
    with tempfile.TemporaryDirectory() as output_directory:
        for clip, clip_lines in lines.items():
            Path(output_directory, f"{clip}.txt").write_text("".join(clip_lines.values()))
        return score_tracks(Path(output_directory), list_scene_files(clips_directory, scene, ".gt.txt"))


def generate_labelled_crops(clips_directory, clip):
    """Yield the true id, time_s and crop of each detection that matches exactly one ground-truth box, at 5 Hz."""
    ground_truth, stored_detections, sampler = (
        read_mot(clips_directory / f"{clip}.gt.txt"),
        StoredDetections(clips_directory / f"{clip}.det.txt", VideoFile(clips_directory / f"{clip}.mp4").size),
        Sampler(TrackingConfig()),
    )
    ground_truth = ground_truth[(ground_truth[:, 6] == 1) & (ground_truth[:, 7] == 1)]
    ground_truth[:, 4:6] += ground_truth[:, 2:4]
    for frame_number, time_s, read_rgb, _ in VideoFile(clips_directory / f"{clip}.mp4").read_frames():
        frame_annotations = ground_truth[ground_truth[:, 0] == frame_number]
        if sampler.should_sample(time_s) and len(frame_annotations):
            image, detections = read_rgb(), stored_detections.get_raw_detections(frame_number).to_rows()
            for box, ious in zip(detections, compute_iou(detections, frame_annotations[:, 2:6]), strict=True):
                if ious.max() >= 0.5 and np.count_nonzero(ious > 0.3) == 1:
                    yield int(frame_annotations[ious.argmax(), 1]), time_s, crop_image(image, box[:4]).copy()


def match_ground_truth_ids(result_file, ground_truth_file):
    """Map each predicted id to the ground-truth id that it overlaps most often."""
    predictions, ground_truth, votes = read_mot(result_file), read_mot(ground_truth_file), Counter()
    for rows in (predictions, ground_truth):
        rows[:, 4:6] += rows[:, 2:4]
    for row in predictions[::5]:
        frame_annotations = ground_truth[ground_truth[:, 0] == row[0]]
        votes.update(
            (int(row[1]), int(true_id))
            for true_id in frame_annotations[compute_iou(row[None, 2:6], frame_annotations[:, 2:6])[0] > 0.5, 1]
        )
    return dict(sorted(votes, key=votes.get))


def find_ground_truth_id(predictions, ground_truth, identity, frame):
    """Return the ground-truth id whose box is nearest to that of `identity` in `frame`.

    `predictions` and `ground_truth` are MOTChallenge rows.
    """
    [box] = predictions[(predictions[:, 0] == frame) & (predictions[:, 1] == identity), 2:6]
    frame_annotations = ground_truth[ground_truth[:, 0] == frame]
    return frame_annotations[np.abs(frame_annotations[:, 2:6] - box).sum(1).argmin(), 1]


def score_retrieval(clips_directory, clips, model):
    """Score retrieval of 1 s tracklets.

    A correct match must come from another camera or, if there is only one clip, from another 2 s interval.
    """
    tracklets = defaultdict(list)
    for clip in clips:
        for person, time_s, crop in generate_labelled_crops(clips_directory, clip):
            view = clip if len(clips) > 1 else str(time_s // 2)
            tracklets[Sample(Path(str(time_s // 1)), str(person), view)].append(crop)
    embeddings = l2_normalize(np.array([model.embed(crops).mean(0) for crops in tracklets.values()]))
    return score_rankings(compute_similarities(embeddings, embeddings), list(tracklets), list(tracklets))
