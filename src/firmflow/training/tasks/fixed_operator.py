"""Batches for a user-specified operator. The images are not augmented: no flips, mixing or contrast changes."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from firmflow.errors import InputError
from firmflow.measurement import Measurement
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.base import LinearMap, crop_or_pad
from firmflow.operators.chain import Operators, combine_operators
from firmflow.training.tasks.batch import (
    BatchContext,
    TrainingBatch,
    add_noise,
    compute_loss_weight,
    compute_noise_maps,
    simulate_data,
)
from firmflow.training.tasks.dataset import ImageRegion
from firmflow.training.tasks.photographic import sample_noise_std

_R_MAX = 60.0


@dataclass(frozen=True)
class Case:
    """One step's operator, with its own noise and crop size.

    Attributes:
        noise: σ in y's units, or a percentage of the range such as "1%". None selects the run's `noise`.
        crop: The side length of the crops. None selects the recipe's `crop`.
    """

    operator: Operators
    noise: float | str | Photons | None = None
    crop: int | None = None


type OperatorFactory = Callable[[Generator], Operators | Case]


@dataclass(frozen=True)
class FixedOperatorTask:
    """A task with one operator, or with a factory that samples an operator at each step.

    Attributes:
        noise: σ, absolute or relative to the range. None samples it as the general family does.
        crop: The side length of the crops. None selects full images, which a fixed-size operator requires.
    """

    operator: Operators | OperatorFactory
    noise: NoiseLevel | Photons | None
    crop: int | None
    _reported_sizes: set[tuple[int, int]] = field(default_factory=set, init=False, repr=False, compare=False)

    def _warn_if_resized(self, region: ImageRegion, size: tuple[int, int], is_crop: bool) -> None:
        """Warn, once per image size, if `region` is padded to `size`, or is cropped although it must be complete."""
        height, width, _ = region.pixels.shape
        is_resized = min(height, width) < size[0] if is_crop else (height, width) != size
        if is_resized and (height, width) not in self._reported_sizes:
            self._reported_sizes.add((height, width))
            warnings.warn(
                f"{region.path} provides {height}×{width} pixels, but training examples are {size[0]}×{size[1]}. "
                f"Images of that size are {'' if is_crop else 'cropped, or '}padded by reflection.",
                stacklevel=1,
            )

    def __call__(self, context: BatchContext) -> TrainingBatch:
        specification = self.operator(context.shared_rng) if callable(self.operator) else self.operator
        case = specification if isinstance(specification, Case) else Case(specification)
        noise, crop = (
            self.noise if case.noise is None else parse_training_noise(case.noise),
            case.crop or self.crop,
        )
        height, width, _ = context.dataset.first_region.pixels.shape
        size = (crop, crop) if crop else (height, width)
        rngs = context.make_example_rngs(size[0] * size[1])
        regions = [context.dataset.sample_region(context.step, rng) for rng in rngs]
        x = torch.stack(
            [
                region.sample_crop(size, context.sample_channel_count(0), rng)
                for region, rng in zip(regions, rngs, strict=True)
            ]
        )
        try:
            operator = combine_operators(case.operator).for_image(x.to(context.device))
        except InputError as error:
            if crop:
                raise
            raise InputError(f"Cannot train on {context.dataset.first_region.path}. {error}") from error
        for region in regions:
            self._warn_if_resized(region, size, is_crop=bool(crop))
        if operator.is_complex:
            # A complex image has no offset, and its scale is its largest magnitude.
            scales = [abs(region.offset) + region.scale for region in regions]
            x = torch.stack(
                [
                    (image * region.scale + region.offset) / scale
                    for image, region, scale in zip(x, regions, scales, strict=True)
                ]
            )
        else:
            scales = [region.scale for region in regions]
        x = crop_or_pad(x.to(context.device), operator.shape)
        if isinstance(noise, Photons):
            return _simulate_photons(noise, operator, x, regions, rngs)
        if noise is None:
            sigma = context.stack_examples(rngs, sample_noise_std) * operator.spectrum.gain
        else:
            sigma = x.new_tensor(
                [
                    noise.to_sigma(region.full_range) / scale
                    for region, scale in zip(regions, scales, strict=True)
                ]
            )
        if operator.has_pixel_data:
            noisy_ranges = [
                region.estimate_noisy_range(noise_std, rng)
                for region, noise_std, rng in zip(regions, sigma.tolist(), rngs, strict=True)
            ]
            offset, scale = x.new_tensor(np.stack(noisy_ranges)).unbind(1)
            x, sigma = (x - expand_for_broadcast(offset, x)) / expand_for_broadcast(scale, x), sigma / scale
        sigma = sigma.maximum(operator.spectrum.min_noise_std)
        return _make_batch(Measurement(simulate_data(operator, x, sigma, rngs), operator, sigma), x, rngs)


def parse_training_noise(noise: float | str | NoiseLevel | Photons | None) -> NoiseLevel | Photons | None:
    return noise if noise is None or isinstance(noise, Photons) else NoiseLevel.parse(noise)


def _simulate_photons(
    noise: Photons, operator: LinearMap, x: Tensor, regions: list[ImageRegion], rngs: list[Generator]
) -> TrainingBatch:
    if not operator.has_pixel_data:
        raise InputError(
            "Training with `Photons` needs an operator whose data are an image. Pass σ as `noise`."
        )
    noises = [noise.normalise(region.offset, region.scale) for region in regions]
    y = operator.apply_mask(add_noise(operator.forward(x), noises, rngs))
    sigma, log_noise_ratio = compute_noise_maps(y, noises, operator)
    return _make_batch(Measurement(y, operator, sigma, log_noise_ratio=log_noise_ratio), x, rngs)


def _make_batch(measurement: Measurement, x: Tensor, rngs: list[Generator]) -> TrainingBatch:
    r_max = torch.full_like(measurement.sigma, _R_MAX)
    return TrainingBatch(measurement, x, rngs, r_max, compute_loss_weight(measurement.operator, x))
