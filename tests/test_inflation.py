"""Inflation on Gaussian posteriors, where its effect is known in closed form."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from firmflow import restore
from firmflow.flow.posterior import Estimate
from firmflow.inflation import Inflation
from firmflow.samplers import Schedule, integrate
from tests.scenes import load_cat_image


@pytest.mark.parametrize(
    ("std", "predicted_std", "sampling_density", "expected_factor"),
    [(20, 2, 0, 2**0.4), (20, 0.5, 0, 2**-0.4), (20, 1, 0, 1), (1e-3, 2, 0, 1), (20, 2, 1, 1)],
)
def test_low_frequencies_scale_only_in_holes_with_wide_posterior(
    std, predicted_std, sampling_density, expected_factor
):
    """The bump's integral over log r is 2, so a high-variance direction scales by (s/pivot)^(2·strength)."""

    def compute_estimate(x_t, t):
        return Estimate(t * std**2 * x_t / (t**2 * std**2 + (1 - t) ** 2))

    x_0, schedule = torch.ones(1, 1, 1, 1, dtype=torch.float64), Schedule.geometric(200, 1e3, 1e-5)
    inflated = Inflation(0.2, 1).wrap_posterior(
        compute_estimate, 0 * x_0, predicted_std * x_0, sampling_density * x_0
    )
    ratio = integrate(inflated, x_0, schedule) / integrate(compute_estimate, x_0, schedule)
    assert math.isclose(ratio, expected_factor, rel_tol=0.005)


@pytest.mark.parametrize("sampler", ["geometric", "equal"])
def test_inflation_changes_only_default_sampler_samples(tiny_model, sampler):
    original, inflated = (
        restore(
            load_cat_image(16),
            noise=20,
            samples=1,
            steps=6,
            sampler=sampler,
            model=replace(tiny_model, inflation=inflation),
        )
        for inflation in (None, Inflation(0.3, 0.01))
    )
    assert np.array_equal([original.mean, original.std], [inflated.mean, inflated.std])
    assert np.array_equal(original.samples, inflated.samples) == (sampler == "equal")
