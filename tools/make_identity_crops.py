"""Write the crops on which a third-party embedder's preprocessing is validated, from mslg's tracks in the sample clip.

python tools/make_identity_crops.py

Inspect the image afterwards: each row must show one person, and no two rows the same one.
"""

import tempfile
from pathlib import Path

import numpy as np

import mslg
from mslg.geometry import compute_iou
from mslg.images import crop_image, encode_jpeg, resize_image
from mslg.runtime.detection.box_files import convert_mot_to_corners, read_mot
from mslg.runtime.inference.preprocessing import IDENTITY_CROP_SIZE, IDENTITY_CROPS
from mslg.runtime.pipeline.sample import SAMPLE_DETECTIONS, SAMPLE_VIDEO
from mslg.runtime.video.reader import VideoFile

CROPS_PER_PERSON, MAX_IOU, FRAME_MARGIN = 8, 0.03, 3

with tempfile.TemporaryDirectory() as results_directory:
    mslg.reid(SAMPLE_VIDEO, results_directory, detections=[SAMPLE_DETECTIONS])
    tracks = read_mot(Path(results_directory, "sample.txt"))
frame_numbers, identities, boxes = tracks[:, 0], tracks[:, 1], convert_mot_to_corners(tracks)[:, :4]
frames = {frame.number: frame.rgb() for frame in VideoFile(SAMPLE_VIDEO).read_frames()}

overlaps = (compute_iou(boxes, boxes) > MAX_IOU) & (frame_numbers[:, None] == frame_numbers)
max_corner = np.array(frames[1].shape[1::-1]) - FRAME_MARGIN
is_usable = (overlaps.sum(1) == 1) & (boxes[:, :2] > FRAME_MARGIN).all(1) & (boxes[:, 2:] < max_corner).all(1)

image_rows = []
for identity in np.unique(identities):
    indices = np.flatnonzero(is_usable & (identities == identity))
    indices = indices[np.linspace(0, len(indices) - 1, CROPS_PER_PERSON).round().astype(int)]
    crops = [crop_image(frames[int(frame_numbers[index])], boxes[index]) for index in indices]
    image_rows.append(np.hstack([resize_image(crop, IDENTITY_CROP_SIZE) for crop in crops]))
IDENTITY_CROPS.write_bytes(encode_jpeg(np.vstack(image_rows), quality=90))
