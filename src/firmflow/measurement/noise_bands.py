"""Noise as a map: log σ of eight bands, (B, 8, h, w), for each cell of 8×8 pixels.

The bands are four octaves, finest first, each in luminance and then in chroma. They are scaled so that white
noise has the same σ in all of them. A grey image's chroma bands equal its luminance bands.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from firmflow.measurement.noise import NoiseModel
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast

CELL_SIZE = 8
OCTAVE_COUNT = 4
BAND_COUNT = 2 * OCTAVE_COUNT
MAX_LOG_RATIO = math.log(16)

# Each octave's fraction of the frequencies. The last includes all that are coarser.
_OCTAVE_FRACTIONS = 3 / 4, 3 / 16, 3 / 64, 1 / 64
# Converting a large image to float64 in strips bounds the memory.
_STRIP_HEIGHT = 32 * CELL_SIZE


def compute_total_variance(log_noise: Tensor) -> Tensor:
    """Return the variance of one value in each cell, (B, 1, h, w)."""
    fractions = log_noise.new_tensor(
        [octave * part for octave in _OCTAVE_FRACTIONS for part in (1 / 3, 2 / 3)]
    )
    return ((2 * log_noise).exp() * fractions[:, None, None]).sum(1, keepdim=True)


def split_noise(log_noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return the root mean square σ, (B,), and each band's log ratio to it, within ±`MAX_LOG_RATIO`."""
    sigma = compute_total_variance(log_noise).mean((1, 2, 3)).sqrt()
    log_ratio = log_noise - expand_for_broadcast(sigma.log(), log_noise)
    return sigma, log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def resample_to_grid(values: Tensor, origin: Sequence[int], size: Sequence[int], scale_factor: int) -> Tensor:
    """Interpolate a map on y's cells at the cells of a grid of x.

    Arguments:
        origin: The grid's first (row, column) in the full output image. It is negative outside the borders.
        size: The grid's height and width.
        scale_factor: The number of x's pixels for each of y's, along one axis.
    """
    rows, columns = (
        (start + CELL_SIZE * (torch.arange(math.ceil(side / CELL_SIZE)) + 0.5))
        * (2 / (CELL_SIZE * scale_factor * cell_count))
        - 1
        for start, side, cell_count in zip(origin, size, values.shape[2:], strict=True)
    )
    grid = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).to(values)
    return F.grid_sample(
        values, grid.expand(len(values), -1, -1, -1), padding_mode="border", align_corners=False
    )


def compute_log_noise(noise: NoiseModel, y: Tensor, valid_mask: Tensor | None = None) -> Tensor:
    """Return the map of a specified `noise`, in y's units and in float64. It is −∞ where there is no noise.

    Arguments:
        y: (B, C, H, W), of any real dtype.
        valid_mask: True where y is measured, (B or 1, C or 1, H, W).
    """

    def average_cells(values: Tensor) -> Tensor:
        mask = values.new_ones((), dtype=torch.bool) if valid_mask is None else valid_mask.to(values.device)
        strips = list(
            zip(values.split(_STRIP_HEIGHT, 2), mask.expand_as(values).split(_STRIP_HEIGHT, 2), strict=True)
        )
        total = torch.cat(
            [filters.downsample(strip.double().where(valid, 0), CELL_SIZE) for strip, valid in strips], 2
        )
        weight = torch.cat([filters.downsample(valid.double(), CELL_SIZE) for _, valid in strips], 2)
        return torch.where(weight > 0, total / weight, filters.fill_by_weight(total, weight))

    variance = noise.compute_variance(y, average_cells).mean(1, keepdim=True)
    return (variance.log() / 2).expand(-1, BAND_COUNT, -1, -1)
