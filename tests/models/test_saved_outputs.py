"""Each saved format's model gives the outputs that release 0.1.0 gave for it."""

from pathlib import Path

import numpy as np
import pytest

from firmflow import Blur, Fourier, Missing, restore
from tests.scenes import add_noise, apply_blur, load_cameraman_image, load_cat_image

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


def restore_blur(model):
    kernel = (np.eye(5) + np.eye(5, k=1)) / 9
    result = restore(
        add_noise(apply_blur(load_cat_image(24), kernel), 3), Blur(kernel, "unknown"), noise=3, model=model
    )
    return {"mean": result.mean, "std": result.std}


def restore_hole(model):
    mask = np.zeros((32, 32), bool)
    mask[8:24, 10:26] = True
    result = restore(add_noise(load_cameraman_image(32), 4), Missing(mask), noise=4, model=model)
    return {"mean": result.mean, "std": result.std}


def restore_mri(model):
    image = load_cameraman_image(24) * np.exp(1j * np.linspace(0, 1, 24))
    rows = np.arange(24)[:, None].repeat(24, 1)
    mask = (abs(rows - 12) < 3) | (rows % 3 == 0)
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image), norm="ortho"))
    y = mask * (add_noise(kspace.real, 2) + 1j * add_noise(kspace.imag, 2, seed=1))
    result = restore(y, Fourier(mask), noise=2, model=model)
    return {"mean": result.mean, "std": result.std}


def restore_sample(model):
    result = restore(add_noise(load_cat_image(16), 10), noise=10, samples=1, seed=0, model=model)
    return {"mean": result.mean, "std": result.std, "samples": result.samples}


CASES = {"blur": restore_blur, "hole": restore_hole, "mri": restore_mri, "sample": restore_sample}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("version", [1, 2, 3])
def test_saved_model_reproduces_released_outputs(version, case):
    directory = SAVED_DIRECTORY / f"format{version}"
    actual = CASES[case](directory / "model.safetensors")
    with np.load(directory / f"{case}.npz") as expected:
        assert actual.keys() == set(expected)
        for name, array in actual.items():
            np.testing.assert_allclose(array, expected[name], atol=0.01, rtol=0, err_msg=name)
