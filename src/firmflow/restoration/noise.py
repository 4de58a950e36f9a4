"""Each image's noise, specified or estimated, in y's units."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from firmflow.blind.measurement_noise import estimate_measurement_noise
from firmflow.blind.noise import estimate_image_noise
from firmflow.blind.noise_map import estimate_log_noise, has_mistaken_point_sources
from firmflow.blind.patches import InsufficientDataError
from firmflow.measurement import noise_bands
from firmflow.measurement.noise import NoiseModel
from firmflow.measurement.scaling import NoiseLevel, compute_min_scale, get_full_range
from firmflow.models.checkpoint import Model
from firmflow.models.noise_estimator import NoiseConditions
from firmflow.numerics import filters
from firmflow.numerics.statistics import compute_robust_std
from firmflow.restoration.groups import Group
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.intensity_range import IntensitySample

_QUANTISATION_STD = 12**-0.5
# Replaces the logarithm of zero. Its variance is still a normal float64.
_MIN_LOG_NOISE = -300
_CONSTANT_MAP_TOLERANCE = 1e-3
# For white noise of one level, the smoothest patches give 0.8 to 1.1 of the map's σ.
_WHITE_RATIO_RANGE = 0.7, 1.2
_MAX_WHITE_BAND_RATIO = 1.5
# Its log σ has a standard deviation of at most 0.16 over the cells.
_MAX_WHITE_LOG_SPREAD = 0.2


class Noise(NamedTuple):
    """The noise of one image, including the quantisation error of integer data.

    Attributes:
        std: The root mean square σ.
        outlier_std: The σ against which bright outliers are excluded from the range. It is infinite if σ is a
            percentage of the provisional range, which must then stay as it is.
        log_ratio: Each band's and cell's log σ minus log `std`, (8, h, w); None for white noise of one level.
        is_zero: Whether the user specified that there is no noise.
        measured_log_ratio: `log_ratio`, also if the model does not accept a map.
    """

    std: float
    outlier_std: float
    log_ratio: Tensor | None = None
    is_zero: bool = False
    measured_log_ratio: Tensor | None = None


def determine_noise(
    group: Group,
    intensities: list[IntensitySample],
    specified: Sequence[NoiseLevel] | NoiseModel | None,
    model: Model,
) -> list[Noise]:
    """The noise of each of the group's images. `specified` is the whole batch's, or None to estimate it.

    If the noise can have a map, the group must hold one image.
    """
    batch = group.batch
    quantisation_std = 0 if batch.y.is_floating_point() else _QUANTISATION_STD
    if isinstance(specified, Sequence):
        bit_depth = 8 if batch.y.dtype == torch.uint8 else None
        pairs = zip(specified[group.y_index[0]], intensities, strict=True)
        noises = [_resolve_level(level, sample, bit_depth, quantisation_std) for level, sample in pairs]
        if not batch.operator.is_unfiltered or batch.operator.boolean_mask is None:
            return noises
        return list(map(_measure_if_zero, noises, batch.y, batch.get_valid_masks(), strict=True))
    specified = specified and specified.select(group.y_index)
    if not batch.operator.has_pixel_data:
        return [
            Noise(std := max(value, quantisation_std), std) for value in _find_data_noise(batch, specified)
        ]
    (sample,), (valid_mask,) = intensities, batch.get_valid_masks()
    if specified is None:
        variance = (2 * _estimate_log_noise(batch, sample, model)).exp().clamp_min(quantisation_std**2)
    else:
        log_noise = noise_bands.compute_log_noise(specified, batch.y, batch.operator.boolean_mask)
        variance = (2 * log_noise).exp() + quantisation_std**2
    sigma, log_ratio = noise_bands.split_noise((variance.log() / 2).clamp_min(_MIN_LOG_NOISE))
    std, is_white = sigma.item(), bool(log_ratio.abs().max() < _CONSTANT_MAP_TOLERANCE)
    if specified is None and not batch.compressed:
        white_std = (
            _measure_white_noise(batch.y[0], valid_mask) if _is_uniform_and_white(variance, batch) else 0
        )
        if valid_mask is None and has_mistaken_point_sources(variance[0], batch.y[0]):
            std, is_white = max(_measure_white_noise(batch.y[0], None), quantisation_std), True
        elif _WHITE_RATIO_RANGE[0] * std < white_std < _WHITE_RATIO_RANGE[1] * std:
            std, is_white = max(white_std, quantisation_std), True
    accepts_map = model.config.noise_maps or (model.denoiser is not None and batch.operator.is_unfiltered)
    noise_map = None if is_white else log_ratio[0].float()
    return [Noise(std, std, noise_map if accepts_map else None, measured_log_ratio=noise_map)]


def _is_uniform_and_white(variance: Tensor, batch: InputBatch) -> bool:
    """Cells with clipped pixels are ignored, because the estimate is unreliable there."""
    if batch.clip_limits is not None:
        is_clipped = torch.isin(batch.y[..., ::4, ::4].double(), batch.clip_limits).any(1).float()
        if (is_unclipped := filters.downsample(is_clipped, 2)[0] == 0).any():
            variance = variance[..., is_unclipped, None]
    band_variance = variance.mean((0, 2, 3))
    log_std = noise_bands.compute_total_variance(variance.log() / 2).log() / 2
    is_uniform = log_std.std(correction=0) < _MAX_WHITE_LOG_SPREAD
    return bool(is_uniform and band_variance.max() < _MAX_WHITE_BAND_RATIO**2 * band_variance.min())


def _measure_if_zero(noise: Noise, image: Tensor, valid_mask: Tensor | None) -> Noise:
    """Measured values without noise are copied to the output, but inpainting needs their actual noise."""
    if not noise.is_zero:
        return noise
    std = max(noise.std, _measure_white_noise(image, valid_mask))
    return noise._replace(std=std, outlier_std=std)


def _measure_white_noise(image: Tensor, valid_mask: Tensor | None) -> float:
    """σ from the smoothest patches, which for white noise is more precise than the map."""
    try:
        return estimate_image_noise(image, None if valid_mask is None else ~valid_mask.all(0))
    except InsufficientDataError:
        return 0


def _resolve_level(
    level: NoiseLevel, sample: IntensitySample, bit_depth: int | None, quantisation_std: float
) -> Noise:
    if not level.is_relative or level.value == 0:
        std = math.hypot(level.value, quantisation_std)
        return Noise(std, max(level.value, quantisation_std), is_zero=level.value == 0)
    _, scale = sample.find_range()
    return Noise(math.hypot(level.to_sigma(get_full_range(bit_depth, scale)), quantisation_std), math.inf)


def _find_data_noise(batch: InputBatch, specified: NoiseModel | None) -> list[float]:
    """One σ for each y that is not an image. The noise has no position in x, so a map gives its root mean square."""
    if specified is None:
        return estimate_measurement_noise(batch.operator, batch.y.to(batch.like)).tolist()
    variance = specified.compute_variance(batch.y.double())
    if (mask := batch.operator.boolean_mask) is not None:
        variance = variance.where(mask.to(variance.device), torch.nan)
    return variance.flatten(1).nanmean(1).sqrt().tolist()


def _estimate_log_noise(batch: InputBatch, sample: IntensitySample, model: Model) -> Tensor:
    offset, scale = torch.tensor(
        [_find_provisional_range(sample)], dtype=torch.float64, device=batch.y.device
    ).unbind(1)
    conditions = NoiseConditions(
        compressed=batch.like.new_full((len(scale),), batch.compressed),
        quantisation_step=((batch.quantisation_step or 0) / scale).to(batch.like),
        keep_grain=batch.like.new_full(
            (len(scale),), batch.operator.is_unfiltered and batch.y.dtype == torch.uint8
        ),
    )
    log_noise = estimate_log_noise(
        model.get_noise_estimator(), batch.y, batch.operator.boolean_mask, offset, scale, conditions
    )
    return log_noise + scale.log().view(-1, 1, 1, 1)


def _find_provisional_range(sample: IntensitySample) -> tuple[float, float]:
    """The range before the noise is known. The fine detail bounds the noise from above."""
    offset, scale = sample.find_range(compute_robust_std(sample.detail_residual))
    return offset, max(scale, compute_min_scale(sample.detail_residual), 1e-12 * abs(offset)) or 1e-12
