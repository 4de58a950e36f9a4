"""Angles that are in radians, or that are equally spaced over another range than the specified one."""

import math

import numpy as np

from firmflow.blind.moments import MomentConditions
from firmflow.calibration.ct.scan import compute_mean_sinogram, get_angles, get_radon
from firmflow.calibration.problem import Problem

_MAX_RADIAN_SPAN = 2 * math.pi + 0.01
# A reading of the angles is rejected if its inconsistency is this multiple of another's.
_MIN_INCONSISTENCY_RATIO = 2.0


def convert_radians(problem: Problem) -> Problem:
    """Read angles that span at most 2π as radians, unless the data fit so few degrees much better."""
    angles = get_angles(problem)
    if not 0 < np.ptp(angles) <= _MAX_RADIAN_SPAN:
        return problem
    sinogram = compute_mean_sinogram(problem)
    as_degrees, as_radians = (_measure_inconsistency(sinogram, a) for a in (angles, np.rad2deg(angles)))
    if as_radians > _MIN_INCONSISTENCY_RATIO * as_degrees:
        return problem
    return problem.with_correction(
        f"The angles span only {np.ptp(angles):.3g}, so they are read as radians.",
        operator=get_radon(problem).with_geometry(angles=np.rad2deg(angles)),
    )


def fit_angular_range(problem: Problem) -> Problem:
    """Replace equal steps over 180° by those over a full turn, or with both ends, if the data fit much better."""
    angles = get_angles(problem)
    if not np.allclose(angles, np.linspace(0, 180, len(angles), endpoint=False)):
        return problem
    sinogram = compute_mean_sinogram(problem)
    best_angles, lowest = angles, _measure_inconsistency(sinogram, angles) / _MIN_INCONSISTENCY_RATIO
    for stop, endpoint in (180, True), (360, False), (360, True):
        candidate = np.linspace(0, stop, len(angles), endpoint=endpoint)
        if (inconsistency := _measure_inconsistency(sinogram, candidate)) < lowest:
            best_angles, lowest = candidate, inconsistency
    if best_angles is angles:
        return problem
    return problem.with_correction(
        f"The views do not fit 0° to {angles[-1]:.4g}°, so they are read as 0° to {best_angles[-1]:.4g}°.",
        operator=get_radon(problem).with_geometry(angles=best_angles),
    )


def _measure_inconsistency(sinogram: np.ndarray, angles: np.ndarray) -> float:
    """At the best axis; NaN if there are no conditions."""
    conditions = MomentConditions(sinogram, angles)
    return math.nan if conditions.is_empty else conditions.measure_inconsistency(conditions.fit_centre())
