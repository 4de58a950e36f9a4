"""The network's input features for each octave of an image, in units of the error that is expected there.

Octave n is the image averaged over blocks of 2ⁿ pixels. Its expected error s is the posterior's standard
deviation under a prior whose power rises fourfold with each octave, as a photograph's does. White noise at low
frequencies is a small fraction of the fine noise, and would not show in features of the full image.
Where the noise has a map, s follows the noise of that position, octave and opponent channel.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from firmflow.flow import interpolant
from firmflow.measurement import Measurement, noise_bands
from firmflow.models.fused import DETAIL_PRECISION
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast

FEATURE_COUNT = 4
MASK_MAP_COUNT = 4
_MAX_FEATURE = 8.0
_CONTRAST_THRESHOLD = 4.0


class OctaveScale(NamedTuple):
    """An octave's units. Each is broadcastable to (B, C, h, w).

    Attributes:
        posterior_std: s.
        smoothed_std: A smoothed s, by which the features are normalised.
        x_t_weight: The factor that gives x_t's noise unit variance, attenuated while x_t is uninformative.
    """

    posterior_std: Tensor
    smoothed_std: Tensor
    x_t_weight: Tensor


def compute_scales(
    measurement: Measurement, t: Tensor, count: int, log_ratio: Tensor | None = None
) -> Iterator[OctaveScale]:
    """Yield the scales of `count` octaves. `log_ratio` is as `Measurement.log_noise_ratio`."""
    for octave in range(count):
        band_ratio = None
        if log_ratio is not None:
            band = 2 * min(octave, noise_bands.OCTAVE_COUNT - 1)
            channels = [band, band + 1, band + 1] if measurement.operator.shape[0] == 3 else [band]
            band_ratio = log_ratio[:, channels]
        yield compute_scale(measurement, t, octave, band_ratio)


def compute_scale(measurement: Measurement, t: Tensor, octave: int, log_ratio: Tensor | None) -> OctaveScale:
    """Return one octave's scale. `log_ratio` is the log of its local noise over σ, for each cell of the map."""
    density = measurement.operator.sampling_density
    lam, area = interpolant.compute_precision(t).view(-1, 1, 1, 1), 4**octave
    prior_precision = lam + DETAIL_PRECISION / area

    def compute_variance(noise_factor: float) -> Tensor:
        precision = noise_factor**2 * prior_precision.flatten()
        return noise_factor**2 * measurement.compute_posterior_variance(precision, 1 / area).view_as(lam)

    variance = compute_variance(1)
    if log_ratio is not None:
        log_log_slope = (compute_variance(2) / compute_variance(0.5)).log() / math.log(4)
        log_factor = resize_noise_map(log_log_slope * log_ratio, measurement, octave)
        variance = (variance * log_factor.exp()).minimum(1 / prior_precision)
    smoothed_variance = variance
    if density is not None and octave == 0:
        variance, smoothed_variance = (
            (1 / prior_precision).lerp(variance, weight.clamp_max(1))
            for weight in (density, filters.smooth_wide(density))
        )
    elif density is not None:
        # Scattered missing pixels alias fine error into this octave. Only a hole removes the octave itself.
        missing = filters.box_filter(filters.downsample((1 - density).clamp_min(0), 2**octave))
        aliased_variance = variance + missing / (2 * (lam + DETAIL_PRECISION))
        variance = smoothed_variance = aliased_variance.lerp(
            1 / prior_precision, missing ** (2 ** (octave + 1))
        )
    x_t_weight = (area * lam / (lam + 10 / area)).sqrt()
    return OctaveScale((variance / area).sqrt(), (smoothed_variance / area).sqrt(), x_t_weight)


def resize_noise_map(values: Tensor, measurement: Measurement, octave: int) -> Tensor:
    """Resample a map from cells of `noise_bands.CELL_SIZE` pixels to this octave of x's grid."""
    factor = noise_bands.CELL_SIZE // 2**octave
    if not factor:
        return filters.downsample(values, 2**octave // noise_bands.CELL_SIZE)
    height, width = (math.ceil(side / 2**octave) for side in measurement.operator.shape[1:])
    return filters.upsample(values, factor, values.new_empty(0, height, width))


def compute_mask_maps(measurement: Measurement, t: Tensor, finest: OctaveScale) -> Tensor | None:
    """Return maps of the missing and clipped pixels, (B, MASK_MAP_COUNT, H, W); None if there are neither."""
    operator = measurement.operator
    density, clip_direction = operator.sampling_density, measurement.clip_direction
    if density is None and clip_direction is None:
        return None
    maps = t.new_zeros(len(t), MASK_MAP_COUNT, *operator.shape[1:])
    if density is not None:
        precision = interpolant.compute_precision(t) + DETAIL_PRECISION
        measured_std = expand_for_broadcast(measurement.compute_posterior_variance(precision).sqrt(), maps)
        maps[:, 0:1] = 2 * (density.sqrt().clamp_max(2) - 1)
        maps[:, 1:2] = 2 * (filters.smooth_wide(density) - 1)
        maps[:, 2:3] = (finest.smoothed_std[:, :1] / measured_std).log().clamp_max(5) / 2
    if clip_direction is not None:
        clipping = operator.adjoint(clip_direction).mean(1, keepdim=True)
        maps[:, 3:4] = 2 * clipping / expand_for_broadcast(operator.spectrum.norm.square(), clipping)
    return maps


def compute_features(parts: list[Tensor], scale: OctaveScale, per_channel: bool) -> tuple[Tensor, Tensor]:
    """Return x, its detail, the solve's update and x_t's residual, concatenated; and the correction's unit.

    Arguments:
        parts: This octave of x, of x − z and, unless t = 0, of (x_t − t·x)/(1−t).
        per_channel: Whether to normalise each channel's contrast separately. Coarse chroma is much weaker
            than luminance.
    """
    x, update, *x_t_residuals = parts
    detail, local_energy = _normalise_contrast(x - filters.box_filter(x), scale.smoothed_std, per_channel)
    update, _ = _normalise_contrast(update, scale.smoothed_std, per_channel)
    features = [x, detail, update, *(residual * scale.x_t_weight for residual in x_t_residuals)]
    # Where the detail far exceeds s there is little to gain, and the network's own variance would add error.
    unit = scale.posterior_std * (1 + local_energy / _CONTRAST_THRESHOLD**2).rsqrt()
    return torch.cat(features, 1).clamp(-_MAX_FEATURE, _MAX_FEATURE), unit


def _normalise_contrast(detail: Tensor, std: Tensor, per_channel: bool) -> tuple[Tensor, Tensor]:
    """Return 3·detail/std, limited to a root mean square near 2; and the local mean square of detail/std.

    At low noise an edge is hundreds of times `std`, and without the limit such examples dominate the gradient.
    """
    squares = detail.square()
    local_energy = (
        filters.box_filter(squares if per_channel else squares.mean(1, keepdim=True)) / std.square()
    )
    return detail * (3 / std * (1 + 2 * local_energy).rsqrt()), local_energy
