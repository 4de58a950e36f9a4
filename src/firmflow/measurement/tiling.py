"""Split a large problem into overlapping ones whose results blend with weights that sum to 1.

Tile origins are aligned to the network's stride, so that a pixel has the same phase in every tile. The
sampler's noise x₀ is a function of position, so that overlapping tiles produce the same sample.
"""

import math
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import torch
from torch import Tensor

from firmflow.operators.base import Region, Shape

_NOISE_BLOCK_SIZE = 128
_MIN_SEAM_DISTANCE = 4
_MAX_SEAM_RATIO = 2.5


@dataclass(frozen=True)
class Tile:
    """A region of y, with the weights of its rows and of its columns. In a periodic image it may wrap around."""

    region: Region
    row_weights: Tensor
    column_weights: Tensor

    def compute_weights(self, factor: int = 1) -> Tensor:
        """The weight of each pixel, on a grid `factor` times as fine as y's."""
        return torch.outer(
            self.row_weights.repeat_interleave(factor), self.column_weights.repeat_interleave(factor)
        )

    def upscale_region(self, factor: int) -> Region:
        rows, columns = (slice(factor * span.start, factor * span.stop) for span in self.region)
        return rows, columns


def split_into_tiles(
    size: tuple[int, int], max_tile_size: int, overlap: int, alignment: int, periodic: bool = False
) -> list[Tile]:
    """Tiles of side at most about `max_tile_size`, each extending `overlap` pixels past its joins.

    If `periodic`, the image's borders are joins too.
    """
    overlap = alignment * math.ceil(overlap / alignment)
    max_tile_size = max(max_tile_size, 6 * overlap)
    rows, columns = (split_axis(side, max_tile_size, overlap, alignment, periodic) for side in size)
    return [
        Tile((row_span, column_span), row_weights, column_weights)
        for (row_span, row_weights), (column_span, column_weights) in product(rows, columns)
    ]


def split_axis(
    size: int, max_tile_size: int, overlap: int, alignment: int, periodic: bool
) -> list[tuple[slice, Tensor]]:
    tile_count = max(1, math.ceil((size if periodic else size - 2 * overlap) / (max_tile_size - 2 * overlap)))
    joins = [0, *(alignment * round(size * i / tile_count / alignment) for i in range(1, tile_count)), size]
    spans = []
    for low, high in pairwise(joins):
        has_low_join, has_high_join = periodic or low > 0, periodic or high < size
        span = slice(low - overlap * has_low_join, high + overlap * has_high_join)
        position = torch.arange(span.start, span.stop) + 0.5
        # The outer half of the overlap is affected by the tile's unknown border, and has zero weight.
        rise, fall = (((position - join) / overlap + 0.5).clamp(0, 1) for join in (low, high))
        spans.append(
            (span, (rise if has_low_join else torch.ones_like(rise)) - (fall if has_high_join else 0))
        )
    return spans


def has_seamless_texture(y: Tensor, valid_mask: Tensor | None, kernel_size: int) -> bool:
    """Whether the batch y changes about as much across its opposite borders as beside them and elsewhere.

    That holds for a tileable texture. It fails for a flat background, and for a photograph with a simulated
    periodic blur, which spreads the step between its borders over `kernel_size` pixels of y.
    """
    distance = max(_MIN_SEAM_DISTANCE, kernel_size // 2)
    if min(y.shape[2:]) < 6 * distance:
        return False
    values = y.float() if valid_mask is None else y.float().where(valid_mask, torch.nan)
    has_texture = False
    for lines in values, values.mT:
        energy = (lines - lines.roll(distance, 2)).square_().nanmean((0, 1, 3))
        inner = energy[2 * distance : -distance]
        nearby = torch.cat([inner[:distance], inner[-distance:]])
        seam_energy = energy[:distance].nanmean()
        if not seam_energy < _MAX_SEAM_RATIO * nearby.nanmean().minimum(inner.nanmean()):
            return False
        has_texture |= bool(seam_energy > inner.nanmean() / _MAX_SEAM_RATIO)
    return has_texture


def sample_source_noise(
    seed: int,
    sample_index: int,
    origin: tuple[int, int],
    shape: Shape,
    part_index: int = 0,
    period: tuple[int, int] | None = None,
) -> Tensor:
    """The (C, H, W) region at `origin` of the infinite Gaussian noise field for `seed` and the two indices.

    With a `period`, the field repeats after that many rows and columns.
    """
    channels, *size = shape
    block_indices, positions = [], []
    for axis in range(2):
        coordinates = origin[axis] + np.arange(size[axis])
        coordinates = coordinates if period is None else coordinates % period[axis]
        blocks, ranks = np.unique(coordinates // _NOISE_BLOCK_SIZE, return_inverse=True)
        block_indices.append(blocks.tolist())
        positions.append(ranks * _NOISE_BLOCK_SIZE + coordinates % _NOISE_BLOCK_SIZE)

    def sample_block(row: int, column: int) -> np.ndarray:
        rng = np.random.default_rng([seed, sample_index + 2**16 * part_index, row % 2**32, column % 2**32])
        return rng.standard_normal((channels, _NOISE_BLOCK_SIZE, _NOISE_BLOCK_SIZE), np.float32)

    field = np.block([[sample_block(row, column) for column in block_indices[1]] for row in block_indices[0]])
    return torch.from_numpy(field.take(positions[0], 1).take(positions[1], 2))
