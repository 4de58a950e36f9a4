"""Exact posteriors for a prior Σₖ wₖ·N(mₖ, Σₖ), against which estimators and samplers can be tested.

Given x₁, x_t and y are one stacked measurement [tI; A]·x₁ with noise variances (1−t)² and σ². Its two
blocks have independent noise, so they can be applied in sequence. y's block gives another mixture, with
covariances Uₖ·diag(sₖ²)·Uₖᵀ. Along those axes x_t's block is diagonal at every t:

    p_t(x | y) = Σₖ wₖ·N(x; t·mₖ, t²sₖ² + (1−t)²)
    E[x₁ | x_t, y, k] = mₖ + t·sₖ²/(t²sₖ² + (1−t)²)·(x_t − t·mₖ)

No covariance is inverted, so one may be singular or zero. The algebra is dense and in float64.
"""

import math
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.errors import InputError
from firmflow.flow.posterior import Estimate
from firmflow.measurement import Measurement
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.arrays import as_tensor


class Mixture:
    """A Gaussian-mixture prior over images of n values. It is an `Estimator`.

    Arguments:
        means: mₖ, (K, C, H, W).
        covariance: Σₖ on the flattened image: (K, n, n), (n, n) for all, or one variance.
            0 gives point masses.
        weights: wₖ, (K,), not necessarily normalised. The default is uniform.
    """

    def __init__(
        self,
        means: ArrayLike | Tensor,
        covariance: ArrayLike | Tensor,
        weights: ArrayLike | Tensor | None = None,
    ) -> None:
        means = as_tensor(means, "The means")
        if means.ndim < 2 or means.numel() == 0:
            raise InputError(f"means must be (K, C, H, W), got shape {tuple(means.shape)}.")
        self.shape, self.means = tuple(means.shape[1:]), means.flatten(1)
        component_count, n = self.means.shape

        weights = as_tensor([1] * component_count if weights is None else weights, "The weights")
        if weights.shape != (component_count,) or (weights < 0).any() or not weights.any():
            raise InputError(
                f"weights must be {component_count} non-negative numbers with a positive sum, "
                f"got {weights.tolist()}."
            )
        self.weights = weights / weights.sum()

        covariance = as_tensor(covariance, "The covariance")
        if covariance.shape not in ((), (n, n), (component_count, n, n)):
            raise InputError(
                f"covariance must be a number or have shape ({n}, {n}) or ({component_count}, {n}, {n}), "
                f"got shape {tuple(covariance.shape)}."
            )
        covariance = covariance if covariance.ndim else covariance * torch.eye(n, dtype=torch.float64)
        self.covariances = covariance.expand(component_count, n, n)
        variances, axes = torch.linalg.eigh(self.covariances)
        self._factors = axes * variances.clamp_min(0).sqrt()[:, None]
        if (self._factors @ self._factors.mT - covariance).abs().max() > 1e-5 * covariance.abs().max():
            raise InputError("covariance must be symmetric, with no negative eigenvalue.")

    @classmethod
    def gaussian(cls, mean: ArrayLike | Tensor, covariance: ArrayLike | Tensor) -> Mixture:
        """Return a prior with one component. `mean` is (C, H, W)."""
        return cls(as_tensor(mean, "The mean")[None], covariance)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Sample from the prior, (count, C, H, W), in float64."""
        return _sample_mixture(self.weights, self.means, self._factors, count, generator).reshape(
            count, *self.shape
        )

    def given(self, measurement: Measurement) -> ExactPosterior:
        """Condition on y. With x = mₖ + Lₖu, that is the least-squares problem [A·Lₖ/σ; I]·u ≈ [rₖ; 0]."""
        operator, y = measurement.operator, measurement.y
        n = self.means.shape[1]
        if math.prod(operator.shape) != n:
            raise InputError(f"The prior's image shape is {self.shape}, but A acts on {operator.shape}.")
        if not (measurement.sigma > 0).all() or not measurement.is_linear:
            raise InputError("An exact posterior requires Gaussian noise: sigma > 0 and no clip_limits.")
        means, factors = self.means.to(y.device), self._factors.to(y.device)
        sigma = measurement.sigma.double()[:, None, None]
        # Build A column by column, since it can differ between the images of a batch.
        basis = torch.eye(n).to(y).view(n, 1, *operator.shape).expand(-1, len(y), -1, -1, -1)
        a = torch.stack([operator.forward(e).flatten(1) for e in basis], 2).double() / sigma
        residual = (operator.apply_mask(y).flatten(1)[:, None] / sigma - means @ a.mT)[..., None]

        projected_factors = a[:, None] @ factors
        # QR keeps the unmeasured directions accurate at small σ, where the normal equations lose them.
        q, r = torch.linalg.qr(
            torch.cat(
                [
                    projected_factors,
                    torch.eye(n).to(projected_factors).expand(*projected_factors.shape[:2], n, n),
                ],
                2,
            )
        )
        u = torch.linalg.solve_triangular(r, q[:, :, :-n].mT @ residual, upper=True)
        misfit = (residual - projected_factors @ u).square().sum((2, 3)) + u.square().sum((2, 3))
        log_evidence = -misfit / 2 - r.diagonal(dim1=2, dim2=3).abs().log().sum(2)
        axes, stds, _ = torch.linalg.svd(torch.linalg.solve_triangular(r, factors, upper=True, left=False))
        log_weights = (self.weights.to(y.device).log() + log_evidence).log_softmax(1)
        return ExactPosterior(log_weights, means + (factors @ u)[..., 0], axes, stds, self.shape, y.dtype)


@dataclass(frozen=True, eq=False)
class ExactPosterior:
    """p(x₁ | y) for B measurements. It is a `Posterior`; if B is 1, it takes x_t in batches of any size.

    Attributes:
        log_weights: log wₖ, (B, K).
        means: mₖ, (B, K, n).
        axes: Uₖ, (B, K, n, n).
        stds: sₖ, (B, K, n).
    """

    log_weights: Tensor
    means: Tensor
    axes: Tensor
    stds: Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __call__(self, x_t: Tensor, t: Tensor) -> Estimate:
        """Return E[x₁ | x_t, y] and the per-value standard deviation."""
        offset, variance, log_joint = self._evaluate_components(x_t, t)
        t, variance_ratio = expand_for_broadcast(t.double(), offset), self.stds.square() / variance
        means = self.means + torch.einsum("bkij,bkj->bki", self.axes, t * variance_ratio * offset)
        component_variances = torch.einsum(
            "bkij,bkj->bki", self.axes.square(), (1 - t).square() * variance_ratio
        )
        weights = log_joint.softmax(1)[..., None]
        mean = (weights * means).sum(1)
        std = (weights * (component_variances + (means - mean[:, None]).square())).sum(1).sqrt()
        return Estimate(mean.to(x_t).reshape(x_t.shape), std.to(x_t).reshape(x_t.shape))

    def log_density(self, x: Tensor, t: Tensor) -> Tensor:
        """Return log p_t(x | y), (B,). At t = 1 this is the posterior density, if no covariance is singular."""
        return self._evaluate_components(x, t)[2].logsumexp(1).to(x)

    def draw(self, count: int, generator: torch.Generator) -> Tensor:
        """Sample directly from p(x₁ | y), without integrating the flow, (count, B, C, H, W)."""
        mixtures = zip(self.log_weights.exp(), self.means, self.axes * self.stds[:, :, None], strict=True)
        samples = torch.stack([_sample_mixture(*mixture, count, generator) for mixture in mixtures], 1)
        return samples.unflatten(2, self.shape).to(self.dtype)

    def _evaluate_components(self, x: Tensor, t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return x − t·mₖ and its variance along each component's axes, and log p_t(x, k | y)."""
        t = expand_for_broadcast(t.double(), self.means)
        offset = torch.einsum("bkij,bki->bkj", self.axes, x.flatten(1)[:, None] - t * self.means)
        variance = (t * self.stds).square() + (1 - t).square()
        log_normal = -(offset.square() / variance + (2 * math.pi * variance).log()).sum(2) / 2
        return offset, variance, self.log_weights + log_normal


def _sample_mixture(
    weights: Tensor, means: Tensor, factors: Tensor, count: int, generator: torch.Generator
) -> Tensor:
    """Sample (count, n) values from Σₖ wₖ·N(mₖ, LₖLₖᵀ)."""
    device = generator.device
    components = torch.multinomial(weights.to(device), count, True, generator=generator).to(means.device)
    x = torch.randn(count, means.shape[1], generator=generator, dtype=means.dtype, device=device).to(means)
    for k in components.unique():
        x[components == k] = means[k] + x[components == k] @ factors[k].T
    return x
