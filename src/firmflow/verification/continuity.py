"""The velocity satisfies the continuity equation of the conditional density:

    ∂_t p_t(x | y) + ∇·(p_t(x | y)·v) = 0,    d/dt E[f(x_t) | y] = E[∇f(x_t)·v(x_t) | y]

The test functions are sinusoids, f = cos(kᵀx + c), for which E f(x_t) = E cos(t·kᵀx₁ + c)·exp(−(1−t)²‖k‖²/2).
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from firmflow.verification import plots
from firmflow.verification.check import Check, compute_relative_error
from firmflow.verification.problems import (
    Velocity,
    expand_time,
    make_exact_velocity,
    make_mixture_problem,
    make_point_mass_problem,
    make_quadrature,
    sample_normal,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def check_pointwise(make_velocity: Velocity = make_exact_velocity) -> Check:
    """Compare both terms, computed by automatic differentiation, at random points and times."""
    problem, generator = make_mixture_problem(), torch.Generator().manual_seed(0)
    x = sample_normal(generator, 300, 2).requires_grad_()
    t = torch.linspace(0.01, 0.99, len(x), dtype=x.dtype, requires_grad=True)
    density = problem.compute_density(x, t)
    flux = density[:, None] * make_velocity(problem)(x, t)
    time_derivative = _compute_derivative(density, t)
    negative_divergence = -_compute_derivative(flux[:, 0], x)[:, 0] - _compute_derivative(flux[:, 1], x)[:, 1]

    def plot_result(axes: Axes) -> None:
        plots.plot_comparison(
            axes, t.detach(), time_derivative, negative_divergence, ("∂_t p_t", "−∇·(p_t v)")
        )
        axes.set(xlabel="t, with a random x at each", ylabel="rate of change of the density")

    return Check(
        "continuity",
        "∂_t p_t + ∇·(p_t v) = 0 at every point",
        compute_relative_error(negative_divergence, time_derivative),
        1e-9,
        plot_result,
    )


def check_weak_form(make_velocity: Velocity = make_exact_velocity, point_masses: bool = False) -> Check:
    """Compare the left side, from Bayes' rule, with the right, from the oracle's density, for six sinusoids."""
    problem = make_point_mass_problem() if point_masses else make_mixture_problem()
    generator = torch.Generator().manual_seed(0)
    k, c = 1.5 * sample_normal(generator, 2, 6), sample_normal(generator, 6)
    (x_1, weights), (x, area) = problem.quadrature_posterior, make_quadrature()
    times = torch.linspace(0, 0.8, 17, dtype=x.dtype)

    t = times[:, None].repeat(1, len(c)).requires_grad_()
    expectation = (
        weights @ (t[:, None] * (x_1 @ k) + c).cos() * (-((1 - t) ** 2) * k.square().sum(0) / 2).exp()
    )
    time_derivative = _compute_derivative(expectation, t)
    negative_sine, field = -(x @ k + c).sin(), make_velocity(problem)
    expanded_times = [expand_time(time, x) for time in times.tolist()]
    actual = torch.stack(
        [
            area * problem.compute_density(x, time) @ (negative_sine * (field(x, time) @ k))
            for time in expanded_times
        ]
    )

    def plot_result(axes: Axes) -> None:
        axes.plot(times, time_derivative, color="0.7", linewidth=0.8)
        labels = "d/dt E[f(x_t)]", "E[∇f·v]"
        plots.plot_comparison(
            axes, times.repeat_interleave(len(c)), time_derivative.flatten(), actual.flatten(), labels
        )
        axes.set(xlabel="t", ylabel="rate of change, for six test functions f")

    name, prior = ("weak-points", "point masses") if point_masses else ("weak-mixture", "a mixture")
    return Check(
        name,
        f"d/dt E[f] = E[∇f·v] for {prior}",
        compute_relative_error(actual, time_derivative),
        1e-9,
        plot_result,
    )


def _compute_derivative(values: Tensor, variable: Tensor) -> Tensor:
    """Return per-row derivatives in one backward pass. Each value must depend only on its row of `variable`."""
    return torch.autograd.grad(values.sum(), variable, retain_graph=True)[0]
