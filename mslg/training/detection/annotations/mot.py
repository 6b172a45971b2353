"""MOTChallenge's format: one file of boxes for a video or a directory of frames."""

from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from mslg.data.scenes import MAX_FRAMES, LabelledScene, Scene
from mslg.directories import is_system_file
from mslg.errors import MslgError
from mslg.evaluation.detections import MIN_VISIBILITY
from mslg.evaluation.ground_truth import Annotations, is_sequence_truth, read_annotations, require_people
from mslg.images import encode_jpeg
from mslg.runtime.detection.box_validation import find_geometry_error
from mslg.runtime.video.discovery import ANNOTATED_SUFFIX, VIDEO_SUFFIXES
from mslg.runtime.video.image_sequences import list_frame_files
from mslg.runtime.video.reader import VideoFile
from mslg.training.detection.annotations.boxes import make_labels, read_image_size

TRUTH_SUFFIX = ".gt.txt"


def is_truth_file(path: Path) -> bool:
    return is_sequence_truth(path) or path.name.endswith(TRUTH_SUFFIX)


def locate_footage(truth_file: Path) -> Path:
    """Return the directory of frames or the video that NAME/gt/gt.txt or NAME.gt.txt annotates."""
    if is_sequence_truth(truth_file):
        sequence = truth_file.parent.parent if truth_file.parent.name == "gt" else truth_file.parent
        candidates = list(sequence.iterdir())
    else:
        sequence = truth_file.with_name(truth_file.name.removesuffix(TRUTH_SUFFIX))
        candidates = [file for file in sequence.parent.iterdir() if file.stem == sequence.name]
    if sequence.is_dir() and list_frame_files(sequence):
        return sequence
    videos = [file for file in candidates if is_video_name(file.name)]
    if len(videos) != 1:
        raise MslgError(
            f"{truth_file}: expected its frames in {sequence / 'img1'} or one video, but found {len(videos)} videos. "
            f"Export it with its images, or put it beside its video as VIDEO_NAME{TRUTH_SUFFIX}."
        )
    return videos[0]


def is_video_name(name: str) -> bool:
    return name.lower().endswith(VIDEO_SUFFIXES) and not name.endswith(ANNOTATED_SUFFIX) and not is_system_file(name)


def read_sequence(truth_file: Path, footage: Path, person_classes: Collection[str]) -> list[LabelledScene]:
    """Return up to MAX_FRAMES evenly spaced frames that have a box. One without may be unannotated, not empty."""
    annotations = read_annotations(truth_file, person_classes)
    require_people(truth_file, annotations)
    annotated = np.unique(annotations.frames).astype(int)
    numbers = annotated[np.unique(np.linspace(0, len(annotated) - 1, MAX_FRAMES).round().astype(int))].tolist()
    scenes, size = _load_frames(footage, numbers) if footage.is_dir() else _decode_frames(footage, numbers)
    if missing_numbers := [number for number in numbers if number not in scenes]:
        raise MslgError(
            f"{truth_file} annotates frame {missing_numbers[0]}, which {footage} does not have. "
            "Give the footage that was annotated, with frames numbered from 1."
        )
    if error := find_geometry_error(annotations.boxes, size):
        raise MslgError(f"{truth_file}: {error}")
    return [
        LabelledScene(scenes[number], _make_frame_labels(annotations.select_frame(number), size)) for number in numbers
    ]


def _make_frame_labels(frame: Annotations, size: tuple[int, int]) -> np.ndarray:
    """Return labels in which distractors and mostly hidden people are IGNORED, as they are in the detector's score."""
    is_kept, is_counted = frame.is_person | frame.is_distractor, frame.is_counted & (frame.visibility >= MIN_VISIBILITY)
    return make_labels(frame.boxes[is_kept], is_counted[is_kept], size)


def _load_frames(directory: Path, numbers: Sequence[int]) -> tuple[dict[int, Scene], tuple[int, int]]:
    """Return the scenes by frame number, and the frame size. Files are numbered by name, or else in order."""
    files = list_frame_files(directory)
    by_name = {int(file.stem): file for file in files if file.stem.isdecimal()}
    # Names that start at 0, or far above the annotated frames as timestamps do, are not frame numbers.
    is_numbered_by_name = len(by_name) == len(files) and 1 <= min(by_name) <= numbers[0]
    by_number = by_name if is_numbered_by_name else dict(enumerate(files, 1))
    return {number: Scene(file) for number, file in by_number.items()}, read_image_size(files[0])


def _decode_frames(path: Path, numbers: Sequence[int]) -> tuple[dict[int, Scene], tuple[int, int]]:
    """Return the scenes of a video's frames `numbers`, and the frame size."""
    video, requested, scenes = VideoFile(path), set(numbers), {}
    with closing(video.read_frames()) as frames:
        for frame in frames:
            if frame.number in requested:
                scenes[frame.number] = Scene(path, frame.number, encode_jpeg(frame.rgb()))
            if frame.number >= numbers[-1]:
                break
    return scenes, video.size
