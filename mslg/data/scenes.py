"""Loading of whole-scene images from directories and videos."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.directories import describe_skipped
from mslg.errors import MslgError
from mslg.images import decode_image, encode_jpeg, is_image_name, read_image
from mslg.runtime.video.discovery import list_videos
from mslg.runtime.video.reader import VideoFile

log = logging.getLogger(__name__)
PERSON, IGNORED = 1, -1  # the last column of a label
_MIN_FRAME_INTERVAL_S = 1.0  # closer frames are near duplicates
MAX_FRAMES = 1000  # per video


class Scene(NamedTuple):
    """An image file, or one frame of a video."""

    path: Path
    frame: int = 0  # the frame number in a video; 0 for an image file
    jpeg: bytes = b""  # frames stay in memory, so that no copy of the footage is left on disk

    def read(self) -> np.ndarray:
        return decode_image(self.jpeg) if self.frame else read_image(self.path)


class LabelledScene(NamedTuple):
    scene: Scene
    labels: np.ndarray  # (n, 5): a box, then PERSON or IGNORED


def load_scenes(source: Path) -> list[Scene]:
    """Return frames sampled from a video, or the images and sampled video frames under a directory."""
    if not source.is_dir():
        return _sample_frames(source)
    videos, other_files = list_videos(source)
    image_paths = sorted(path for path, _ in other_files if is_image_name(path.name) and path.is_file())
    for line in describe_skipped(
        entry for entry in other_files if not (is_image_name(entry.path.name) and entry.path.is_file())
    ):
        log.warning(line)
    scenes = [Scene(file) for file in image_paths] + [frame for video in videos for frame in _sample_frames(video)]
    if not scenes:
        raise MslgError(f"{source}: contains no images or videos. Check the path.")
    return scenes


def _sample_frames(path: Path) -> list[Scene]:
    video = VideoFile(path)
    interval_s = max(_MIN_FRAME_INTERVAL_S, (video.duration_s or 0) / MAX_FRAMES)
    scenes: list[Scene] = []
    next_sample_s = 0.0
    for frame in video.read_frames():
        if frame.time_s >= next_sample_s:
            scenes.append(Scene(path, frame.number, encode_jpeg(frame.rgb())))
            next_sample_s = frame.time_s + interval_s
    return scenes
