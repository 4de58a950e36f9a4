"""Denoise a stack by a weighted mean of two estimates: the volume model's v, and the 2-D model's p for each plane.

v uses the neighbouring planes, and p has the stronger prior. The weight w of v minimises Stein's unbiased estimate
of the error of p + w·(v − p) on one block, with the divergence estimated by a random probe n ~ N(0, Σ):

    w = [⟨y − p, v − p⟩ − ⟨n, ∂(v − p)/∂y·n⟩] / ‖v − p‖²
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from firmflow.measurement.noise import GaussianNoise, NoiseModel
from firmflow.models.volume.estimator import VolumeEstimator
from firmflow.numerics.cells import compute_cell_means, upsample_cells
from firmflow.restoration.result import Result
from firmflow.restoration.volume.blending import VolumeFit, VolumeProblem, restore_and_blend_volume
from firmflow.restoration.volume.tiling import split_volume

_BLOCK_SIZE = (12, 80, 80)
_PROBE_STEP = 0.2
# The 2-D model also estimates correlated noise and each plane's own. If its σ exceeds the volume's white noise by
# this factor, Σ is wrong, and so are v and w.
_MAX_NOISE_RATIO = 1.3
_CHUNK_VOXELS = 2**22


def mix_in_plane_estimates(
    problem: VolumeProblem,
    is_noise_specified: bool,
    estimator: VolumeEstimator,
    fit: VolumeFit,
    mean: Tensor,
    std: Tensor,
    on_chunk_done: Callable[[], None],
) -> VolumeFit:
    """Replace v in `mean` and `std` by the weighted mean, and return its fit."""
    weight = _estimate_volume_weight(problem, is_noise_specified, estimator)
    squared_residual = variance = 0.0
    for planes in split_planes(problem.y.shape):
        y = problem.y[planes]
        result = _denoise_planes(_select_region(problem, (planes,)), is_noise_specified)
        assert result.std is not None
        mean[planes].lerp_(result.mean[:, 0].to(mean), 1 - weight)
        std[planes].lerp_(result.std[:, 0].to(std), 1 - weight)
        squared_residual += (y.double() - mean[planes]).square().sum().item() / mean.numel()
        variance += torch.as_tensor(result.noise).double().square().sum().item() / len(mean)
        on_chunk_done()
    variance = fit.noise_std**2 if weight else variance
    return VolumeFit(variance**0.5, squared_residual / variance if variance else 0.0, is_contradicted=False)


def split_planes(size: torch.Size) -> list[slice]:
    """Return the groups of planes that the 2-D model receives, which bound its memory."""
    step = math.ceil(_CHUNK_VOXELS / (size[1] * size[2]))
    return [slice(start, start + step) for start in range(0, size[0], step)]


def _select_region(problem: VolumeProblem, region: tuple[slice, ...]) -> VolumeProblem:
    return replace(
        problem, y=problem.y[region], noise=problem.noise.select((slice(None), slice(None), *region))
    )


def _denoise_planes(problem: VolumeProblem, is_noise_specified: bool) -> Result[Tensor]:
    from firmflow.restoration import restore  # It imports this module.

    noise: NoiseModel | float | None = problem.noise if is_noise_specified else None
    if isinstance(noise, GaussianNoise):
        noise = (
            GaussianNoise(noise.std[0].transpose(0, 1).double())
            if isinstance(noise.std, Tensor)
            else noise.std
        )
    return restore(problem.y[:, None], noise=noise, device=problem.psf.device)


def _find_informative_block(y: Tensor) -> tuple[slice, ...]:
    """Return the block with the most variance, out of up to 4³."""
    spans = (
        [slice(start, start + block) for start in sorted({max(0, side - block) * i // 3 for i in range(4)})]
        for side, block in zip(y.shape, _BLOCK_SIZE, strict=True)
    )
    return max(product(*spans), key=lambda region: y[region].double().var().item())


def _estimate_volume_weight(
    problem: VolumeProblem, is_noise_specified: bool, estimator: VolumeEstimator
) -> float:
    problem = _select_region(problem, _find_informative_block(problem.y))
    y = problem.y.double()
    variance = upsample_cells(problem.noise.compute_variance(y[None, None], compute_cell_means), y.shape)[
        0, 0
    ]
    probe = variance.sqrt() * torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)

    def compute_estimates(data: Tensor) -> tuple[Result[Tensor], Tensor]:
        """Return p, and v − p."""
        block, v = replace(problem, y=data), torch.zeros_like(data)
        tiles = split_volume(y.shape, (1, 1, 1), 2 * max(_BLOCK_SIZE))
        restore_and_blend_volume(block, tiles, estimator, v, torch.zeros_like(v), lambda: None)
        p = _denoise_planes(block, is_noise_specified)
        return p, v - p.mean[:, 0]

    p, difference = compute_estimates(y)
    if torch.as_tensor(p.noise).square().mean() > _MAX_NOISE_RATIO**2 * variance.mean():
        return 0.0
    divergence = (probe * (compute_estimates(y + _PROBE_STEP * probe)[1] - difference)).sum() / _PROBE_STEP
    weight = (((y - p.mean[:, 0]) * difference).sum() - divergence) / difference.square().sum()
    return weight.nan_to_num().clamp(0, 1).item()
