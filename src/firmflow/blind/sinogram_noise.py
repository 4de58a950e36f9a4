"""The effective noise of a sinogram: the white σ that stands for its noise and for the operator's error.

The smoothest patches give the white noise w, which in a real scan is that of the air. The moment conditions
give the inconsistency c, which also includes the stronger noise behind the object, correlated noise, beam
hardening and an unsteady source. The model can fit few views despite those errors, so its misfit does not show them.
"""

import math

import numpy as np

from firmflow.blind.moments import MomentConditions
from firmflow.blind.sinograms import NYQUIST_BAND, is_truncated, measure_power
from firmflow.operators.radon import ScanGeometry

# An error that is not white is concentrated in some directions. Too low a σ costs far more than too high a one.
_EXCESS_GAIN = 1.5
# The standard errors of c, and the relative error of w, within which they agree.
_SIGNIFICANCE = 2.0
_WHITE_TOLERANCE = 0.1
# No condition holds for an object wider than the detector, so its operator is assumed to be inexact.
_TRUNCATED_GAIN = 2.0
_ALIASING_GAIN = 1.4


def estimate_effective_noise(sinograms: np.ndarray, white_std: float, geometry: ScanGeometry) -> float:
    """σ for the channels of one slice, (C, detectors, views), with NaN at missing rays."""
    std = (
        _TRUNCATED_GAIN * white_std if geometry.margin else _apply_conditions(sinograms, white_std, geometry)
    )
    if geometry.centre == geometry.detector_count // 2:
        return std
    # With a displaced axis the data are not a simulation on the pixel grid, and their aliased detail is an error.
    aliased_power = np.mean([measure_power(sinogram, NYQUIST_BAND) for sinogram in sinograms])
    return max(std, _ALIASING_GAIN * math.sqrt(aliased_power))


def _apply_conditions(sinograms: np.ndarray, white_std: float, geometry: ScanGeometry) -> float:
    channels = [MomentConditions(sinogram, np.array(geometry.angles)) for sinogram in sinograms]
    if any(conditions.is_empty for conditions in channels) or any(map(is_truncated, np.abs(sinograms))):
        return white_std
    variance = np.mean([conditions.measure_inconsistency(geometry.centre) ** 2 for conditions in channels])
    count = sum(conditions.residual_counts.sum() for conditions in channels)
    tolerance = 1 + _WHITE_TOLERANCE + _SIGNIFICANCE / math.sqrt(2 * count)
    # With few views, no patch is smooth enough to show only the noise.
    if white_std > tolerance * math.sqrt(variance):
        return tolerance * math.sqrt(variance)
    discretisation_std = max(conditions.discretisation_std for conditions in channels)
    excess = variance - (tolerance * white_std) ** 2 - discretisation_std**2
    return math.sqrt(white_std**2 + _EXCESS_GAIN**2 * max(0, excess))
