"""Per-image training losses. The minimiser of both is E[x₁ | x_t, y]."""

import torch
from torch import Tensor

from firmflow.flow import interpolant
from firmflow.flow.posterior import Estimate
from firmflow.measurement import Measurement
from firmflow.numerics import metrics
from firmflow.numerics.broadcast import expand_for_broadcast

PUBLISHED_TIME_RANGE = 0.001, 0.995
_NOMINAL_PRECISION = 150.0
_MAX_ERROR_RATIO = 3.0
_STD_WEIGHT = 0.04
_MEASUREMENT_WEIGHT = 0.3
# The quantile loss's weight on undercoverage, relative to slack. It gives 90 % coverage overall, but far less
# on edges, which are the most visible pixels.
UNDERCOVERAGE_WEIGHT = 9.0
# If an image's miss rate on edges exceeds this target, their weight grows with the square of the ratio.
_TARGET_EDGE_MISS_RATE = 0.065
_MAX_EDGE_FACTOR = 10.0


def compute_published_loss(estimate: Estimate, x_1: Tensor, t: Tensor, tau_min: float = 0.1) -> Tensor:
    """Return ω·‖v_θ − (x₁ − x_t)/τ‖², with v_θ = (z − x_t)/τ, τ = max(1−t, τ_min) and ω = (1 + τ³)/τ."""
    tau = (1 - t).clamp_min(tau_min)
    return (
        (1 + tau**3)
        / tau
        * _compute_image_mean(((estimate.mean - x_1) / expand_for_broadcast(tau, x_1)).square())
    )


def compute_nominal_error(measurement: Measurement, t: Tensor) -> Tensor:
    """Return each image's expected squared error if it had a typical amount of detail."""
    return measurement.compute_posterior_variance(interpolant.compute_precision(t) + _NOMINAL_PRECISION)


def compute_normalised_loss(
    estimate: Estimate, x_1: Tensor, t: Tensor, measurement: Measurement, weight: Tensor | None = None
) -> Tensor:
    """Return the squared error divided by its expected value, plus a quantile loss on the 90 % interval.

    The expected value depends only on (x_t, t, y), so easy and hard problems have equal weight and the minimiser is
    still the posterior mean. Its nominal term prevents flat images from outweighing detailed ones.

    Arguments:
        weight: The loss weight of each value, broadcastable to x₁.
    """
    error = (estimate.mean - x_1).square()
    expected_error = compute_nominal_error(measurement, t)
    if estimate.std is None:
        return _compute_image_mean(error, weight) / expected_error
    expected_error = (expected_error + _compute_image_mean(estimate.std.detach().square(), weight)) / 2
    if measurement.is_noise_estimated:
        # Bounds the gradient of the rare example whose noise is greatly underestimated.
        expected_error = expected_error.maximum(
            _compute_image_mean(error.detach(), weight) / _MAX_ERROR_RATIO
        )
    half_width = metrics.compute_interval_half_width(0.9) * estimate.std
    interval_slack = (half_width - error.detach().sqrt()) / half_width.detach()
    edge_image = x_1.norm(dim=1, keepdim=True) if measurement.operator.is_complex else x_1
    undercoverage_weight = UNDERCOVERAGE_WEIGHT * _compute_edge_factor(
        interval_slack < 0,
        metrics.compute_edge_mask(edge_image)[:, None],
        measurement.operator.sampling_density,
        weight,
    )
    loss = _compute_image_mean(error, weight) / expected_error + _STD_WEIGHT * _compute_image_mean(
        interval_slack.maximum(-undercoverage_weight * interval_slack), weight
    )
    is_exact = not (measurement.is_noise_estimated or measurement.operator_error or measurement.compressed)
    if measurement.operator.is_local and is_exact:
        loss = loss + _compute_measurement_loss(
            (estimate.mean - x_1) * (1 if weight is None else weight), t, measurement
        )
    return loss


def _compute_measurement_loss(error: Tensor, t: Tensor, measurement: Measurement) -> Tensor:
    """Return ‖A·error‖² divided by its expected value, weighted by the squared unmeasured fraction.

    If few values are measured, they contribute little to the squared error, and without this term their
    estimate is less accurate than y.
    """
    operator = measurement.operator
    measured_count = operator.apply_mask(torch.ones_like(measurement.y)).flatten(1).sum(1)
    precision = measurement.sigma**-2 + interpolant.compute_precision(t) / operator.spectrum.norm.square()
    squared_norm = operator.forward(error).square().flatten(1).sum(1)
    return (
        _MEASUREMENT_WEIGHT
        * (1 - measured_count / error[0].numel()).square()
        * precision
        * squared_norm
        / measured_count
    )


def _compute_edge_factor(
    is_uncovered: Tensor, edge_mask: Tensor, sampling_density: Tensor | None, weight: Tensor | None
) -> Tensor:
    """Return the multiplier of `UNDERCOVERAGE_WEIGHT` for each pixel. It is 1 outside `edge_mask`.

    Missing pixels dominate the miss rate, so that measured edges do not mask undercoverage in a hole.
    """
    edge_weight = (
        edge_mask
        * (1.0 if sampling_density is None else (1 - sampling_density).clamp_min(0.1))
        * (1 if weight is None else weight)
    )
    miss_rate = _compute_image_mean(is_uncovered * edge_weight) / _compute_image_mean(edge_weight).clamp_min(
        1e-12
    )
    factor = (miss_rate / _TARGET_EDGE_MISS_RATE).square().clamp(1, _MAX_EDGE_FACTOR)
    return torch.where(edge_mask, expand_for_broadcast(factor, is_uncovered), 1)


def _compute_image_mean(values: Tensor, weight: Tensor | None = None) -> Tensor:
    if weight is None:
        return values.flatten(1).mean(1)
    return _compute_image_mean(values * weight) / _compute_image_mean(weight)
