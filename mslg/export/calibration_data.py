"""The real images used for INT8 calibration, parity checks and a bundle's reference outputs."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from mslg.data.dataset import Dataset
from mslg.data.scenes import load_scenes
from mslg.images import read_batch, stack_crops
from mslg.runtime.pipeline.sample import SAMPLE_VIDEO, load_sample_crops

_MAX_CROPS, _REFERENCE_CROP_COUNT, _MIN_PROBES = 341, 4, 16
# Pixel budgets limit the export time of models with large inputs.
_CALIBRATION_PIXELS, _PROBE_PIXELS = 300 * 128 * 64, 64 * 128 * 64
_MAX_SCENES = 96


class ExportInputs(NamedTuple):
    """Three uint8 RGB batches (n, height, width, 3)."""

    probes: np.ndarray  # the inputs of the parity checks
    calibration: np.ndarray
    reference: np.ndarray  # always from the sample clip, since it is stored in the distributed bundle


def load_embedder_inputs(dataset: Dataset | None, size: tuple[int, int]) -> ExportInputs:
    """Return crops of `size` (height, width) from `dataset` or, without one, from the sample clip."""
    sample_crops = load_sample_crops()
    crops = sample_batch = stack_crops(sample_crops, len(sample_crops), size)
    if dataset:
        samples = dataset.train or dataset.gallery or dataset.query
        crops = read_batch([samples[index].path for index in _sample_indices(len(samples), _MAX_CROPS)], size)
    probes, calibration = _split_probes(crops, max(_PROBE_PIXELS // (size[0] * size[1]), _MIN_PROBES))
    calibration = calibration[:: -(-calibration[..., 0].size // _CALIBRATION_PIXELS)]
    return ExportInputs(
        probes, calibration, sample_batch[:: len(sample_batch) // _REFERENCE_CROP_COUNT][:_REFERENCE_CROP_COUNT]
    )


def load_detector_inputs(data: Path | None, size: tuple[int, int]) -> ExportInputs:
    """Return scenes of `size` (height, width) from the images or videos at `data`, or else from the sample clip."""
    sample_scenes = load_scenes(SAMPLE_VIDEO)
    scenes = load_scenes(data) if data else sample_scenes
    indices = _sample_indices(len(scenes), _MAX_SCENES)
    probes, calibration = _split_probes(
        stack_crops((scenes[index].read() for index in indices), len(indices), size), _MIN_PROBES
    )
    # The reference has a quarter of the input's area, and covers a region of the sample clip that contains people.
    reference = sample_scenes[0].read()[None, 130 : 130 + size[0] // 2, 340 : 340 + size[1] // 2]
    return ExportInputs(probes, calibration, reference)


def _sample_indices(count: int, max_count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)[:max_count]


def _split_probes(images: np.ndarray, max_probes: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the probes and the calibration images. They share only one image, so that calibration is never empty."""
    return images[::4][:max_probes], np.concatenate([np.delete(images, np.s_[::4], 0), images[:1]])
