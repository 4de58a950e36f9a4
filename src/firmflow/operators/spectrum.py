"""The distribution of the eigenvalues e of AᵀA. The model is conditioned on it, not on the operator."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Spectrum:
    """Eigenvalues and the fraction of x's dimensions at each. The remaining fraction has e = 0.

    Attributes:
        values: e, (B, n), or (1, n) where the images share one operator.
        weights: The fractions, broadcastable to `values`.
    """

    values: Tensor
    weights: Tensor

    @classmethod
    def from_eigenvalues(cls, values: Tensor, fraction: float | Tensor = 1.0) -> Spectrum:
        """Eigenvalues of equal weight that together make up `fraction` of x's dimensions."""
        return cls(values, torch.ones_like(values) * fraction / values.shape[-1])

    @classmethod
    def from_lanczos(
        cls, apply_normal: Callable[[Tensor], Tensor], probe: Tensor, step_count: int = 24
    ) -> Spectrum:
        """Gauss quadrature of the spectrum of `apply_normal`, x ↦ AᵀA·x, from one random ±1 image `probe`.

        If A differs by image, `apply_normal` broadcasts the probe, and each image has its own row.
        """
        product = apply_normal(probe / probe.norm()).flatten(1)[:, None]
        vectors = product.new_empty(len(product), step_count, product.shape[-1])
        vectors[:, 0] = (probe / probe.norm()).flatten()
        projected = torch.zeros(len(product), step_count, step_count, dtype=torch.float64)
        for k in range(step_count):
            basis = vectors[:, : k + 1]
            overlap = product @ basis.mT
            projected[:, k, : k + 1] = overlap[:, 0]
            orthogonal = product - overlap @ basis
            orthogonal = orthogonal - orthogonal @ basis.mT @ basis
            norm = orthogonal.norm(dim=-1, keepdim=True)
            is_active = norm > 1e-5 * projected.abs().amax((1, 2), keepdim=True).to(norm)
            if k == step_count - 1 or not is_active.any():
                break
            vectors[:, k + 1 : k + 2] = next_vector = torch.where(is_active, orthogonal / norm, 0)
            product = apply_normal(next_vector.reshape(-1, *probe.shape[1:])).flatten(1)[:, None]
        values, nodes = torch.linalg.eigh(projected[:, : k + 1, : k + 1])
        # Rounding leaves the null space slightly above zero, where at low noise it would count as measured.
        values = torch.where(values > 1e-6 * values.amax(-1, keepdim=True), values, 0)
        return cls(values.to(probe), nodes[:, 0].square().to(probe))

    def convert_like(self, like: Tensor) -> Spectrum:
        """The same spectrum in the dtype and on the device of `like`."""
        return Spectrum(self.values.to(like), self.weights.to(like))

    @property
    def norm(self) -> Tensor:
        """‖A‖, (B,) or (1,)."""
        return self.values.amax(-1).sqrt()

    @property
    def gain(self) -> Tensor:
        """A typical singular value, √(Σe²/Σe). Unlike ‖A‖ it hardly changes with a tomogram's size."""
        relative = self.values / self.values.amax(-1, keepdim=True)
        return self.norm * ((self.weights * relative**2).sum(-1) / (self.weights * relative).sum(-1)).sqrt()

    @property
    def min_noise_std(self) -> Tensor:
        """The lower bound on σ for images in [−1, 1]. It matters where some directions are only weakly measured."""
        relative = self.values / self.values.amax(-1, keepdim=True)
        is_ill_conditioned = (self.weights * ((relative > 1e-6) & (relative < 0.05))).sum(-1) > 1e-3
        return self.gain * torch.where(is_ill_conditioned, 2e-3, 1e-5)

    def truncate(self, fraction: float) -> Spectrum:
        """The spectrum within this `fraction` of x's dimensions, the best measured ones."""
        values, cumulative = self._sorted_distribution
        truncated = (cumulative / fraction).clamp_max(1)
        return Spectrum(values, truncated.diff(prepend=torch.zeros_like(truncated[:, :1])))

    @cached_property
    def _sorted_distribution(self) -> tuple[Tensor, Tensor]:
        values, weights = torch.broadcast_tensors(self.values, self.weights)
        values, order = values.sort(descending=True)
        return values, weights.gather(-1, order).cumsum(-1)

    def get_prior_fraction(self, rho: Tensor) -> Tensor:
        """The mean of ρ/(e + ρ): the fraction of x that a solve takes from the prior. `rho` is (B, m)."""
        null_fraction = 1 - self.weights.sum(-1, keepdim=True)
        prior_fraction = (self.weights[:, None] / (self.values[:, None] / rho[..., None] + 1)).sum(-1)
        return prior_fraction + torch.where(null_fraction > 1e-5, null_fraction, 0)
