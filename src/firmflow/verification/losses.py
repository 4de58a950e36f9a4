"""For a network u_θ, regression on the conditional velocities ẋ_t is equivalent to regression on v:

L_CFM = E‖u_θ − ẋ_t‖² = E‖u_θ − v‖² + E tr Var[ẋ_t | x_t, y] = L_FM + a term without θ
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
    make_point_mass_problem,
    make_quadrature,
    sample_normal,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_TIMES = torch.linspace(0, 0.8, 9, dtype=torch.float64)


def check_loss_gap(make_velocity: Velocity = make_exact_velocity) -> Check:
    """Check the identity at nine times, with the variance computed from the oracle's std."""
    _, losses = _compute_losses(make_velocity)
    conditional, marginal, variance = losses.detach()

    def plot_result(axes: Axes) -> None:
        axes.stackplot(_TIMES, marginal, variance, labels=["L_FM", "E tr Var[ẋ_t | x_t, y]"], alpha=0.5)
        axes.plot(_TIMES, conditional, "ko", label="L_CFM")
        axes.set(xlabel="t", ylabel="loss of a random network")

    return Check(
        "losses",
        "L_CFM = L_FM + variance",
        compute_relative_error(marginal + variance, conditional),
        1e-9,
        plot_result,
    )


def check_equal_gradients(make_velocity: Velocity = make_exact_velocity) -> Check:
    """Compare the two losses' gradients, averaged over the times, for every weight of the network."""
    theta, losses = _compute_losses(make_velocity)
    conditional, marginal = (
        torch.autograd.grad(loss.mean(), theta, retain_graph=True)[0].flatten() for loss in losses[:2]
    )

    def plot_result(axes: Axes) -> None:
        plots.plot_comparison(
            axes, torch.arange(len(marginal)), conditional, marginal, ("∂L_CFM/∂θ", "∂L_FM/∂θ")
        )
        axes.set(xlabel="weight of a random network", ylabel="gradient")

    claim = "L_CFM and L_FM have equal gradients"
    return Check("gradients", claim, compute_relative_error(marginal, conditional), 1e-9, plot_result)


def _compute_losses(make_velocity: Velocity) -> tuple[Tensor, Tensor]:
    """Return the weights θ of a network with one hidden layer, and (L_CFM, L_FM, variance), (3, times)."""
    problem, (x, area) = make_point_mass_problem(), make_quadrature()
    theta = (0.5 * sample_normal(torch.Generator().manual_seed(0), 6, 8)).requires_grad_()
    rows = []
    for time in _TIMES.tolist():
        t = expand_time(time, x)
        u = (x @ theta[:2] + time * theta[2] + theta[3]).tanh() @ theta[4:].T
        joint, path_velocities = problem.compute_paths(x, time)
        density, std = problem.compute_density(x, t), problem.posterior(x, t).std
        assert std is not None
        conditional = (joint * (u[:, None] - path_velocities).square().sum(2)).sum()
        marginal = density @ (u - make_velocity(problem)(x, t)).square().sum(1)
        rows.append(area * torch.stack([conditional, marginal, density @ (std / (1 - time)).square().sum(1)]))
    return theta, torch.stack(rows, 1)
