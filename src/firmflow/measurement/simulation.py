"""Simulate the measurement of a clean image, to obtain a problem with a known ground truth."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.measurement import scaling
from firmflow.measurement.noise import GaussianNoise, NoiseModel
from firmflow.measurement.scaling import NoiseLevel
from firmflow.operators.base import LinearMap, Operator, crop_or_pad


class Simulation(NamedTuple):
    """A measurement of a known image.

    Attributes:
        y: (B, *operator.data_shape), neither rounded nor clipped, and zero where it is missing.
        truth: The part of the clean image that a restoration of y shows.
        sigma: The root mean square σ, in y's units.
    """

    y: Tensor
    truth: Tensor
    sigma: float
    operator: LinearMap


@torch.no_grad()
def simulate_measurement(
    image: Tensor, operator: Operator, noise: NoiseLevel | NoiseModel, generator: torch.Generator
) -> Simulation:
    """y = Ax + η for a batch (B, C, H, W) of any real type. With unknown borders y is only the valid part."""
    x = image.to(torch.float64 if image.dtype == torch.float64 else torch.float32)
    if not x.isfinite().all():
        raise InputError("The image holds NaN or infinity, so it cannot be a ground truth.")
    linear_map = operator.for_image(x)
    x = crop_or_pad(x, linear_map.shape)
    signal = linear_map.forward(x)
    if isinstance(noise, NoiseLevel):
        noise = GaussianNoise(_resolve_level(noise, signal, linear_map, image.dtype))
    noise.validate(signal.shape)
    y = linear_map.apply_mask(noise.sample(signal, generator))
    sigma = noise.compute_variance(signal, torch.mean).sqrt().item()
    return Simulation(y, x[(..., *linear_map.output_region)], sigma, linear_map)


def _resolve_level(noise: NoiseLevel, signal: Tensor, linear_map: LinearMap, dtype: torch.dtype) -> float:
    """σ in y's units. A percentage refers to the range that `restore` will find."""
    if not noise.is_relative:
        return noise.value
    estimates = linear_map.compute_initial_estimate(signal)
    values = np.concatenate([scaling.subsample_values(estimate) for estimate in estimates], 1)
    _, scale = scaling.compute_offset_and_scale(values, linear_map.is_complex)
    # A scan's data are floats, whatever the image's dtype.
    is_8_bit = dtype == torch.uint8 and linear_map.has_pixel_data
    return noise.to_sigma(scaling.get_full_range(8 if is_8_bit else None, scale))
