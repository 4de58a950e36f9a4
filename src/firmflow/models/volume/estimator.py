"""Unrolled iterations of the FFT solve and a learnt correction, from the classical estimate z of `start`:

    δ = Aᵀ(AAᵀ + ρₖI)⁻¹(y − Az),    z ← max(0, z + a·δ + b·z + c·(z_early − z) + d·s)

The network gives a, b, c and d for each voxel, and s is the local intensity scale. The non-negativity restores
frequencies that a widefield PSF does not transmit. The result is equivariant to the scale of y.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firmflow.models.unet import make_mlp, zero_parameters
from firmflow.models.volume.network import STRIDE, VolumeUNet
from firmflow.models.volume.start import CONDITION_COUNT, VolumeStart

_EMBEDDING_WIDTH = 48
_SLAB_VOXELS = 2**18
# In units of the local scale.
_MAX_STEP = 3.0
# A final solve with this multiple of ρ restores the well-measured frequencies, and so the flux.
_FINAL_RHO_GAIN = 10.0
# From about this misfit the PSF's error dominates the noise, and the classical estimate is better than the network's.
_MISFIT_LIMIT = 300.0


@dataclass(frozen=True)
class VolumeConfig:
    widths: tuple[int, ...] = (32, 48, 64)
    iterations: int = 3


class VolumeEstimate(NamedTuple):
    """The posterior mean `x`, on x's grid. The network's `iterates` and `log_std` are (Z, Y, X)."""

    x: Tensor
    iterates: list[Tensor]
    log_std: Tensor


class VolumeEstimator(nn.Module):
    def __init__(self, config: VolumeConfig) -> None:
        super().__init__()
        self.config = config
        self.embed = make_mlp(CONDITION_COUNT + 2, _EMBEDDING_WIDTH)
        # log ρ, and the step size outside y's region.
        self.step_parameter_head = zero_parameters(nn.Linear(_EMBEDDING_WIDTH, 2))
        self.network = VolumeUNet(6, 5, config.widths, _EMBEDDING_WIDTH)

    def forward(self, start: VolumeStart) -> VolumeEstimate:
        operator, region, z, estimates = start.operator, start.operator.output_region, start.late, []
        for k in range(self.config.iterations):
            flags = z.new_tensor([k == 0, k == self.config.iterations - 1])
            embedding = self.embed(torch.cat([start.conditions, 2 * flags]))
            log_rho, outer_step = self.step_parameter_head(embedding)
            delta = operator.correction(start.y - operator.forward(z), start.rho * (log_rho + 0.5 * k).exp())
            estimate, log_std = self._refine(start, z[region], delta[region], embedding)
            estimates.append(estimate)
            z = torch.addcmul(z, delta, outer_step.sigmoid())
            z[region] = estimate
            z.relu_()
        if not operator.is_identity:
            z = z.lerp(start.late, start.misfit / (start.misfit + _MISFIT_LIMIT))
            z = operator.correction(start.y - operator.forward(z), _FINAL_RHO_GAIN * start.rho).add(z).relu_()
        return VolumeEstimate(z, estimates, log_std)

    def _refine(
        self, start: VolumeStart, z: Tensor, delta: Tensor, embedding: Tensor
    ) -> tuple[Tensor, Tensor]:
        plane_count = STRIDE[0] * max(1, _SLAB_VOXELS // (STRIDE[0] * z[0, 0, 0].numel()))
        late = start.late[start.operator.output_region]
        # The network's output is multiplied by δ, so an outlier in δ would grow quadratically.
        delta = delta.clamp(-_MAX_STEP * start.scale, _MAX_STEP * start.scale)
        volumes = z, delta, start.early, late, start.y, start.scale, start.log_noise
        slabs = list(map(_Slab._make, zip(*(x[0, 0].split(plane_count) for x in volumes), strict=True)))
        outputs = self.network((slab.compute_features() for slab in slabs), embedding)
        if not torch.is_grad_enabled():
            # The mean with the output for the mirrored volume has less error, at twice the network's cost.
            mirrored = self.network(
                (slab.compute_features().flip(0, 1, 2) for slab in slabs[::-1]), embedding
            )
            outputs = map(_average_with_mirrored, outputs, list(mirrored)[::-1], strict=True)
        estimates, log_stds = zip(*map(_Slab.apply_output, slabs, outputs, strict=True), strict=True)
        return torch.cat(estimates), torch.cat(log_stds)


def _average_with_mirrored(output: Tensor, mirrored_output: Tensor) -> Tensor:
    return output.lerp(mirrored_output.flip(0, 1, 2), 0.5)


class _Slab(NamedTuple):
    """Consecutive planes of the volumes that an iteration reads."""

    z: Tensor
    delta: Tensor
    early: Tensor
    late: Tensor
    y: Tensor
    scale: Tensor
    log_noise: Tensor

    def compute_features(self) -> Tensor:
        z, delta, early, late, y, scale, log_noise = self
        images = [x / scale for x in (z, 3 * delta, early - z, late - z, y)]
        features = torch.stack([*images, log_noise / 2 + 0.5])
        padding = [n for side, stride in zip(z.shape, STRIDE, strict=True) for n in (-side % stride, 0)]
        return F.pad(features, padding[::-1]).movedim(0, -1)

    def apply_output(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """Return the next z and its log std."""
        z, delta, early, _, _, scale, _ = self
        a, b, c, d, log_std = output[tuple(map(slice, z.shape))].unbind(-1)
        estimate = (z + (0.5 + a) * delta + 0.3 * (b * z + d * scale) + c * (early - z)).relu()
        return estimate, 2 * log_std + (0.1 * scale + 0.2 * estimate.detach()).log()
