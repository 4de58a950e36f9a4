"""The contract of every operator. A new operator is one line of CASES."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from firmflow.operators import kernels
from firmflow.operators.base import LinearMap, Shape
from firmflow.operators.chain import Operators, combine_operators
from firmflow.operators.fourier import Fourier
from firmflow.operators.imaging import Blur, Downsample, Missing
from firmflow.operators.linear import Linear
from firmflow.operators.matrix import Matrix
from firmflow.operators.radon import Radon

pytestmark = pytest.mark.filterwarnings("error::firmflow.errors.ConvergenceWarning")

# The smallest ρ at which a float32 solve must be accurate.
CLOSED_FORM_RHO = 1e-7
CG_RHO = 1e-3


class Case(NamedTuple):
    operator: Operators
    shape: Shape
    min_rho: float


rng = np.random.default_rng(0)
EVEN_KERNEL = rng.random((4, 4))
ODD_KERNEL = rng.random((3, 5))
CONV_WEIGHTS = torch.from_numpy(rng.normal(size=(2, 3, 3, 2)) / 4)


def sample_mask(*shape: int) -> np.ndarray:
    return rng.random(shape) < 0.4


def sample_real(*shape: int) -> np.ndarray:
    return rng.normal(size=shape) / shape[-1] ** 0.5


def sample_complex(*shape: int) -> np.ndarray:
    return sample_real(*shape) + 1j * sample_real(*shape)


CASES = {
    "identity": Case(None, (3, 5, 7), CLOSED_FORM_RHO),
    "one pixel": Case(None, (1, 1, 1), CLOSED_FORM_RHO),
    "missing": Case(Missing(sample_mask(5, 7)), (3, 5, 7), CLOSED_FORM_RHO),
    "missing by channel": Case(Missing(sample_mask(5, 7, 3)), (3, 5, 7), CLOSED_FORM_RHO),
    "periodic blur": Case(Blur(ODD_KERNEL, "periodic"), (3, 7, 9), CLOSED_FORM_RHO),
    "periodic even blur": Case(Blur(EVEN_KERNEL, "periodic"), (1, 8, 9), CLOSED_FORM_RHO),
    "periodic Gaussian": Case(
        Blur(kernels.make_gaussian_kernel(1.5), "periodic"), (1, 15, 14), CLOSED_FORM_RHO
    ),
    "periodic blur of a row": Case(Blur([[1, 2, 4]], "periodic"), (1, 1, 11), CLOSED_FORM_RHO),
    "blur": Case(Blur(ODD_KERNEL), (3, 7, 9), CG_RHO),
    "even blur": Case(Blur(EVEN_KERNEL), (1, 11, 9), CG_RHO),
    "periodic bicubic": Case(Downsample(2, border="periodic"), (1, 10, 14), CLOSED_FORM_RHO),
    "periodic downsampling": Case(Downsample(3, EVEN_KERNEL, "periodic"), (3, 9, 6), CLOSED_FORM_RHO),
    "decimation": Case(Downsample(2, [[1]]), (1, 10, 6), CLOSED_FORM_RHO),
    "bicubic": Case(Downsample(3), (1, 19, 17), CG_RHO),
    "downsampling": Case(Downsample(2, EVEN_KERNEL), (1, 11, 13), CG_RHO),
    "periodic blur, missing": Case(
        [Blur(EVEN_KERNEL, "periodic"), Missing(sample_mask(7, 9))], (3, 7, 9), CG_RHO
    ),
    "blur, downsampling, missing": Case(
        [Blur(ODD_KERNEL), Downsample(2, EVEN_KERNEL), Missing(sample_mask(4, 3))], (1, 13, 13), CG_RHO
    ),
    "missing, blur": Case([Missing(sample_mask(7, 9)), Blur(ODD_KERNEL, "periodic")], (3, 7, 9), CG_RHO),
    "Fourier": Case(Fourier(sample_mask(7, 8)), (2, 7, 8), CLOSED_FORM_RHO),
    "real Fourier": Case(Fourier(sample_mask(8, 7), real=True), (1, 8, 7), CLOSED_FORM_RHO),
    "coils": Case(Fourier(sample_mask(7, 8), sample_complex(3, 7, 8)), (2, 7, 8), CG_RHO),
    "real, coils": Case(Fourier(sample_mask(7, 5), sample_complex(2, 7, 5), real=True), (1, 7, 5), CG_RHO),
    "blur, Fourier": Case([Blur(ODD_KERNEL, "periodic"), Fourier(sample_mask(7, 9))], (2, 7, 9), CG_RHO),
    "few views": Case(Radon([0, 37, 90, 151], 9), (3, 9, 9), CG_RHO),
    "many views": Case(Radon(np.arange(0, 180, 9), (8, 11)), (1, 8, 11), CG_RHO),
    "wide matrix": Case(Matrix(sample_real(20, 45), (3, 3, 5)), (3, 3, 5), CLOSED_FORM_RHO),
    "tall matrix": Case(Matrix(sample_real(50, 35), (5, 7)), (1, 5, 7), CLOSED_FORM_RHO),
    "complex matrix": Case(Matrix(sample_complex(9, 35), (5, 7)), (1, 5, 7), CLOSED_FORM_RHO),
    "blur by channel": Case(Blur(rng.random((3, 3, 4)), per_channel=True), (3, 7, 9), CG_RHO),
    "periodic blur by channel, downsampling": Case(
        [Blur(rng.random((2, 3, 3)), "periodic", per_channel=True), Downsample(2, border="periodic")],
        (2, 8, 10),
        CLOSED_FORM_RHO,
    ),
    "function": Case(Linear(lambda x: F.conv2d(x, CONV_WEIGHTS), (3, 7, 6)), (3, 7, 6), CG_RHO),
    "channelwise function": Case(Linear(lambda x: x.diff(dim=-1), (3, 5, 7)), (3, 5, 7), CG_RHO),
    "complex function": Case(Linear(lambda x: torch.fft.rfft(x, norm="ortho"), (5, 7)), (1, 5, 7), CG_RHO),
    "function of one image": Case(
        Linear(lambda x: x.flatten()[::3].cumsum(0) / 8, (5, 7)), (1, 5, 7), CG_RHO
    ),
}


@pytest.fixture(params=CASES)
def name(request: pytest.FixtureRequest) -> str:
    return request.param


@cache
def build_map(name: str, dtype: torch.dtype = torch.float64) -> LinearMap:
    return combine_operators(CASES[name].operator).for_image(torch.zeros(1, *CASES[name].shape, dtype=dtype))


@cache
def build_dense_matrix(name: str) -> Tensor:
    a = build_map(name)
    return a.forward(torch.eye(np.prod(a.shape), dtype=torch.float64).view(-1, *a.shape)).flatten(1).T


def sample_problem(a: LinearMap) -> tuple[Tensor, Tensor]:
    """Two images, and two noisy measurements of others, with arbitrary values where nothing is measured."""
    generator = torch.Generator().manual_seed(0)
    z, x, noise = (torch.randn(2, *s, generator=generator) for s in (a.shape, a.shape, a.data_shape))
    return z.to(a.like), a.forward(x.to(a.like)) + 0.05 * noise.to(a.like)


def solve_dense(name: str, z: Tensor, y: Tensor, rho: Tensor) -> Tensor:
    """One image's solve. `rho` broadcasts against z."""
    a, rho = build_dense_matrix(name), rho.double().expand_as(z).flatten()
    right = a.T @ y.double().flatten() + rho * z.flatten()
    return torch.linalg.solve(a.T @ a + rho.diag(), right).view_as(z)


