"""A sinogram that is stored as (views, detectors)."""

import numpy as np

from firmflow.blind.sinograms import interpolate_missing_rays
from firmflow.calibration.ct.scan import can_reconstruct, compute_mean_sinogram, get_radon
from firmflow.calibration.problem import Problem

_MIN_SPREAD_RATIO = 4.0


def orient_sinogram(problem: Problem) -> Problem:
    """Transpose y if only its transpose fits the operator or, for a square y, conserves the mass."""
    operator, (height, width) = get_radon(problem), problem.y.shape[2:]
    if not can_reconstruct(operator, width, height):
        return problem
    if can_reconstruct(operator, height, width):
        # Every view has the same sum, whereas the detectors' sums differ.
        sinogram = interpolate_missing_rays(compute_mean_sinogram(problem))
        column_spread, row_spread = (
            np.subtract(*np.percentile(sinogram.sum(axis), [90, 10])) for axis in (0, 1)
        )
        if column_spread <= _MIN_SPREAD_RATIO * row_spread:
            return problem
    return problem.with_correction("The sinogram is read as (views, detectors).", y=problem.y.mT)
