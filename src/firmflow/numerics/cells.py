"""Local averages of (B, C, Z, Y, X) volumes, on a grid of small cells."""

import torch.nn.functional as F
from torch import Tensor

CELL_SIZE = (2, 4, 4)


def compute_cell_means(x: Tensor, cell_size: tuple[int, ...] = CELL_SIZE) -> Tensor:
    """Return the block means, with partial blocks at the far borders."""
    return F.avg_pool3d(x, list(map(min, cell_size, x.shape[2:], strict=True)), ceil_mode=True)


def smooth_cells(cells: Tensor) -> Tensor:
    """Filter each spatial axis by [1, 2, 1]/4, with replicated edges."""
    cells = F.pad(cells, (1,) * 6, mode="replicate")
    for axis in (2, 3, 4):
        before, centre, after = (cells.narrow(axis, i, cells.shape[axis] - 2) for i in range(3))
        cells = (before + after + 2 * centre) / 4
    return cells


def upsample_cells(cells: Tensor, size: tuple[int, ...]) -> Tensor:
    """Undo `compute_cell_means` by trilinear interpolation, to a volume of `size`."""
    return F.interpolate(cells, scale_factor=CELL_SIZE, mode="trilinear")[
        ..., : size[0], : size[1], : size[2]
    ]
