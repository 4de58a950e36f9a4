"""Conjugate gradients against dense solves."""

from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from firmflow.errors import ConvergenceWarning
from firmflow.operators import cg

pytestmark = pytest.mark.filterwarnings("error::firmflow.errors.ConvergenceWarning")


def make_system(size: int = 20, rank: int = 12) -> tuple[torch.Tensor, torch.Tensor]:
    """A semi-definite G and two right-hand sides."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(rows, size, generator=generator, dtype=torch.float64) for rows in (rank, 2))
    return a.T @ a / size, b


def solve_dense(g: torch.Tensor, b: torch.Tensor, rho: torch.Tensor) -> torch.Tensor:
    return torch.linalg.solve(g + rho[..., None, None] * torch.eye(len(g)), b[..., None])[..., 0]


@settings(max_examples=30, derandomize=True, database=None, deadline=None)
@given(size=st.integers(1, 30), rank=st.integers(0, 30), log_rho=st.floats(-3, 3), log_b=st.integers(-30, 30))
def test_float32_matches_dense_solve_in_any_units(size: int, rank: int, log_rho: float, log_b: int) -> None:
    g, b = make_system(size, rank)
    rho = torch.tensor([10**log_rho, 1.0])
    u = cg.solve_system(lambda u: u @ g.float(), (b * 10.0**log_b).float(), rho, tolerance=1e-6)
    expected = solve_dense(g, b, rho)
    assert ((u.double() / 10.0**log_b - expected).norm(dim=1) < 1e-3 * expected.norm(dim=1)).all()


def test_rho_can_differ_by_channel() -> None:
    g, b = make_system()
    rho = torch.tensor([[0.01, 5.0]], dtype=torch.float64)
    torch.testing.assert_close(
        cg.solve_system(lambda u: u @ g, b[None], rho, tolerance=1e-12), solve_dense(g, b[None], rho)
    )


def test_each_system_stops_at_its_own_tolerance() -> None:
    g, b = make_system()
    rho, tolerance = torch.full((2,), 0.05).double(), torch.tensor([0.3, 1e-9]).double()
    u = cg.solve_system(lambda u: u @ g, b, rho, tolerance=tolerance)
    residual = (u @ g + 0.05 * u - b).norm(dim=1) / b.norm(dim=1)
    assert 0.03 < residual[0] <= 0.3 and residual[1] < 1e-7


def test_exact_preconditioner_takes_one_iteration() -> None:
    g, b = make_system()
    gram, rho = Mock(side_effect=lambda u: u @ g), torch.tensor([0.01, 1.0]).double()
    u = cg.solve_system(gram, b, rho, tolerance=1e-9, precondition=lambda r: solve_dense(g, r, rho))
    torch.testing.assert_close(u, solve_dense(g, b, rho))
    assert gram.call_count == 1


def test_gradients_match_dense_solve_without_saving_iterates() -> None:
    g, b = make_system()
    inputs = b.requires_grad_(), torch.tensor([0.01, 1.0]).double().requires_grad_()
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        u = cg.solve_system(lambda u: u @ g, *inputs, tolerance=1e-12)
    assert saved == [b.shape]
    torch.testing.assert_close(
        *(torch.autograd.grad(x.sin().sum(), inputs) for x in (u, solve_dense(g, *inputs)))
    )


def test_zero_rhs_returns_without_iterating() -> None:
    gram = Mock()
    assert not cg.solve_system(gram, torch.zeros(2, 5), torch.ones(2), tolerance=1e-6).any()
    gram.assert_not_called()


def test_zero_rhs_does_not_affect_other_systems() -> None:
    g, b = make_system()
    b[0], rho = 0, torch.tensor([0.1, 0.1]).double()
    torch.testing.assert_close(
        cg.solve_system(lambda u: u @ g, b, rho, tolerance=1e-12), solve_dense(g, b, rho)
    )


def test_iteration_limit_warns() -> None:
    g, b = make_system()
    with pytest.warns(ConvergenceWarning, match="after 3 iterations"):
        cg.solve_system(lambda u: u @ g, b, torch.full((2,), 1e-3).double(), tolerance=1e-9, max_iterations=3)
