"""Richardson–Lucy iterations, with the vector extrapolation of Biggs and Andrews (1997).

    x ← x·Aᵀ[(y + c)/(Ax + c)]/Aᵀ1

c > 0 bounds the ratio where read noise makes y negative.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from firmflow.operators.volume import VolumeMap

# Damps the update of voxels in the padding whose light barely reaches y.
_MIN_SENSITIVITY = 0.02
_MAX_MOMENTUM = 0.95


def iterate_richardson_lucy(
    operator: VolumeMap, y: Tensor, shift: float, start: Tensor | None = None, *, accelerate: bool = True
) -> Iterator[Tensor]:
    """Yield each iterate on x's grid, without end. `shift` is c. The default `start` is y."""
    shifted_y = (y + shift).clamp_min_(0)
    x = predicted = operator.extend_to_grid(y.clamp_min(shift / 4)) if start is None else start
    step_size = operator.compute_sensitivity().clamp_min(_MIN_SENSITIVITY).reciprocal_()
    previous_update = None
    while True:
        ratio = shifted_y / (operator.forward(predicted).clamp_min(0).add_(shift))
        update = operator.adjoint(ratio.sub_(1)).mul_(step_size).clamp_min_(-1).mul_(predicted)
        previous_x, x = x, predicted + update
        yield x
        predicted = x
        if accelerate and previous_update is not None:
            correlation = torch.vdot(update.flatten(), previous_update.flatten())
            energy = torch.vdot(previous_update.flatten(), previous_update.flatten())
            momentum = (correlation / energy).nan_to_num().clamp(0, _MAX_MOMENTUM).item()
            # A voxel that reached zero would stay there, so the extrapolation at most halves it.
            predicted = torch.lerp(x, previous_x, -momentum).clamp_min_(x / 2)
        previous_update = update
