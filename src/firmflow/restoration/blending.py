"""Restore a batch tile by tile, and blend the tiles into the output arrays."""

from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.numerics.wrapping import add_to_wrapped_region
from firmflow.restoration.groups import Group, Index
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.layout import ArrayLayout
from firmflow.restoration.noise import Noise
from firmflow.restoration.normalisation import Normalisation, build_measurement
from firmflow.restoration.tile_restorer import TileRestorer
from firmflow.samplers import Schedule


@dataclass(frozen=True)
class OutputBuffers:
    """Accumulators for the results, in the user's units.

    Attributes:
        mean, std: (B, C, H, W).
        samples: (M, B, C, H, W).
        noise_variance: The variance of the noise that was used, (B, C).
        misfits: Of the mean and then of each sample, (1 + M, B, C).
    """

    mean: Tensor
    std: Tensor
    samples: Tensor
    noise_variance: Tensor
    misfits: Tensor

    @classmethod
    def allocate(cls, layout: ArrayLayout, batch: InputBatch, sample_count: int) -> OutputBuffers:
        image_count = len(batch.y)
        shape = image_count, batch.operator.shape[0], *batch.operator.output_size
        try:
            return cls(
                layout.allocate_zeros(*shape),
                layout.allocate_zeros(*shape),
                layout.allocate_zeros(sample_count, *shape),
                torch.zeros(shape[:2], dtype=torch.float64),
                torch.zeros(1 + sample_count, *shape[:2], dtype=torch.float64),
            )
        except RuntimeError as error:
            raise InputError(
                f"There is not enough memory for {2 + sample_count} output arrays of shape {shape}. "
                "Restore fewer images or samples at a time."
            ) from error

    def select(self, index: Index) -> OutputBuffers:
        """Views of the buffers for these images, channels, rows and columns."""
        return OutputBuffers(
            self.mean[index],
            self.std[index],
            self.samples[:, *index],
            self.noise_variance[index[:2]],
            self.misfits[:, *index[:2]],
        )

    def merge_complex_channels(self) -> OutputBuffers:
        """Convert real and imaginary channels to complex values, with the root mean square of their `std`."""
        mean, samples = (torch.complex(*x.split(1, -3)) for x in (self.mean, self.samples))
        std = self.std.hypot(self.std.flip(1))[:, :1] / 2**0.5
        return replace(self, mean=mean, std=std, samples=samples, noise_variance=self.noise_variance[:, :1])

    @property
    def noise_std(self) -> Tensor:
        """Each image's root mean square σ, (B,)."""
        return self.noise_variance.mean(1).sqrt()

    @property
    def image_misfits(self) -> Tensor:
        """`misfits` averaged over the channels, (1 + M, B)."""
        return self.misfits.mean(2)


def restore_and_blend_tiles(
    group: Group,
    normalisation: Normalisation,
    restorer: TileRestorer,
    schedule: Schedule,
    output: OutputBuffers,
) -> list[str]:
    """Add the group's results to its part of `output`, which must hold zeros. Return any notices."""
    batch, output = group.batch, output.select(group.output_index)
    offset, scale = (
        expand_for_broadcast(values, output.mean).to(output.mean)
        for values in (normalisation.offset, normalisation.scale)
    )
    residual_count = torch.zeros(len(batch.y), dtype=torch.float64)
    squared_residuals = torch.zeros(output.misfits.shape[:2], dtype=torch.float64)
    variance_factors, has_outliers = [], False
    restorer = replace(restorer, noise_period=batch.period)
    for tile in batch.tiles:
        measurement = build_measurement(batch, tile, normalisation)
        source, target = measurement.operator.output_region, tile.upscale_region(batch.scale_factor)
        origin = batch.get_grid_origin(tile, measurement.operator)
        result = restorer.restore_tile(measurement, schedule, origin, group.part_index, batch.can_raise_noise)
        variance_factors.append(result.noise_factor.square().cpu())
        has_outliers |= result.has_outliers
        weight = tile.compute_weights(batch.scale_factor).to(scale)
        for buffer, image in zip([output.mean, *output.samples], result.images, strict=True):
            x = torch.addcmul(offset, image[(..., *source)].to(scale), scale)
            add_to_wrapped_region(buffer, target, _validate_and_clip(x, batch.clip_limits).mul_(weight))
        if result.std is not None:
            add_to_wrapped_region(output.std, target, result.std[(..., *source)].to(scale) * scale * weight)

        residual_weight = result.residual_mask
        if len(batch.tiles) > 1:
            residual_weight = residual_weight * tile.compute_weights().to(residual_weight)
        residual_count += residual_weight.flatten(1).sum(1).cpu()
        for total, residual in zip(squared_residuals, result.residuals, strict=True):
            total += (residual.square() * residual_weight).flatten(1).sum(1).cpu()
    output.misfits.add_((squared_residuals / residual_count.clamp_min(1))[..., None], alpha=group.weight)
    variance_factor = torch.stack(variance_factors).mean(0)
    noise_variance = normalisation.noise_std.square().cpu() * variance_factor
    output.noise_variance.add_(noise_variance[:, None], alpha=group.weight)
    notices = []
    if has_outliers:
        notices.append("Pixels that the operator cannot explain were treated as missing.")
    if (variance_factor > 1).any():
        notices.append("The operator explains the data only roughly, so the noise level was raised.")
    return notices


def copy_exact_values(group: Group, noise: list[Noise], output: OutputBuffers) -> None:
    """Where the data are the image itself and are specified to have no noise, copy them to the output."""
    batch, output = group.batch, output.select(group.output_index)
    if not batch.operator.is_unfiltered:
        return
    for index, (image_noise, valid_mask) in enumerate(zip(noise, batch.get_valid_masks(), strict=True)):
        if not image_noise.is_zero:
            continue
        output.misfits[:, index] = 0
        for image in output.mean[index], *output.samples[:, index]:
            y = batch.y[index].to(image)
            image.copy_(y if valid_mask is None else y.where(valid_mask.to(y.device), image))


def copy_preserved_pixels(batch: InputBatch, mask: Tensor, output: OutputBuffers) -> None:
    """Copy y to the output where `mask`, (B, 1, h, w), is true. Each pixel covers a block of the output."""
    images, rows, columns = mask[:, 0].to(batch.y.device).nonzero(as_tuple=True)
    values, factor = batch.y.to(output.mean)[images, :, rows, columns], batch.scale_factor
    for row_offset, column_offset in product(range(factor), repeat=2):
        index = images, slice(None), factor * rows + row_offset, factor * columns + column_offset
        for image in output.mean, *output.samples:
            image[index] = values
        output.std[index] = output.noise_std.to(values)[images, None]


def _validate_and_clip(x: Tensor, clip_limits: Tensor | None) -> Tensor:
    """Reject non-finite values, and clamp x in place to `clip_limits`, (B, 2)."""
    if not x.isfinite().all():
        raise InputError(
            "The result is not finite, because the values or the noise are too large. "
            "If some pixels hold a fill value such as −3.4e38, set them to NaN."
        )
    if clip_limits is None:
        return x
    return x.clamp_(*(expand_for_broadcast(limit, x).to(x) for limit in clip_limits.unbind(1)))
