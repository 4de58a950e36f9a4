"""A field w with ∇·(p_t w) = 0 changes the trajectories and preserves the densities.

One such w is ∇log p_t rotated by 90°. A flow Φ from t = 0 preserves the densities exactly if

    p_t(Φ(x₀) | y)·|det ∂Φ/∂x₀| = p₀(x₀)
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from firmflow.verification import plots
from firmflow.verification.check import Check
from firmflow.verification.ode import integrate_trajectories
from firmflow.verification.problems import (
    Field,
    ToyProblem,
    Velocity,
    expand_time,
    make_exact_velocity,
    make_mixture_problem,
    sample_normal,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_END_TIME = 0.9
_FINITE_DIFFERENCE_STEP = 1e-6


def make_divergence_free_field(problem: ToyProblem) -> Field:
    """Return w = ½·(−∂₂, ∂₁) log p_t."""

    def evaluate_field(x: Tensor, t: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        (score,) = torch.autograd.grad(problem.posterior.log_density(x, t).sum(), x)
        return torch.stack([-score[:, 1], score[:, 0]], 1) / 2

    return evaluate_field


def check_density_invariance(make_field: Velocity = make_divergence_free_field) -> Check:
    """Measure the maximum log-density error under v + w, divided by the median displacement of an endpoint by w."""
    problem, x_0 = make_mixture_problem(), sample_normal(torch.Generator().manual_seed(0), 16, 2)
    v, w, times = make_exact_velocity(problem), make_field(problem), np.linspace(0, _END_TIME, 60).tolist()
    original = integrate_trajectories(v, x_0, times)
    # Integrate four neighbours of each point too, to compute the Jacobian by central differences.
    offsets = _FINITE_DIFFERENCE_STEP * x_0.new_tensor([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])
    trajectories = integrate_trajectories(
        lambda x, t: v(x, t) + w(x, t), (x_0[:, None] + offsets).flatten(0, 1), times
    )
    perturbed, endpoints = trajectories[:, :: len(offsets)], trajectories[-1].view(len(x_0), -1, 2)
    jacobian_determinant = (
        ((endpoints[:, 1:3] - endpoints[:, 3:]) / (2 * _FINITE_DIFFERENCE_STEP)).det().abs()
    )
    density_ratio = (
        problem.compute_density(perturbed[-1], expand_time(_END_TIME, x_0))
        * jacobian_determinant
        / problem.compute_density(x_0, expand_time(0, x_0))
    )
    displacement = (perturbed[-1] - original[-1]).norm(dim=1).median()

    def plot_result(axes: Axes) -> None:
        plots.plot_contours(axes, problem, _END_TIME, 2.6)
        axes.plot(*x_0.T, "k+", label="start")
        for lines, colour, label in (original, "C0", "end under v"), (perturbed, "C3", "end under v + w"):
            axes.plot(*lines.unbind(2), color=colour, linewidth=0.9)
            axes.plot(*lines[-1].T, "o", color=colour, markersize=5, label=label)

    claim = "A field with ∇·(p_t w) = 0 moves paths, not densities"
    return Check(
        "divergence-free", claim, (density_ratio.log().abs().max() / displacement).item(), 1e-6, plot_result
    )
