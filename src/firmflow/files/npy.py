"""NumPy's .npy, as an image or as a raw array. Pickles are never loaded."""

from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np

from firmflow.errors import InputError
from firmflow.files.atomic import open_atomically
from firmflow.files.image_file import ImageFile
from firmflow.files.reading import check_pixel_count, wrap_read_errors
from firmflow.files.write_options import WriteOptions


def read_array(path: str | Path) -> np.ndarray:
    """Read a real or complex array from a .npy file, preserving its shape."""
    with wrap_read_errors(path) as path:
        array = _map_array(path)
        check_pixel_count(array.size)
        return np.array(array, array.dtype.newbyteorder("="), order="C")


def write_array(path: str | Path, array: np.ndarray) -> None:
    """Write a numeric array atomically, preserving its dtype and shape."""
    if Path(path).suffix.lower() != ".npy":
        raise InputError(f"Cannot write {path}: raw data such as k-space needs a .npy file.")
    with open_atomically(path) as file:
        _save_array(file, array)


def read_image(path: Path) -> ImageFile:
    array = _map_array(path)
    axes = _infer_axes(array)
    check_pixel_count(array.size // (array.shape[-1] if "S" in axes else 1))
    return replace(ImageFile.from_array(array, axes), is_rgb=None)


def write_image(file: BinaryIO, samples: np.ndarray, image: ImageFile, options: WriteOptions) -> None:
    _save_array(file, image.to_file_layout(samples)[0])


def _map_array(path: Path) -> np.ndarray:
    """Memory-map the file, so that its size can be validated before it is loaded."""
    with path.open("rb") as file:
        header = file.read(128)
    if not header.startswith(np.lib.format.MAGIC_PREFIX):
        raise InputError("it is not a .npy file")
    if b"'|O'" in header:
        raise InputError("it contains pickled Python objects, which are never loaded")
    array = np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
    if array.dtype.kind not in "buifc":
        raise InputError(f"its dtype is {array.dtype}, which is not numeric")
    return array


def _infer_axes(array: np.ndarray) -> str:
    """Return the axis names: a short last axis is the channel axis, and leading axes form a stack."""
    if array.ndim < 2:
        raise InputError(f"its shape is {array.shape}, but an image needs at least 2 dimensions")
    last_length = array.shape[-1]
    if array.ndim == 2 or (last_length > 4 and 2 * last_length >= min(array.shape[-3:-1])):
        return "YX".rjust(array.ndim, "Q")
    return ("YXS" if last_length in (1, 3) else "YXC").rjust(array.ndim, "Q")


def _save_array(file: BinaryIO, array: np.ndarray) -> None:
    """Write `array` in .npy format. Without a file descriptor, `np.save` would copy the data."""
    array = np.asarray(array, order="C")
    np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
    file.write(array.data)
