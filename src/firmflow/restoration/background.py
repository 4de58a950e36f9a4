"""Non-negativity above the background, for sources that emit light: stars, fluorescent spots and beads.

If most of a blurred image lies at its lowest level, that level is a background and nothing is darker. A restoration
that rings below it is replaced by a nearby one that does not, and whose blurred image is the same.
"""

import torch
from torch import Tensor

from firmflow.measurement import Measurement
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.restoration import richardson_lucy

# In units of σ: how far the background may vary, and how far a restoration may fall below it.
_BACKGROUND_RANGE = 3.0
_TOLERANCE = 1.0
_MIN_EXCESS = 0.5
_MIN_EXCESS_RATIO = 3.0
# A multiplicative update cannot leave zero.
_MIN_START = 0.1


def constrain_to_background(images: list[Tensor], measurement: Measurement) -> list[Tensor]:
    """Return `images`, which are the mean and then the samples, with no ringing below the background."""
    operator = measurement.operator.as_convolution()
    if operator is None or operator.is_unfiltered:
        return images
    mean, sigma = images[0], expand_for_broadcast(measurement.sigma, images[0])
    blurred = operator.forward(mean)
    if operator.mask is not None:
        blurred = blurred.where(operator.mask, torch.nan)
    lowest = blurred.nan_to_num(torch.inf).amin((2, 3), keepdim=True)
    background = blurred[..., ::2, ::2].flatten(2).nanmedian(2).values[..., None, None]
    has_background = background < lowest + _BACKGROUND_RANGE * sigma
    is_too_low = has_background & (mean < lowest - _TOLERANCE * sigma)
    if not is_too_low[(..., *operator.output_region)].any():
        return images
    # Near a source the blurred image lies only above the background. Near dark detail it also lies below.
    contrast = operator.adjoint((blurred - background).nan_to_num()) * operator.scale_factor**2
    excess, deficit = (filters.dilate(sign * contrast, operator.halo, operator.halo) for sign in (1, -1))
    is_near_source = has_background & (excess > (_MIN_EXCESS_RATIO * deficit).maximum(_MIN_EXCESS * sigma))
    is_constrained = (is_too_low & is_near_source).any((2, 3), keepdim=True)
    if not is_constrained.any():
        return images
    weight = filters.smooth_image((is_near_source & is_constrained).to(mean))
    blur = richardson_lucy.make_nonnegative_map(operator)
    floor = measurement.initial_estimate.minimum(background).where(is_constrained, 0)

    def constrain_image(x: Tensor) -> Tensor:
        start = (x - floor).maximum(_MIN_START * sigma)
        return x.lerp(floor + richardson_lucy.deconvolve(blur.forward(x - floor), blur, start), weight)

    return [constrain_image(image) for image in images]