def compute_relative_error(x: Tensor, reference: Tensor) -> float:
    return float((x - reference).norm() / reference.norm())


def test_adjoint_passes_dot_test(name: str) -> None:
    a = build_map(name)
    x, y = sample_problem(a)
    assert float((a.forward(x) * y).sum()) == pytest.approx(float((x * a.adjoint(y)).sum()), rel=1e-11)


def test_products_match_dense_matrix(name: str) -> None:
    a, matrix = build_map(name), build_dense_matrix(name)
    x, y = sample_problem(a)
    assert compute_relative_error(a.apply_normal(x).flatten(1), x.flatten(1) @ matrix.T @ matrix) < 1e-12
    assert compute_relative_error(a.apply_gram(y).flatten(1), y.flatten(1) @ matrix @ matrix.T) < 1e-12
    assert a.apply_mask(a.forward(x)).equal(a.forward(x))


def test_gradients_match_finite_differences(name: str) -> None:
    a = build_map(name)
    rho = torch.tensor([0.3, 2.0], dtype=torch.float64)
    z, y, rho = (tensor.requires_grad_() for tensor in (*sample_problem(a), rho))
    assert torch.autograd.gradcheck(a.forward, z, fast_mode=True)
    assert torch.autograd.gradcheck(a.solve, (z, y, rho), fast_mode=True)


