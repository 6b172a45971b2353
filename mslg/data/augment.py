"""Batch augmentation on the training device."""

import math
from typing import Annotated

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, interpolate

Probability = Annotated[float, Field(ge=0, le=1)]


class AugmentConfig(BaseModel):
    """The probability that each transform is applied to an image."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    flip: Probability = 0.5
    erase: Probability = 0.4
    shift: Probability = 0
    box: Probability = 0  # a detector's loose, tight or partial box
    colour: Probability = 0
    grey: Probability = 0  # simulates a camera in night mode
    blur: Probability = 0  # defocus and low resolution
    occlude: Probability = 0  # occlusion by another person


def augment_images(images: Tensor, config: AugmentConfig, rng: np.random.Generator) -> Tensor:
    """Return an augmented copy of a uint8 NHWC batch."""
    images = images.clone()
    for probability, transform in (
        (config.flip, _flip),
        (config.occlude, _occlude),
        (config.shift, _shift),
        (config.box, _jitter_box),
        (config.colour, _jitter_colour),
        (config.grey, _to_greyscale),
        (config.blur, _blur),
        (config.erase, _erase),
    ):
        if len(indices := np.flatnonzero(rng.random(len(images)) < probability)):
            rows = _upload(indices, images, torch.int64)
            images.index_copy_(0, rows, transform(images.index_select(0, rows), rng))
    return images


def _upload(values: np.ndarray, reference: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Copy `values` to the device of `reference`, without waiting for that device's queued work."""
    return torch.as_tensor(values, dtype=dtype).to(reference.device, non_blocking=True)


def _gather_pixels(images: Tensor, rows: np.ndarray, columns: np.ndarray) -> Tensor:
    """Resample each image at its own row indices (batch, height) and column indices (batch, width)."""
    count, height, width, _ = images.shape
    row_indices = _upload((np.arange(count)[:, None] * height + rows).ravel(), images, torch.int64)
    byte_indices = _upload((3 * columns[..., None] + np.arange(3)).reshape(count, 1, -1), images, torch.int64)
    selected_rows = images.reshape(-1, 3 * width).index_select(0, row_indices).view(count, height, -1)
    return selected_rows.gather(2, byte_indices.expand_as(selected_rows)).view(images.shape)


def _fill_rectangles(images: Tensor, corners: np.ndarray, sizes: np.ndarray, fill: Tensor) -> Tensor:
    """Replace one rectangle of each image by `fill`. `corners` and `sizes` are (batch, 2): rows, then columns."""
    _, height, width, _ = images.shape
    rows, columns = np.arange(height) - corners[:, :1], np.arange(width) - corners[:, 1:]
    row_mask = _upload(255 * ((rows >= 0) & (rows < sizes[:, :1])), images, torch.uint8)
    column_mask = _upload(255 * ((columns >= 0) & (columns < sizes[:, 1:])).repeat(3, 1), images, torch.uint8)
    mask = (row_mask[:, :, None] & column_mask[:, None]).view(images.shape)
    return images ^ ((images ^ fill) & mask)  # on a CPU, torch.where is not vectorised for uint8


def _to_nchw(images: Tensor) -> Tensor:
    return images.permute(0, 3, 1, 2)


def _to_uint8_nhwc(planes: Tensor) -> Tensor:
    return planes.add_(0.5).clamp_(0, 255).byte().permute(0, 2, 3, 1)


def _flip(images: Tensor, rng: np.random.Generator) -> Tensor:
    return images.flip(2)


