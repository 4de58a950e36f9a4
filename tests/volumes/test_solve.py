"""The 3-D convolution, its solve and the classical estimates, against dense or SciPy references."""

from itertools import islice

import numpy as np
import pytest
import torch
from scipy import ndimage, optimize

from firmflow.models.volume.richardson_lucy import iterate_richardson_lucy
from firmflow.models.volume.total_variation import minimise_total_variation
from firmflow.operators.volume import VolumeMap

PSF = np.random.default_rng(0).random((3, 4, 5))
PSF /= PSF.sum()


def sample_volume(size, seed=1):
    return torch.from_numpy(np.random.default_rng(seed).random((1, 1, *size)))


def build_matrix(function, grid):
    basis = torch.eye(np.prod(grid), dtype=torch.float64).view(-1, 1, 1, *grid)
    return torch.stack([function(x).flatten() for x in basis], 1)


@pytest.mark.parametrize("periodic", [False, True])
def test_forward_matches_scipy_and_adjoint_is_its_transpose(periodic):
    operator = VolumeMap(torch.from_numpy(PSF), (5, 6, 7), periodic)
    x, y = sample_volume(operator.grid), sample_volume(operator.size, 2)
    expected = ndimage.convolve(x[0, 0].numpy(), PSF, mode="wrap")[:5, :6, :7]
    np.testing.assert_allclose(operator.forward(x)[0, 0], expected, atol=1e-12)
    assert (operator.forward(x) * y).sum() == pytest.approx((x * operator.adjoint(y)).sum().item(), rel=1e-12)


def test_unknown_borders_pass_no_light_between_opposite_faces():
    operator = VolumeMap(torch.from_numpy(PSF), (6, 8, 8))
    x = torch.zeros(1, 1, *operator.grid, dtype=torch.float64)
    x[..., 0, 0, 0] = 1
    y = operator.forward(x)[0, 0]
    assert y.sum() == pytest.approx(y[:2, :2, :3].sum()) and y.sum() == pytest.approx(PSF[1:, 2:, 2:].sum())


def test_correction_matches_dense_solve():
    operator = VolumeMap(torch.from_numpy(PSF), (4, 6, 5), periodic=True)
    matrix, residual = build_matrix(operator.forward, operator.grid), sample_volume(operator.size)
    expected = matrix.T @ torch.linalg.solve(matrix @ matrix.T + 0.01 * torch.eye(120), residual.flatten())
    delta = operator.correction(residual, torch.tensor([0.01], dtype=torch.float64))
    np.testing.assert_allclose(delta.flatten(), expected, atol=1e-6)


def test_plain_richardson_lucy_matches_dense_iteration():
    operator = VolumeMap(torch.from_numpy(PSF), (4, 6, 5), periodic=True)
    matrix, y = build_matrix(operator.forward, operator.grid), 1 + sample_volume(operator.size)
    expected = y.flatten()
    for x in islice(iterate_richardson_lucy(operator, y, 0.1, accelerate=False), 5):
        expected = expected * (matrix.T @ ((y.flatten() + 0.1) / (matrix @ expected + 0.1)))
        np.testing.assert_allclose(x.flatten(), expected, rtol=1e-10)


def test_total_variation_reaches_minimum_of_its_objective():
    operator = VolumeMap(torch.from_numpy(PSF), (4, 4, 4))
    y, weights = 3 * sample_volume(operator.size) - 1, 0.5 + sample_volume(operator.size, 3)

    def compute_objective(x):
        squared_gradient = sum((x.roll(-1, axis) - x).square() for axis in (2, 3, 4))
        return (weights * (y - operator.forward(x)).square()).sum() / 2 + 0.002 * (
            squared_gradient + 1e-6
        ).sqrt().sum()

    def compute_value_and_gradient(values):
        x = torch.tensor(values).view(1, 1, *operator.grid).requires_grad_()
        (value := compute_objective(x)).backward()
        return value.item(), x.grad.flatten().numpy()

    start = torch.ones(1, 1, *operator.grid, dtype=torch.float64)
    reference = optimize.minimize(
        compute_value_and_gradient,
        start.flatten(),
        jac=True,
        bounds=optimize.Bounds(0),
        options={"maxiter": 300},
    )
    x = minimise_total_variation(
        operator, y, weights, start, torch.tensor([0.002], dtype=torch.float64), 1.0, 300
    )
    assert x.min() >= 0 and compute_objective(x) == pytest.approx(reference.fun, rel=1e-3)
