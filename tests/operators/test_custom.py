"""User-defined matrices and functions."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from firmflow.errors import InputError
from firmflow.operators.base import Operator
from firmflow.operators.linear import Linear
from firmflow.operators.matrix import Matrix

RNG = np.random.default_rng(0)
IMAGE, A = RNG.random((5, 6)), RNG.normal(size=(45, 30)) / 6
X = torch.from_numpy(IMAGE).float()[None, None]


def solve_inverse(operator: Operator, y: np.ndarray | torch.Tensor, norm: float = 1.0) -> torch.Tensor:
    y, _ = operator.unpack_data(torch.as_tensor(y), isinstance(y, np.ndarray))
    a = operator.for_data(y.float())
    return a.solve(torch.zeros(len(y), *a.shape), y.float(), 1e-6 * norm**2 * torch.ones(len(y)))


def assert_close(x: torch.Tensor, expected: torch.Tensor) -> None:
    torch.testing.assert_close(x, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("shape", "axis"), [((3, 5, 6), 0), ((5, 6, 3), 2), ((3, 4, 2), 0)])
def test_matrix_flattens_image_in_shape_order(shape: tuple[int, ...], axis: int) -> None:
    rng = np.random.default_rng(0)
    x, a = rng.random(shape), rng.normal(size=(150, np.prod(shape)))
    assert_close(
        solve_inverse(Matrix(a, shape), a @ x.ravel())[0], torch.from_numpy(x).movedim(axis, 0).float()
    )


def test_complex_matrix_accepts_complex_data() -> None:
    a = A[:20] + 1j * A[20:40]
    assert_close(solve_inverse(Matrix(a, (5, 6)), a @ IMAGE.ravel()), X)


def test_matrix_is_decomposed_once() -> None:
    operator = Matrix(A, (5, 6))
    with patch("torch.linalg.eigh", wraps=torch.linalg.eigh) as eigh:
        assert_close(solve_inverse(operator, A @ IMAGE.ravel()), X)
        assert_close(solve_inverse(operator, np.outer([1, 2], A @ IMAGE.ravel())), torch.cat([X, 2 * X]))
    assert eigh.call_count == 1


@pytest.mark.parametrize("rows", [140, 300, 700])
@pytest.mark.parametrize("min_singular_value", [0.11, 0.09])
def test_matrix_solve_is_accurate_around_conditioning_threshold(rows: int, min_singular_value: float) -> None:
    rng, rank = np.random.default_rng(0), min(rows, 300)
    u, v = (np.linalg.qr(rng.normal(size=(side, rank)))[0] for side in (rows, 300))
    s, y = np.geomspace(1, min_singular_value, rank), rng.normal(size=rows)
    data = torch.from_numpy(y).float()[None]
    linear_map = Matrix(u * s @ v.T, (15, 20)).for_data(data)
    solved = linear_map.solve(torch.zeros(1, 1, 15, 20), data, torch.tensor([1e-8]))
    expected = v @ (s / (s**2 + 1e-8) * (u.T @ y))
    assert np.linalg.norm(solved.flatten().numpy() - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("shape", [(20, 30), (45, 30)])
def test_low_rank_matrix_solve_is_accurate_at_small_rho(shape: tuple[int, int]) -> None:
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(side, 12)))[0] for side in shape)
    s, y = np.geomspace(1, 1e-6, 12), rng.normal(size=shape[0])
    data = torch.from_numpy(y).float()[None]
    solved = Matrix(u * s @ v.T, (5, 6)).for_data(data).solve(0 * X, data, torch.tensor([1e-8]))
    expected = v @ (s / (s**2 + 1e-8) * (u.T @ y))
    assert np.linalg.norm(solved.flatten().numpy() - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize("norm", [1e-6, 1e6])
@pytest.mark.parametrize(
    "make_operator", [Matrix, lambda a, s: Linear(lambda x: x.flatten(1) @ torch.tensor(a).T, s)]
)
def test_operator_norm_does_not_affect_solve(make_operator, norm: float) -> None:
    operator, y = make_operator(norm * A, (5, 6)), norm * A @ IMAGE.ravel()
    assert_close(solve_inverse(operator, y, norm), X)
    a, unit = operator.for_image(X), make_operator(A, (5, 6)).for_image(X)
    assert float(a.spectrum.norm) == pytest.approx(norm * np.linalg.norm(A, 2), rel=1e-3)
    assert_close(a.compute_initial_estimate(a.forward(X)), unit.compute_initial_estimate(unit.forward(X)))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.fft2(x, norm="ortho").conj(),
        lambda x: torch.stack([x, x.flip(-1)]),
        lambda x: torch.stack([x, -x], -1).unsqueeze(2),
        lambda x: torch.from_numpy(A) @ x.flatten(),
        lambda x: x + x.mean(),
        lambda x: x.mul_(2),
        lambda x: x.squeeze().mT,
    ],
    ids=["complex", "batch second", "six axes", "float64 vector", "mixes a batch", "in place", "no batch"],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_irregular_function_is_inverted_without_gradients(function, mode) -> None:
    y = torch.stack([function(sign * X.double()).squeeze(0) for sign in (1, -2)])
    with mode():
        assert_close(solve_inverse(Linear(function, (5, 6)), y), torch.cat([X, -2 * X]))


def test_function_can_hold_inference_tensors() -> None:
    with torch.inference_mode():
        weights = torch.linspace(1, 2, 6)
        assert_close(solve_inverse(Linear(lambda x: x * weights, (5, 6)), X * weights), X)


def test_non_differentiable_function_works_with_explicit_adjoint() -> None:
    forward, adjoint = (lambda x, k=k: torch.from_numpy(np.roll(x.numpy(), k, -1)) for k in (1, -1))
    y = forward(X).requires_grad_()
    x = solve_inverse(Linear(forward, (5, 6), adjoint), y)
    assert_close(x, X)
    assert_close(torch.autograd.grad(x, y, X)[0], forward(X))


def test_image_valued_function_accepts_numpy_image() -> None:
    y = np.random.default_rng(0).random((5, 6, 3))
    assert_close(solve_inverse(Linear(lambda x: x, y.shape), y)[0], torch.from_numpy(y).movedim(2, 0).float())
    assert_close(solve_inverse(Linear(lambda x: x, (5, 6)), IMAGE), X)


def test_linear_detects_mask_and_channelwise_structure() -> None:
    x, state = torch.zeros(1, 3, 4, 4), torch.get_rng_state()
    masked = Linear(lambda x: x * torch.eye(4), (3, 4, 4)).for_image(x)
    assert masked.channelwise and masked.valid_mask.equal(torch.eye(4).expand(1, 3, 4, 4))
    tinted = Linear(lambda x: x * torch.tensor([1, 1, 0.9]).view(3, 1, 1), (3, 4, 4)).for_image(x)
    assert not tinted.channelwise and tinted.valid_mask is None
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    ("forward", "adjoint", "message"),
    [
        (lambda x: x + 0.1, None, "not linear"),
        (lambda x: x + 0.01 * torch.randn_like(x), None, "not linear"),
        (lambda x: x.clamp(-255, 255), None, "not linear"),
        (lambda x: torch.fft.fft2(x).abs(), None, "not linear"),
        (lambda x: F.unfold(x, 3).median(1).values, None, "not linear"),
        (torch.log, None, "NaN"),
        (lambda x: 0 * x, None, "only zeros"),
        (lambda x: x.roll(1, -1), lambda y: y.roll(1, -1), "adjoint does not match"),
        (lambda x: 1e-6 * x, lambda y: 1.02e-6 * y, "adjoint does not match"),
        (lambda x: x[..., 1:], lambda y: y, "adjoint failed"),
        (torch.Tensor.detach, None, "pass `adjoint`"),
        (lambda x: x + x.detach().flip(-1), None, "pass `adjoint`"),
        (lambda x: x @ torch.eye(7), None, r"failed on a tensor of shape \(1, 1, 5, 6\)"),
        (torch.Tensor.numpy, None, "must return a tensor"),
        (A, None, "use Matrix"),
    ],
)
def test_linear_rejects_invalid_function(forward, adjoint, message: str) -> None:
    with pytest.raises(InputError, match=message):
        Linear(forward, (5, 6), adjoint)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matrix(A.T, (5, 6)), "each of the 30 values"),
        (lambda: Matrix(0 * A, (5, 6)), "all zero"),
        (lambda: Matrix(A, 30), "shape must be"),
        (lambda: Matrix(np.broadcast_to(1.0, (2**14, 2**14)), (128, 128)), "at most"),
        (lambda: solve_inverse(Matrix(A, (5, 6)), np.ones(44)), "45 rows"),
        (lambda: solve_inverse(Matrix(A, (5, 6)), np.ones(45, complex)), "complex"),
        (lambda: solve_inverse(Linear(lambda x: x, (5, 6)), IMAGE.T), r"gives shape \(1, 5, 6\)"),
        (lambda: solve_inverse(Linear(torch.fft.fft2, (5, 6)), IMAGE), "complex"),
    ],
)
def test_matrix_and_linear_reject_invalid_input(call, message: str) -> None:
    with pytest.raises(InputError, match=message):
        call()
