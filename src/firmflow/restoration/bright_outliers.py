"""Stars, hot pixels and saturated highlights: sources so bright that a solve would ring far around them.

They bypass the network. When denoising, the noise is negligible beside them, so their excess is copied to the
output. Under a blur the affected pixels are masked, the scene is restored without them, and the remaining
residual is deconvolved by Richardson–Lucy, which preserves its sign and so cannot ring.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from firmflow.measurement import OUTLIER_THRESHOLD, Measurement
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.convolution import ConvolutionMap
from firmflow.restoration import richardson_lucy

# For a 3×3 mean, in units of σ.
_MIN_EXCESS = 1.2

type OutlierRestorer = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From a restoration to the outliers to add to it, and the part of them that is inferred, not measured."""


def separate_outliers(measurement: Measurement) -> tuple[Measurement, OutlierRestorer | None]:
    """The measurement without its outliers and, if there are any, a function that restores them."""
    operator, y = measurement.operator.as_convolution(), measurement.y
    if operator is None:
        return measurement, None
    is_outlier = (y.abs() > OUTLIER_THRESHOLD).any(1, keepdim=True)
    if operator.is_unfiltered:
        if not is_outlier.any():
            return measurement, None
        excess = y - (clamped := y.clamp(-OUTLIER_THRESHOLD, OUTLIER_THRESHOLD))
        inferred = (
            torch.zeros_like(y)
            if operator.valid_mask is None
            else (1 - operator.valid_mask) * operator.compute_initial_estimate(excess)
        )
        inliers = replace(measurement, y=clamped, known_initial_estimate=None)
        return inliers, lambda _: (excess + inferred, inferred)
    if not (mask := is_outlier | _find_saturated_sources(measurement, operator)).any():
        return measurement, None
    affected_mask = _dilate_by_kernel(mask, operator)
    masked_operator = operator.with_pixels_masked(affected_mask)

    def restore_outliers(x: Tensor) -> tuple[Tensor, Tensor]:
        excess, clip_direction = (y - operator.forward(x)) * affected_mask, measurement.clip_direction
        # Shrinking removes the noise, which the deconvolution would amplify, and keeps large values.
        threshold = _MIN_EXCESS * expand_for_broadcast(measurement.sigma, y)
        excess = excess * (1 - (threshold / filters.box_filter(excess)).square()).clamp_min(0)
        blur = richardson_lucy.make_nonnegative_map(operator)
        bright, dark = (
            richardson_lucy.deconvolve(
                sign * excess, blur, is_lower_bound=None if clip_direction is None else clip_direction == sign
            )
            for sign in (1, -1)
        )
        outliers = bright - dark
        return outliers, outliers

    inliers = replace(
        measurement, y=masked_operator.apply_mask(y), operator=masked_operator, known_initial_estimate=None
    )
    return inliers, restore_outliers


def _find_saturated_sources(measurement: Measurement, operator: ConvolutionMap) -> Tensor:
    """Clipped pixels next to which y falls faster than it could if the scene were within the clip limits."""
    y, convolution = measurement.y, operator.convolution
    is_source = torch.zeros_like(y[:, :1], dtype=torch.bool)
    if (
        measurement.clip_limits is None
        or measurement.clip_direction is None
        or not (is_saturated := measurement.clip_direction > 0).any()
    ):
        return is_source
    low, high = (expand_for_broadcast(limit, y) for limit in measurement.clip_limits.unbind(1))
    drop = F.pad(operator.apply_mask(high - y) - 6 * expand_for_broadcast(measurement.sigma, y), (2, 2, 2, 2))
    kernel = F.pad(convolution.kernel, (2 * convolution.factor,) * 4)
    for row_shift, column_shift in product(range(-2, 3), repeat=2):
        shifted_kernel = kernel.roll(
            (row_shift * convolution.factor, column_shift * convolution.factor), (1, 2)
        )
        max_drop = (kernel - shifted_kernel).abs().sum() / 2 * (high - low.clamp_min(-3))
        neighbour_drop = drop[
            ..., 2 + row_shift : 2 + row_shift + y.shape[2], 2 + column_shift : 2 + column_shift + y.shape[3]
        ]
        is_source |= (is_saturated & (neighbour_drop > 1.2 * max_drop)).any(1, keepdim=True)
    return (
        _dilate_by_kernel(is_source, operator) & is_saturated.any(1, keepdim=True)
        if is_source.any()
        else is_source
    )


def _dilate_by_kernel(mask: Tensor, operator: ConvolutionMap) -> Tensor:
    """Extend `mask` by half the kernel's size, to include the tails of each blurred source."""
    rows, columns = (
        side // (2 * operator.convolution.factor) for side in operator.convolution.kernel.shape[1:]
    )
    return filters.dilate(mask.float(), rows, columns) > 0
