"""Subtract the random offset that a sensor adds to each row or column.

The median difference between two adjacent rows is the difference of their offsets, plus the scene's. Offsets are
independent, the same along a whole row, and not much larger than the pixels' own noise. A scene's lines are not.
"""

import math

import numpy as np
import torch

from firmflow.calibration.problem import Problem
from firmflow.numerics.statistics import compute_robust_std

_MIN_SIDE = 48
_MAX_SAMPLED_COLUMNS = 512
_BAND_COUNT = 4
# Relative to the disagreement between bands of columns.
_MIN_SIGNIFICANCE = 2.5
# Differences of independent offsets have a correlation of −0.5 at lag 1, and of 0 beyond, up to sampling error.
_MAX_CORRELATION_ERROR = 0.12
# Relative to the standard deviation of the pixels' own noise.
_OFFSET_RANGE = 0.3, 4.0
# In standard deviations. A larger difference is an edge of the scene.
_MAX_DIFFERENCE = 3.5


def subtract_stripes(problem: Problem) -> Problem:
    """Stripes are part of the noise, so they are kept if the user specified it."""
    if problem.is_noise_specified or not problem.operator.is_identity or min(problem.y.shape[2:]) < _MIN_SIDE:
        return problem
    for name, orient in ("row", lambda y: y), ("column", lambda y: y.mT):
        y = orient(problem.y)
        stride = math.ceil(y.shape[3] / _MAX_SAMPLED_COLUMNS)
        offsets = [_estimate_offsets(image[..., ::stride].double().mean(0).cpu().numpy()) for image in y]
        if any(offset.any() for offset in offsets):
            corrected = _subtract_offsets(
                y, torch.from_numpy(np.stack(offsets)).to(y.device)[:, None, :, None]
            )
            problem = problem.with_correction(
                f"Each {name}'s offset was subtracted. To keep it, specify the noise.", y=orient(corrected)
            )
    return problem


def _estimate_offsets(plane: np.ndarray) -> np.ndarray:
    """Return each row's offset, or zeros if the plane has no stripes."""
    no_offsets, differences = np.zeros(len(plane)), np.diff(plane, axis=0)
    if not np.isfinite(differences).all():
        return no_offsets
    band_steps = np.stack([np.median(band, 1) for band in np.array_split(differences, _BAND_COUNT, 1)])
    steps = np.median(band_steps, 0)
    step_std, error_std = (
        compute_robust_std(steps),
        compute_robust_std(np.diff(band_steps, axis=0)) / math.sqrt(2),
    )
    if not step_std > _MIN_SIGNIFICANCE * error_std:
        return no_offsets
    pixel_std = compute_robust_std(np.diff(differences, axis=1)) / 2
    steps = steps.clip(-_MAX_DIFFERENCE * step_std, _MAX_DIFFERENCE * step_std)
    correlations = np.array([steps[lag:] @ steps[:-lag] for lag in (1, 2, 3)]) / (steps @ steps)
    offset_std = step_std / math.sqrt(2)
    if (
        np.abs(correlations - [-0.5, 0, 0]).max() > _MAX_CORRELATION_ERROR + 2.5 / math.sqrt(len(steps))
        or not _OFFSET_RANGE[0] * pixel_std < offset_std < _OFFSET_RANGE[1] * pixel_std
    ):
        return no_offsets
    # The Wiener filter for white offsets. The profile is mirrored, so that its ends do not wrap around.
    profile = np.append(0, steps.cumsum())
    spectrum = np.fft.rfft(np.append(profile, profile[::-1]))
    signal_power = (2 * offset_std * np.sin(np.linspace(0, np.pi / 2, len(spectrum)))) ** 2
    return np.fft.irfft(spectrum * signal_power / (signal_power + error_std**2 + 1e-300))[: len(plane)]


def _subtract_offsets(y: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """The result has y's dtype, which determines its clip limits."""
    if y.is_floating_point():
        return y - offsets.to(y)
    limits = torch.iinfo(y.dtype)
    return (y.double() - offsets).round_().clamp_(limits.min, limits.max).to(y.dtype)
