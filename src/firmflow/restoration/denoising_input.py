"""The input that `restore` gives the model when it denoises an image. Training on noisy images uses the same."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from firmflow.measurement import Measurement
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.checkpoint import Model
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.restoration.groups import split_into_groups
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.intensity_range import sample_intensities
from firmflow.restoration.noise import determine_noise
from firmflow.restoration.normalisation import build_measurement, compute_normalisation


class DenoisingInput(NamedTuple):
    """One image in the model's units.

    Attributes:
        noise_std: The root mean square σ, without the lower bounds that `measurement.sigma` has.
        estimated_log_noise: The map of `noise_bands`, if the noise is estimated and is not white of one level.
        offset, scale: The intensity normalisation's b and a.
    """

    measurement: Measurement
    noise_std: float
    estimated_log_noise: Tensor | None
    offset: float
    scale: float


@torch.no_grad()
def iterate_denoising_inputs(
    y: Tensor, noise: NoiseLevel | Photons | None, rgb: bool | None, model: Model
) -> Iterator[DenoisingInput]:
    """Yield each independently restored part of the lossless image y, (1, C, H, W), as one tile."""
    batch = InputBatch(
        y,
        ConvolutionOperator().for_data(y),
        torch.empty(0),
        max_tile_size=2**16,
        network_stride=model.config.stride,
        compressed=False,
        operator_error=0.0,
        is_noise_estimated=noise is None,
        has_photon_noise=isinstance(noise, Photons),
    )
    for group in split_into_groups(batch, rgb, single_images=True):
        intensities = sample_intensities(group.batch)
        noises = determine_noise(
            group, intensities, [noise] if isinstance(noise, NoiseLevel) else noise, model
        )
        normalisation = compute_normalisation(group.batch, intensities, noises, model.config.range)
        measurement = build_measurement(group.batch, group.batch.tiles[0], normalisation)
        scale = normalisation.scale.item()
        std, log_ratio = noises[0].std / scale, noises[0].measured_log_ratio
        log_noise = log_ratio[None] + math.log(std) if noise is None and log_ratio is not None else None
        yield DenoisingInput(measurement, std, log_noise, normalisation.offset.item(), scale)
