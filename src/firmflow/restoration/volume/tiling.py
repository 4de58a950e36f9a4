"""Split a volume along all three axes into overlapping tiles whose padded grids fit a memory budget."""

import math
from itertools import product
from typing import NamedTuple

from torch import Tensor

from firmflow.measurement.tiling import split_axis
from firmflow.models.volume.network import STRIDE
from firmflow.operators.volume import MAX_PSF_RADII, Size, compute_grid_size

# A tile needs about 120 bytes for each voxel of its grid. The budget is smaller, at a cost in speed, for a volume
# whose own arrays take gigabytes.
MAX_GRID_VOXELS = 10**7
_LARGE_VOLUME_VOXELS, _LARGE_VOLUME_GRID_VOXELS = 2 * 10**8, 4 * 10**6
_OVERLAPS = (8, 16, 16)
_TILE_SIDES = (64, 96, 128, 144, 160, 176, 192, 208, 240, 272, 304, 352, 416, 544, 800, 1056)

type _Spans = list[tuple[slice, Tensor]]


class VolumeTile(NamedTuple):
    """A region of y, with its blending weights along each axis."""

    region: tuple[slice, ...]
    axis_weights: tuple[Tensor, ...]

    def compute_weights(self) -> Tensor:
        planes, rows, columns = self.axis_weights
        return planes[:, None, None] * rows.outer(columns)


def get_max_psf_radii(size: Size, psf_size: Size) -> Size:
    """Return the radii to which a PSF is cropped. It stays whole if the volume then fits one tile."""
    return psf_size if math.prod(compute_grid_size(size, psf_size)) <= MAX_GRID_VOXELS else MAX_PSF_RADII


def split_volume(size: Size, psf_size: Size, max_tile_size: int) -> list[VolumeTile]:
    """Return the tiles with the fewest grid voxels in total. No side is much above `max_tile_size`."""

    budget = _LARGE_VOLUME_GRID_VOXELS if math.prod(size) > _LARGE_VOLUME_VOXELS else MAX_GRID_VOXELS

    def compute_cost(splits: tuple[_Spans, ...]) -> tuple[int, int]:
        largest = tuple(max(len(weights) for _, weights in spans) for spans in splits)
        voxel_count = math.prod(compute_grid_size(largest, psf_size))
        return max(voxel_count, budget), voxel_count * math.prod(map(len, splits))

    limits = sorted({min(side, max_tile_size) for side in _TILE_SIDES})
    candidates = (
        {
            len(spans := split_axis(side, limit, overlap, stride, periodic=False)): spans for limit in limits
        }.values()
        for side, overlap, stride in zip(size, _OVERLAPS, STRIDE, strict=True)
    )
    splits = min(product(*candidates), key=compute_cost)
    return [VolumeTile(*zip(*spans, strict=True)) for spans in product(*splits)]
