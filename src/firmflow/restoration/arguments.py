"""Validation and conversion of the arguments of `restore`."""

import math
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.measurement.noise import GaussianNoise, NoiseModel
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.checkpoint import Model, load
from firmflow.numerics.devices import resolve_default_device, resolve_device
from firmflow.operators.base import LinearMap, Operator
from firmflow.restoration.layout import ArrayLayout

type NoiseArgument = float | str | NoiseLevel | NoiseModel | Sequence[float] | np.ndarray | Tensor | None

MAX_PIXELS = 400 * 10**6
MAX_UNTILED_PIXELS = 2048**2
MAX_STEPS = 1000
MAX_SAMPLES = 1000
_MAX_RGB_NOISE_RATIO = 2.0


def validate_options(
    samples: int,
    steps: int | None,
    sampler: str | None,
    seed: int,
    tile: int,
    quantisation_step: float | None,
) -> None:
    for name, value, minimum, maximum in (
        ("samples", samples, 0, MAX_SAMPLES),
        ("seed", seed, 0, 2**64),
        ("tile", tile, 64, 2**16),
        ("steps", 1 if steps is None else steps, 1, MAX_STEPS),
    ):
        if not isinstance(value, numbers.Integral) or not minimum <= value <= maximum:
            raise InputError(f"`{name}` must be an integer from {minimum} to {maximum}, not {value!r}.")
    if quantisation_step is not None and not (
        isinstance(quantisation_step, numbers.Real) and 0 < quantisation_step < math.inf
    ):
        raise InputError(f"`quantisation_step` must be a finite number above 0, not {quantisation_step!r}.")
    if sampler not in (None, "geometric", "equal"):
        raise InputError(f'`sampler` must be "geometric" or "equal", not {sampler!r}.')


def validate_output_size(operator: LinearMap, image_count: int, sample_count: int) -> None:
    height, width = operator.output_size
    if height * width > (limit := MAX_UNTILED_PIXELS if operator.as_tileable() is None else MAX_PIXELS):
        raise InputError(
            f"The result would be {height}×{width}. For this operator the limit is {limit:,} pixels."
        )
    # Three channels count as one pixel.
    plane_count = image_count * math.ceil(operator.shape[0] / 3) * (1 + sample_count)
    if plane_count * height * width > MAX_PIXELS:
        raise InputError(
            f"The result and its samples would be {plane_count:,} images of {height}×{width}, and the limit is "
            f"{MAX_PIXELS:,} pixels in total. Restore fewer images or samples at a time."
        )


def parse_noise(
    noise: NoiseArgument, y: Tensor, operator: Operator, layout: ArrayLayout
) -> list[NoiseLevel] | NoiseModel | None:
    """One level for each image of the batch y, or a model for all of it; None if the noise is to be estimated."""
    if noise is None or (isinstance(noise, str) and noise.strip().lower() == "auto"):
        return None
    if not isinstance(noise, NoiseModel):
        values = noise if isinstance(noise, np.ndarray | Tensor) else np.array(noise, object)
        if (count := math.prod(values.shape)) in (1, len(y)):
            return [NoiseLevel.parse(value) for value in values.flatten().tolist()] * (len(y) // count)
        noise = GaussianNoise(_read_noise_map(noise, y, operator, layout))
    noise.validate(y.shape)
    return noise


def _read_noise_map(noise: Any, y: Tensor, operator: Operator, layout: ArrayLayout) -> Tensor:
    """A map that is laid out as the user's y, as a float64 batch."""
    try:
        std = torch.as_tensor(noise if isinstance(noise, Tensor) else np.array(noise, float)).double()
        # K-space is unpacked from complex values, and both of their parts have the map's σ.
        is_complex = operator.pack_data(y[0]).is_complex()
        return operator.unpack_data(std * (1 + 1j) if is_complex else std, layout.from_numpy)[0].to(y.device)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"`noise` must have one value, one for each of the {len(y)} image(s), or be a map of numbers that is "
            f"laid out as y, but it has shape {tuple(getattr(noise, 'shape', [len(noise)]))}."
        ) from error


def reduce_noise_map(
    noise: list[NoiseLevel] | NoiseModel | None, y: Tensor
) -> list[NoiseLevel] | NoiseModel | None:
    """Replace a map that is laid out as y by each image's root mean square, which suits any layout."""
    if not isinstance(noise, GaussianNoise):
        return noise
    return [NoiseLevel(std) for std in noise.compute_variance(y).flatten(1).mean(1).sqrt().tolist()]


def resolve_rgb(rgb: bool | None, noise: list[NoiseLevel] | NoiseModel | None) -> bool | None:
    """`rgb`, or False if a map gives the channels unequal noise, which luminance and chroma would mix."""
    if isinstance(noise, GaussianNoise) and isinstance(noise.std, Tensor) and noise.std.ndim == 4:
        channel_std = noise.std.square().mean((0, 2, 3)).sqrt()
        if channel_std.max() > _MAX_RGB_NOISE_RATIO * channel_std.min():
            return False
    return rgb


def resolve_operator_error(operator: Operator, is_noise_specified: bool) -> float:
    """The operator's own error. By default a kernel counts as measured, unless the noise is specified too."""
    if operator.error is not None:
        return operator.error
    return float(operator.has_blur_kernel and not is_noise_specified)


def select_device(device: str | torch.device | None, data_device: torch.device) -> torch.device:
    if device is None:
        return (
            resolve_default_device(torch.device("cuda"))
            if data_device.type == "cpu" and torch.cuda.is_available()
            else data_device
        )
    return resolve_device(device)


def load_model(source: str | Path | Model | None, device: torch.device) -> Model:
    """The model on `device`. A model on another device is copied, not moved."""
    model = load(source)
    if next(model.estimator.parameters()).device == device:
        return model
    return model.copy_to_device(device)
