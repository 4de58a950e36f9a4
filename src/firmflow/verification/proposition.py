"""Proposition 1: E[x₁ | x_t, y] is the only minimiser of ‖x_t − tx‖²/2(1−t)² + ‖y − Ax‖²/2σ² + φ_t(x), where

    φ_t(x) = sup_θ [θᵀx − Λ(θ)] − ½xᵀQx,    Λ(θ) = log E_prior exp(θᵀx₁ − ½x₁ᵀQx₁),    Q = λI + AᵀA/σ²

For point masses Λ is a finite sum, and φ_t is finite on their convex hull. At the optimal θ, the gradient of
the supremum is θ and its Hessian is the inverse of Λ's.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from scipy.spatial import ConvexHull
from torch import Tensor

from firmflow.flow import interpolant
from firmflow.oracles import Mixture
from firmflow.verification.check import Check
from firmflow.verification.newton import TaylorExpansion, minimise_convex
from firmflow.verification.problems import make_point_mass_problem, sample_normal

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Potential = Callable[[Mixture, Tensor, Tensor, float], Callable[[Tensor], TaylorExpansion]]
"""(prior, t, A, σ) ↦ φ_t, for times of (N,). It depends on neither x_t nor y."""

_CASE_COUNT = 40
_STARTS_PER_CASE = 5


def make_potential(prior: Mixture, t: Tensor, a: Tensor, sigma: float) -> Callable[[Tensor], TaylorExpansion]:
    """Return φ_t for a prior of point masses."""
    x_1 = prior.means
    q = interpolant.compute_precision(t)[:, None, None] * torch.eye(2).to(a) + a.T @ a / sigma**2
    log_weights = prior.weights.log() - (x_1 @ q * x_1).sum(2) / 2
    faces = torch.from_numpy(ConvexHull(x_1.numpy()).equations)

    def evaluate_potential(x: Tensor) -> TaylorExpansion:
        is_inside = (x @ faces[:, :2].T + faces[:, 2]).amax(1) < 0
        # Outside the convex hull, θ diverges.
        x = torch.where(is_inside[:, None], x, x_1.mean(0))

        def evaluate_dual(theta: Tensor) -> TaylorExpansion:
            """Λ(θ) − θᵀx."""
            logits = log_weights + theta @ x_1.T
            weights = logits.softmax(1)
            mean = weights @ x_1
            deviations = x_1 - mean[:, None]
            return TaylorExpansion(
                logits.logsumexp(1) - (theta * x).sum(1),
                mean - x,
                deviations.mT * weights[:, None] @ deviations,
            )

        qx = (q @ x[..., None])[..., 0]
        theta = minimise_convex(evaluate_dual, qx, max_step_length=2)[-1]
        optimum = evaluate_dual(theta)
        value = torch.where(is_inside, -optimum.value - (x * qx).sum(1) / 2, torch.inf)
        return TaylorExpansion(value, theta - qx, optimum.hessian.inverse() - q)

    return evaluate_potential


def check_minimiser(build_potential: Potential = make_potential) -> Check:
    """Measure the maximum distance from the posterior mean, over 40 samples of (t, x_t, y) with five starts each."""
    iterates, means = _minimise_objective(build_potential, 1)

    def plot_result(axes: Axes) -> None:
        plotted_indices = torch.arange(4 * _STARTS_PER_CASE)
        _plot_minimisers(axes, means[plotted_indices], iterates[-1, plotted_indices], "minimiser")
        axes.plot(*iterates[:, plotted_indices].unbind(2), color="0.6", linewidth=0.7, zorder=0)
        axes.plot(*iterates[0, plotted_indices].T, "+", color="0.4", label="start of Newton's method")

    return Check(
        "minimiser",
        "That mean minimises two quadratics plus φ_t",
        _compute_max_distance(iterates, means),
        1e-9,
        plot_result,
    )


def check_wrong_sigma(build_potential: Potential = make_potential) -> Check:
    """Divide the minimiser's error under the correct φ_t by its error under the φ_t of 2σ."""
    iterates, means = _minimise_objective(build_potential, 2)

    def plot_result(axes: Axes) -> None:
        _plot_minimisers(axes, means, iterates[-1], "minimiser with the φ_t of 2σ")
        axes.plot(*torch.stack([means, iterates[-1]]).unbind(2), color="0.6", linewidth=0.7, zorder=0)

    ratio = _compute_max_distance(*_minimise_objective(build_potential, 1)) / _compute_max_distance(
        iterates, means
    )
    return Check("wrong-sigma", "The φ_t of another σ misses that mean", ratio, 1e-8, plot_result)


def _minimise_objective(build_potential: Potential, noise_factor: float) -> tuple[Tensor, Tensor]:
    """Return Newton's iterates under the φ_t of `noise_factor`·σ, and the exact posterior means."""
    problem, generator = make_point_mass_problem(), torch.Generator().manual_seed(0)
    prior, a, sigma = problem.prior, problem.a, problem.sigma
    # At larger t, the mean's distance from the hull's boundary can be below float64's resolution.
    t = torch.linspace(0.1, 0.55, 4).to(a).repeat(_CASE_COUNT // 4)
    x_1 = prior.draw(_CASE_COUNT, generator)
    x_t = interpolant.interpolate(sample_normal(generator, _CASE_COUNT, 2), x_1, t)
    y = x_1 @ a.T + sigma * sample_normal(generator, _CASE_COUNT, len(a))
    t, x_t, y = (values.repeat_interleave(_STARTS_PER_CASE, 0) for values in (t, x_t, y))

    evaluate_potential = build_potential(prior, t, a, noise_factor * sigma)
    scale = (t / (1 - t))[:, None, None]
    stacked = torch.cat([scale * torch.eye(2).to(a), a.expand(len(t), -1, -1) / sigma], 1)
    data = torch.cat([x_t / (1 - t)[:, None], y / sigma], 1)

    def evaluate_objective(x: Tensor) -> TaylorExpansion:
        residual = stacked @ x[..., None] - data[..., None]
        data_term = residual.square().sum((1, 2)) / 2, (stacked.mT @ residual)[..., 0], stacked.mT @ stacked
        return TaylorExpansion(*map(torch.add, data_term, evaluate_potential(x), strict=True))

    initial_points = (2 * sample_normal(generator, len(t), len(prior.means))).softmax(1) @ prior.means
    return minimise_convex(evaluate_objective, initial_points, max_step_length=0.5), replace(
        problem, y=y
    ).posterior(x_t, t).mean


def _compute_max_distance(iterates: Tensor, means: Tensor) -> float:
    return (iterates[-1] - means).norm(dim=1).max().item()


def _plot_minimisers(axes: Axes, means: Tensor, minimisers: Tensor, label: str) -> None:
    prior = make_point_mass_problem().prior
    axes.scatter(
        prior.means[:, 0],
        prior.means[:, 1],
        500 * prior.weights,
        color="k",
        marker="s",
        label="the prior's point masses",
    )
    axes.plot(*means.T, "o", fillstyle="none", markersize=9, label="Bayes' mean for one (t, x_t, y)")
    axes.plot(*minimisers.T, ".", color="C3", label=label)
    axes.set(aspect="equal", xlabel="x[0]", ylabel="x[1]")
