"""A dense A. One decomposition AAᵀ = U·diag(e)·Uᵀ in float64 serves every ρ: δ = (AᵀU)·diag(1/(e + ρ))·Uᵀr.

AᵀU is formed in float64 too, so that r's component outside A's range cancels before it is scaled by 1/ρ.
That product dominates the cost, and is skipped for a well-conditioned A.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.errors import InputError
from firmflow.operators.arrays import as_tensor, parse_image_shape
from firmflow.operators.base import LinearMap, Operator, Shape
from firmflow.operators.spectrum import Spectrum

MAX_ENTRIES = 10**8
# The largest condition number of AAᵀ at which AᵀU is not formed.
_MAX_CONDITION_NUMBER = 100
_BLOCK_SIZE = 128


def decompose_matrix(a: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """L, e and R with A = L·R and δ = r·L·diag(1/(e + ρ))·R, in the dtype and on the device of `like`.

    Where A is non-square and well conditioned they are U, e and Uᵀ alone, and δ still needs Aᵀ on its longer side.
    """
    if len(a) > a.shape[1]:
        left, values, right = decompose_matrix(a.T, like)
        return right.T, values, left.T
    a = a.cpu().double()
    lower_triangle = a.new_zeros(len(a), len(a))  # eigh reads only this half of AAᵀ.
    for top in range(0, len(a), _BLOCK_SIZE):
        lower_triangle[top : top + _BLOCK_SIZE, : top + _BLOCK_SIZE] = (
            a[top : top + _BLOCK_SIZE] @ a[: top + _BLOCK_SIZE].T
        )
    values, u = torch.linalg.eigh(lower_triangle)
    is_well_conditioned = len(a) < a.shape[1] and values[-1] < _MAX_CONDITION_NUMBER * values[0]
    return tuple(
        factor.to(like) for factor in (u, values.clamp_min(0), u.T if is_well_conditioned else u.T @ a)
    )


class MatrixMap(LinearMap):
    """From (B, C, H, W) to (B, m).

    Arguments:
        a: A, (m, C·H·W), in the working dtype and on the working device.
        shape: x's (C, H, W).
    """

    def __init__(self, a: Tensor, shape: Shape) -> None:
        self.a, self.like, self.shape, self.data_shape = a, a, shape, (len(a),)

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(1) @ self.a.T

    def adjoint(self, y: Tensor) -> Tensor:
        return (y @ self.a).unflatten(1, self.shape)

    def correction(self, residual: Tensor, rho: Tensor, tolerance: float) -> Tensor:
        left, values, right = self.factors
        residual = residual if len(left) == len(self.a) else residual @ self.a
        delta = residual @ left / (values + rho[:, None]) @ right
        return (delta if right.shape[1] == self.a.shape[1] else delta @ self.a).unflatten(1, self.shape)

    @cached_property
    def factors(self) -> tuple[Tensor, ...]:
        return decompose_matrix(self.a, self.a)

    @cached_property
    def spectrum(self) -> Spectrum:
        return Spectrum.from_eigenvalues(self.factors[1][None], min(self.a.shape) / self.a.shape[1])


class Matrix(Operator):
    """y = a @ x.flatten(): a vector (m,), or a batch (B, m).

    Arguments:
        a: A dense matrix, (m, n). If it is complex, so is y; x is real.
        shape: The image's (H, W), (C, H, W) or (H, W, C), in the order in which it is flattened.
    """

    def __init__(self, a: ArrayLike | Tensor, shape: Sequence[int]) -> None:
        self.shape, channels_last = parse_image_shape(shape)
        if math.prod(getattr(a, "shape", ())) > MAX_ENTRIES:
            raise InputError(f"A matrix may have at most {MAX_ENTRIES:,} entries. Use Linear instead.")
        matrix = as_tensor(a, "The matrix")
        if matrix.shape[1:] != (column_count := math.prod(self.shape),):
            raise InputError(
                f"The matrix has shape {tuple(matrix.shape)}, but needs one column for each of the "
                f"{column_count} values of an image of shape {tuple(shape)}."
            )
        if not matrix.any():
            raise InputError("The matrix is all zero, so nothing is measured.")
        if channels_last:
            matrix = matrix.unflatten(1, (-1, self.shape[0])).mT.flatten(1)
        self.row_count, self.has_complex_data = len(matrix), matrix.is_complex()
        self.a = torch.cat([matrix.real, matrix.imag]) if self.has_complex_data else matrix

    def for_data(self, y: Tensor) -> LinearMap:
        if y.shape[1:] != self.a.shape[:1]:
            raise InputError(f"Matrix gives a vector, not data of shape {tuple(y.shape[1:])}.")
        linear_map = MatrixMap(self.a.to(y), self.shape)
        linear_map.factors = tuple(factor.to(y) for factor in self._factors)
        return linear_map

    def for_image(self, x: Tensor) -> LinearMap:
        if tuple(x.shape[1:]) != self.shape:
            raise InputError(f"The image's (C, H, W) is {tuple(x.shape[1:])}, not the matrix's {self.shape}.")
        return MatrixMap(self.a.to(x), self.shape)

    def unpack_data(self, y: Tensor, from_numpy: bool) -> tuple[Tensor, bool]:
        if y.ndim not in (1, 2) or y.shape[-1] != self.row_count or y.numel() == 0:
            raise InputError(
                f"The matrix has {self.row_count} rows, so the data must be ({self.row_count},) or "
                f"(B, {self.row_count}), but they have shape {tuple(y.shape)}."
            )
        if y.is_complex() != self.has_complex_data:
            raise InputError("Either both the matrix and the data must be complex, or neither.")
        values = torch.cat([y.real, y.imag], -1) if self.has_complex_data else y
        return torch.atleast_2d(values), y.ndim == 2

    def pack_data(self, y: Tensor) -> Tensor:
        return torch.complex(*y.chunk(2)) if self.has_complex_data else y

    @cached_property
    @torch.inference_mode(False)  # Autograd may need to save them later.
    def _factors(self) -> tuple[Tensor, ...]:
        return decompose_matrix(self.a, self.a)
