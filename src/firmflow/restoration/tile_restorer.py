"""The mean, standard deviation and samples of one tile, in the model's units."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from firmflow import samplers
from firmflow.flow.posterior import Estimate
from firmflow.measurement import Measurement, tiling
from firmflow.models.checkpoint import Model
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.restoration import bright_outliers, fitting
from firmflow.restoration.background import constrain_to_background
from firmflow.restoration.capabilities import get_capabilities
from firmflow.restoration.kernel_uncertainty import add_kernel_uncertainty

_MIN_DENOISING_MISFIT = 0.02
# Understating the noise raises the misfit to about this value.
_MAX_DENOISING_MISFIT = 1.3


class TileResult(NamedTuple):
    """The restoration of one tile.

    Attributes:
        images: The mean and then the samples, each (B, C, H, W) on the operator's full grid.
        residuals: (y − Ax)/σ for each of `images`.
        residual_mask: 1 where `residuals` are defined, and 0 at missing values and outliers.
        noise_factor: The σ that explains the data over the given σ, (B,).
        has_outliers: Whether the operator could not explain some pixels.
    """

    images: list[Tensor]
    std: Tensor | None
    residuals: list[Tensor]
    residual_mask: Tensor
    noise_factor: Tensor
    has_outliers: bool


@dataclass(frozen=True)
class TileRestorer:
    """Runs the model and the sampler. `on_image_done` is called after the mean and after each sample."""

    model: Model
    sample_count: int
    seed: int
    on_image_done: Callable[[], None]
    noise_period: tuple[int, int] | None = None

    def restore_tile(
        self,
        full_measurement: Measurement,
        schedule: samplers.Schedule,
        origin: tuple[int, int],
        part_index: int,
        can_raise_noise: bool,
    ) -> TileResult:
        """Restore a tile whose grid starts at `origin`, a (row, column) of the full image.

        Parts of an image with different `part_index` get independent source noise.
        """
        inliers, restore_outliers = bright_outliers.separate_outliers(full_measurement)
        measurement, (mean, std), outlier_mask = fitting.fit_measurement(
            inliers, lambda revised: self.estimate_mean(revised, origin, part_index), can_raise_noise
        )
        mean, std = _blend_with_input(mean, std, measurement)
        operator, model = measurement.operator, self._select_model(measurement)
        is_deterministic = get_capabilities(model.config).has_deterministic_mean
        images, first_step = [mean], mean if is_deterministic else None
        self.on_image_done()
        if self.sample_count:
            posterior = model.estimator.given(measurement)
            if schedule.multistep and model.inflation and std is not None:
                posterior = model.inflation.wrap_posterior(posterior, mean, std, operator.sampling_density)
            for sample_index in range(self.sample_count):
                x_0 = self._sample_source_noise(measurement, sample_index, origin, part_index)
                images.append(samplers.integrate(posterior, x_0, schedule, first_step))
                self.on_image_done()
        if std is None and self.sample_count > 1:
            std = torch.stack(images[1:]).std(0)
        if std is not None:
            std = add_kernel_uncertainty(std, mean, inliers)
        residuals = [measurement.compute_residual(image) for image in images]
        if restore_outliers is not None:
            outliers, inferred_outliers = restore_outliers(mean)
            images = [image + outliers for image in images]
            # The inferred part has no statistical model, so half its value serves as its standard deviation.
            std = None if std is None else std.hypot(inferred_outliers / 2)
        unmasked = replace(full_measurement, sigma=measurement.sigma)
        if outlier_mask is not None:
            images = fitting.paste_overlays(images, unmasked)
        images = constrain_to_background(images, unmasked)
        return TileResult(
            images,
            std,
            residuals,
            operator.apply_mask(torch.ones_like(measurement.y)),
            measurement.sigma / full_measurement.sigma,
            outlier_mask is not None,
        )

    def estimate_mean(
        self, measurement: Measurement, origin: tuple[int, int] = (0, 0), part_index: int = 0
    ) -> Estimate:
        model, t = self._select_model(measurement), torch.zeros_like(measurement.sigma)
        if get_capabilities(model.config).has_deterministic_mean:
            x_0 = t.new_zeros(len(t), *measurement.operator.shape)
        else:
            x_0 = self._sample_source_noise(measurement, 0, origin, part_index)
        return model.estimator.given(measurement)(x_0, t)

    def _select_model(self, measurement: Measurement) -> Model:
        has_map = measurement.operator.is_unfiltered and measurement.log_noise_ratio is not None
        return self.model.denoiser if has_map and self.model.denoiser is not None else self.model

    def _sample_source_noise(
        self, measurement: Measurement, sample_index: int, origin: tuple[int, int], part_index: int
    ) -> Tensor:
        x_0 = tiling.sample_source_noise(
            self.seed, sample_index, origin, measurement.operator.shape, part_index, self.noise_period
        )
        return x_0.to(measurement.sigma).expand(len(measurement.sigma), -1, -1, -1)


def _blend_with_input(
    mean: Tensor, std: Tensor | None, measurement: Measurement
) -> tuple[Tensor, Tensor | None]:
    """When denoising, move the mean towards y if the misfit shows that the mean cannot be much better.

    The misfit is then the fraction of the noise variance that the mean removes. In a nearly clean image it
    is about 0.01, and the change is as likely to add error as to remove it. Well above 1, signal was removed
    with the noise, and the fraction of it that a Wiener filter would retain is added back.
    """
    operator = measurement.operator
    if (
        not operator.is_unfiltered
        or operator.valid_mask is not None
        or measurement.log_noise_ratio is not None
    ):
        return mean, std
    misfit = expand_for_broadcast(measurement.compute_residual(mean).square().flatten(1).mean(1), mean)
    # Compression errors exceed σ, and must stay removed.
    input_weight = (
        torch.zeros_like(misfit)
        if measurement.compressed
        else (1 - _MAX_DENOISING_MISFIT / misfit).clamp_min(0)
    )
    if std is not None and input_weight.any():
        std = std.hypot(input_weight.sqrt() * expand_for_broadcast(measurement.sigma, std))
    input_weight = (_MIN_DENOISING_MISFIT / misfit).square().clamp_max(1).maximum(input_weight)
    return mean.lerp(measurement.y, input_weight), std
