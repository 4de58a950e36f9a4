"""Readers for operator parameters: blur kernels and projection angles."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from firmflow.errors import InputError
from firmflow.files import images
from firmflow.files.metadata import METRES_PER_UNIT, Metadata
from firmflow.files.npy import read_array
from firmflow.files.tables import read_sequence, read_table

# In metres. A larger pixel size in inches or centimetres is a resolution for printing, such as 72 or 300 dpi.
_MAX_MICROSCOPIC_PIXEL_SIZE = 2e-5


class KernelFile(NamedTuple):
    """An unnormalised float `kernel`: (C, h, w) if `per_channel`, and (h, w) otherwise."""

    kernel: np.ndarray
    pixel_size: tuple[float, float] | None = None
    per_channel: bool = False


def read_kernel_file(path: str | Path) -> KernelFile:
    """Read an image, .npy or text file. An image with a channel axis or in colour has a kernel for each channel."""
    if Path(path).suffix.lower() not in images.READABLE_SUFFIXES - {".npy"}:
        return KernelFile(np.atleast_2d(_read_real_array(path, 2, read_table)))
    image = images.read_image(path)
    stack_axes = (name for name in image.axes if name not in "YXS")
    if len(image.planes) != dict(zip(stack_axes, image.stack_shape, strict=True)).get("C", 1):
        raise InputError(f"The kernel {path} has {len(image.planes)} planes; expected 1, or 1 per channel.")
    planes = image.fill_nodata(0).astype(float)
    if not np.ptp(planes, axis=-1).any():
        planes = planes[..., :1]
    elif image.bit_depth == 8 or len(planes) > 1:
        raise InputError(
            f"The kernel {path} is in colour. Save it in greyscale, without a colour map, "
            "or with 16 bits if it has a kernel for each channel."
        )
    if image.alpha is not None:
        planes *= image.alpha[..., None] / image.max_value
    kernels = np.moveaxis(planes, -1, 1).reshape(-1, *planes.shape[1:3])
    per_channel = len(kernels) > 1
    return KernelFile(kernels if per_channel else kernels[0], get_pixel_size(image.metadata), per_channel)


def read_kernel(path: str | Path) -> np.ndarray:
    """Read only the values of a kernel file."""
    return read_kernel_file(path).kernel


def get_pixel_size(metadata: Metadata) -> tuple[float, float] | None:
    """Return the height and width of a pixel in metres, if the file has a spatial calibration.

    A size of exactly 1 unit is the default of many writers, so it does not count.
    """
    if metadata.density is None or metadata.density == (1, 1) or min(metadata.density) <= 0:
        return None
    row_unit = metadata.description.get("yunit", metadata.description.get("PhysicalSizeYUnit", metadata.unit))
    if not {row_unit, metadata.unit} <= METRES_PER_UNIT.keys():
        return None
    size = (
        METRES_PER_UNIT[row_unit] / metadata.density[1],
        METRES_PER_UNIT[metadata.unit] / metadata.density[0],
    )
    is_print_resolution = metadata.unit in ("inch", "cm", "m") and max(size) > _MAX_MICROSCOPIC_PIXEL_SIZE
    return None if is_print_resolution else size


def read_angles(path: str | Path) -> np.ndarray:
    """Read angles from a .npy or text file, in one row or one column."""
    return _read_real_array(path, 1, read_sequence).ravel()


def _read_real_array(
    path: str | Path, max_ndim: int, read_text: Callable[[str | Path], np.ndarray]
) -> np.ndarray:
    array = read_array(path) if Path(path).suffix.lower() == ".npy" else read_text(path)
    if np.iscomplexobj(array):
        raise InputError(f"{path} has dtype {array.dtype}; expected real numbers.")
    if array.squeeze().ndim > max_ndim:
        expected = "one row or one column, with decimal points" if max_ndim == 1 else "at most 2 dimensions"
        raise InputError(f"{path} has shape {array.shape}; expected {expected}.")
    return (array.squeeze() if array.ndim > 2 else array).astype(float)
