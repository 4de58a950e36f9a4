"""K-space whose zero frequency is not at the centre."""

import numpy as np
import pytest
import torch
from skimage import data, transform

from firmflow import Fourier, InputError, restore
from firmflow.calibration import Problem, calibrate_problem


def transform_image(image):
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image, (-2, -1)), norm="ortho"), (-2, -1))


def measure_phantom(size):
    """The noisy, centred k-space of the Shepp–Logan phantom, with about half of its rows."""
    rng = np.random.default_rng(0)
    is_measured = (rng.random(size[0]) < 0.3) | (np.abs(np.arange(size[0]) - size[0] // 2) < 6)
    kspace = transform_image(transform.resize(data.shepp_logan_phantom(), size))
    return (kspace + rng.normal(0, 0.01, (*size, 2)) @ [1, 1j]) * is_measured[:, None]


def calibrate_kspace(kspace, operator):
    return calibrate_problem(Problem(operator.unpack_data(torch.from_numpy(kspace), True)[0], operator))


def convert_to_plain_fft(kspace):
    return np.fft.fft2(np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(kspace)))) * np.fft.ifftshift(
        kspace != 0
    )


LAYOUTS = {
    "displaced along the readout": lambda k: np.roll(k, 8, 1),
    "displaced along both axes": lambda k: np.roll(k, (-5, 3), (0, 1)),
    "corner": np.fft.ifftshift,
    "corner along one axis": lambda k: np.fft.ifftshift(k, 0),
    "plain FFT": convert_to_plain_fft,
}


@pytest.mark.parametrize("size", [(48, 48), (47, 41)])
@pytest.mark.parametrize("rearrange", LAYOUTS.values(), ids=LAYOUTS)
def test_result_equals_that_of_centred_data(tiny_model, size, rearrange):
    centred = measure_phantom(size)
    expected, result = (restore(k, Fourier(k != 0), model=tiny_model) for k in (centred, rearrange(centred)))
    np.testing.assert_allclose(result.mean, expected.mean, atol=1e-4)
    assert "echo" in result.notices[0] and not any("echo" in notice for notice in expected.notices)


def test_mask_in_another_layout_is_rejected():
    centred = measure_phantom((47, 41))
    with pytest.raises(InputError, match="fftshift"):
        restore(np.fft.ifftshift(centred), Fourier(centred != 0))


def test_spike_is_not_an_echo():
    kspace = measure_phantom((48, 48))
    kspace[22, 40] = 100
    assert calibrate_kspace(kspace, Fourier(kspace != 0)).notices == ()


def test_real_image_without_low_frequencies_is_unchanged():
    stripes = np.cos(np.arange(48) * 1.1) * np.hanning(48) * np.hanning(48)[:, None]
    assert calibrate_kspace(transform_image(stripes), Fourier(np.ones((48, 48)))).notices == ()


def test_phase_ramp_in_the_coil_maps_is_not_removed():
    coils = np.exp(2j * np.pi * np.arange(48) / 6) * np.ones((2, 48, 1))
    kspace = transform_image(coils * transform.resize(data.shepp_logan_phantom(), (48, 48)))
    assert calibrate_kspace(kspace, Fourier(np.ones((48, 48)), coils)).notices == ()
    assert len(calibrate_kspace(kspace, Fourier(np.ones((48, 48)))).notices) == 1
