"""Pseudo-labels for scenes, fused from each teacher's cached detections."""

import hashlib
import zipfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from mslg.data.scenes import IGNORED, PERSON, Scene
from mslg.errors import MslgError
from mslg.filesystem import replace_atomically
from mslg.geometry import compute_iou
from mslg.images import crop_image
from mslg.progress import track_progress
from mslg.runtime.detection.detector import Detector
from mslg.training.detection.tiling import make_tiles, merge_tiles

_FUSION_IOU = 0.55
# A fused box gets the mean of this many top teacher scores, so a teacher that fails on a viewpoint does not lower it.
_MAX_VOTES = 2
_MIN_PERSON_SCORE, _MIN_IGNORED_SCORE = 0.5, 0.17
_NORMALISED_SCORES = (0.2, 0.4, 1)  # the low-confidence threshold, high-confidence threshold and maximum

DetectionsByScene = dict[tuple[Path, int], np.ndarray]  # keyed by a scene's path and frame number


def label_scenes(
    scenes: Sequence[Scene], teachers: Sequence[str], tiles_per_side: int, cache_directory: Path
) -> list[np.ndarray]:
    """Return (n, 5) labels for each scene: a box, then PERSON or IGNORED.

    Args:
        scenes: The scenes to label.
        teachers: Detectors, or paths of `.npz` teacher files.
        tiles_per_side: Rows and columns of the tile grid that each detector runs on.
        cache_directory: Where each detector's results are cached as a teacher file.
    """
    files = [
        Path(teacher)
        if teacher.endswith(".npz")
        else _cache_teacher_detections(teacher, scenes, tiles_per_side, cache_directory)
        for teacher in teachers
    ]
    teacher_outputs = [_read_teacher_file(file) for file in files]
    labels = []
    for scene in scenes:
        key = scene.path.resolve(), scene.frame
        if not (detections_by_teacher := [output[key] for output in teacher_outputs if key in output]):
            raise MslgError(f"No teacher file has an entry for {scene.path}. Add a teacher that does.")
        labels.append(fuse_detections(detections_by_teacher))
    return labels


def fuse_detections(detections_by_teacher: Sequence[np.ndarray]) -> np.ndarray:
    """Return one image's (n, 5) labels from each teacher's detections. Low-confidence boxes are labelled IGNORED."""
    detections = np.concatenate(detections_by_teacher)
    teacher_indices = np.repeat(
        np.arange(len(detections_by_teacher)), [len(teacher_detections) for teacher_detections in detections_by_teacher]
    )
    ious, is_unassigned = compute_iou(detections, detections), np.ones(len(detections), bool)
    vote_count, labels = min(_MAX_VOTES, len(detections_by_teacher)), []
    for seed_index in np.argsort(-detections[:, 4], kind="stable"):
        if not is_unassigned[seed_index]:
            continue
        iou_order = np.argsort(-ious[seed_index], kind="stable")
        cluster_indices = iou_order[is_unassigned[iou_order] & (ious[seed_index, iou_order] > _FUSION_IOU)]
        if not len(cluster_indices):
            continue  # a box with zero area
        members = detections[cluster_indices[np.unique(teacher_indices[cluster_indices], return_index=True)[1]]]
        is_unassigned[cluster_indices] = False
        score = np.sort(members[:, 4])[-vote_count:].sum() / vote_count
        if score >= _MIN_IGNORED_SCORE:
            box = np.average(members[:, :4], 0, members[:, 4])
            labels.append([*box, PERSON if score >= _MIN_PERSON_SCORE else IGNORED])
    return np.array(labels, np.float32).reshape(-1, 5)


def store_detections(file: Path, scenes: Sequence[Scene], detections: Sequence[np.ndarray]) -> None:
    """Write a teacher file. `detections` holds (n, 5) rows of left, top, right, bottom and score for each scene."""
    with replace_atomically(file) as temporary_path, temporary_path.open("wb") as output:
        np.savez(
            output,
            paths=np.array([str(scene.path.resolve()) for scene in scenes]),
            frames=np.array([scene.frame for scene in scenes]),
            counts=np.array([len(rows) for rows in detections]),
            detections=np.concatenate(detections, dtype=np.float32),
        )


def run_teacher(teacher: Detector, image: np.ndarray, tiles_per_side: int) -> np.ndarray:
    """Return (n, 5) detections from the whole RGB image and its tiles, with scores comparable between teachers."""
    low_score, high_score = teacher.format.weak_score, teacher.format.sure_score
    tiles = make_tiles(image.shape, tiles_per_side)
    by_tile = teacher.detect([image], low_score) + teacher.detect(
        [crop_image(image, tile) for tile in tiles[1:]], low_score
    )
    detections = merge_tiles(tiles, by_tile).to_rows()
    detections[:, 4] = np.interp(detections[:, 4], [low_score, high_score, 1], _NORMALISED_SCORES)
    return detections


def _cache_teacher_detections(
    teacher: str, scenes: Sequence[Scene], tiles_per_side: int, cache_directory: Path
) -> Path:
    """Run `teacher` on `scenes` unless its results are cached, and return the path of the teacher file."""
    versions = [(scene.path.resolve(), scene.frame, scene.path.stat().st_mtime_ns) for scene in scenes]
    file = (
        cache_directory
        / f"teacher-{hashlib.sha256(repr((teacher, tiles_per_side, versions)).encode()).hexdigest()[:16]}.npz"
    )
    if not file.exists():
        detections = []
        with (
            closing(Detector(teacher)) as detector,
            track_progress(f"Running {teacher}", len(scenes)) as update_progress,
        ):
            for scene in scenes:
                detections.append(run_teacher(detector, scene.read(), tiles_per_side))
                update_progress(len(detections))
        store_detections(file, scenes, detections)
    return file


def _read_teacher_file(file: Path) -> DetectionsByScene:
    try:
        with np.load(file) as stored:
            paths, counts, detections = stored["paths"].tolist(), stored["counts"], stored["detections"]
            frames = stored.get("frames", np.zeros(len(paths), int)).tolist()
        if detections.shape != (counts.sum(), 5) or not np.isfinite(detections).all():
            raise ValueError(
                f"`detections` must be finite with shape ({counts.sum()}, 5): got shape {detections.shape}"
            )
        rows = zip(paths, frames, np.split(detections, np.cumsum(counts)[:-1]), strict=True)
        return {((file.parent / path).resolve(), frame): scene_detections for path, frame, scene_detections in rows}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise MslgError(f"{file}: not a teacher file with `paths`, `counts` and `detections` ({error}).") from error
