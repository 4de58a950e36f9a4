"""The default time schedule on Gaussian posteriors, for which the samples' variance is known exactly."""

import numpy as np
import pytest
import torch

from benchmarks.steps import compute_variance_fraction
from firmflow import Blur, Downsample, Missing, samplers
from firmflow.measurement import Measurement
from firmflow.operators import kernels
from firmflow.operators.chain import combine_operators
from firmflow.samplers import Schedule

HOLE_MASK = np.pad(np.ones((40, 40)), 12)
GAUSSIAN_BLUR = Blur(kernels.make_gaussian_kernel(1.6))


def make_default_schedule(operator, sigma):
    y = torch.zeros(1, 3, 64, 64)
    measurement = Measurement(y, combine_operators(operator).for_data(y), torch.tensor([sigma]))
    return Schedule.from_range(
        samplers.compute_r_max(measurement).item(), samplers.compute_r_min(measurement).item()
    )


@pytest.mark.parametrize(
    ("operator", "sigma", "posterior_stds", "max_steps"),
    [
        (None, 0.2, (0.02, 0.2), 8),
        (None, 0.002, (0.002,), 8),
        (GAUSSIAN_BLUR, 0.02, (0.02, 0.1, 0.6), 8),
        (Blur(kernels.make_motion_kernel(15, 30)), 0.02, (0.02, 0.1, 0.6), 8),
        (Downsample(4), 0.02, (0.04, 0.3, 1.5), 12),
        (Missing(HOLE_MASK), 0.02, (0.02, 0.3, 6), 12),
    ],
)
def test_default_schedule_covers_posterior_stds(operator, sigma, posterior_stds, max_steps):
    schedule = make_default_schedule(operator, sigma)
    assert schedule.steps <= max_steps
    assert [compute_variance_fraction(std, schedule) for std in posterior_stds] == pytest.approx(
        [1] * len(posterior_stds), abs=0.15
    )


@pytest.mark.parametrize("std", [0.02, 0.05, 0.1])
def test_default_schedule_is_more_accurate_than_5x_equal_steps(std):
    schedule = make_default_schedule(GAUSSIAN_BLUR, 0.02)
    assert 1 - compute_variance_fraction(std, Schedule.from_equal_steps(5 * schedule.steps)) > abs(
        1 - compute_variance_fraction(std, schedule)
    )
