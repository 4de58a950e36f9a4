"""Each check fails when the formula under test is replaced by a plausible incorrect one."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from firmflow import samplers
from firmflow.verification import continuity, divergence_free, flow, losses, proposition, velocity
from firmflow.verification.problems import make_exact_velocity


def scale_sigma(problem, factor=1.01):
    return replace(problem, sigma=factor * problem.sigma)


def make_wrong_sigma_velocity(problem):
    return make_exact_velocity(scale_sigma(problem))


def make_perturbed_velocity(problem):
    v, w = make_exact_velocity(problem), divergence_free.make_divergence_free_field(problem)
    return lambda x, t: v(x, t) + w(x, t)


def assert_check_fails(check):
    """Assert that `check` fails with a finite error, not with NaN."""
    assert check.tolerance < check.error < torch.inf
    assert not check.passed


VELOCITY_CHECKS = {
    "average": velocity.check_average_velocity,
    "pointwise": continuity.check_pointwise,
    "weak": continuity.check_weak_form,
    "weak-points": partial(continuity.check_weak_form, point_masses=True),
    "gap": losses.check_loss_gap,
    "gradients": losses.check_equal_gradients,
}


@pytest.mark.parametrize("name", VELOCITY_CHECKS)
def test_velocity_checks_detect_one_percent_sigma_error(name):
    assert_check_fails(VELOCITY_CHECKS[name](make_wrong_sigma_velocity))


def test_divergence_free_term_passes_continuity_but_fails_average():
    assert continuity.check_weak_form(make_perturbed_velocity).passed
    assert_check_fails(velocity.check_average_velocity(make_perturbed_velocity))


def test_stacked_mean_check_detects_wrong_sigma():
    assert_check_fails(velocity.check_stacked_mean(lambda problem: scale_sigma(problem).posterior))


@pytest.mark.parametrize(
    "make_wrong_potential",
    [
        lambda prior, t, a, sigma: proposition.make_potential(prior, t, a, 1.01 * sigma),
        lambda prior, t, a, sigma: proposition.make_potential(prior, t, a.flip(1), sigma),
        lambda prior, t, a, sigma: proposition.make_potential(prior, 0.99 * t, a, sigma),
    ],
    ids=["sigma", "operator", "time"],
)
def test_minimiser_check_detects_wrong_potential(make_wrong_potential):
    assert_check_fails(proposition.check_minimiser(make_wrong_potential))


def test_wrong_sigma_check_detects_potential_that_ignores_sigma():
    assert_check_fails(
        proposition.check_wrong_sigma(lambda prior, t, a, _: proposition.make_potential(prior, t, a, 0.7))
    )


def test_invariance_check_detects_rotation_across_contours():
    assert_check_fails(
        divergence_free.check_density_invariance(lambda _: lambda x, t: x.flip(1) * x.new_tensor([-0.1, 0.1]))
    )


def test_invariance_check_rejects_zero_field():
    assert not divergence_free.check_density_invariance(lambda _: lambda x, t: torch.zeros_like(x)).passed


def test_final_distribution_check_detects_wrong_posterior():
    assert_check_fails(
        flow.check_final_distribution(lambda problem: make_exact_velocity(scale_sigma(problem, 1.1)))
    )


def test_order_check_detects_estimate_at_wrong_time():
    def integrate_with_wrong_time(posterior, x, schedule):
        return samplers.integrate(lambda x, t: posterior(x, 0.99 * t), x, schedule)

    assert_check_fails(flow.check_convergence_order(integrate_with_wrong_time))


def test_order_check_detects_missing_extrapolation():
    def integrate_without_extrapolation(posterior, x, schedule):
        return samplers.integrate(posterior, x, replace(schedule, multistep=False))

    assert_check_fails(flow.check_convergence_order(integrate_without_extrapolation, multistep=True))
