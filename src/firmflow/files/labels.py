"""Reader for label images."""

from pathlib import Path

import numpy as np

from firmflow.errors import InputError
from firmflow.files.images import read_image


def read_labels(path: str | Path) -> np.ndarray:
    """Return the labels as (…, H, W), with the file's stack axes. An 8-bit colour is the label 0xRRGGBB."""
    image = read_image(path)
    if image.compressed:
        raise InputError(f"{path} has lossy compression, which changes labels. Save them as PNG or TIFF.")
    planes = image.fill_nodata(0)
    if planes.shape[-1] == 1 or (planes == planes[..., :1]).all():
        labels = planes[..., 0]
    elif planes.dtype == np.uint8:
        labels = planes @ np.array([2**16, 2**8, 1], np.int32)
    else:
        raise InputError(
            f"{path} has colours of type {planes.dtype}, but labels need one channel or 8-bit colours."
        )
    if image.alpha is not None:
        labels = np.where(image.alpha > 0, labels, 0)
    return labels.reshape(*image.stack_shape, *labels.shape[1:])
