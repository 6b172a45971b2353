"""Conversion of other libraries' images and tensors to NumPy."""

import sys
from typing import Any

import numpy as np

from mslg.errors import MslgError


def is_tensor(value: object) -> bool:
    """Return whether `value` is an array of a library other than NumPy, such as PyTorch, CuPy or JAX."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def convert_to_numpy(value: Any, name: str) -> np.ndarray:
    """Return a tensor on any device, an array or a nested sequence as a NumPy array. `name` prefixes errors."""
    try:
        if not is_tensor(value):
            return np.asarray(value)
        # PyTorch refuses to export a tensor that requires gradients.
        return np.from_dlpack(value.detach() if hasattr(value, "detach") else value, device="cpu")
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise MslgError(f"{name} cannot be converted to a NumPy array ({error}).") from error


def convert_to_table(value: Any, name: str) -> np.ndarray:
    """Return the same as `convert_to_numpy`, as float64."""
    array = convert_to_numpy(value, name)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise MslgError(f"{name} is not a table of numbers ({error}).") from error


def convert_to_rgb(image: Any, name: str) -> np.ndarray:
    """Return an image as a non-empty (height, width, 3) uint8 array, or raise an MslgError that starts with `name`.

    Args:
        image: An RGB uint8 array of that shape; a tensor, which may also be (3, height, width); or a PIL image, which
            is turned upright by its EXIF orientation.
    """
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(image, pillow.Image):
        image = _convert_pil_image(image, name)
    elif is_tensor(image):
        image = move_channels_last(convert_to_numpy(image, name))
    if not isinstance(image, np.ndarray):
        raise MslgError(f"{name} is a {type(image).__name__}. Pass an RGB uint8 array of shape (height, width, 3).")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise MslgError(
            f"{name} is {image.dtype} with shape {image.shape}. "
            "Pass a non-empty RGB uint8 array of shape (height, width, 3), with values from 0 to 255."
        )
    return image


def move_channels_last(images: np.ndarray) -> np.ndarray:
    """Convert (..., 3, height, width) `images` to (..., height, width, 3). Any other shape is returned unchanged."""
    is_channels_first = images.ndim >= 3 and images.shape[-3] == 3 and images.shape[-1] != 3
    return np.ascontiguousarray(np.moveaxis(images, -3, -1)) if is_channels_first else images


def _convert_pil_image(image: Any, name: str) -> np.ndarray:
    from PIL import ImageOps

    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 255, instead of scaling them
        raise MslgError(f"{name} has more than 8 bits per channel (mode {image.mode}). Load it with mslg.read_image.")
    return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))
