"""The velocity is the posterior average of the conditional velocities, and a function of the posterior mean:

v(x, t, y) = ∫ ẋ_t·p_t(x, x₁ | y) dx₁ / p_t(x | y) = (E[x₁ | x_t = x, y] − x)/(1−t)
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from firmflow.flow.posterior import Posterior
from firmflow.verification import plots
from firmflow.verification.check import Check, compute_relative_error
from firmflow.verification.problems import (
    ToyProblem,
    Velocity,
    expand_time,
    make_exact_velocity,
    make_grid,
    make_mixture_problem,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIMES = 0.0, 0.25, 0.5, 0.7


def check_stacked_mean(
    make_posterior: Callable[[ToyProblem], Posterior] = lambda problem: problem.posterior,
) -> Check:
    """Compare the oracle's closed form with Bayes' integral over x₁."""
    problem, x = make_mixture_problem(), make_grid(2, 9)
    joint = torch.stack([problem.compute_paths(x, t)[0] for t in _TIMES])
    expected = joint @ problem.quadrature_posterior[0] / joint.sum(2, keepdim=True)
    actual = torch.stack([make_posterior(problem)(x, expand_time(t, x)).mean for t in _TIMES])

    def plot_result(axes: Axes) -> None:
        plots.plot_contours(axes, problem, 1)
        axes.plot(*x.T, "+", color="0.7", label=f"x_t at t = {_TIMES[2]}")
        axes.plot(*expected[2].T, "o", fillstyle="none", markersize=9, label="its mean, by Bayes' integral")
        axes.plot(*actual[2].T, ".", color="C3", label="its mean, from the stacked measurement")

    claim = "The stacked measurement gives E[x₁ | x_t, y]"
    return Check("mean", claim, compute_relative_error(actual, expected), 1e-9, plot_result)


def check_average_velocity(make_velocity: Velocity = make_exact_velocity) -> Check:
    """Compare the velocity with the sum of the paths' fluxes divided by the sum of their densities."""
    problem, x = make_mixture_problem(), make_grid(2, 9)
    paths = [problem.compute_paths(x, t) for t in _TIMES]
    expected = torch.stack([(p[..., None] * v).sum(1) / p.sum(1, keepdim=True) for p, v in paths])
    actual = torch.stack([make_velocity(problem)(x, expand_time(t, x)) for t in _TIMES])

    def plot_result(axes: Axes) -> None:
        plots.plot_contours(axes, problem, _TIMES[-1], 2.4)
        axes.quiver(
            *x.T, *expected[-1].T, color="C0", alpha=0.4, width=0.014, scale=40, label="average of ẋ_t"
        )
        axes.quiver(*x.T, *actual[-1].T, color="C3", width=0.003, scale=40, label="v, from the mean")

    claim = "The mean's velocity is the posterior average of ẋ_t"
    return Check("velocity", claim, compute_relative_error(actual, expected), 1e-9, plot_result)
