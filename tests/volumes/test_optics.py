"""Computed PSFs, against the paraxial formulas and an independent vectorial model."""

import numpy as np
import pytest
from scipy import special

from benchmarks.volume_scenes import Microscope
from firmflow import InputError, Optics, make_microscope_psf
from firmflow.operators.optics import compute_psf


def test_low_aperture_psf_is_airy_pattern_and_squared_sinc():
    psf = compute_psf(Optics(0.2, 500, 1.0), (2000, 200, 200), (25, 49, 49)).numpy()
    psf /= psf[12, 24, 24]
    v = 2 * np.pi * 0.2 / 500 * 200 * np.arange(1, 25)
    np.testing.assert_allclose(psf[12, 24, 25:], (2 * special.j1(v) / v) ** 2, atol=0.015)
    np.testing.assert_allclose(
        psf[12:, 24, 24], np.sinc(2000 * np.arange(13) * 0.2**2 / 1000) ** 2, atol=0.02
    )


@pytest.mark.parametrize("pinhole", [None, 1.0])
@pytest.mark.parametrize("pixel_size", [120, 400])
def test_psf_matches_vectorial_model(pinhole, pixel_size):
    psf = compute_psf(Optics(0.75, 520, 1.333, pinhole), (600, pixel_size, pixel_size), (9, 15, 15)).numpy()
    expected = Microscope(0.75, 0.52, 1.333, 1.333, 0, pixel_size / 1000, 0.6, pinhole).compute_psf(psf.shape)
    assert np.linalg.norm(psf - expected) < 0.12 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("parameters", "voxel_size", "message"),
    [
        ((1.4, 520, 1.333), (200, 65, 65), "below the refractive index"),
        ((1.4, 0.52, 1.515), (200, 65, 65), "nanometres"),
        ((1.4, 520, 1.515, -1), (200, 65, 65), "Airy units"),
        ((1.4, 520, 1.515), (0.2, 0.065, 0.065), "voxel size, 0.2 × 0.065 × 0.065 nm"),
        ((1.4, 520, 1.515), (200, 65000, 65000), "voxel size"),
        ((1.4, 520, 1.515), (65, 65), "voxel size"),
    ],
)
def test_invalid_optics_are_rejected(parameters, voxel_size, message):
    with pytest.raises(InputError, match=message):
        make_microscope_psf(Optics(*parameters), voxel_size)