def test_float32_solve_matches_dense_float64_solve(name: str) -> None:
    a = build_map(name, torch.float32)
    z, y = sample_problem(a)
    rho = torch.tensor([CASES[name].min_rho, 0.5])
    x = a.solve(z, y, rho)
    assert x.dtype == torch.float32
    for i in range(2):
        assert compute_relative_error(x[i], solve_dense(name, z[i], y[i], rho[i])) < 1e-3


@pytest.mark.parametrize(
    "name", [name for name in CASES if build_map(name).channelwise and build_map(name).shape[0] > 1]
)
def test_rho_can_differ_by_channel(name: str) -> None:
    z, y = sample_problem(build_map(name))
    rho = torch.tensor([[0.01, 1.0, 0.1], [3.0, 0.05, 0.2]], dtype=torch.float64)
    x = build_map(name).solve(z, y, rho)
    assert compute_relative_error(x[1], solve_dense(name, z[1], y[1], rho[1, :, None, None])) < 1e-8


def test_batch_matches_individual_images_of_different_scales(name: str) -> None:
    a = build_map(name)
    z, y = (torch.stack([tensor[0], 1000 * tensor[1]]) for tensor in sample_problem(a))
    rho = torch.tensor([0.02, 1.0], dtype=torch.float64)
    # A loose tolerance exposes any coupling between the images' stopping criteria.
    x, initial_estimate = a.solve(z, y, rho, use_inner_tolerance=True), a.compute_initial_estimate(y)
    for i in (slice(0, 1), slice(1, 2)):
        assert compute_relative_error(x[i], a.solve(z[i], y[i], rho[i], use_inner_tolerance=True)) < 1e-4
        assert compute_relative_error(initial_estimate[i], a.compute_initial_estimate(y[i])) < 1e-3


def test_zero_data_give_zero_with_finite_gradients(name: str) -> None:
    a = build_map(name, torch.float32)
    inputs = torch.zeros(1, *a.shape), torch.zeros(1, *a.data_shape), torch.tensor([0.1])
    x = a.solve(*(tensor.requires_grad_() for tensor in inputs))
    assert not x.any()
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(x.sum(), inputs))


def test_pack_and_unpack_data_round_trip(name: str) -> None:
    a, operator = build_map(name), combine_operators(CASES[name].operator)
    x, y = sample_problem(a)
    unpacked, batched = operator.unpack_data(operator.pack_data(a.apply_mask(y)[0]), from_numpy=True)
    assert unpacked.equal(a.apply_mask(y)[:1]) and not batched
    assert compute_relative_error(operator.for_data(unpacked).forward(x), a.forward(x)) < 1e-12


@pytest.mark.parametrize("name", [name for name in CASES if not build_map(name).is_local])
def test_spectrum_matches_dense_matrix(name: str) -> None:
    """Local maps are excluded, because their spectrum is computed on a fixed grid."""
    values, spectrum = (
        torch.linalg.eigvalsh(build_dense_matrix(name).T @ build_dense_matrix(name)),
        build_map(name).spectrum,
    )
    rho = values.max() * torch.tensor([[1e-3, 0.1]])
    # One random probe of so few dimensions is a coarse estimate.
    tolerance = 1e-9 if CASES[name].min_rho == CLOSED_FORM_RHO else 0.15
    assert float(spectrum.norm) == pytest.approx(float(values.max().sqrt()), rel=tolerance / 10)
    assert (
        spectrum.get_prior_fraction(rho) - (rho / (values[:, None] + rho)).mean(0)
    ).abs().max() < tolerance
