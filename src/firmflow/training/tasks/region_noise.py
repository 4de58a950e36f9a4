"""The covariance of a noisy training image's noise, from which SURE's probes are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from firmflow.blind.image_photons import estimate_image_photons
from firmflow.measurement import noise_bands
from firmflow.measurement.correlated_noise import correlate_noise
from firmflow.measurement.noise import GaussianNoise, NoiseModel, Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.colour import from_opponent
from firmflow.numerics import filters
from firmflow.restoration.denoising_input import DenoisingInput

# The relative errors that are assumed for the variance of independent noise, and for an estimated map.
_INDEPENDENT_TOLERANCE = 0.05
_MAP_TOLERANCE = 0.4
# Noise counts as independent if the σ of its bands differ by less than this factor.
_MAX_INDEPENDENT_BAND_RATIO = 1.5


@dataclass(frozen=True)
class IndependentNoise:
    """One model for each channel. The true variance is between the `variance_bounds` times the models'."""

    channel_models: Sequence[NoiseModel]
    variance_bounds: tuple[float, float] = 1 - _INDEPENDENT_TOLERANCE, 1 + _INDEPENDENT_TOLERANCE

    def compute_variance(self, y: Tensor) -> Tensor:
        """With y in place of x, SURE is first-order unbiased for photon noise."""
        pairs = zip(self.channel_models, y.split(1, 1), strict=True)
        return torch.cat([model.compute_variance(channel).to(y) for model, channel in pairs], 1)

    def make_probe(self, signs: Tensor, y: Tensor, origin: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return the probe and each value's σ for the crop y at `origin`. `signs` is random ±1, with y's shape."""
        std = self.compute_variance(y).sqrt()
        return signs * std, std


@dataclass(frozen=True)
class CorrelatedNoise:
    """A map of `noise_bands`, with the interface of `IndependentNoise`."""

    log_noise: Tensor
    variance_bounds: tuple[float, float] = 1 - _MAP_TOLERANCE, 1 + _MAP_TOLERANCE

    def make_probe(self, signs: Tensor, y: Tensor, origin: Sequence[int]) -> tuple[Tensor, Tensor]:
        log_noise = noise_bands.resample_to_grid(self.log_noise, origin, y.shape[2:], 1)
        log_noise = filters.upsample(log_noise, noise_bands.CELL_SIZE, y)
        octave_std = log_noise[0].exp().unflatten(0, (-1, 2))[:, None, [0, 1, 1][: y.shape[1]]]
        std = noise_bands.compute_total_variance(log_noise).sqrt().expand_as(y)
        return from_opponent(correlate_noise(signs, octave_std)), std


def determine_region_noise(
    image: DenoisingInput, specified: NoiseLevel | Photons | None
) -> IndependentNoise | CorrelatedNoise:
    """Return the noise in the model's units.

    SURE needs a more accurate variance than the restorer does, so independent noise is estimated again, by a
    regression on the intensity. The bounds include both estimates.
    """
    y, log_noise = image.measurement.y, image.estimated_log_noise
    if isinstance(specified, Photons):
        return IndependentNoise([specified.normalise(image.offset, image.scale)] * y.shape[1])
    should_fit = specified is None and (log_noise is None or _has_flat_spectrum(log_noise))
    if should_fit and (noise := _fit_independent_noise(image)) is not None:
        ratio = image.noise_std**2 / noise.compute_variance(y).mean().item()
        low, high = noise.variance_bounds
        return IndependentNoise(noise.channel_models, (min(low, ratio), max(high, ratio)))
    if log_noise is None:
        return IndependentNoise([GaussianNoise(image.noise_std)] * y.shape[1])
    return CorrelatedNoise(log_noise)


def _has_flat_spectrum(log_noise: Tensor) -> bool:
    band_variance = (2 * log_noise).exp().mean((0, 2, 3))
    return bool(band_variance.max() < _MAX_INDEPENDENT_BAND_RATIO**2 * band_variance.min())


def _fit_independent_noise(image: DenoisingInput) -> IndependentNoise | None:
    y, direction = image.measurement.y[0], image.measurement.clip_direction
    is_unclipped = np.ones(y.shape, bool) if direction is None else direction[0].numpy() == 0
    planes = y.double().numpy() * image.scale + image.offset
    fits = list(map(estimate_image_photons, planes, is_unclipped, strict=True))
    models = [fit.normalise(image.offset, image.scale) for fit in fits if fit is not None]
    return IndependentNoise(models) if len(models) == len(fits) else None
