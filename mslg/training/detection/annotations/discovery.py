"""Discovery of a source's annotations, and of the splits that its paths name."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from mslg.data.scenes import PERSON, LabelledScene
from mslg.directories import list_files
from mslg.errors import MslgError
from mslg.filesystem import hash_files, make_absolute
from mslg.images import is_image_name
from mslg.runtime.video.image_sequences import list_frame_files
from mslg.tables import read_text
from mslg.training.detection.annotations import coco, mot, yolo
from mslg.training.detection.annotations.boxes import NamedBox, label_images

log = logging.getLogger(__name__)
# A directory such as val or train2017, or the end of a file name such as instances_val2017.json.
_SPLIT_NAME = re.compile(
    r"(?:^|[\W_])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test))\d*(?:_data)?$", re.I
)

ScenesBySplit = defaultdict[str, list[LabelledScene]]


class SceneSet(NamedTuple):
    """One source's labelled scenes. `validation` is empty unless the source has a validation split of its own."""

    training: list[LabelledScene]
    validation: list[LabelledScene]


def load_annotated_set(source: Path, person_classes: Collection[str] = ()) -> SceneSet | None:
    """Return the annotated scenes of `source`, or None if it has no annotations. A test split is omitted.

    Args:
        source: A directory, a video, a COCO file, a YOLO data.yaml or a MOTChallenge ground-truth file.
        person_classes: The names of the classes that are people. The default is the usual names.
    """
    source, suffix = make_absolute(source), source.suffix.lower()
    truth_beside = source.parent / f"{source.name if source.is_dir() else source.stem}{mot.TRUTH_SUFFIX}"
    splits: ScenesBySplit = defaultdict(list)
    if source.is_file() and mot.is_truth_file(source):
        splits["train"] = mot.read_sequence(source, mot.locate_footage(source), person_classes)
    elif truth_beside.is_file() and (list_frame_files(source) if source.is_dir() else mot.is_video_name(source.name)):
        splits["train"] = mot.read_sequence(truth_beside, source, person_classes)
    elif source.is_dir():
        splits = _load_directory(source, person_classes)
    elif suffix in yolo.YAML_SUFFIXES:
        splits = _load_yolo_dataset(source, person_classes)
    elif suffix == ".json":
        root = source.parent.parent if source.parent.name.lower() == "annotations" else source.parent
        splits = _load_images(root, _list_images(root), [source], person_classes, with_yolo=False)
    scenes = [scene for scenes in splits.values() for scene in scenes]
    if not scenes:
        if source.is_file() and suffix in (".json", ".txt", *yolo.YAML_SUFFIXES):
            raise MslgError(f"{source}: has no COCO, YOLO or MOTChallenge boxes. See docs/training.md for the layouts.")
        return None
    person_count = sum(int((labels[:, 4] == PERSON).sum()) for _, labels in scenes)
    log.info(
        f"{source}: {len(scenes):,} annotated images with {person_count:,} people. No teacher is used on this set."
    )
    if not splits["train"]:
        return SceneSet(scenes, [])
    if splits["test"]:
        log.info(f"{source}: the {len(splits['test']):,} images of its test split are not used.")
    return SceneSet(splits["train"], splits["val"])


def _get_split(root: Path, *paths: Path) -> str:
    """Return train, val or test: the first split that a name below `root` in any of `paths` ends in."""
    names = (name for path in paths for name in path.relative_to(root).parts)
    return next((str(match.lastgroup) for match in map(_SPLIT_NAME.search, names) if match), "train")


def _list_images(directory: Path) -> list[Path]:
    return [file for file in list_files(directory).files if is_image_name(file.name)]


