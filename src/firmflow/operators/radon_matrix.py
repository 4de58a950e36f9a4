"""The Radon transform as a sparse matrix. Its transpose is stored too, so the adjoint is exact."""

import warnings

import numpy as np
import scipy.ndimage
import scipy.sparse
import torch
from torch import Tensor

from firmflow.operators import cg

type Products = tuple[cg.MatrixVectorProduct, cg.MatrixVectorProduct]


def build_products(
    angles: Tensor,
    size: tuple[int, int],
    detectors: int,
    centre: float,
    ray_length: int,
    device: torch.device,
) -> Products:
    """A and Aᵀ, on flattened images and on flattened sinograms of (views, detectors).

    Arguments:
        angles: In radians, in the working dtype.
        centre: The detector coordinate onto which the pixel (H//2, W//2) projects.
        ray_length: The number of unit steps along each ray.
    """
    backprojection = _build_backprojection_matrix(angles, size, detectors, centre, ray_length)
    return _make_sparse_product(backprojection.T.tocsr(), device), _make_sparse_product(
        backprojection, device
    )


def append_shift(products: Products, detectors: int, shift: float, like: Tensor) -> Products:
    """`products` with each view then moved by `shift` detectors, by cubic spline interpolation."""
    forward, adjoint = products
    matrix = torch.from_numpy(scipy.ndimage.shift(np.eye(detectors), (0, shift), mode="grid-constant")).to(
        like
    )
    # The spline's far tails would be denormal numbers, which are slow.
    matrix *= matrix.abs() > 1e-9
    return (
        lambda x: (forward(x).unflatten(2, (-1, detectors)) @ matrix).flatten(2),
        lambda y: adjoint((y.unflatten(2, (-1, detectors)) @ matrix.T).flatten(2)),
    )


def _build_backprojection_matrix(
    angles: Tensor, size: tuple[int, int], detectors: int, centre: float, ray_length: int
) -> scipy.sparse.csr_array:
    """Aᵀ, (pixels, views·detectors)."""
    height, width = size
    views, first_step = len(angles), -(ray_length // 2)
    centre_index, centre_fraction = divmod(centre, 1)
    cos, sin = angles.cos(), angles.sin()
    column_offsets = torch.arange(width)[:, None] - width // 2
    neighbour_offsets = torch.tensor([-1, 0, 1]).view(3, 1, 1, 1)
    # Blocks of rows stay in the cache, and bound the temporaries.
    blocks = (torch.arange(height) - height // 2).view(-1, 1, 1).split(max(1, 2**13 // (width * views)))
    block_matrices = []
    for row_offsets in blocks:
        # A pixel contributes only to the 3×3 samples nearest to it on each view's grid of rays and steps.
        u, v = column_offsets * cos - row_offsets * sin, column_offsets * sin + row_offsets * cos
        u += centre_fraction
        ray, step = u.round() + neighbour_offsets, v.round() + neighbour_offsets
        is_on_ray = (step >= first_step) & (step < first_step + ray_length)
        du, dv = ray - u, torch.where(is_on_ray, step - v, 4)[:, None]
        column_weights, row_weights = (
            (1 - d.abs_()).relu_() for d in (du * cos + dv * sin, dv * cos - du * sin)
        )
        ray += centre_index
        weights = column_weights.mul_(row_weights).sum(0) * ((ray >= 0) & (ray < detectors))
        columns = ray.clamp_(0, detectors - 1).int() + torch.arange(views, dtype=torch.int32) * detectors
        data, indices = (torch.stack(part.unbind(), -1).flatten().numpy() for part in (weights, columns))
        row_pointers = torch.arange(0, len(data) + 1, 3 * views, dtype=torch.int32).numpy()
        block_matrices.append(
            scipy.sparse.csr_array((data, indices, row_pointers), (len(row_pointers) - 1, views * detectors))
        )
        block_matrices[-1].eliminate_zeros()
    return scipy.sparse.vstack(block_matrices, "csr")


def _make_sparse_product(matrix: scipy.sparse.csr_array, device: torch.device) -> cg.MatrixVectorProduct:
    """Multiplication of each vector of (B, C, n) by `matrix`."""
    row_pointers, indices, data = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that CSR is in beta.
        a = torch.sparse_csr_tensor(row_pointers, indices, data, matrix.shape, check_invariants=False)
    # MPS has no products with a CSR matrix.
    a = a if device.type == "mps" else a.to(device)

    def multiply_vectors(x: Tensor) -> Tensor:
        rows = x.flatten(0, 1).to(a.device)
        out = a.mv(rows[0].contiguous()) if len(rows) == 1 else (a @ rows.T.contiguous()).T
        return out.reshape(*x.shape[:2], -1).contiguous().to(device)

    return multiply_vectors
