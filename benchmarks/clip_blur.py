"""Measure how often a clip leaves a bystander's head sharp, and how much of its subject it shows.

python -m benchmarks clip_blur CLIPS_DIRECTORY

Each stored box that lies on an annotated person is a subject. Heads and bodies are fixed fractions of the annotated
boxes, without what a nearer annotated person covers. A head is exposed if over 40% of it is visible and not blurred.
"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import mslg
from mslg.geometry import compute_intersections, compute_iou, get_sizes
from mslg.images import crop_image
from mslg.runtime.gallery.recordings import load_frame_times
from mslg.runtime.gallery.tracklets import load_tracklets
from mslg.runtime.results.bystanders import SubjectMasker, load_bystander_regions
from mslg.runtime.results.indexed_frames import read_indexed_frames
from mslg.runtime.tracking.tracklet import BOX, FRAME

CLIPS = "mot16-09", "tud-stadtmitte", "terrace-c0"
PERSON_CLASSES = 1, 2, 7
HEAD, BODY = np.array([[0.3, 0], [0.7, 0.15]]), np.array([[0.125, 0.15], [0.875, 1]])  # corners, as fractions of a box


def get_part(box, corners):
    return (box[:2] + corners * get_sizes(box)).ravel()


def draw_people(size, boxes):
    """Return an image of the index in `boxes` of the nearest person at each pixel, or -1."""
    labels = np.full(size, -1, np.int8)
    for index in np.argsort(boxes[:, 3]):
        for corners in (HEAD, BODY):
            crop_image(labels, get_part(boxes[index], corners))[:] = index
    return labels


def count_pixels(mask, labels, boxes, index, corners):
    """Return the numbers of sharp and of visible pixels in one part of the person at `index`."""
    part = get_part(boxes[index], corners)
    is_visible = crop_image(labels, part) == index
    return np.count_nonzero(is_visible & (crop_image(mask, part) > 0)), np.count_nonzero(is_visible)


def measure_clip(gallery, truth):
    database, [recording], counts = gallery.database, gallery.recordings(), Counter()
    maskers = {
        tracklet: SubjectMasker(load_bystander_regions(database, recording, [tracklet]), gallery.load_detector())
        for tracklet in load_tracklets(database, recording.id)
        if tracklet.person
    }
    for frame in read_indexed_frames(recording, load_frame_times(database, recording.id), 1, recording.frames):
        subjects = [(masker, row[BOX]) for t, masker in maskers.items() for row in t.rows if row[FRAME] == frame.number]
        annotations = truth[truth[:, 0] == frame.number]
        if not subjects or not len(annotations):
            continue
        boxes = np.column_stack([annotations[:, 2:4], annotations[:, 2:4] + annotations[:, 4:6]]) - 1
        rgb, labels = frame.rgb(), draw_people(recording.size, boxes)
        for masker, box in subjects:
            mask, ious = masker.compute_mask(rgb, box, frame.time_s), compute_iou(box[None], boxes)[0]
            if ious.max() < 0.5:
                continue
            counts["boxes"] += 1
            for name, corners in (("head", HEAD), ("body", BODY)):
                sharp_count, visible_count = count_pixels(mask, labels, boxes, ious.argmax(), corners)
                counts.update({f"sharp {name}": sharp_count, name: visible_count})
            for index in set(np.flatnonzero(compute_intersections(box[None], boxes)[0])) - {ious.argmax()}:
                head_area = get_sizes(get_part(boxes[index], HEAD)).prod()
                counts["exposed"] += count_pixels(mask, labels, boxes, index, HEAD)[0] > 0.4 * head_area
    return counts


for clip in CLIPS:
    video = Path(sys.argv[1], f"{clip}.mp4")
    truth = np.loadtxt(video.with_suffix(".gt.txt"), delimiter=",")
    with tempfile.TemporaryDirectory() as scratch:
        mslg.reid(video, gallery=Path(scratch, "people.db"))
        with mslg.Gallery(Path(scratch, "people.db")) as gallery:
            counts = measure_clip(gallery, truth[np.isin(truth[:, 7], PERSON_CLASSES)])
    print(
        f"{clip}: {counts['exposed']} exposed heads in {counts['boxes']} boxes. Sharp: "
        f"{counts['sharp head'] / counts['head']:.0%} of the subject's head, "
        f"{counts['sharp body'] / counts['body']:.0%} of their body",
        flush=True,
    )
