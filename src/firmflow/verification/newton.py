"""Damped Newton for a batch of smooth convex functions."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_ITERATIONS = 60
_MAX_BACKTRACKS = 40
# Near the minimum, the true decrease is smaller than the value's rounding error.
_ROUNDING_TOLERANCE = 1e-12


class TaylorExpansion(NamedTuple):
    """A function's derivatives at N points: (N,), (N, n) and (N, n, n). The value is +∞ outside its domain."""

    value: Tensor
    gradient: Tensor
    hessian: Tensor


def minimise_convex(f: Callable[[Tensor], TaylorExpansion], x: Tensor, max_step_length: float) -> Tensor:
    """Return the iterates from each initial point in x, (iterations, N, n).

    A step is clamped to `max_step_length` and halved until f decreases. The loop stops after `_MAX_ITERATIONS`
    without raising: non-convergence appears in the calling check's error.
    """
    iterates, current = [x], f(x)
    for _ in range(_MAX_ITERATIONS):
        step = -torch.linalg.solve(current.hessian, current.gradient)
        decrement = -(step * current.gradient).sum(1)
        step_size = (max_step_length / step.norm(dim=1)).clamp_max(1)
        for _ in range(_MAX_BACKTRACKS):
            trial = x + step_size[:, None] * step
            trial_expansion = f(trial)
            has_decreased = (
                trial_expansion.value <= current.value - 0.25 * step_size * decrement + _ROUNDING_TOLERANCE
            )
            if has_decreased.all():
                break
            step_size = torch.where(has_decreased, step_size, step_size / 2)
        x, current = trial, trial_expansion
        iterates.append(x)
        if decrement.max() < _ROUNDING_TOLERANCE or not has_decreased.all():
            break
    return torch.stack(iterates)
