"""Restore one volume tile by tile, and blend the tiles into its output arrays."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from firmflow.measurement.noise import NoiseModel
from firmflow.models.volume.estimator import VolumeEstimator
from firmflow.models.volume.start import compute_start, compute_unit
from firmflow.numerics.cells import compute_cell_means
from firmflow.operators.volume import VolumeMap
from firmflow.restoration.diagnostics import MISFIT_THRESHOLD
from firmflow.restoration.volume.tiling import VolumeTile

# At high counts even a measured PSF leaves a residual above the noise, of up to this fraction of y's RMS.
_TOLERATED_RESIDUAL = 0.3


class VolumeFit(NamedTuple):
    """The root mean square σ in y's units, ‖y − Ax‖²/(mσ²), and whether the data contradict the PSF or σ."""

    noise_std: float
    misfit: float
    is_contradicted: bool


@dataclass(frozen=True, eq=False)
class VolumeProblem:
    """One volume `y`, (Z, Y, X), of any real dtype. `psf` is float32, on the working device."""

    y: Tensor
    psf: Tensor
    periodic: bool
    noise: NoiseModel
    lower_bound: float
    is_psf_inexact: bool


def restore_and_blend_volume(
    problem: VolumeProblem,
    tiles: list[VolumeTile],
    estimator: VolumeEstimator,
    mean: Tensor,
    std: Tensor,
    on_tile_done: Callable[[], None],
) -> VolumeFit:
    """Add the results to `mean` and `std`, which are zero and have y's shape."""
    make_map = lru_cache(1)(lambda size: VolumeMap(problem.psf, size, problem.periodic and len(tiles) == 1))
    sums = torch.zeros(3, dtype=torch.float64)
    for tile in sorted(tiles, key=lambda tile: problem.y[tile.region].shape):
        sums += _restore_tile(problem, tile, make_map(problem.y[tile.region].shape), estimator, mean, std)
        on_tile_done()
    mean += problem.lower_bound
    squared_residual, variance, power = (sums / problem.y.numel()).tolist()
    is_contradicted = squared_residual > MISFIT_THRESHOLD * variance + _TOLERATED_RESIDUAL**2 * power
    return VolumeFit(variance**0.5, squared_residual / variance if variance else 0.0, is_contradicted)


def _restore_tile(
    problem: VolumeProblem,
    tile: VolumeTile,
    operator: VolumeMap,
    estimator: VolumeEstimator,
    mean: Tensor,
    std: Tensor,
) -> Tensor:
    """Return the weighted sums of the squared residual, the noise variance and y², in y's units."""
    y = problem.y[tile.region][None, None].to(torch.float64, copy=True)
    noise = problem.noise.select((slice(None), slice(None), *tile.region))
    variance = noise.compute_variance(y, compute_cell_means)
    # Any units and offset fit float32 after this scaling.
    unit = compute_unit(y.sub_(problem.lower_bound), variance)
    y = y.div_(unit).to(problem.psf)
    start = compute_start(operator, y, (variance / unit**2).to(y), problem.is_psf_inexact)
    estimate = estimator(start)
    weights = tile.compute_weights()
    for output, values in ((mean, estimate.x[operator.output_region][0, 0]), (std, estimate.log_std.exp_())):
        output[tile.region].addcmul_(values.to(output), weights.to(output), value=unit)
    residual = operator.forward(estimate.x).sub(y)
    cell_weights = compute_cell_means(weights.to(y)[None, None])
    means = (
        (weights.to(y) * residual.square_()).mean(),
        (cell_weights * start.variance).mean(),
        (weights.to(y) * y.square()).mean(),
    )
    return torch.stack(means).cpu().double() * unit**2 * y.numel()
