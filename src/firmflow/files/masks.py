"""Reader for masks stored as images or arrays."""

from pathlib import Path

import numpy as np

from firmflow.errors import InputError
from firmflow.files.images import read_image


def read_mask(path: str | Path) -> np.ndarray:
    """Return an (H, W) boolean mask of the pixels with non-zero intensity.

    In a lossy file, or one with no zero pixel, the threshold is half of the maximum intensity instead.
    Intensity is the maximum over the channels. If any pixel is less than half opaque, intensity is alpha
    instead, so strokes of any colour on a transparent layer are selected. EXIF orientation is applied.
    """
    image = read_image(path)
    if len(image.planes) > 1:
        raise InputError(f"The mask {path} has {len(image.planes)} planes; expected 1.")
    if image.alpha is not None and image.alpha.min() < image.max_value / 2:
        intensity = image.alpha[0]
    else:
        intensity = image.fill_nodata(0)[0].max(-1)
    if not np.isfinite(intensity).all() or intensity.min() < 0:
        raise InputError(f"The mask {path} contains NaN, infinite or negative values. Use 0 and 1.")
    if image.compressed or intensity.min() > 0:
        return (intensity > 0) & (intensity >= intensity.max() / 2)
    return intensity > 0
