"""The gradient of a linear function is its adjoint: ∂L/∂x = Aᵀ·∂L/∂y."""

from typing import Any

import torch
from torch import Tensor

from firmflow.operators.cg import MatrixVectorProduct


class LinearAutogradFunction(torch.autograd.Function):
    """`apply(x, function, adjoint)` is function(x), differentiable to any order through the adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: MatrixVectorProduct, adjoint: MatrixVectorProduct) -> Tensor:
        ctx.backward_functions = adjoint, function
        return function(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return LinearAutogradFunction.apply(gradient, *ctx.backward_functions), None, None
