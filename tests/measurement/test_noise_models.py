"""Noise models and noise maps, against exact answers."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from firmflow import InputError, Photons
from firmflow.measurement import noise_bands
from firmflow.measurement.noise import GaussianNoise
from firmflow.models.noise_estimator import compute_band_energy, split_bands
from tests.scenes import sample_normal


@pytest.mark.parametrize("count", [0, 0.3, 40, 1e9])
def test_photon_samples_have_the_documented_mean_and_variance(count):
    noise, signal = (
        Photons(2.5, read=3, offset=100),
        torch.full((200_000,), 100 + 2.5 * count, dtype=torch.float64),
    )
    error = noise.sample(signal, torch.Generator().manual_seed(0)) - signal
    expected_variance = 2.5**2 * count + 9
    assert noise.compute_variance(signal)[0] == pytest.approx(expected_variance)
    assert (
        error.var() == pytest.approx(expected_variance, rel=0.02) and error.mean().abs() < 0.01 * error.std()
    )


def test_photon_counts_without_read_noise_are_integers():
    y = Photons(1).sample(torch.full((100,), 2.5), torch.Generator().manual_seed(0))
    assert torch.equal(y, y.round())


@settings(max_examples=20, deadline=None, derandomize=True)
@given(offset=st.floats(-100, 100), scale=st.floats(0.01, 100))
def test_normalised_photons_describe_normalised_data(offset, scale):
    noise, signal = Photons(2, 3, 10), torch.linspace(0, 50, 11, dtype=torch.float64)
    variance = noise.normalise(offset, scale).compute_variance((signal - offset) / scale)
    torch.testing.assert_close(variance, noise.compute_variance(signal) / scale**2)


@pytest.mark.parametrize("arguments", [(0,), (-1,), (math.nan,), (1, -1), (1, 0, math.inf)])
def test_photons_rejects_invalid_parameters(arguments):
    with pytest.raises(InputError, match="gain > 0"):
        Photons(*arguments)


def test_white_noise_has_its_std_in_every_band():
    energy = compute_band_energy(split_bands(0.3 * sample_normal(4, 3, 512, 512))).mean((0, 2, 3))
    torch.testing.assert_close(energy.sqrt(), torch.full((8,), 0.3), atol=0.008, rtol=0)


def test_map_of_photon_noise_uses_the_mean_of_each_cells_measured_pixels():
    y, valid_mask = torch.full((1, 1, 8, 12), 9.0), torch.ones(1, 1, 8, 12, dtype=torch.bool)
    y[..., 8:], y[..., 0, 0], valid_mask[..., 0, 0] = 25, torch.nan, False
    sigma, log_ratio = noise_bands.split_noise(noise_bands.compute_log_noise(Photons(1), y, valid_mask))
    assert sigma.item() == pytest.approx(17**0.5)
    torch.testing.assert_close(sigma * log_ratio.exp(), sigma.new_tensor([3, 5]).expand(1, 8, 1, 2))


def test_map_of_gaussian_noise_averages_the_variance():
    std = torch.tensor([1.0, 7.0]).repeat(1, 1, 300, 4)
    log_noise = noise_bands.compute_log_noise(
        GaussianNoise(std), torch.zeros(1, 3, 300, 8, dtype=torch.uint8)
    )
    torch.testing.assert_close(log_noise.exp(), torch.full((1, 8, 38, 1), 5.0, dtype=torch.float64))


@pytest.mark.parametrize(("origin", "factor"), [(0, 1), (16, 1), (21, 1), (40, 3)])
def test_resampled_map_has_the_position_of_each_cell(origin, factor):
    positions = (8 * torch.arange(20.0) + 4).expand(1, 1, 20, 20)
    resampled = noise_bands.resample_to_grid(positions, (0, origin), (8, 37), factor)
    torch.testing.assert_close(resampled.flatten(), (origin + 8 * torch.arange(5.0) + 4) / factor)
