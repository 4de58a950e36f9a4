"""Subtract the constant background of a measured PSF, such as the camera's offset in an image of a bead.

The background is the mean of the entries farthest from the PSF's centre. It is a pedestal, and not the tail of
a truncated PSF, only if the next ring of entries has the same level.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from firmflow.calibration.problem import Problem
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.operators.kernels import compute_centroid, crop_zero_margins

_MIN_SIDE = 9
# The outer ring and the next one, as quantiles of the distance from the centre.
_RING_QUANTILES = 0.55, 0.8
# The largest difference between the rings, relative to the background and to the peak above it. A tail that
# falls as 1/r² differs by 0.4 of the background, and a wide Gaussian in a small array by 0.2 of the peak.
_MAX_BACKGROUND_SLOPE = 0.2
_MAX_PEAK_SLOPE = 0.02
# A pedestal with a smaller fraction of the PSF's sum has no visible effect.
_MIN_PEDESTAL_FRACTION = 0.04
# In standard deviations of the background.
_MIN_POSITIVE_LEVEL = 2.5
# In standard errors.
_SIGNIFICANCE = 4
_SUPPORT_MARGIN = 2


class _Background(NamedTuple):
    level: float
    noise_std: float
    standard_error: float


def calibrate_pedestal(problem: Problem) -> Problem:
    """Subtract the pedestal of each kernel that the user specified."""
    operator = problem.operator
    if not isinstance(operator, ConvolutionOperator):
        return problem
    for index, (convolution, is_specified, _) in enumerate(operator.stages):
        if is_specified and (correction := subtract_pedestal(convolution.kernel.numpy())):
            kernels, notice = correction
            origin = kernels.shape[1] // 2, kernels.shape[2] // 2
            corrected = replace(convolution, kernel=torch.from_numpy(kernels), origin=origin)
            operator = operator.with_stage(index, corrected)
            problem = problem.with_correction(notice, operator=operator)
    return problem


def subtract_pedestal(kernels: np.ndarray) -> tuple[np.ndarray, str] | None:
    """Return the 2-D or 3-D `kernels`, (N, …), without their pedestals, and a notice; None if none has a pedestal.

    Entries that hold only noise become zero. Each result sums to 1, and is cropped about its origin.
    """
    backgrounds = list(map(_find_pedestal, kernels))
    if not any(backgrounds):
        return None
    corrected = np.stack(
        [
            kernel if background is None else _subtract_background(kernel, background)
            for kernel, background in zip(kernels, backgrounds, strict=True)
        ]
    )
    levels = np.array([background.level if background else 0 for background in backgrounds])
    spatial_axes = tuple(range(1, kernels.ndim))
    peak_fraction = max(levels / (kernels.max(spatial_axes) - levels), key=abs)
    return (
        crop_zero_margins(corrected / corrected.sum(spatial_axes, keepdims=True)),
        f"The PSF has a constant background of {100 * peak_fraction:.2g} % of its peak, which was subtracted.",
    )


def _find_pedestal(kernel: np.ndarray) -> _Background | None:
    if min(kernel.shape) < _MIN_SIDE or not (weights := (kernel - np.median(kernel)).clip(0) ** 2).any():
        return None
    distance = np.linalg.norm(np.indices(kernel.shape).T - compute_centroid(weights), axis=-1).T
    inner_radius, outer_radius = np.quantile(distance, _RING_QUANTILES)
    outer = _measure_background(outer_values := kernel[distance >= outer_radius])
    # Diffraction rings vary about as much as their mean. Noise that did so would reach zero.
    if outer_values.min() > 0 and outer.level < _MIN_POSITIVE_LEVEL * outer.noise_std:
        return None
    inner = _measure_background(kernel[(distance >= inner_radius) & (distance <= outer_radius)])
    height = kernel.max() - outer.level
    slope = abs(inner.level - outer.level) - 3 * math.hypot(inner.standard_error, outer.standard_error)
    is_flat = slope < min(_MAX_BACKGROUND_SLOPE * abs(outer.level), _MAX_PEAK_SLOPE * height)
    pedestal_sum = outer.level * kernel.size
    is_significant = abs(outer.level) > _SIGNIFICANCE * outer.standard_error and abs(
        pedestal_sum
    ) > _MIN_PEDESTAL_FRACTION * abs(kernel.sum())
    has_peak = height > 2 * _SIGNIFICANCE * outer.noise_std and kernel.sum() > pedestal_sum
    return outer if is_flat and is_significant and has_peak else None


def _measure_background(values: np.ndarray) -> _Background:
    """The mean without outliers, such as a neighbouring star. A median would miss noise that is clipped at 0."""
    median, upper = np.quantile(values, [0.5, 0.85])
    inliers = values[np.abs(values - median) <= _SIGNIFICANCE * (upper - median)]
    return _Background(inliers.mean(), inliers.std(), inliers.std() / math.sqrt(len(inliers)))


def _subtract_background(kernel: np.ndarray, background: _Background) -> np.ndarray:
    signal = kernel - background.level
    local_mean = _compute_box_means(signal, 1)
    standard_error = background.noise_std / math.sqrt(3**kernel.ndim)
    # The relative term stands in for the noise of a computed PSF.
    is_signal = local_mean > max(_SIGNIFICANCE * standard_error, 1e-5 * local_mean.max())
    is_signal.flat[signal.argmax()] = True
    return signal * (_compute_box_means(is_signal, _SUPPORT_MARGIN) > 0)


def _compute_box_means(values: np.ndarray, radius: int) -> np.ndarray:
    values = np.pad(values, radius)
    for axis in range(values.ndim):
        values = sliding_window_view(values, 2 * radius + 1, axis).mean(-1)
    return values
