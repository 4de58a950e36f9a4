"""The flow ends at p(x₁ | y). A sampler's error after N steps is O(1/N), or O(1/N²) with extrapolation."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy.special import expit, logit
from torch import Tensor

from firmflow import samplers
from firmflow.flow.posterior import Estimate, Posterior
from firmflow.samplers import Schedule
from firmflow.verification import plots
from firmflow.verification.check import Check
from firmflow.verification.ode import integrate_trajectories
from firmflow.verification.problems import Velocity, make_exact_velocity, make_mixture_problem, sample_normal
from firmflow.verification.wasserstein import compute_sliced_wasserstein

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Integrator = Callable[[Posterior, Tensor, Schedule], Tensor]

_SAMPLE_COUNT = 4096
_STEP_COUNTS = 16, 32, 64, 128, 256
# Inside (0, 1), since the steps that leave t = 0 and reach t = 1 are first order in both samplers.
_TIME_RANGE = 0.2, 0.9


def check_final_distribution(make_velocity: Velocity = make_exact_velocity) -> Check:
    """Measure the sliced W₁ between the default sampler's samples, at 100 steps, and the oracle's direct samples."""
    problem = make_mixture_problem()
    field = make_velocity(problem)
    # Sobol points cover N(0, I) more uniformly than random points, which permits a tight tolerance.
    x_0 = torch.special.ndtri(
        torch.quasirandom.SobolEngine(2, True, seed=0).draw(_SAMPLE_COUNT, dtype=torch.float64)
    )
    schedule = Schedule.geometric(100, 100, 0.005)
    samples = samplers.integrate(lambda x, t: Estimate(x + (1 - t)[:, None] * field(x, t)), x_0, schedule)
    direct_samples = problem.posterior.draw(64 * _SAMPLE_COUNT, torch.Generator().manual_seed(0))[:, 0]
    angles = torch.arange(6).to(x_0) * math.pi / 6
    distance = compute_sliced_wasserstein(
        samples, direct_samples, torch.stack([angles.cos(), angles.sin()], 1)
    )

    def plot_result(axes: Axes) -> None:
        plots.plot_contours(axes, problem, 1)
        axes.plot(*samples.T, ".", color="C3", markersize=2, alpha=0.3, zorder=0, label="where the flow ends")

    return Check("posterior", "The flow ends at the posterior", distance, 0.01, plot_result)


def check_convergence_order(integrate: Integrator = samplers.integrate, multistep: bool = False) -> Check:
    """Compare the slope of log error against log N, over the last doubling of N, with the order 1 or 2."""
    problem, x = make_mixture_problem(), sample_normal(torch.Generator().manual_seed(0), 32, 2)
    exact = integrate_trajectories(make_exact_velocity(problem), x, _TIME_RANGE)[-1]
    # Euler's times are uniform in t, and the multistep update's are uniform in log(t/(1−t)).
    schedule_times = [
        expit(np.linspace(logit(_TIME_RANGE[0]), logit(_TIME_RANGE[1]), n + 1))
        if multistep
        else np.linspace(*_TIME_RANGE, n + 1)
        for n in _STEP_COUNTS
    ]
    endpoints = [
        integrate(problem.posterior, x, Schedule(tuple(times.tolist()), multistep))
        for times in schedule_times
    ]
    errors = (torch.stack(endpoints) - exact).norm(dim=2).mean(1)
    slope, expected_order = (errors[-2] / errors[-1]).log2().item(), 2 if multistep else 1

    def plot_result(axes: Axes) -> None:
        ideal_errors = errors[-1] * (_STEP_COUNTS[-1] / torch.tensor(_STEP_COUNTS)) ** expected_order
        axes.loglog(_STEP_COUNTS, ideal_errors, color="C0", label=f"slope −{expected_order}")
        axes.loglog(_STEP_COUNTS, errors, "o", color="C3", label=f"measured: slope −{slope:.3f}")
        axes.set(
            xlabel=f"steps from t = {_TIME_RANGE[0]} to {_TIME_RANGE[1]}",
            ylabel="mean distance from the exact endpoint",
        )
        axes.set_xticks(_STEP_COUNTS, map(str, _STEP_COUNTS))
        axes.set_xticks([], minor=True)

    claim = "The multistep update is second order" if multistep else "Euler's update is first order"
    return Check("multistep" if multistep else "euler", claim, abs(slope - expected_order), 0.05, plot_result)
