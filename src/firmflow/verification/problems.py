"""Two 2-D problems, and their posteriors by quadrature, computed independently of the oracles.

    p(x₁ | y) ∝ p(x₁)·N(y; A·x₁, σ²),    p_t(x | x₁) = N(x; t·x₁, (1−t)²),    ẋ_t = x₁ − x₀

Points are (N, 2) in float64, and times (N,).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from firmflow.flow import interpolant
from firmflow.measurement import Measurement
from firmflow.operators.matrix import Matrix
from firmflow.oracles import ExactPosterior, Mixture

type Field = Callable[[Tensor, Tensor], Tensor]
"""(x, t) ↦ a vector at each point."""


@dataclass(frozen=True, eq=False)
class ToyProblem:
    """A prior, a matrix A, (m, 2), and one measurement y, (m,). Only `posterior` also accepts y of (N, m)."""

    prior: Mixture
    a: Tensor
    sigma: float
    y: Tensor

    @cached_property
    def posterior(self) -> ExactPosterior:
        y = torch.atleast_2d(self.y)
        operator = Matrix(self.a, (1, 1, 2)).for_image(y.new_zeros(len(y), 1, 1, 2))
        return self.prior.given(Measurement(y, operator, y.new_full((len(y),), self.sigma)))

    def compute_density(self, x: Tensor, t: Tensor) -> Tensor:
        """Return the oracle's p_t(x | y)."""
        return self.posterior.log_density(x, t).exp()

    @cached_property
    def quadrature_posterior(self) -> tuple[Tensor, Tensor]:
        """Nodes x₁, (J, 2), and their posterior probabilities, (J,): the point masses, or a fine grid."""
        nodes, prior = self.prior.means, self.prior.weights
        if self.prior.covariances.any():
            nodes = make_grid(5, 81)
            components = torch.distributions.MultivariateNormal(self.prior.means, self.prior.covariances)
            prior = components.log_prob(nodes[:, None]).exp() @ prior
        misfit = ((self.y - nodes @ self.a.T) / self.sigma).square().sum(1)
        return nodes, (prior.log() - misfit / 2).softmax(0)

    def compute_paths(self, x: Tensor, t: float) -> tuple[Tensor, Tensor]:
        """Return p_t(x, x₁ | y), (N, J), and ẋ_t, (N, J, 2), for the linear path through each x to each node."""
        x_1, weights = self.quadrature_posterior
        x_0 = (x[:, None] - t * x_1) / (1 - t)
        return weights * (-x_0.square().sum(2) / 2).exp() / (2 * math.pi * (1 - t) ** 2), x_1 - x_0


type Velocity = Callable[[ToyProblem], Field]
"""Builds the velocity field that a check tests."""


def make_exact_velocity(problem: ToyProblem) -> Field:
    """Return firmflow's velocity field, computed from the oracle's mean."""
    return lambda x, t: interpolant.compute_velocity(problem.posterior(x, t).mean, x, t)


def make_mixture_problem() -> ToyProblem:
    """Return a prior of three different Gaussians, with an oblique projection under which all remain probable."""
    covariances = [[[0.16, 0.05], [0.05, 0.1]], [[0.08, -0.03], [-0.03, 0.2]], [[0.2, 0], [0, 0.09]]]
    prior = Mixture([[-1.0, 1.4], [1.4, 0.3], [0.2, -1.5]], covariances, [0.3, 0.45, 0.25])
    return ToyProblem(prior, _to_float64([[1.0, 0.4]]), 0.7, _to_float64([0.4]))


def make_point_mass_problem() -> ToyProblem:
    """Return a prior of seven point masses, two inside the others' convex hull, with the same measurement."""
    positions = [[-1.3, 0.9], [0.2, 1.5], [1.4, 0.4], [0.9, -1.2], [-0.9, -1.1], [0.3, 0.3], [-0.4, -0.2]]
    return ToyProblem(
        Mixture(positions, 0, [3, 2, 4, 2, 3, 1, 2]), _to_float64([[1.0, 0.4]]), 0.7, _to_float64([0.4])
    )


def make_grid(limit: float, points_per_axis: int) -> Tensor:
    """Return points_per_axis² uniformly spaced points in [−limit, limit]²."""
    axis = torch.linspace(-limit, limit, points_per_axis, dtype=torch.float64)
    return torch.cartesian_prod(axis, axis)


def make_quadrature() -> tuple[Tensor, float]:
    """Return nodes and their cell area. The rule is accurate almost to rounding error for any p_t with t ≤ 0.8."""
    x = make_grid(7, 95)
    return x, (x[1] - x[0]).square().sum().item()


def expand_time(t: float, x: Tensor) -> Tensor:
    """Return t repeated for each point of x, (N,)."""
    return x.new_full((len(x),), t)


def sample_normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)


def _to_float64(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)
