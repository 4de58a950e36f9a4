"""Raw CT projections in the Data Exchange layout of HDF5, as synchrotron beamlines and TomoPy write it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from firmflow.errors import InputError
from firmflow.files.reading import check_pixel_count, import_optional_dependency, wrap_read_errors

SUFFIXES = frozenset({".h5", ".hdf5", ".hdf"})


class RawScan(NamedTuple):
    """Each stack is (frames, rows, detectors, 1). A member is None if the file lacks it."""

    projections: np.ndarray
    flat: np.ndarray | None
    dark: np.ndarray | None
    angles: np.ndarray | None


def read_raw_scan(path: str | Path) -> RawScan:
    """Read the datasets `data`, `data_white`, `data_dark` and `theta` of the group `/exchange`."""
    with wrap_read_errors(path) as path, import_optional_dependency("h5py", "hdf5").File(path, "r") as file:
        if (projections := _read_stack(file, "data")) is None:
            raise InputError("it has no dataset /exchange/data")
        angles = _read_dataset(file, "theta", 1)
        return RawScan(
            projections,
            _read_stack(file, "data_white"),
            _read_stack(file, "data_dark"),
            None if angles is None else angles.astype(float),
        )


def _read_stack(file: Any, name: str) -> np.ndarray | None:
    stack = _read_dataset(file, name, 3)
    return None if stack is None else stack[..., None]


def _read_dataset(file: Any, name: str, ndim: int) -> np.ndarray | None:
    dataset = file.get(f"exchange/{name}")
    if dataset is None or dataset.size == 0:
        return None
    if dataset.ndim != ndim or dataset.dtype.kind not in "uif":
        raise InputError(
            f"/exchange/{name} has shape {dataset.shape} and dtype {dataset.dtype}; expected {ndim} axes of "
            "real numbers"
        )
    check_pixel_count(dataset.size)
    return dataset[()].astype(dataset.dtype.newbyteorder("="), copy=False)
