"""Conversion between a `Problem` with a `Radon` operator and the NumPy arrays that the steps use."""

import warnings
from typing import cast

import numpy as np
import torch
from torch import Tensor

from firmflow.calibration.problem import Problem
from firmflow.operators.radon import Radon


def get_radon(problem: Problem) -> Radon:
    return cast(Radon, problem.operator)


def can_reconstruct(operator: Radon, detector_count: int, view_count: int) -> bool:
    """Whether the operator accepts a sinogram of this shape, or a crop of its detectors."""
    can_crop = operator.size is not None and operator.size[0] == operator.size[1] < detector_count
    return operator.accepts_shape(detector_count, view_count) or (
        can_crop and view_count == len(operator.angles)
    )


def get_angles(problem: Problem) -> np.ndarray:
    """The views in degrees."""
    return get_radon(problem).angles.double().numpy()


def copy_sinograms(problem: Problem) -> np.ndarray:
    """The sinogram of each slice and channel, (N, detectors, views), in float64 with NaN at missing rays."""
    sinograms = problem.y.flatten(0, 1).to("cpu", torch.float64, copy=True).numpy()
    sinograms[np.isinf(sinograms)] = np.nan
    return sinograms


def compute_mean_sinogram(problem: Problem) -> np.ndarray:
    """The sinogram of the mean slice, (detectors, views). All slices have its geometry."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A ray is missing in all slices.
        return np.nanmean(copy_sinograms(problem), 0)


def convert_to_batch(sinograms: np.ndarray, problem: Problem) -> Tensor:
    """The inverse of `copy_sinograms`."""
    return torch.from_numpy(sinograms).reshape(problem.y.shape).to(problem.y.device)
