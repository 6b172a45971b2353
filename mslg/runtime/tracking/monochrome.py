"""Recognition of crops from a camera in night mode."""

import cv2
import numpy as np

_MAX_CHROMA_STD = 1.5  # in 8-bit levels; grey clothes on grey ground still give a colour camera 3 or more
_MIN_CAST = 0.15  # mean difference between adjacent channels, as a fraction of the mean level
_GRID_SIZE = (4, 8)  # width and height; averaging removes noise, and the effects of chroma subsampling
_MAX_RESIDUAL_LEVELS = 1.2
_MAX_RESIDUAL_FRACTION = 0.25  # of the chroma's standard deviation, which is large under a strong cast


def is_monochrome(rgb: np.ndarray) -> bool:
    """Return whether the (height, width, 3) uint8 image is grey, or is infrared with a purple or green cast."""
    chroma = np.diff(rgb[::2, ::2].reshape(-1, 3).astype(np.float32))
    if chroma.std(0).max() <= _MAX_CHROMA_STD:
        return True
    has_cast = np.abs(chroma.mean(0)).max() >= _MIN_CAST * rgb[::2, ::2].mean()
    return bool(has_cast and _is_colour_linear_in_brightness(rgb))


def _is_colour_linear_in_brightness(rgb: np.ndarray) -> bool:
    pixels = cv2.resize(rgb, _GRID_SIZE, interpolation=cv2.INTER_AREA).reshape(-1, 3).astype(np.float32)
    chroma, predictors = np.diff(pixels), np.vander(pixels.mean(1), 2)
    residuals = chroma - predictors @ np.linalg.lstsq(predictors, chroma, rcond=None)[0]
    max_residual = max(_MAX_RESIDUAL_LEVELS, _MAX_RESIDUAL_FRACTION * float(chroma.std(0).max()))
    return bool(residuals.std(0).max() <= max_residual)
