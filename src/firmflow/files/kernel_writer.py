"""Write a blur kernel in a format that `read_kernel` reads back."""

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

from firmflow.errors import InputError
from firmflow.files.atomic import check_destination, open_atomically
from firmflow.files.npy import write_array

_SUFFIXES = ".txt", ".csv", ".npy", ".tif", ".tiff", ".png"


def check_kernel_writable(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(
            f"Cannot write the kernel to {path}: its suffix must be one of {', '.join(_SUFFIXES)}."
        )
    check_destination(path)


def write_kernel(path: Path, kernel: np.ndarray) -> None:
    """Write (h, w) atomically. A PNG has 16 bits and its peak at white; the other formats keep the values."""
    check_kernel_writable(path)
    suffix = path.suffix.lower()
    if suffix == ".npy":
        write_array(path, kernel)
        return
    with open_atomically(path) as file:
        if suffix == ".png":
            Image.fromarray(np.round(65535 * kernel / kernel.max()).astype(np.uint16)).save(file, "PNG")
        elif suffix in (".txt", ".csv"):
            np.savetxt(file, kernel, "%.8g", "," if suffix == ".csv" else " ")
        else:
            tifffile.imwrite(file, kernel.astype(np.float32), photometric="minisblack")
