"""Integrate dx/dt = (D − x)/(1−t) from noise at t = 0 to a posterior sample at t = 1, D = E[x₁ | x_t, y].

    xᵢ₊₁ = xᵢ + (tᵢ₊₁ − tᵢ)·(D̃ᵢ − xᵢ)/(1 − tᵢ)

The published sampler has equal steps and D̃ = D. The default spaces r = (1−t)/t geometrically and
extrapolates D in ℓ = log(t/(1−t)), as DPM-Solver++(2M) does: D̃ᵢ = Dᵢ + hᵢ/(2hᵢ₋₁)·(Dᵢ − Dᵢ₋₁).
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from firmflow.flow import interpolant
from firmflow.flow.posterior import Posterior
from firmflow.measurement import Measurement
from firmflow.numerics import filters

_BASE_R_MAX = 3.0
_R_MAX_LIMIT = 60.0
_R_PER_STD = 8.0
_R_PER_HOLE_SIZE = 0.4


@dataclass(frozen=True)
class Schedule:
    """Increasing times, with one estimator call at each except the last. `multistep` enables extrapolation."""

    times: tuple[float, ...]
    multistep: bool = False

    @classmethod
    def from_equal_steps(cls, steps: int) -> Schedule:
        """Return the published sampler's schedule: N Euler steps of 1/N."""
        return cls(tuple(i / steps for i in range(steps + 1)))

    @classmethod
    def geometric(cls, steps: int, top: float, bottom: float) -> Schedule:
        """Return a schedule of `steps` calls: at t = 0, then at r decreasing geometrically from `top` to `bottom`."""
        interior_times = 1 / (1 + np.geomspace(top, bottom, steps - 1))
        return cls((0.0, *interior_times.tolist(), 1.0), multistep=True)

    @classmethod
    def from_range(cls, r_max: float, r_min: float, steps: int | None = None) -> Schedule:
        """Return the default schedule from `r_max` to `r_min`.

        Unless `steps` is set, it grows with r_max/r_min, and fastest if a large `r_max` shows that much is unmeasured.
        """
        required_steps = 2 + 0.9 * math.log(r_max / r_min) + 8 * max(0, math.log(r_max / _BASE_R_MAX))
        return cls.geometric(steps or min(12, max(8, round(required_steps))), r_max, r_min)

    @property
    def steps(self) -> int:
        return len(self.times) - 1


def compute_r_min(measurement: Measurement) -> Tensor:
    """Return a schedule's last r, (B,): well below the posterior std of the best-measured direction."""
    return (measurement.sigma / measurement.operator.spectrum.norm / 5).clamp(3e-4, 0.004)


def compute_r_max(measurement: Measurement) -> Tensor:
    """Return a schedule's first r, (B,): well above the posterior std of the worst-measured direction."""
    operator = measurement.operator
    if operator.sampling_density is None:
        # If y constrains every direction, the noise bounds the posterior std.
        posterior_std = measurement.compute_posterior_variance(torch.ones_like(measurement.sigma)).sqrt()
        return (_R_PER_STD * posterior_std).clamp_max(_BASE_R_MAX).maximum(4 * compute_r_min(measurement))
    # A hole's mean is one direction that accumulates the variance of all of its values.
    hole_area = (
        (filters.smooth_image(operator.sampling_density)[(..., *operator.output_region)] < 0.02)
        .flatten(1)
        .sum(1)
    )
    # With fewer measured pixels, longer edges can shift coherently.
    pixel_count = operator.sampling_density[(0, 0, *operator.output_region)].numel()
    measured_count = operator.apply_mask(torch.ones_like(measurement.y)).flatten(2).sum(2).mean(1)
    r_max = (
        _BASE_R_MAX * (pixel_count / measured_count.clamp_min(1)) ** (1 / 3)
        + _R_PER_HOLE_SIZE * (hole_area * operator.shape[0]).sqrt()
    )
    return r_max.clamp_max(_R_MAX_LIMIT).to(measurement.sigma)


def integrate(
    posterior: Posterior, x: Tensor, schedule: Schedule, initial_mean: Tensor | None = None
) -> Tensor:
    """Integrate x, (B, C, H, W), from the first time of `schedule` to the last.

    Arguments:
        initial_mean: D at the first time, if it is already computed.
    """
    previous: tuple[float, Tensor] | None = None
    for i, (time, next_time) in enumerate(pairwise(schedule.times)):
        t = x.new_full((len(x),), time)
        mean = initial_mean if i == 0 and initial_mean is not None else posterior(x, t).mean
        extrapolated_mean = mean
        if schedule.multistep and previous is not None and previous[0] > 0 and next_time < 1:
            ratio = (_compute_logit(next_time) - _compute_logit(time)) / (
                _compute_logit(time) - _compute_logit(previous[0])
            )
            extrapolated_mean = mean + ratio / 2 * (mean - previous[1])
        x = x + (x.new_tensor(next_time) - t[0]) * interpolant.compute_velocity(extrapolated_mean, x, t)
        previous = time, mean
    return x


def _compute_logit(t: float) -> float:
    return math.log(t / (1 - t))
