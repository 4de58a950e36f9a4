"""Revise a measurement until its restoration explains the data.

Pixels with a residual far above the others' count as missing. If the residuals are then still too large and the
noise was estimated, the operator is less exact than assumed, so σ and the operator's error rise. Data that the
first restoration explains cost nothing more.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from firmflow.flow.posterior import Estimate
from firmflow.measurement import MAX_DEFECT_AREA, Measurement
from firmflow.numerics import filters
from firmflow.numerics.statistics import MEDIAN_TO_STD
from firmflow.operators.base import MAX_OPERATOR_ERROR

_MAX_PASS_COUNT = 4
# In units of the residuals' robust standard deviation, or of σ if that is larger.
_OUTLIER_THRESHOLD = 7.0
# Beyond this they are the edges of a scene under a wrong operator.
_MAX_OUTLIER_FRACTION = 0.05
_SOURCE_ERROR_FRACTION = 0.2
_SOURCE_RADIUS = 16
_CLUSTER_SIZE = 7
_MAX_MISFIT = 1.5
# A larger σ also gives larger residuals, so it must rise by more than the misfit's square root.
_MISFIT_EXPONENT = 0.7


class Fit(NamedTuple):
    """The revised measurement, its estimate, and the pixels of y that it omits, (B, 1, h, w) or None."""

    measurement: Measurement
    estimate: Estimate
    outlier_mask: Tensor | None


def fit_measurement(
    original: Measurement, compute_estimate: Callable[[Measurement], Estimate], can_raise_noise: bool
) -> Fit:
    fit = Fit(original, compute_estimate(original), None)
    # A denoiser can explain any data by keeping them.
    for _ in range(0 if original.operator.is_unfiltered else _MAX_PASS_COUNT - 1):
        measurement = fit.measurement
        residual = replace(original, sigma=measurement.sigma).compute_residual(fit.estimate.mean)
        is_measured = original.operator.apply_mask(torch.ones_like(residual)) != 0
        outlier_mask, has_new_outliers = _find_outliers(original, residual), False
        if outlier_mask is not None:
            is_measured &= ~outlier_mask
            has_new_outliers = fit.outlier_mask is None or bool((outlier_mask & ~fit.outlier_mask).any())
        misfit = (residual * is_measured).square().flatten(1).sum(1) / is_measured.flatten(1).sum(1)
        if has_new_outliers and outlier_mask is not None:
            outlier_mask = outlier_mask | _expand_clusters(outlier_mask)
            measurement = _mask_pixels(measurement, original, outlier_mask)
        elif can_raise_noise and (misfit > _MAX_MISFIT).any():
            outlier_mask = fit.outlier_mask
            measurement = _raise_noise(measurement, torch.where(misfit > _MAX_MISFIT, misfit, 1))
        else:
            break
        fit = Fit(measurement, compute_estimate(measurement), outlier_mask)
    return fit


def paste_overlays(images: list[Tensor], measurement: Measurement) -> list[Tensor]:
    """Copy y to `images` around each cluster of pixels that the first of them does not explain, such as a caption.

    Isolated ones stay filled in.
    """
    residual = measurement.compute_residual(images[0])
    if (outlier_mask := _find_outliers(measurement, residual)) is None:
        return images
    operator = measurement.operator
    y, weight = (
        F.interpolate(values.to(measurement.y), operator.output_size)
        for values in (measurement.y, operator.apply_mask(_expand_clusters(outlier_mask).to(residual)))
    )
    pasted = [image.clone() for image in images]
    for image in pasted:
        image[(..., *operator.output_region)].lerp_(y, weight)
    return pasted


def _expand_clusters(mask: Tensor) -> Tensor:
    """The neighbourhoods that hold more than a defect's pixels. A restoration partly fits a caption's other pixels."""
    counts = F.avg_pool2d(mask.float(), _CLUSTER_SIZE, 1, _CLUSTER_SIZE // 2, divisor_override=1)
    return filters.dilate((mask & (counts > MAX_DEFECT_AREA)).float(), 2, 2) > 0


def _find_outliers(measurement: Measurement, residual: Tensor) -> Tensor | None:
    magnitude = residual.abs()
    if measurement.operator.as_convolution() is None or not magnitude.max() > _OUTLIER_THRESHOLD:
        return None
    if measurement.clip_limits is not None and measurement.clip_limits[:, 0].isinf().any():
        return None  # Photon counts have no lower limit, and at bright spots their noise far exceeds σ.
    is_measured = measurement.operator.apply_mask(torch.ones_like(residual)) != 0
    median = magnitude.where(is_measured, torch.nan).flatten(1).nanmedian(1).values.view(-1, 1, 1, 1)
    # A kernel's error is proportional to the source, which matters for one far above the range.
    source_excess = filters.dilate((measurement.y.abs() - 2).clamp_min(0), _SOURCE_RADIUS, _SOURCE_RADIUS)
    allowance = _SOURCE_ERROR_FRACTION * source_excess / measurement.sigma.view(-1, 1, 1, 1)
    threshold = _OUTLIER_THRESHOLD * (MEDIAN_TO_STD * median).clamp_min(1) + allowance
    mask = (magnitude > threshold).any(1, keepdim=True)
    mask &= mask.sum((1, 2, 3), keepdim=True) <= _MAX_OUTLIER_FRACTION * is_measured[:, :1].sum(
        (1, 2, 3), keepdim=True
    )
    return mask if mask.any() else None


def _mask_pixels(measurement: Measurement, original: Measurement, outlier_mask: Tensor) -> Measurement:
    convolution_map = original.operator.as_convolution()
    assert convolution_map is not None
    operator = convolution_map.with_pixels_masked(outlier_mask)
    return replace(
        measurement, y=operator.apply_mask(original.y), operator=operator, known_initial_estimate=None
    )


def _raise_noise(measurement: Measurement, misfit: Tensor) -> Measurement:
    factor = misfit**_MISFIT_EXPONENT
    operator_error = min(measurement.operator_error * factor.max().item(), MAX_OPERATOR_ERROR)
    return replace(measurement, sigma=measurement.sigma * factor, operator_error=operator_error)
