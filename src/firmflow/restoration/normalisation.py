"""Conversion from the user's units to the model's: the final range and σ, and each tile's `Measurement`."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.measurement import (
    KERNEL_ERROR_STD,
    MIN_COMPRESSED_NOISE,
    Measurement,
    noise_bands,
    scaling,
    tiling,
)
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.intensity_range import IntensitySample
from firmflow.restoration.noise import Noise

# As a fraction of the scale a, which is half the range.
_MAX_NOISE_STD = 0.7


class Normalisation(NamedTuple):
    """The offset b and scale a of x = a·x′ + b, and σ in y's units. Each is (B,), in float64.

    `log_noise_ratio` is the images' `Noise.log_ratio`, (B, 8, h, w), or None.
    """

    offset: Tensor
    scale: Tensor
    noise_std: Tensor
    log_noise_ratio: Tensor | None

    def normalise_values(self, values: Tensor) -> Tensor:
        """(`values` − b)/a, for (B, …)."""
        return (values - expand_for_broadcast(self.offset, values)) / expand_for_broadcast(self.scale, values)


def compute_normalisation(
    batch: InputBatch,
    intensities: list[IntensitySample],
    noise: list[Noise],
    fixed_range: tuple[float, float] | None,
) -> Normalisation:
    """Each image's final range, and its σ after the lower bounds that depend on the range."""
    _validate_noise(batch, noise)
    spectrum = batch.operator.spectrum
    gains, min_stds = (
        values.expand(len(batch.y)).tolist() for values in (spectrum.gain, spectrum.min_noise_std)
    )
    rows, log_ratios = [], []
    for sample, image_noise, gain, min_std in zip(intensities, noise, gains, min_stds, strict=True):
        offset, scale = sample.find_range(image_noise.outlier_std / gain)
        if fixed_range is not None:
            is_integer = not batch.y.is_floating_point()
            offset, scale = scaling.convert_fixed_range(fixed_range, offset, scale, is_integer)
        else:
            scale = max(scale, scaling.compute_min_scale(sample.detail_residual))
            # A constant image has no range, so its noise sets the scale or, without noise, its offset does.
            scale = max(scale, image_noise.std / gain / _MAX_NOISE_STD, 1e-12 * abs(offset)) or 1e-12
        # An estimated map includes the compression error.
        needs_compression_floor = batch.compressed and not (
            batch.is_noise_estimated and image_noise.log_ratio is not None
        )
        floor = scale * max(min_std, needs_compression_floor * MIN_COMPRESSED_NOISE)
        kernel_error = scale * batch.operator_error * KERNEL_ERROR_STD
        noise_std = math.hypot(max(image_noise.std, floor), kernel_error)
        rows.append((offset, scale, noise_std))
        if image_noise.log_ratio is not None:
            variance = (
                ((image_noise.std / noise_std) * image_noise.log_ratio.exp())
                .clamp_min(floor / noise_std)
                .square()
            )
            log_ratios.append((variance + (kernel_error / noise_std) ** 2).log() / 2)
    offsets, scales, noise_stds = torch.tensor(rows, dtype=torch.float64, device=batch.y.device).unbind(1)
    return Normalisation(offsets, scales, noise_stds, torch.stack(log_ratios) if log_ratios else None)


def _validate_noise(batch: InputBatch, noise: list[Noise]) -> None:
    if batch.clip_limits is None or batch.is_noise_estimated:
        return
    for image_noise, (low, high) in zip(noise, batch.clip_limits.tolist(), strict=True):
        if image_noise.std > high - low:
            raise InputError(
                f"The noise is {image_noise.std:.4g}, but the image's values can only range from {low:.0f} to "
                f"{high:.0f}. Specify it in the image's own units, or as a percentage."
            )


def build_measurement(batch: InputBatch, tile: tiling.Tile, normalisation: Normalisation) -> Measurement:
    """((y − b·A1)/a, A, σ/a) on one tile."""
    like = batch.like
    operator, y = batch.crop_to_tile(tile, like)
    offset, scale = (
        expand_for_broadcast(values, y) for values in (normalisation.offset, normalisation.scale)
    )
    if not operator.preserves_constants:
        offset = offset * operator.forward(like.new_ones(len(y), *operator.shape)).to(y)

    def normalise_optional(values: Tensor | None) -> Tensor | None:
        return None if values is None else normalisation.normalise_values(values.to(y.device)).to(like)

    clip_limits = normalise_optional(batch.clip_limits)
    if clip_limits is not None and batch.holds_counts:
        clip_limits[:, 0] = -math.inf
    log_noise_ratio = normalisation.log_noise_ratio
    if log_noise_ratio is not None:
        origin = batch.get_grid_origin(tile, operator)
        log_noise_ratio = noise_bands.resample_to_grid(
            log_noise_ratio, origin, operator.shape[1:], batch.scale_factor
        )
    return Measurement(
        operator.zero_missing_values(((y - offset) / scale).to(like)),
        operator,
        (normalisation.noise_std / normalisation.scale).to(like),
        clip_limits,
        batch.compressed,
        batch.operator_error,
        # The initial estimate scales with the data, so the one that gave the range is reused.
        normalise_optional(None if batch.single_tile is None else batch.single_tile.initial_estimate),
        None if log_noise_ratio is None else log_noise_ratio.to(like),
        batch.is_noise_estimated and log_noise_ratio is not None,
        batch.has_srgb_curve,
    )
