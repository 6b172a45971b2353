"""The detector's training task: its network, objective and scenes."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mslg.data.augment import AugmentConfig, augment_images
from mslg.data.mosaic import MosaicGenerator
from mslg.data.scenes import PERSON, LabelledScene, load_scenes
from mslg.errors import MslgError
from mslg.evaluation.detections import GroundTruth, compute_average_precision
from mslg.models.checkpoint import load_network
from mslg.models.detector import PersonDetector
from mslg.runtime.detection.formats import MSLG
from mslg.runtime.inference.bundle import locate_checkpoint
from mslg.training.config import DetectorTraining
from mslg.training.detection.annotations.discovery import SceneSet, load_annotated_set
from mslg.training.detection.labels import label_scenes
from mslg.training.detection.objective import DetectionObjective
from mslg.training.task import Infer, Layers

log = logging.getLogger(__name__)
_MAX_VALIDATION_SCENES = 200  # keeps validation a small fraction of an epoch


class DetectorTask:
    """Trains the detector on mosaics. Each source is a set of scenes, and an epoch has one mosaic per scene."""

    score_name = "held-out AP"
    max_loader_processes = 16  # each mosaic decodes several images

    def __init__(
        self, sources: Sequence[Path], config: DetectorTraining, cache_directory: Path, is_resuming: bool
    ) -> None:
        self._config = config
        self.network = network = _create_initial_network(config, is_resuming)
        self.objective = DetectionObjective(network)
        self.layers = Layers(
            stem=network.stem,
            backbone=[network.stem, network.stages],
            hidden=[network.stages, network.laterals, network.mixers, network.heads],
        )
        sets, held_out = _split_sets(_load_labelled_sets(sources, config, cache_directory), config)
        scenes = [scene for scenes in sets for scene in scenes]
        if not (person_count := sum(int((labels[:, 4] == PERSON).sum()) for _, labels in scenes)):
            raise MslgError("The training images have no labelled people. Give data with people, or another --teacher.")
        self.data_summary = f"{len(scenes):,} images with {person_count:,} people; {len(held_out):,} are held out"
        log.info(f"Training on {self.data_summary}.")
        self._mosaics = MosaicGenerator(sets, config.mosaic, config.seed)
        self._held_out = held_out[:: len(held_out) // _MAX_VALIDATION_SCENES + 1]
        self.has_validation_set = any((labels[:, 4] == PERSON).any() for _, labels in self._held_out)
        self.batches_per_epoch = len(scenes) / config.batch_mosaics
        scene_keys = [(scene.path.name, scene.frame, len(labels)) for scene, labels in scenes]
        self.fingerprint = hashlib.sha256(repr(scene_keys).encode()).hexdigest()

    def load_batch(self, index: int) -> tuple[Tensor, Tensor]:
        """Return uint8 mosaics (batch, side, side, 3), and labels (batch, boxes, 5) padded with zeros."""
        config, rng = self._config, np.random.default_rng([self._config.seed, index])
        images, labels = zip(*(self._mosaics.generate_mosaic(rng) for _ in range(config.batch_mosaics)), strict=True)
        padded = np.zeros((len(labels), max(1, *map(len, labels)), 5), np.float32)
        for row, mosaic_labels in zip(padded, labels, strict=True):
            row[: len(mosaic_labels)] = mosaic_labels
        return torch.from_numpy(np.stack(images)), torch.from_numpy(padded)

    def augment_batch(self, index: int, batch: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        (images, labels), mosaic = batch, self._config.mosaic
        augment_config = AugmentConfig(flip=0, erase=0, colour=mosaic.colour, blur=mosaic.blur)
        return augment_images(images, augment_config, np.random.default_rng([self._config.seed, index, 1])), labels

    def compute_validation_score(self, infer: Infer) -> float:
        """Return AP in percent on the held-out scenes, with their labels as ground truth."""
        detections, ground_truths = [], []
        for scene, labels in self._held_out:
            image = scene.read()
            layout = MSLG.compute_input_layout(image.shape[:2])
            detections.append(MSLG.decode_detections([infer(layout.apply(image)[None])[0]], layout))
            ground_truths.append(GroundTruth(labels[labels[:, 4] == PERSON, :4], labels[labels[:, 4] != PERSON, :4]))
        return compute_average_precision(detections, ground_truths)


def _create_initial_network(config: DetectorTraining, is_resuming: bool) -> PersonDetector:
    if config.init in ("imagenet", "random"):
        return PersonDetector(config.model, pretrained=config.init == "imagenet" and not is_resuming)
    network = load_network(locate_checkpoint(config.init, "detector"))
    assert isinstance(network, PersonDetector)
    return network


def _load_labelled_sets(
    sources: Sequence[Path], config: DetectorTraining, cache_directory: Path
) -> dict[Path, SceneSet]:
    """Return each source's scenes, labelled by its own annotations if it has any, or else by the teachers."""
    names = [source.name for source in sources]
    if unknown_names := {*config.held_out_sets, *config.empty_sets} - set(names):
        raise MslgError(f"There is no set {min(unknown_names)!r}. The sets given are {', '.join(names)}.")
    sets, unlabelled = {}, {}
    for source in sources:
        if source.name in config.empty_sets:
            sets[source] = SceneSet(
                [LabelledScene(scene, np.empty((0, 5), np.float32)) for scene in load_scenes(source)], []
            )
        elif config.annotations and (annotated_set := load_annotated_set(source, config.person_classes)):
            sets[source] = annotated_set
        else:
            unlabelled[source] = load_scenes(source)
    if scenes_to_label := [scene for scenes in unlabelled.values() for scene in scenes]:
        teacher_labels = iter(label_scenes(scenes_to_label, config.teachers, config.teacher_tiles, cache_directory))
        for source, scenes in unlabelled.items():
            sets[source] = SceneSet([LabelledScene(scene, next(teacher_labels)) for scene in scenes], [])
    return {source: sets[source] for source in sources}


def _split_sets(
    sets: dict[Path, SceneSet], config: DetectorTraining
) -> tuple[list[list[LabelledScene]], list[LabelledScene]]:
    """Return the training sets and the held-out scenes. Splits are contiguous, as adjacent frames are similar."""
    training, held_out = [], []
    for source, (scenes, validation_scenes) in sets.items():
        if config.held_out_sets or validation_scenes:
            training_count = 0 if source.name in config.held_out_sets else len(scenes)
        else:
            training_count = len(scenes) - int(config.holdout * len(scenes))
        training += [scenes[:training_count]] if training_count else []
        held_out += scenes[training_count:] + validation_scenes
    return training, held_out
