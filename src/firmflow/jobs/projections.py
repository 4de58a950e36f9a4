"""Sinograms from a scanner's projections and its flat and dark frames."""

from pathlib import Path

import numpy as np

from firmflow.calibration.ct.intensities import compute_line_integrals
from firmflow.errors import InputError
from firmflow.files import images, npy


def read_frames(path: str | Path) -> np.ndarray:
    """Read flat or dark frames as planes, (P, H, W, C). A .npy file may also be one row of detectors."""
    if Path(path).suffix.lower() == ".npy" and (row := npy.read_array(path)).ndim == 1 and np.isrealobj(row):
        return row[None, None, :, None]
    return images.read_image(path).planes


def build_sinograms(
    planes: np.ndarray, view_count: int, flat: np.ndarray | None, dark: np.ndarray | None
) -> np.ndarray:
    """Return one sinogram for each slice, as line integrals if `flat` is given.

    Arguments:
        planes: Projections, (views, rows, detectors, C), or sinograms in either orientation.
        flat, dark: Laid out as `planes`, with any number of frames in place of the views.
    """
    frames = {name: value for name, value in (("flat", flat), ("dark", dark)) if value is not None}
    # Without frames, the sinograms' own axes take precedence, since a stack can have as many slices as views.
    axis_order = (0, 2, 1) if frames else (2, 1, 0)
    view_axes = [axis for axis in axis_order if planes.shape[axis] == view_count]
    if not view_axes:
        raise InputError(
            f"There are {view_count} angles, but the sinogram or the projections have shape {planes.shape[:3]} "
            "(planes, rows, columns)."
        )
    for view_axis in view_axes:
        means = {name: _average_frames(value, planes.shape, view_axis) for name, value in frames.items()}
        if all(mean is not None for mean in means.values()):
            break
    else:
        shapes = " and ".join(f"--{name} has shape {value.shape[:3]}" for name, value in frames.items())
        raise InputError(
            f"The input has shape {planes.shape[:3]}, but {shapes}. They may differ only in the number of frames."
        )
    if (dark_mean := means.get("dark")) is not None:
        planes = planes - dark_mean
    if (open_beam := means.get("flat")) is not None:
        open_beam = open_beam if dark_mean is None else open_beam - dark_mean
        if np.mean(open_beam > 0) < 0.5:
            raise InputError("The flat frames are not brighter than the dark ones. Check --flat and --dark.")
        planes = compute_line_integrals(planes, open_beam)
    if view_axis == 0:
        return np.moveaxis(planes, 0, 2)
    return planes.swapaxes(1, 2) if frames and view_axis == 1 else planes


def _average_frames(frames: np.ndarray, shape: tuple[int, ...], view_axis: int) -> np.ndarray | None:
    """The mean frame, broadcastable to `shape`; None if the shapes do not match."""
    frame_shape = *shape[:view_axis], 1, *shape[view_axis + 1 :]
    if [side for side in frames.shape if side > 1] == [side for side in frame_shape if side > 1]:
        return frames.reshape(frame_shape).astype(np.float32)
    mean = frames.mean(view_axis, np.float32, keepdims=True)
    return mean if mean.shape == frame_shape else None
