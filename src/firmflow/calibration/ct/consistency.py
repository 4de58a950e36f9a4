"""Smooth errors that no image explains, as from beam hardening, scatter or an unsteady source.

They lie in the lowest moments, where they can be many times the noise. One σ that covered them would blur
the tomogram, and a smaller one would let the solve amplify them.
"""

import numpy as np

from firmflow.blind.moments import MomentConditions
from firmflow.blind.sinograms import is_truncated
from firmflow.calibration.ct.scan import convert_to_batch, copy_sinograms, get_angles, get_radon
from firmflow.calibration.problem import Problem

_MIN_ORDER_COUNT = 6
# A slice is corrected only if the variance of some order exceeds that of the high orders by this factor.
_MIN_VARIANCE_RATIO = 9.0


def subtract_inconsistency(problem: Problem) -> Problem:
    """Reduce the residuals of the low moments to the level of the high ones."""
    sinograms, angles = copy_sinograms(problem), get_angles(problem)
    centre = get_radon(problem).get_centre(sinograms.shape[1])
    errors = np.stack([_estimate_error(sinogram, angles, centre) for sinogram in sinograms])
    if not errors.any():
        return problem
    return problem.with_correction(
        "The views contradict each other, as with beam hardening or an unsteady source, so a smooth error with "
        f"a root mean square of {np.sqrt(np.square(errors).mean()):.2g} is subtracted.",
        y=convert_to_batch(sinograms - errors, problem),
    )


def _estimate_error(sinogram: np.ndarray, angles: np.ndarray, centre: float) -> np.ndarray:
    conditions = MomentConditions(sinogram, angles)
    if (order_count := len(conditions.residual_counts)) < _MIN_ORDER_COUNT or is_truncated(sinogram):
        return np.zeros_like(sinogram)
    variances, high = conditions.measure_variances(centre), slice(order_count // 2, None)
    floor = (
        np.average(variances[high], weights=conditions.residual_counts[high])
        + conditions.discretisation_std**2
    )
    if variances[: high.start].max() <= _MIN_VARIANCE_RATIO * floor:
        return np.zeros_like(sinogram)
    weights = 1 - np.sqrt(floor / np.maximum(variances, floor))
    weights[high] = 0
    return conditions.synthesise_residuals(centre, weights)
