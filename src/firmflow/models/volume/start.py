"""The part of a volume's estimate that has no weights: two classical estimates, and the local intensity scale."""

import math
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from firmflow.models.volume.richardson_lucy import iterate_richardson_lucy
from firmflow.models.volume.total_variation import minimise_total_variation
from firmflow.numerics.cells import CELL_SIZE, compute_cell_means, smooth_cells, upsample_cells
from firmflow.operators.volume import VolumeMap

CONDITION_COUNT = 12
_EARLY_ITERATIONS = 6
_TV_ITERATIONS = 13
_FINAL_ITERATIONS = 3
# The total-variation problem's ρ is a power of the noise-to-signal ratio. Its threshold is relative to the contrast.
_TV_RHO_GAIN, _TV_RHO_EXPONENT, _TV_THRESHOLD = 0.1, 0.85, 0.3
# An inexact PSF adds this much to the noise-to-signal ratio.
_INEXACT_RHO = 1e-4
# Model error is spatially correlated, so it does as much harm as white noise of this many times its variance.
_MODEL_ERROR_GAIN = 8.0
# Statistics are averaged over blocks of this many cells, about the size of a training volume.
_BLOCK_SIZE = (8, 8, 8)
# Below this σ, relative to the signal's RMS, float32 and the PSF's sampling limit the result.
_MIN_RELATIVE_NOISE = 1e-3


@dataclass(frozen=True, eq=False)
class VolumeStart:
    """A measurement and its initial estimates. Tensors are (1, 1, Z, Y, X).

    Attributes:
        y: The data, with x's lower bound subtracted.
        early: A Richardson–Lucy iterate, on y's region.
        late: The total-variation estimate that starts from it, on x's whole grid.
        scale: The local RMS of the estimate and the noise. The network works in this unit.
        log_noise: log(σ/scale), with the model error included in σ.
        variance: σ² in each cell.
        misfit: The energy of `late`'s residual in cell means, relative to that of the noise.
        rho: The noise-to-signal ratio, (1,), from which each solve's ρ is derived.
        conditions: The network's scalar inputs, (CONDITION_COUNT,).
    """

    operator: VolumeMap
    y: Tensor
    early: Tensor
    late: Tensor
    scale: Tensor
    log_noise: Tensor
    variance: Tensor
    misfit: float
    rho: Tensor
    conditions: Tensor


def compute_unit(y: Tensor, cell_variance: Tensor) -> float:
    """Return the positive intensity by which y is divided. `cell_variance` is as from `compute_cell_means`."""
    return (y.square().mean() + cell_variance.mean()).sqrt().item() or 1.0


def compute_start(operator: VolumeMap, y: Tensor, cell_variance: Tensor, is_psf_inexact: bool) -> VolumeStart:
    """`y` is (1, 1, Z, Y, X), for an x ≥ 0, in units of `compute_unit`. `cell_variance` is its noise variance."""
    variance = smooth_cells(cell_variance) + _MIN_RELATIVE_NOISE**2
    region = operator.output_region

    def run_richardson_lucy(start: Tensor | None, iteration_count: int) -> Tensor:
        iterates = iterate_richardson_lucy(operator, y, variance.min().sqrt().item(), start)
        return next(islice(iterates, iteration_count - 1, None))

    late = y.clamp_min(0) if operator.is_identity else run_richardson_lucy(None, _EARLY_ITERATIONS)
    early = late[region].clone()

    # Each block is weighted by its contrast, so that empty space changes none of the statistics.
    def compute_block_means(cells: Tensor) -> Tensor:
        return compute_cell_means(cells, _BLOCK_SIZE)

    block_power, block_mean = (compute_block_means(compute_cell_means(x)) for x in (early.square(), early))
    block_noise = compute_block_means(variance)
    block_contrast = (block_power - block_mean.square()).clamp_min(0) + 0.1 * block_noise
    block_weights = block_contrast / block_contrast.sum()
    contrast, noise = ((block_weights * blocks).sum() for blocks in (block_contrast, block_noise))
    rho = (noise / contrast)[None]
    if not operator.is_identity:
        late = minimise_total_variation(
            operator,
            y,
            upsample_cells(noise / variance, operator.size),
            late,
            _TV_RHO_GAIN * (rho + _INEXACT_RHO * is_psf_inexact) ** _TV_RHO_EXPONENT,
            _TV_THRESHOLD * contrast.sqrt().item(),
            _TV_ITERATIONS,
        )
        # The low frequencies of that estimate converge slowly, and Richardson–Lucy corrects them at once.
        late = run_richardson_lucy(late, _FINAL_ITERATIONS)
    # The part of the residual that noise does not explain is model error, and the network treats it as noise.
    cell_residual = smooth_cells(compute_cell_means(y - operator.forward(late)).square())
    residual = (block_weights * compute_block_means(cell_residual)).sum()
    misfit = math.prod(CELL_SIZE) * residual / noise
    model_error = _MODEL_ERROR_GAIN * (1 - 1 / misfit).clamp_min(0) * (not operator.is_identity)
    total_variance = variance + model_error * (cell_residual + residual) / 2
    rho = rho + model_error * residual / contrast
    scale_squared = smooth_cells(compute_cell_means(early * late[region])) + total_variance
    response = operator.power_response
    resolved = response / (response + rho)
    conditions = torch.stack(
        [
            rho[0].log() / 3 + 1.5,
            (misfit + 0.1).log() / 2.5 * (not operator.is_identity),
            rho.new_tensor(2.0 * is_psf_inexact - 1),
            rho.new_tensor(2.0 * operator.is_identity),
            (resolved.mean() + 1e-3).log() / 1.5 + 1.5,
            response.mean().log() / 2 + 2,
            *(
                (values.mean() + 1e-6).log() / 4 + 1
                for values in (
                    response[1:3, 0, 0],
                    response[2, 2:4, 0] + response[2, 0, 2:4],
                    response[6, 2:4, 0] + response[6, 0, 2:4],
                    response[0, 1:3, 0] + response[0, 0, 1:3],
                    response[0, 3:5, 0] + response[0, 0, 3:5],
                    response[0, 6:8, 0] + response[0, 0, 6:8],
                )
            ),
        ]
    )
    return VolumeStart(
        operator,
        y,
        early,
        late,
        upsample_cells(scale_squared.sqrt(), operator.size),
        upsample_cells((total_variance / scale_squared).log() / 2, operator.size),
        variance,
        misfit.item(),
        rho,
        conditions.clamp(-3, 3),
    )
