"""A batch of measurements y = Ax + η, with η ~ N(0, σ²I) in the solve and a map of η for the network."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.base import LinearMap

MIN_COMPRESSED_NOISE = 0.012
"""The lower bound on a specified σ for compressed data, for images in [−1, 1]."""
OUTLIER_THRESHOLD = 7.0
"""Values of a larger magnitude are hot pixels or stars, which bypass the networks, for images in [−1, 1]."""
MAX_DEFECT_AREA = 4
"""The largest group of adjacent wrong pixels that is filled in. The output keeps a larger one."""
KERNEL_ERROR_STD = 0.012
"""The noise that each unit of `operator_error` adds, for images in [−1, 1]."""
# sRGB's light is proportional to (value + offset)**exponent, apart from a linear segment near black.
_SRGB_OFFSET = 0.055
_SRGB_EXPONENT = 2.4


@dataclass(frozen=True, eq=False)
class Measurement:
    """(y, A, σ), and the ways in which real data depart from that model.

    Attributes:
        y: The data, (B, *operator.data_shape).
        operator: A.
        sigma: σ, (B,).
        clip_limits: The values at which the sensor clipped, (B, 2), low and high.
        compressed: Whether y went through lossy compression after the noise; (B,) if that differs by image.
        operator_error: How far A may be from the true operator: 0 if it is exact, 1 for a measured kernel, and
            up to `MAX_OPERATOR_ERROR` for an estimated one.
        known_initial_estimate: `initial_estimate`, if it is already computed.
        log_noise_ratio: The log of each band's local noise over σ, on the cells of x's grid; see `noise_bands`.
            None for white noise of one level.
        is_noise_estimated: Whether the noise map comes from the noise estimator.
        has_srgb_curve: Whether A acted on linear light, and x and y are sRGB-encoded between the clip limits.
    """

    y: Tensor
    operator: LinearMap
    sigma: Tensor
    clip_limits: Tensor | None = None
    compressed: bool | Tensor = False
    operator_error: float = 0.0
    known_initial_estimate: Tensor | None = None
    log_noise_ratio: Tensor | None = None
    is_noise_estimated: bool = False
    has_srgb_curve: bool = False

    @cached_property
    def initial_estimate(self) -> Tensor:
        """The operator's smooth initial estimate of x."""
        return (
            self.operator.compute_initial_estimate(self.y)
            if self.known_initial_estimate is None
            else self.known_initial_estimate
        )

    def compute_posterior_variance(self, precision: Tensor, fraction: float = 1.0) -> Tensor:
        """The mean posterior variance, (B,), if x were white noise of this precision and no value missing.

        Arguments:
            fraction: Average over only this fraction of x's dimensions, the best measured ones.
        """
        spectrum = self.operator.spectrum if fraction == 1 else self.operator.spectrum.truncate(fraction)
        return spectrum.get_prior_fraction((self.sigma.square() * precision)[:, None])[:, 0] / precision

    @cached_property
    def clip_direction(self) -> Tensor | None:
        """+1 where y is at its high limit, −1 at its low one and 0 elsewhere; None if it is at neither."""
        if self.clip_limits is None:
            return None
        low, high = (expand_for_broadcast(limit, self.y) for limit in self.clip_limits.unbind(1))
        direction = self.operator.apply_mask((self.y >= high).to(self.y) - (self.y <= low).to(self.y))
        return direction if direction.any() else None

    @property
    def is_linear(self) -> bool:
        """Whether y = Ax + η holds as it is, so that `linearise` returns y."""
        return self.clip_direction is None and not self.has_srgb_curve

    def predict_data(self, x: Tensor) -> Tensor:
        """y without noise or clipping: Ax, or f(A·f⁻¹(x)) for the sRGB curve f."""
        if not self.has_srgb_curve:
            return self.operator.forward(x)
        assert self.clip_limits is not None
        black, white = (expand_for_broadcast(limit, x) for limit in self.clip_limits.unbind(1))
        offset = _SRGB_OFFSET * (white - black)
        light = self.operator.forward(((x - black).clamp_min(0) + offset) ** _SRGB_EXPONENT)
        encoded = light.maximum(offset**_SRGB_EXPONENT) ** (1 / _SRGB_EXPONENT)
        return self.operator.apply_mask(encoded - offset + black)

    def linearise(self, x: Tensor) -> Tensor:
        """The data that Ax + η would give, if the image is near x.

        Each clipped value becomes its expectation beyond the limit, and the transfer curve's effect is subtracted.
        """
        y, predicted = self.y, self.predict_data(x)
        if self.clip_direction is not None:
            indices = self.clip_direction.nonzero(as_tuple=True)
            direction, sigma = self.clip_direction[indices], self.sigma[indices[0]]
            distance = (direction * (y[indices] - predicted[indices]) / sigma).clamp_min(-8)
            expected_excess = math.sqrt(2 / math.pi) / torch.special.erfcx(distance / math.sqrt(2))
            y = y.index_put(indices, predicted[indices] + direction * sigma * expected_excess)
        return y - predicted + self.operator.forward(x) if self.has_srgb_curve else y

    def compute_residual(self, x: Tensor) -> Tensor:
        """(y − Ax)/σ. It is zero where nothing is measured, and where y is clipped and Ax is beyond it."""
        residual = (self.operator.apply_mask(self.y) - self.predict_data(x)) / expand_for_broadcast(
            self.sigma, self.y
        )
        return (
            residual
            if self.clip_direction is None
            else torch.where(self.clip_direction * residual < 0, 0, residual)
        )
