"""The bundled sample clip and its person crops."""

import numpy as np

from mslg.filesystem import ASSETS
from mslg.images import crop_image
from mslg.runtime.detection.stored_detections import StoredDetections
from mslg.runtime.video.reader import VideoFile

SAMPLE_VIDEO, SAMPLE_DETECTIONS = ASSETS / "sample.mp4", ASSETS / "sample.det.txt"


def load_sample_crops() -> list[np.ndarray]:
    """Return an RGB crop, (height, width, 3) uint8, for each stored detection in every fourth frame."""
    video, crops = VideoFile(SAMPLE_VIDEO), []
    detections = StoredDetections(SAMPLE_DETECTIONS, video.size)
    for frame in video.read_frames():
        if frame.number % 4 == 1:
            rgb = frame.rgb()
            crops += [crop_image(rgb, box).copy() for box in detections.get_raw_detections(frame.number).xyxy]
    return crops