def _load_directory(root: Path, person_classes: Collection[str]) -> ScenesBySplit:
    files = list_files(root).files
    footage_by_truth = {file: mot.locate_footage(file) for file in files if mot.is_truth_file(file)}
    covered = {
        file
        for footage in footage_by_truth.values()
        for file in (list_frame_files(footage) if footage.is_dir() else [footage])
    }
    image_paths = [file for file in files if is_image_name(file.name) and file not in covered]
    json_files = [file for file in files if file.suffix.lower() == ".json"]
    splits = _load_images(root, image_paths, json_files, person_classes, with_yolo=True)
    covered |= {scene.path for scenes in splits.values() for scene, _ in scenes}
    # MOT17 ships each sequence three times, once for each public detector.
    for truth_file in {_hash_sequence(*pair): pair[0] for pair in footage_by_truth.items()}.values():
        scenes = mot.read_sequence(truth_file, footage_by_truth[truth_file], person_classes)
        splits[_get_split(root, truth_file.parent)] += scenes
    if any(splits.values()):
        media = [file for file in files if is_image_name(file.name) or mot.is_video_name(file.name)]
        _warn_unannotated(root, [file for file in media if file not in covered])
    return splits


def _hash_sequence(truth_file: Path, footage: Path) -> str:
    return hash_files([truth_file, list_frame_files(footage)[0] if footage.is_dir() else footage])


def _load_images(
    root: Path,
    image_paths: Sequence[Path],
    json_files: Sequence[Path],
    person_classes: Collection[str],
    with_yolo: bool,
) -> ScenesBySplit:
    """Label the images that a COCO file lists and, `with_yolo`, the others that have a YOLO label file."""
    boxes_by_image: dict[Path, list[NamedBox]] = {}
    split_by_image = {}
    for file in json_files:
        if document := coco.read_document(file):
            for path, boxes in coco.read_boxes(file, document, image_paths).items():
                if not boxes_by_image.get(path):  # COCO's keypoint files repeat the images of its instance files
                    boxes_by_image[path], split_by_image[path] = (
                        boxes,
                        _get_split(root, file.with_suffix(""), path.parent),
                    )
    if with_yolo:
        boxes_by_image |= yolo.read_boxes([path for path in image_paths if path not in boxes_by_image])
    splits: ScenesBySplit = defaultdict(list)
    for labelled in label_images(root, dict(sorted(boxes_by_image.items())), person_classes):
        path = labelled.scene.path
        splits[split_by_image.get(path) or _get_split(root, path.parent)].append(labelled)
    return splits


def _load_yolo_dataset(path: Path, person_classes: Collection[str]) -> ScenesBySplit:
    splits: ScenesBySplit = defaultdict(list)
    if not (dataset := yolo.read_dataset_file(path)):
        return splits
    split_by_image: dict[Path, str] = {}
    for split, entries in (("val", dataset.val), ("train", dataset.train)):  # an image in both is trained on
        for entry in [entries] if isinstance(entries, str) else entries or []:
            split_by_image |= dict.fromkeys(_list_split_images(yolo.locate_split(path, dataset, entry)), split)
    boxes_by_image = yolo.read_boxes(list(split_by_image), dataset)
    _warn_unannotated(path, [image_path for image_path in split_by_image if image_path not in boxes_by_image])
    for labelled in label_images(path, boxes_by_image, person_classes):
        splits[split_by_image[labelled.scene.path]].append(labelled)
    return splits


def _list_split_images(location: Path) -> list[Path]:
    """Return the images in a directory or in a list file. CVAT prefixes the list's paths with `data/`."""
    if location.is_dir():
        return _list_images(location)
    paths = []
    for line in filter(None, map(str.strip, read_text(location).replace("\\", "/").splitlines())):
        candidates = location.parent / line, location.parent / line.removeprefix("data/")
        if not (path := next(filter(Path.is_file, candidates), None)):
            raise MslgError(
                f"{location}: the image {line} was not found. Correct it, or give the data set's directory."
            )
        paths.append(path)
    return paths


def _warn_unannotated(source: Path, paths: Sequence[Path]) -> None:
    if paths:
        log.warning(
            f"{source}: {len(paths):,} images or videos have no annotations and are skipped, such as {paths[0]}. "
            "An empty YOLO label file marks an image without people. For a teacher's labels, give them as another set."
        )
