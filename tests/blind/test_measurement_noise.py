import numpy as np
import pytest
import torch
import torch.nn.functional as F
from skimage import data, transform

from firmflow import Fourier, InputError, Linear, Matrix, Missing, Radon
from firmflow.blind.measurement_noise import estimate_measurement_noise
from firmflow.operators.chain import bind_operator

IMAGE = torch.tensor(transform.resize(data.camera(), (64, 64), anti_aliasing=True)).float()[None, None]
SMALL_IMAGE = F.avg_pool2d(IMAGE, 4)
TALL_MATRIX = np.random.default_rng(0).standard_normal((600, 256))
MASK = np.random.default_rng(1).random((64, 64)) < 0.6


def apply_box_blur(x):
    return F.avg_pool2d(F.avg_pool2d(x, 3, 1), 3, 1)


def simulate_batch(operator, x, sigma):
    """Two measurements, the second 1000 times the first."""
    linear_map = operator.for_image(x)
    y = linear_map.forward(x)
    y = y + linear_map.apply_mask(sigma * torch.randn(y.shape, generator=torch.Generator().manual_seed(2)))
    y = torch.cat([y, 1000 * y])
    return bind_operator(operator, y), y


CASES = {
    "k-space": (Fourier(MASK), torch.cat([IMAGE, IMAGE / 2], 1), 0.1),
    "k-space of a real image": (Fourier(MASK, real=True), IMAGE, 0.001),
    "few views": (Radon(np.arange(0, 180, 15), 64), IMAGE, 0.2),
    "many views": (Radon(np.arange(0, 180, 3), 64), IMAGE, 0.2),
    "missing pixels": (Missing(MASK), IMAGE, 0.05),
    "tall matrix": (Matrix(TALL_MATRIX, (16, 16)), SMALL_IMAGE, 0.01),
    "blur as an image": (Linear(apply_box_blur, (64, 64)), IMAGE, 0.01),
    "blur as a vector": (Linear(lambda x: apply_box_blur(x).flatten(1), (64, 64)), IMAGE, 0.01),
}


@pytest.mark.parametrize(("operator", "x", "sigma"), CASES.values(), ids=CASES)
def test_noise_is_estimated_for_each_image(operator, x, sigma):
    first, second = estimate_measurement_noise(*simulate_batch(operator, x, sigma)).tolist()
    assert first == pytest.approx(sigma, rel=0.15)
    assert second == pytest.approx(1000 * first, rel=0.01)


def test_noiseless_data_give_zero_noise():
    assert (
        estimate_measurement_noise(*simulate_batch(Matrix(TALL_MATRIX, (16, 16)), SMALL_IMAGE, 0))[0] < 1e-3
    )


def test_nan_in_sinogram_is_ignored():
    operator, x, sigma = CASES["many views"]
    _, y = simulate_batch(operator, x, sigma)
    y[:, :, 40] = torch.nan
    assert estimate_measurement_noise(bind_operator(operator, y), y)[0] == pytest.approx(sigma, rel=0.15)


WIDE_MATRIX = torch.tensor(TALL_MATRIX[:144]).float()


@pytest.mark.parametrize(
    "operator",
    [
        Matrix(WIDE_MATRIX, (16, 16)),
        Linear(lambda x: (x.flatten(1) @ WIDE_MATRIX.T).view(-1, 1, 12, 12), (16, 16)),
    ],
)
def test_wide_random_matrix_requires_specified_noise(operator):
    with pytest.raises(InputError, match="Specify `noise`"):
        estimate_measurement_noise(*simulate_batch(operator, SMALL_IMAGE, 0.01))
