"""K-space against NumPy's FFT, and coil maps against known ones."""

import numpy as np
import pytest
import torch
from skimage import data, transform

from firmflow.errors import InputError
from firmflow.operators.fourier import Fourier, FourierMap


def compute_centred_fft(x: np.ndarray) -> np.ndarray:
    return np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(x, (-2, -1)), norm="ortho"), (-2, -1))


def bind_kspace(operator: Fourier, k: np.ndarray) -> tuple[FourierMap, torch.Tensor]:
    y, _ = operator.unpack_data(torch.from_numpy(k), from_numpy=True)
    return operator.for_data(y), y


@pytest.mark.parametrize("size", [(6, 8), (7, 9)])
@pytest.mark.parametrize("convert_mask", [lambda m: m, lambda m: m.astype(np.uint8) * 255, torch.from_numpy])
def test_forward_matches_masked_centred_fft(size: tuple[int, int], convert_mask) -> None:
    rng = np.random.default_rng(0)
    x, measured, coils = rng.normal(size=(2, *size)), rng.random(size) < 0.5, rng.normal(size=(3, *size)) + 1j
    operator, image = Fourier(convert_mask(measured), coils), torch.from_numpy(x)[None]
    k = operator.pack_data(operator.for_image(image).forward(image)[0])
    np.testing.assert_allclose(k, measured * compute_centred_fft(coils * (x[0] + 1j * x[1])), atol=1e-12)


def test_half_of_k_space_determines_real_image() -> None:
    x = np.random.default_rng(0).random((8, 7))
    measured = np.arange(8)[:, None] + np.zeros(7) <= 4
    a, y = bind_kspace(Fourier(measured, real=True), np.where(measured, compute_centred_fft(x), np.nan))
    restored = a.solve(torch.zeros(1, 1, 8, 7).double(), y, torch.tensor([1e-9]).double())
    np.testing.assert_allclose(restored[0, 0], x, atol=1e-7)


@pytest.mark.parametrize("coil_count", [0, 2])
def test_mask_can_differ_by_image(coil_count: int) -> None:
    generator = torch.Generator().manual_seed(0)
    masks = (torch.rand(2, 1, 7, 8, generator=generator) < torch.tensor([0.2, 1]).view(2, 1, 1, 1)).double()
    coils = (
        torch.randn(1, coil_count, 7, 8, generator=generator, dtype=torch.complex128) if coil_count else None
    )
    batch_map = FourierMap(masks, coils)
    z, y = (
        torch.randn(2, *shape, generator=generator).double()
        for shape in (batch_map.shape, batch_map.data_shape)
    )
    rho = torch.full((2, 1), 0.1).double()
    for i in (slice(0, 1), slice(1, 2)):
        single_map = FourierMap(masks[i], coils)
        torch.testing.assert_close(
            batch_map.solve(z, y, rho[:, 0])[i], single_map.solve(z[i], y[i], rho[i, 0])
        )
        torch.testing.assert_close(
            batch_map.spectrum.get_prior_fraction(rho)[i], single_map.spectrum.get_prior_fraction(rho[i])
        )


@pytest.mark.parametrize("units", [1e-12, 1e4])
def test_estimated_coil_maps_remove_aliasing(units: float) -> None:
    x = np.pad(transform.resize(data.shepp_logan_phantom(), (44, 41)), 2)
    rows, columns = np.mgrid[-1:1:48j, -1:1:45j]
    corners = [(-1, -1), (-1, 1), (1, -1), (1, 1)]
    coils = np.stack(
        [np.exp(-((rows - r) ** 2 + (columns - c) ** 2) / 2 + 1j * r * columns) for r, c in corners]
    )
    coils /= np.linalg.norm(coils, axis=0)
    measured = np.zeros((48, 45), bool)
    measured[::2] = measured[17:32] = True
    a, y = bind_kspace(Fourier(measured), (units * compute_centred_fft(coils * x)).astype(np.complex64))
    restored = a.solve(torch.zeros(1, *a.shape), y, torch.tensor([1e-4]))
    solve_error, zero_filled_error = (
        np.linalg.norm(np.hypot(*image[0].numpy()) / units - x) for image in (restored, a.adjoint(y))
    )
    assert solve_error < 0.01 * np.linalg.norm(x) < zero_filled_error / 10


FULL_MASK = np.ones((8, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Fourier(0 * FULL_MASK), "all zero"),
        (lambda: Fourier(np.ones(8)), r"must be \(H, W\)"),
        (lambda: Fourier(FULL_MASK, np.ones((2, 8, 7))), "coil maps must be"),
        (lambda: Fourier(FULL_MASK, np.full((2, 8, 8), np.nan)), "finite"),
        (lambda: bind_kspace(Fourier(FULL_MASK), FULL_MASK), "data are real"),
        (lambda: bind_kspace(Fourier(FULL_MASK), FULL_MASK[1:] + 0j), "but the mask is"),
        (lambda: bind_kspace(Fourier(FULL_MASK, np.ones((2, 8, 8))), FULL_MASK + 0j), "maps for 2"),
        (lambda: bind_kspace(Fourier(np.eye(8)), np.ones((2, 8, 8), complex)), "central 5×5"),
        (lambda: bind_kspace(Fourier(FULL_MASK), np.zeros((2, 8, 8), complex)), "centre of k-space is zero"),
        (lambda: Fourier(FULL_MASK).for_image(torch.zeros(1, 3, 8, 8)), "3 channels"),
    ],
)
def test_fourier_rejects_invalid_input(call, message: str) -> None:
    with pytest.raises(InputError, match=message):
        call()
