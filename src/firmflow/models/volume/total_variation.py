"""A few over-relaxed Douglas–Rachford iterations for

    min over x ≥ 0 of ½‖y − Ax‖²_W + λ·TV(x)

The data term is split off (Almeida and Figueiredo, 2013), so unknown borders and the weights W act on each voxel
and the linear step is the exact FFT solve. The proximal map of TV takes one warm-started dual step per iteration.
"""

import torch
from torch import Tensor

from firmflow.operators.volume import VolumeMap

_AXES = (2, 3, 4)
_DATA_PENALTY = 0.3
_RELAXATION = 1.7
_DUAL_STEP = 1 / 8


def minimise_total_variation(
    operator: VolumeMap,
    y: Tensor,
    weights: Tensor,
    x: Tensor,
    rho: Tensor,
    threshold: float,
    iteration_count: int,
) -> Tensor:
    """Return the last iterate from the start `x`, on x's grid. λ is `rho`·`threshold`, and W is about 1."""
    periodic_map, region = operator.periodic_map, operator.output_region
    data_weights = weights / (weights + _DATA_PENALTY)
    predicted = periodic_map.forward(x)
    data_state, image_state = predicted[region].clone(), x.clone()
    duals = [torch.zeros_like(x) for _ in _AXES]
    divergence = torch.zeros_like(x)
    for _ in range(iteration_count):
        fitted = torch.lerp(data_state, y, data_weights)
        predicted[region] = torch.lerp(data_state, fitted, 2)
        solve = periodic_map.make_solver(predicted)
        del predicted  # The solve is the peak of a tile's memory.
        solution = solve(torch.lerp(image_state, x, 2), rho / _DATA_PENALTY)
        predicted = periodic_map.forward(solution)
        data_state.add_(predicted[region] - fitted, alpha=_RELAXATION)
        image_state.add_(solution.sub_(x), alpha=_RELAXATION)
        _update_duals(duals, divergence, torch.add(image_state, divergence, out=solution).relu_(), threshold)
        x = torch.add(image_state, divergence, out=solution).relu_()
    return x


def _update_duals(duals: list[Tensor], divergence: Tensor, x: Tensor, threshold: float) -> None:
    """Add x's periodic gradient to `duals`, limit their norm to `threshold`, and overwrite `divergence`."""
    squared_norm = divergence.zero_()
    for dual, axis in zip(duals, _AXES, strict=True):
        _add_shifted(dual.sub_(x, alpha=_DUAL_STEP), x, axis, 1, _DUAL_STEP)
        squared_norm.addcmul_(dual, dual)
    gain = squared_norm.clamp_min_(threshold**2).rsqrt_().mul_(threshold)
    for dual in duals:
        dual.mul_(gain)
    torch.add(duals[0], duals[1], out=divergence).add_(duals[2])
    for dual, axis in zip(duals, _AXES, strict=True):
        _add_shifted(divergence, dual, axis, -1, -1)


def _add_shifted(target: Tensor, source: Tensor, axis: int, shift: int, gain: float) -> None:
    """target[i] += gain·source[i + shift], periodically along `axis`, without a temporary."""
    split = shift % source.shape[axis]
    head, tail = source.tensor_split([split], axis)
    for part, values in zip(target.tensor_split([tail.shape[axis]], axis), (tail, head), strict=True):
        part.add_(values, alpha=gain)
