"""The low-frequency uncertainty inside holes, and the ringing that unknown surroundings cause in the frame."""

from torch import Tensor

from firmflow.flow.interpolant import compute_precision
from firmflow.measurement import Measurement
from firmflow.models.holes import BLOCK_SIZE, Holes
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast

# With three scales, 90 % intervals in 40-pixel holes of the validation photographs cover 91 %.
_SCALE_COUNT = 3
# With these, 90 % intervals near the borders of motion-blurred validation photographs cover 90 %.
_RINGING_PRECISION = 8.0
_RINGING_GAIN = 0.06


def compute_hole_std(holes: Holes, measurement: Measurement, t: Tensor) -> Tensor:
    """Return the standard deviation to add in quadrature to every channel's."""
    lam = compute_precision(t)
    surrounding_variance = filters.upsample(holes.variance.mean(1, keepdim=True), BLOCK_SIZE, holes.z)
    prior_variance = _SCALE_COUNT * holes.hole_mask * surrounding_variance
    variance = prior_variance / (1 + expand_for_broadcast(lam, holes.z) * prior_variance * BLOCK_SIZE**4)
    rho = measurement.sigma.square() * (lam + _RINGING_PRECISION)
    ringing = measurement.operator.compute_ringing_variance(_RINGING_GAIN * surrounding_variance, rho)
    if ringing is not None:
        variance = variance + ringing / (1 + expand_for_broadcast(lam, ringing) * ringing * BLOCK_SIZE**2)
    return variance.sqrt()
