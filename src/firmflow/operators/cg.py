"""Preconditioned conjugate gradients for (G + ρI)·u = b, with G symmetric and positive semi-definite.

The gradient is implicit: with w = (G + ρI)⁻¹·∂L/∂u, ∂L/∂b = w and ∂L/∂ρ = −w·u. Memory does not grow
with the number of iterations. G itself is not differentiated.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from firmflow.errors import ConvergenceWarning
from firmflow.numerics.broadcast import expand_for_broadcast

type MatrixVectorProduct = Callable[[Tensor], Tensor]


def solve_system(
    gram: MatrixVectorProduct,
    b: Tensor,
    rho: Tensor,
    *,
    tolerance: float | Tensor,
    precondition: MatrixVectorProduct | None = None,
    max_iterations: int = 1000,
) -> Tensor:
    """Solve one system for each entry of `rho`. Each stops independently, so batching changes no result.

    Arguments:
        gram: u ↦ G·u. It must not mix the systems.
        b: The right-hand sides, (B, …).
        rho: ρ > 0, (B,), or (B, C) where every channel is a separate system.
        tolerance: The residual at which to stop, relative to b's, both in the preconditioner's norm.
            A tensor gives each system its own.
        precondition: An approximation of (G + ρI)⁻¹, symmetric and positive definite.
        max_iterations: The iteration limit. Reaching it gives a `ConvergenceWarning`.
    """

    def apply_inverse(rhs: Tensor) -> Tensor:
        return _run_iterations(
            gram, rhs, rho.detach(), precondition or (lambda r: r), tolerance, max_iterations
        )

    return _ImplicitSolve.apply(b, rho, apply_inverse)


class _ImplicitSolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, b: Tensor, rho: Tensor, apply_inverse: MatrixVectorProduct) -> Tensor:
        u = apply_inverse(b)
        ctx.save_for_backward(u)
        ctx.apply_inverse, ctx.batch_ndim = apply_inverse, rho.ndim
        return u

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        w = ctx.apply_inverse(gradient)
        return w, -_compute_dot_products(w, ctx.saved_tensors[0], ctx.batch_ndim), None


def _compute_dot_products(a: Tensor, b: Tensor, batch_ndim: int) -> Tensor:
    return (a * b).flatten(batch_ndim).sum(-1)


def _run_iterations(
    gram: MatrixVectorProduct,
    b: Tensor,
    rho: Tensor,
    precondition: MatrixVectorProduct,
    tolerance: float | Tensor,
    max_iterations: int,
) -> Tensor:
    # Unit right-hand sides keep the squared norms within float32's range, in any units.
    rhs_scale = expand_for_broadcast(b.flatten(rho.ndim).abs().amax(-1), b).clamp_min(
        torch.finfo(b.dtype).tiny
    )
    residual = b / rhs_scale
    u = torch.zeros_like(residual)
    direction = precondition(residual).clone()
    energy = initial_energy = _compute_dot_products(residual, direction, rho.ndim)
    for _ in range(max_iterations):
        is_active = energy > tolerance**2 * initial_energy
        if not is_active.any():
            return u * rhs_scale
        product = torch.addcmul(gram(direction), expand_for_broadcast(rho, b), direction)
        step = expand_for_broadcast(
            torch.where(is_active, energy / _compute_dot_products(direction, product, rho.ndim), 0), b
        )
        u.addcmul_(step, direction)
        residual.addcmul_(step, product, value=-1)
        preconditioned = precondition(residual)
        energy, previous_energy = _compute_dot_products(residual, preconditioned, rho.ndim), energy
        direction = torch.addcmul(
            preconditioned,
            expand_for_broadcast(torch.where(is_active, energy / previous_energy, 0), b),
            direction,
        )
    if (energy > tolerance**2 * initial_energy).any():
        final_residual, required_tolerance = (
            (energy / initial_energy).nan_to_num().max().sqrt(),
            torch.as_tensor(tolerance).min(),
        )
        warnings.warn(
            f"The solve stopped after {max_iterations} iterations at a relative residual of "
            f"{final_residual:.1e}, above the tolerance of "
            f"{required_tolerance:.0e}. "
            "The operator is ill-conditioned at this noise level; specify a larger noise.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return u * rhs_scale
