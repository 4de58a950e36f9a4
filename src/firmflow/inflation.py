"""A correction to the variance of a small network's samples.

A wide posterior has many modes. A small network averages them, so its samples have too little variance. For a
narrow posterior it passes some of x_t's noise through, so they have too much. With m and s the mean and the
standard deviation at t = 0, and r = (1−t)/t, the default sampler therefore uses

    D′ = D + detail(strength·log(s/pivot)·bump(r)·(D − m))

Low frequencies have the correct variance where y constrains them, so detail() is a high-pass filter except in
holes. The bump function is near zero well before the last steps, which restore sharpness and data consistency.
"""

from typing import NamedTuple

from torch import Tensor

from firmflow.flow.posterior import Estimate, Posterior
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast

_PEAK_R = 0.25
_MAX_LOG_STD_RATIO = 1.5


class Inflation(NamedTuple):
    """Two parameters that are fitted to a model's weights. `pivot` is a standard deviation in the model's units."""

    strength: float
    pivot: float

    def wrap_posterior(
        self, posterior: Posterior, mean: Tensor, std: Tensor, sampling_density: Tensor | None
    ) -> Posterior:
        """Return a posterior that gives D′ instead of D. `mean` and `std` are those of `posterior` at t = 0."""
        rms_std = std.square().mean(1, keepdim=True).sqrt()
        gain = self.strength * (rms_std / self.pivot).log().clamp(-_MAX_LOG_STD_RATIO, _MAX_LOG_STD_RATIO)
        measured_mask = 1.0 if sampling_density is None else 1 - filters.compute_hole_mask(sampling_density)

        def compute_inflated_estimate(x_t: Tensor, t: Tensor) -> Estimate:
            bump = (2 * _PEAK_R * t * (1 - t) / ((1 - t).square() + (_PEAK_R * t).square())).square()
            original_mean = posterior(x_t, t).mean
            correction = gain * expand_for_broadcast(bump, gain) * (original_mean - mean)
            return Estimate(original_mean + correction - measured_mask * filters.smooth_image(correction))

        return compute_inflated_estimate