def _shift(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Translate each image by a whole number of pixels, which avoids interpolation blur."""
    _, height, width, _ = images.shape

    def shift_indices(length: int, max_shift: int) -> np.ndarray:
        padded = np.pad(np.arange(length), max_shift, "symmetric")
        return padded[rng.integers(2 * max_shift + 1, size=(len(images), 1)) + np.arange(length)]

    return _gather_pixels(images, shift_indices(height, height // 24), shift_indices(width, width // 12))


def _jitter_box(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Simulate an inaccurate detection box with a random scale and offset, which sometimes truncates the legs."""
    count = len(images)
    scales = np.exp(rng.uniform(np.log([0.7, 0.85]), np.log([1.3, 1.2]), (count, 2)))
    centre = rng.uniform(-1, 1, (count, 2)) * [0.12, 0.06]
    is_truncated = rng.random(count) < 0.2
    scales[is_truncated, 1] = rng.uniform(0.55, 0.85, is_truncated.sum())
    centre[is_truncated, 1] = scales[is_truncated, 1] - 1
    affine = np.concatenate([scales[:, :, None] * np.eye(2), centre[:, :, None]], 2)
    planes = _to_nchw(images).float()
    grid = affine_grid(_upload(affine, images), list(planes.shape), align_corners=False)
    return _to_uint8_nhwc(grid_sample(planes, grid, padding_mode="border", align_corners=False))


def _jitter_colour(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Randomise saturation, white balance, exposure and gamma. Hue is preserved, since it identifies a person."""
    count = len(images)
    saturation = rng.uniform(0.6, 1.3, (count, 1, 1))
    gain = np.exp(rng.normal(0, 0.2, (count, 1, 1)) + rng.normal(0, 0.06, (count, 1, 3)))
    matrix = (saturation * np.eye(3) + (1 - saturation) / 3) * gain / 255
    linear = (images.float().flatten(1, 2) @ _upload(matrix, images)).clamp_(1e-4, 1)
    gamma = _upload(np.exp(rng.normal(0, 0.2, (count, 1, 1))), images)
    return _to_uint8_nhwc(_to_nchw(linear.log_().mul_(gamma).exp_().mul_(255).view(images.shape)))


def _to_greyscale(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Convert with random channel weights around BT.601's, since monochrome sensors differ in spectral response."""
    weights = _upload(rng.dirichlet([6, 12, 2], (len(images), 1, 1)), images)
    return _to_uint8_nhwc(_to_nchw((images * weights).sum(3, keepdim=True))).expand(images.shape)


def _blur(images: Tensor, rng: np.random.Generator) -> Tensor:
    _, height, width, _ = images.shape
    blurred = []
    for group in _to_nchw(images).float().chunk(3):
        scale = rng.uniform(0.25, 0.75)
        size = math.ceil(height * scale), math.ceil(width * scale)
        downscaled = interpolate(group, size, mode="bilinear", antialias=True)
        blurred.append(interpolate(downscaled, (height, width), mode="bilinear"))
    return _to_uint8_nhwc(torch.cat(blurred))


def _occlude(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Cover the lower left or right of each image with the central columns of the previous image."""
    count, height, width, _ = images.shape
    tops = (rng.uniform(0, 0.4, count) * height).astype(int)
    widths = np.ceil(rng.uniform(0.2, 0.4, count) * width).astype(int)
    lefts = rng.integers(2, size=count) * (width - widths)
    rows = (np.arange(height) - tops[:, None]).clip(0)
    columns = (np.arange(width) + ((width - widths) // 2 - lefts)[:, None]).clip(0, width - 1)
    occluders = _gather_pixels(images.roll(1, 0), rows, columns)
    return _fill_rectangles(images, np.column_stack([tops, lefts]), np.column_stack([height - tops, widths]), occluders)


def _erase(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply random erasing (Zhong et al., AAAI 2020), filling with the ImageNet mean."""
    count, height, width, _ = images.shape
    areas, aspects = rng.uniform(0.02, 0.4, count) * height * width, np.exp(rng.uniform(-1.2, 1.2, count))
    sizes = np.minimum(np.sqrt([areas * aspects, areas / aspects]).T.round(), [height, width]).astype(int)
    corners = rng.integers([height, width] - sizes + 1)
    return _fill_rectangles(images, corners, sizes, _upload(np.tile([124, 116, 104], (width, 1)), images, torch.uint8))
