"""The samplers against exact answers. A Gaussian's flow is affine, so two points give its variance."""

import math
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from firmflow import Matrix
from firmflow.flow.posterior import Estimate
from firmflow.measurement import Measurement
from firmflow.oracles import Mixture
from firmflow.samplers import Schedule, integrate

X_0 = torch.tensor([0.0, 1.0], dtype=torch.float64).view(2, 1, 1, 1)
FOR_BOTH_SAMPLERS = pytest.mark.parametrize(
    "schedule", [Schedule.from_equal_steps(8), Schedule.geometric(8, 3, 0.008)], ids=["equal", "geometric"]
)


def make_posterior(prior, y=0.0, sigma=1e8):
    """Return the posterior of one value. With the default `sigma` it equals the prior."""
    operator = Matrix([[1]], (1, 1)).for_image(X_0)
    return prior.given(Measurement(X_0.new_tensor([[y]]), operator, X_0.new_tensor([sigma])))


def make_gaussian_posterior(std, mean=0.0):
    return make_posterior(Mixture.gaussian([[[mean]]], std**2))


def compute_variance_ratio(std, schedule):
    endpoints = integrate(make_gaussian_posterior(std), X_0, schedule).flatten()
    return ((endpoints[1] - endpoints[0]) / std).item() ** 2


def test_schedule_times():
    assert Schedule.from_equal_steps(4) == Schedule((0, 0.25, 0.5, 0.75, 1), multistep=False)
    assert Schedule.geometric(4, 4, 0.25).times == pytest.approx((0, 0.2, 0.5, 0.8, 1))
    assert [Schedule.geometric(n, 4, 0.25).steps for n in (1, 2, 3, 12)] == [1, 2, 3, 12]


def test_multistep_raises_variance_ratio_from_65_to_95_percent():
    schedule = Schedule.geometric(8, 1, 0.008)
    assert compute_variance_ratio(0.04, schedule) == pytest.approx(0.95, abs=0.005)
    assert compute_variance_ratio(0.04, replace(schedule, multistep=False)) == pytest.approx(0.65, abs=0.005)


@pytest.mark.parametrize("std", [0.02, 0.04, 0.07, 0.1])
def test_8_geometric_steps_are_more_accurate_than_100_equal_steps(std):
    geometric_ratio = compute_variance_ratio(std, Schedule.geometric(8, 3, min(0.008, std / 5)))
    assert abs(geometric_ratio - 1) < 0.15
    assert abs(geometric_ratio - 1) < abs(compute_variance_ratio(std, Schedule.from_equal_steps(100)) - 1)


def test_variance_is_underestimated_if_std_is_outside_r_range():
    assert compute_variance_ratio(0.004, Schedule.geometric(200, 3, 0.008)) == pytest.approx(0.2, abs=0.005)
    assert compute_variance_ratio(3, Schedule.geometric(200, 3, 0.008)) == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("schedule", [Schedule.from_equal_steps(1), Schedule.geometric(1, 3, 0.008)])
def test_one_step_returns_posterior_mean(schedule):
    posterior = make_posterior(Mixture.gaussian([[[0]]], 1), y=1, sigma=0.5)
    assert_close(integrate(posterior, X_0, schedule), torch.full_like(X_0, 0.8))


@FOR_BOTH_SAMPLERS
def test_integrate_is_exact_for_point_mass(schedule):
    assert_close(
        integrate(make_gaussian_posterior(0, 0.3), X_0, schedule),
        torch.full_like(X_0, 0.3),
        rtol=1e-12,
        atol=0,
    )


def test_mode_frequencies_match_posterior_weights():
    posterior = make_posterior(Mixture([[[[-1]]], [[[1]]]], 0), y=0.5, sigma=1)
    quantiles = torch.special.ndtri((torch.arange(1000).double() + 0.5) / 1000).view(-1, 1, 1, 1)
    endpoints = integrate(posterior, quantiles, Schedule.geometric(40, 30, 0.008))
    assert_close(endpoints.abs(), torch.ones_like(endpoints))
    assert (endpoints > 0).double().mean().item() == pytest.approx(1 / (1 + math.exp(-1)), abs=0.003)


def test_multistep_update_on_nonuniform_schedule():
    times, posterior = (0, 0.1, 0.3, 0.8, 0.9, 0.99, 1), make_gaussian_posterior(0.2, 0.5)
    ell = torch.tensor(times, dtype=torch.float64).logit()
    x, means, h = X_0, [], ell.diff()
    for i, t in enumerate(times[:-1]):
        means.append(0.5 + t * 0.04 / (t**2 * 0.04 + (1 - t) ** 2) * (x - 0.5 * t))
        target = means[i] + h[i] / (2 * h[i - 1]) * (means[i] - means[i - 1]) if 2 <= i <= 4 else means[i]
        x = x + (times[i + 1] - t) * (target - x) / (1 - t)
    assert_close(integrate(posterior, X_0, Schedule(times, multistep=True)), x, rtol=1e-12, atol=0)


@FOR_BOTH_SAMPLERS
def test_initial_mean_saves_one_call(schedule):
    posterior, call_times = make_gaussian_posterior(0.1, 0.3), []

    def record_call(x, t):
        call_times.append(t[0].item())
        return Estimate(posterior(x, t).mean)

    expected = integrate(record_call, X_0, schedule)
    assert_close(integrate(record_call, X_0, schedule, initial_mean=torch.full_like(X_0[:1], 0.3)), expected)
    assert call_times == [*schedule.times[:-1], *schedule.times[1:-1]]


def test_float32_matches_float64_for_narrow_posterior():
    posterior, schedule = make_gaussian_posterior(0.002, 0.9), Schedule.geometric(12, 3, 3e-4)
    single, double = (integrate(posterior, x, schedule) for x in (X_0.float(), X_0))
    assert_close(single, double.float(), rtol=0, atol=0.002 / 1000)
