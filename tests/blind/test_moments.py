"""The consistency conditions, and the effective noise that they give."""

import numpy as np
import pytest
import torch
from scipy import ndimage

from firmflow import Radon
from firmflow.blind.measurement_noise import estimate_measurement_noise
from firmflow.blind.moments import MomentConditions
from firmflow.blind.opposed_views import compute_mirror_errors, find_minimum
from tests.scenes import add_noise

ANGLE_SETS = {
    "half turn": np.arange(30) * 6.0,
    "full turn": np.arange(40) * 9.0,
    "unordered": np.random.default_rng(0).permutation(45) * 4.0 - 70,
}


def project_gaussians(angles, centre):
    """The analytic sinogram of three Gaussians, on 96 detectors."""
    radians, positions = np.deg2rad(angles), np.arange(96)[:, None] - centre
    return sum(
        height * np.exp(-((positions - x * np.cos(radians) - y * np.sin(radians)) ** 2) / (2 * width**2))
        for x, y, width, height in [(15, -8, 5, 10), (-20, 5, 3, 6), (2, 3, 9, 8)]
    )


def estimate_noise(sinogram, angles):
    y = torch.from_numpy(sinogram)[None, None]
    return estimate_measurement_noise(Radon(angles).for_data(y), y).item()


@pytest.mark.parametrize("angles", ANGLE_SETS.values(), ids=ANGLE_SETS)
def test_inconsistency_equals_white_noise_at_the_true_axis_only(angles):
    conditions = MomentConditions(add_noise(project_gaussians(angles, 44.3), 0.05), angles)
    assert conditions.measure_inconsistency(44.3) == pytest.approx(0.05, rel=0.1)
    assert conditions.measure_inconsistency(48) > 0.15
    assert conditions.fit_centre() == pytest.approx(44.3, abs=0.03)


@pytest.mark.parametrize("angles", ANGLE_SETS.values(), ids=ANGLE_SETS)
def test_opposed_views_give_the_axis_of_a_truncated_sinogram(angles):
    sinogram = add_noise(project_gaussians(angles, 44.3), 0.05)[26:66]
    assert find_minimum(compute_mirror_errors(sinogram, angles)) == pytest.approx(44.3 - 26, abs=0.15)


def test_limited_angles_have_no_opposed_views():
    angles = np.arange(30) * 4.0
    assert compute_mirror_errors(project_gaussians(angles, 48), angles) is None


def test_views_with_wide_gaps_are_omitted():
    angles = ANGLE_SETS["half turn"]
    sinogram = add_noise(project_gaussians(angles, 48), 0.05)
    sinogram[40:48, 3] = sinogram[:, 7] = np.nan
    conditions = MomentConditions(sinogram, angles)
    assert conditions.residual_counts[0] == len(angles) - 3
    assert conditions.measure_inconsistency(48) == pytest.approx(0.05, rel=0.1)


def test_effective_noise_covers_correlated_noise():
    angles = ANGLE_SETS["half turn"]
    noise = ndimage.gaussian_filter1d(add_noise(np.zeros((96, 30)), 0.2), 1.5, 0)
    # At low frequencies the noise has the power of the unfiltered noise.
    assert 0.2 < estimate_noise(project_gaussians(angles, 48) + noise, angles) < 0.35


def test_noise_is_not_overestimated_from_few_views_without_empty_rays():
    angles = np.arange(8) * 22.5
    assert estimate_noise(add_noise(100 * project_gaussians(angles, 48), 0.3), angles) == pytest.approx(
        0.3, rel=0.6
    )
