"""The detector coordinate of the rotation axis."""

import numpy as np

from firmflow.blind.moments import MomentConditions
from firmflow.blind.opposed_views import compute_mirror_errors, find_minimum
from firmflow.blind.sinograms import NYQUIST_BAND, is_truncated, measure_power
from firmflow.calibration.ct.scan import compute_mean_sinogram, get_angles, get_radon
from firmflow.calibration.problem import Problem

# The default axis stays unless the fitted one differs by this many detectors.
_MIN_SHIFT = 0.05
# For opposed views, it stays unless its squared error is this multiple of the lowest.
_MIN_ERROR_RATIO = 1.5
_MAX_DISTANCE_FROM_HALF = 0.2
_REFERENCE_BAND = 0.33, 0.36, 0.39
_MIN_REFERENCE_SNR = 3.0
# Of the signal's power. It is above 0.15 for measured rays, and below 0.06 after a shift.
_MAX_NYQUIST_POWER_RATIO = 0.09


def fit_axis(problem: Problem) -> Problem:
    """Set an unspecified `centre`, if the sinogram contradicts the default."""
    operator = get_radon(problem)
    if operator.centre is not None:
        return problem
    default_centre = problem.y.shape[2] // 2
    centre = estimate_centre(compute_mean_sinogram(problem), get_angles(problem))
    if abs(centre - default_centre) <= _MIN_SHIFT:
        return problem
    return problem.with_correction(
        f"The rotation axis is at detector {centre:.2f}, not at {default_centre}.",
        operator=operator.with_geometry(centre=round(centre, 2)),
    )


def detect_resampling(problem: Problem) -> Problem:
    """Model the interpolation in a sinogram that was shifted by a fraction of a detector after it was measured.

    Measured rays are aliased, so their spectrum is flat up to the Nyquist frequency. A shift by about half a
    detector cancels that frequency, and leaves only the noise there.
    """
    operator, sinogram = get_radon(problem), compute_mean_sinogram(problem)
    if operator.centre is None or abs(operator.centre % 1 - 0.5) > _MAX_DISTANCE_FROM_HALF:
        return problem
    if (conditions := MomentConditions(sinogram, get_angles(problem))).is_empty:
        return problem
    noise_power = conditions.measure_inconsistency(operator.centre) ** 2
    reference, nyquist = (
        measure_power(sinogram, band) - noise_power for band in (_REFERENCE_BAND, NYQUIST_BAND)
    )
    if reference < _MIN_REFERENCE_SNR * noise_power or nyquist > _MAX_NYQUIST_POWER_RATIO * reference:
        return problem
    return problem.with_correction(
        "The views have no detail at the detector's pitch, so they are modelled as interpolated.",
        operator=operator.with_geometry(is_resampled=True),
    )


def estimate_centre(sinogram: np.ndarray, angles: np.ndarray) -> float:
    """The axis of one sinogram; the middle detector unless the evidence against it is significant."""
    default_centre, conditions = len(sinogram) // 2, MomentConditions(sinogram, angles)
    if not conditions.is_empty and not is_truncated(sinogram):
        centre = conditions.fit_centre()
        return centre if conditions.is_significantly_better(centre, default_centre) else default_centre
    errors = compute_mirror_errors(sinogram, angles)
    if errors is None or errors[2 * default_centre] <= _MIN_ERROR_RATIO * errors.min():
        return default_centre
    return find_minimum(errors)
