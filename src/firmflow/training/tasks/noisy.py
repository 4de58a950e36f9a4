"""Batches of noisy images without clean ones, each with a probe that has the covariance of its noise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, cast

import torch
from numpy.random import Generator
from torch import Tensor

from firmflow.errors import InputError
from firmflow.files import images
from firmflow.flow.posterior import Estimator
from firmflow.measurement import OUTLIER_THRESHOLD, Measurement, noise_bands
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.checkpoint import Model
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.restoration.denoising_input import iterate_denoising_inputs
from firmflow.training.tasks.batch import BatchContext, TrainingBatch, sample_normal
from firmflow.training.tasks.dataset import (
    RegionPool,
    crop_to_region_size,
    sample_window_origin,
    validate_pixels,
)
from firmflow.training.tasks.region_noise import CorrelatedNoise, IndependentNoise, determine_region_noise

_MAX_SAMPLING_ATTEMPTS = 8
# One example in this many also passes through the initial weights.
_EXAMPLES_PER_INITIAL_STD = 4


@dataclass(frozen=True, kw_only=True)
class NoisyBatch(TrainingBatch):
    """A batch whose `x_1` is the noisy image.

    Attributes:
        probe: A random vector with the noise's covariance, (B, C, H, W).
        noise_std: σ for each value, (B, C, H, W).
        variance_bounds: The least and greatest plausible ratio of the true covariance to the probe's, (B, 2).
        initial_std: The std that the initial weights predict for the first few examples.
    """

    probe: Tensor
    noise_std: Tensor
    variance_bounds: Tensor
    initial_std: Tensor


class NoisyRegion(NamedTuple):
    """A region of an image file, in the model's units."""

    measurement: Measurement
    noise: IndependentNoise | CorrelatedNoise


class NoisyDataset(RegionPool[NoisyRegion]):
    """A set of noisy images, as `restore` presents them to `model`. `noise` is None to estimate it."""

    def __init__(
        self,
        paths: Sequence[Path],
        seed: int,
        model: Model,
        noise: NoiseLevel | Photons | None,
        batch_pixels: int = 0,
    ) -> None:
        super().__init__(paths, seed, batch_pixels)
        self.model, self.noise = model, noise

    def get_area(self, region: NoisyRegion) -> int:
        return region.measurement.y[0, 0].numel()

    def _read_region(self, path: Path, rng: Generator) -> NoisyRegion:
        image_file = images.read_image(path)
        if image_file.compressed:
            raise InputError(
                f"{path} has lossy compression, whose error depends on the image. Training on noisy images needs "
                "lossless files."
            )
        plane = image_file.planes[rng.integers(len(image_file.planes))]
        pixels = crop_to_region_size(plane, torch.float32.itemsize, rng)
        validate_pixels(pixels, path)
        y = torch.from_numpy(pixels).movedim(-1, 0)[None]
        parts = list(iterate_denoising_inputs(y, self.noise, image_file.is_rgb, self.model))
        part = parts[rng.integers(len(parts))]
        # A crop computes its own initial estimate, so the pool need not hold the region's.
        measurement = replace(part.measurement, known_initial_estimate=None)
        return NoisyRegion(measurement, determine_region_noise(part, self.noise))


class _Example(NamedTuple):
    """One crop, as batches of one."""

    y: Tensor
    sigma: Tensor
    clip_limits: Tensor
    log_noise_ratio: Tensor
    probe: Tensor
    noise_std: Tensor
    variance_bounds: Tensor


@dataclass(frozen=True)
class NoisyTask:
    """Crops of at most `crop` pixels per side. Padding would repeat noise, so a smaller image gives a smaller crop."""

    initial_estimator: Estimator
    crop: int

    def __call__(self, context: BatchContext) -> NoisyBatch:
        dataset = cast(NoisyDataset, context.dataset)
        reference = dataset.sample_region(context.step, context.shared_rng)
        _, height, width = self._get_crop_shape(reference)
        rngs = context.make_example_rngs(height * width)
        examples = [
            self._sample_example(self._sample_compatible_region(dataset, context.step, reference, rng), rng)
            for rng in rngs
        ]
        batch, first_examples = (
            _Example(*(torch.cat(column).to(context.device) for column in zip(*part, strict=True)))
            for part in (examples, examples[: max(1, len(examples) // _EXAMPLES_PER_INITIAL_STD)])
        )
        with torch.no_grad():
            _, initial_std = denoise_measurement(
                self.initial_estimator, _build_measurement(first_examples, reference)
            )
        return NoisyBatch(
            _build_measurement(batch, reference),
            batch.y,
            rngs,
            torch.zeros_like(batch.sigma),
            probe=batch.probe,
            noise_std=batch.noise_std,
            variance_bounds=batch.variance_bounds,
            initial_std=initial_std,
        )

    def _get_crop_shape(self, region: NoisyRegion) -> tuple[int, int, int]:
        _, channel_count, height, width = region.measurement.y.shape
        return channel_count, min(self.crop, height), min(self.crop, width)

    def _sample_compatible_region(
        self, dataset: NoisyDataset, step: int, reference: NoisyRegion, rng: Generator
    ) -> NoisyRegion:
        """Sample a region whose crops can share a batch with those of `reference`, or else return `reference`."""
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            region = dataset.sample_region(step, rng)
            has_same_shape = self._get_crop_shape(region) == self._get_crop_shape(reference)
            if has_same_shape and has_noise_map(region) == has_noise_map(reference):
                return region
        return reference

    def _sample_example(self, region: NoisyRegion, rng: Generator) -> _Example:
        measurement, (_, *size) = region.measurement, self._get_crop_shape(region)
        top, left = origin = sample_window_origin(measurement.y.shape[2:], size, rng)
        # Bright outliers bypass the network in `restore`, so here they count as clipped.
        clip_limits = torch.tensor([[-OUTLIER_THRESHOLD, OUTLIER_THRESHOLD]])
        if measurement.clip_limits is not None:
            clip_limits = measurement.clip_limits.clamp(*clip_limits[0])
        y = measurement.y[..., top : top + size[0], left : left + size[1]].clamp(*clip_limits[0])
        log_ratio = measurement.log_noise_ratio
        if log_ratio is None:
            log_ratio = torch.zeros(1, noise_bands.BAND_COUNT, 1, 1)
        # Random signs estimate a trace with less variance than Gaussian values.
        signs = sample_normal([rng], y).sign()
        probe, noise_std = region.noise.make_probe(signs, y, origin)
        log_ratio = noise_bands.resample_to_grid(log_ratio, origin, size, 1)
        return _Example(
            y,
            measurement.sigma,
            clip_limits,
            log_ratio,
            probe,
            noise_std,
            torch.tensor([region.noise.variance_bounds]),
        )


def has_noise_map(region: NoisyRegion) -> bool:
    return region.measurement.log_noise_ratio is not None


def denoise_measurement(estimator: Estimator, measurement: Measurement) -> tuple[Tensor, Tensor]:
    """Return the posterior's mean and std at t = 0."""
    mean, std = estimator.given(measurement)(
        torch.zeros_like(measurement.y), torch.zeros_like(measurement.sigma)
    )
    assert std is not None
    return mean, std


def _build_measurement(batch: _Example, reference: NoisyRegion) -> Measurement:
    return replace(
        reference.measurement,
        y=batch.y,
        operator=ConvolutionOperator().for_data(batch.y),
        sigma=batch.sigma,
        clip_limits=batch.clip_limits,
        known_initial_estimate=None,
        log_noise_ratio=batch.log_noise_ratio if has_noise_map(reference) else None,
    )
