"""Sinograms against scikit-image's, and the cost and accuracy of the solve."""

import pickle
import weakref
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data, transform

from firmflow.errors import InputError
from firmflow.numerics.filters import smooth_image
from firmflow.operators.radon import Radon


@pytest.mark.filterwarnings("ignore:Radon transform")
@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(
    height=st.integers(2, 24),
    width=st.integers(2, 24),
    angles=st.lists(st.floats(-360, 360) | st.sampled_from([45.0, 90.0]), min_size=1, max_size=5),
    circle=st.booleans(),
)
def test_forward_matches_scikit_image(height: int, width: int, angles: list[float], circle: bool) -> None:
    x = np.random.default_rng(0).random((height, height if circle else width))
    y = torch.from_numpy(transform.radon(x, angles, circle=circle))[None, None]
    torch.testing.assert_close(Radon(angles, x.shape).for_data(y).forward(torch.from_numpy(x)[None, None]), y)


@pytest.mark.parametrize("views", [30, 120])
def test_inner_solve_is_accurate_in_few_iterations(views: int) -> None:
    x = torch.from_numpy(transform.resize(data.camera(), (48, 48))).float()[None, None] * 2 - 1
    a = Radon(np.arange(views) * 180 / views, 48).for_image(x)
    assert a.data_shape == (1, 68, views)
    noise = torch.randn(1, *a.data_shape, generator=torch.Generator().manual_seed(0))
    z, y, rho = smooth_image(x), a.forward(x) + 0.1 * noise, torch.tensor([1e-3 * views * 48])
    delta = a.solve(z, y, rho) - z
    with patch.object(a, "apply_normal", wraps=a.apply_normal) as apply_normal:
        inner_solution = a.solve(z, y, rho, use_inner_tolerance=True) - z
    assert (inner_solution - delta).norm() < 0.08 * delta.norm()
    assert apply_normal.call_count <= 12


@pytest.mark.parametrize("rho", [1e-2, 1.0])
def test_sparse_view_inner_solve_is_accurate_in_few_iterations_at_low_noise(rho: float) -> None:
    x = torch.from_numpy(transform.resize(data.camera(), (64, 64))).float()[None, None]
    a = Radon(np.arange(10) * 18, 64).for_image(x)
    problem = smooth_image(x), a.forward(x), torch.tensor([rho])
    with patch.object(a, "apply_normal", wraps=a.apply_normal) as apply_normal:
        inner_solution = a.solve(*problem, use_inner_tolerance=True)
    assert apply_normal.call_count <= 12
    assert (inner_solution - x).norm() < 1.02 * (a.solve(*problem) - x).norm()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Radon(30, 8), "list of degrees"),
        (lambda: Radon([0, np.inf], 8), "finite"),
        (lambda: Radon([0], 8.5), "in pixels"),
        (lambda: Radon([0], (8, 8, 3)), "in pixels"),
        (lambda: Radon(range(720), 1024), "too many"),
        (lambda: Radon([0, 90], 8).for_data(torch.zeros(1, 1, 10, 2)), "12 or 8 rows"),
        (lambda: Radon([0, 90], 8).for_data(torch.zeros(1, 1, 2, 12)), "transposed"),
        (lambda: Radon([0, 90], 8).for_image(torch.zeros(1, 1, 9, 9)), "was given the size"),
    ],
)
def test_radon_rejects_invalid_input(call, message: str) -> None:
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("is_resampled", [False, True])
def test_centre_and_margin_match_analytic_projection(is_resampled: bool) -> None:
    angles, radians = [0, 30, 100, 250], np.deg2rad([0, 30, 100, 250])
    rows, columns = np.indices((60, 60)) - 30
    x = torch.from_numpy(np.exp(-((rows + 14) ** 2 + (columns - 9) ** 2) / 32))[None, None]
    distances = np.arange(24)[:, None] - 9.3 - 9 * np.cos(radians) - 14 * np.sin(radians)
    y = torch.from_numpy(np.sqrt(32 * np.pi) * np.exp(-(distances**2) / 32))[None, None]
    a = Radon(angles, 24, centre=9.3).with_geometry(margin=18, is_resampled=is_resampled).for_data(y)
    assert a.output_size == (24, 24)
    # Interpolation lacks the rays past the ends of the detector.
    torch.testing.assert_close(a.forward(x)[:, :, 4:-4], y[:, :, 4:-4], atol=0.07, rtol=0)
    assert float((a.forward(x) * y).sum()) == pytest.approx(float((x * a.adjoint(y)).sum()), rel=1e-11)


def test_missing_rays_keep_the_preconditioned_solve() -> None:
    x = torch.from_numpy(transform.resize(data.camera(), (48, 48))).float()[None, None]
    operator = Radon(np.arange(30) * 6, 48)
    y = operator.for_image(x).forward(x)
    y[:, :, 30] = torch.nan
    a = operator.for_data(y)
    with patch.object(a, "apply_normal", wraps=a.apply_normal) as apply_normal:
        solution = a.solve(smooth_image(x), y.nan_to_num(), torch.tensor([1.0]), use_inner_tolerance=True)
    assert apply_normal.call_count <= 14
    assert (solution - x).norm() < 0.7 * (smooth_image(x) - x).norm()
    assert operator.for_image(x).valid_mask is None


def test_matrix_is_cached_for_lifetime_of_operator() -> None:
    operator, y = Radon([0, 40, 80], 8), torch.ones(1, 1, 12, 3)
    linear_map = operator.for_data(y)
    assert operator.for_data(2 * y) is linear_map and operator.for_image(torch.ones(2, 1, 8, 8)) is linear_map
    assert torch.equal(pickle.loads(pickle.dumps(operator)).for_data(y).adjoint(y), linear_map.adjoint(y))
    for other in (y.double(), y[:, :, :8], y.expand(1, 3, 12, 3)):
        assert operator.for_data(y).like.dtype == y.dtype
        linear_map = operator.for_data(other)
        assert (linear_map.data_shape, linear_map.like.dtype) == (other.shape[1:], other.dtype)
    reference = weakref.ref(linear_map)
    del operator, linear_map
    assert reference() is None
