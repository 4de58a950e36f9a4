"""The low frequencies of holes and of unknown surroundings, estimated from x_t in closed form.

At small t one value of x_t is almost pure noise, but a hole's thousands of values determine its mean. A small
network is slow to learn that sum, and its samples would all share one mean. So the initial estimate includes
it. From coarse blocks to fine, with e = (x_t − t·z)/(1−t), each block's mean changes by

    v·√λ·Σe / (1 + v·λ·n)

over its n missing pixels, where v is the low-frequency variance around the hole.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast

BLOCK_SIZE = 4
# The variance at each scale is about twice that of the one band that is measured.
_BAND_GAIN = 2.0


@dataclass(frozen=True)
class Holes:
    """The regions with no measured pixel nearby.

    Attributes:
        z: The initial estimate, (B, C, H, W).
        hole_mask: `compute_hole_mask` of the operator's sampling density.
        variance: v on the finest blocks, extrapolated into each hole from its surroundings.
    """

    z: Tensor
    hole_mask: Tensor
    variance: Tensor

    @classmethod
    def from_sampling_density(cls, z: Tensor, density: Tensor | None) -> Holes | None:
        if density is None or not (hole_mask := filters.compute_hole_mask(density)).any():
            return None
        coarse, weight = filters.downsample(z, BLOCK_SIZE), 1 - filters.downsample(hole_mask, BLOCK_SIZE)
        band_energy = (coarse - filters.smooth_image(coarse)).square()
        return cls(z, hole_mask, _BAND_GAIN * filters.fill_by_weight(band_energy * weight, weight))

    def estimate_low_frequency_offset(self, x_t: Tensor, t: Tensor) -> Tensor:
        """Return the offset to add to the initial estimate."""
        t = expand_for_broadcast(t, x_t)
        sqrt_lam, hole_fraction = t / (1 - t), filters.downsample(self.hole_mask, BLOCK_SIZE)
        e = filters.downsample(self.hole_mask * (x_t - t * self.z) / (1 - t), BLOCK_SIZE)
        offset = torch.zeros_like(self.variance)
        for factor, window in ((4, 3), (4, 1), (2, 1), (1, 1)):
            parts = e - sqrt_lam * hole_fraction * offset, hole_fraction, self.variance
            residual, fraction, v = (filters.downsample(part, factor) for part in parts)
            if window > 1:
                residual, fraction = filters.box_filter(residual), filters.box_filter(fraction)
            v = v * (BLOCK_SIZE * factor * window) ** 2
            update = v * sqrt_lam * residual / (1 + v * sqrt_lam**2 * fraction)
            offset = offset + filters.upsample(update, factor, offset)
        return self.hole_mask * filters.upsample(offset, BLOCK_SIZE, x_t)
