"""The noise model and the lower bound of one volume. Both come from the whole volume, so that tiles agree."""

import numpy as np
import torch
from torch import Tensor

from firmflow.blind.photons import CellStatistics
from firmflow.errors import InputError
from firmflow.measurement.noise import GaussianNoise, NoiseModel, Photons
from firmflow.measurement.scaling import NoiseLevel, compute_offset_and_scale, get_full_range
from firmflow.restoration.arguments import NoiseArgument

type VolumeNoise = NoiseLevel | Photons | Tensor | None

# Haze is the light outside the PSF's core, whose values exceed this fraction of its peak. On generated specimens,
# the haze of the darkest cells stays below `_HAZE_GAIN` times the ratio of the two, in units of the mean contrast.
_CORE_THRESHOLD = 0.1
_HAZE_GAIN = 0.5


def parse_volume_noise(noise: NoiseArgument, shape: torch.Size) -> list[VolumeNoise]:
    """Return the noise of each volume of a y of `shape`, (…, Z, Y, X). A tensor is a map of σ, (Z, Y, X)."""
    volume_indices = list(np.ndindex(shape[:-3]))
    if noise is None or (isinstance(noise, str) and noise.strip().lower() == "auto"):
        return [None] * len(volume_indices)
    if isinstance(noise, Photons):
        return [noise] * len(volume_indices)
    values = noise.std if isinstance(noise, GaussianNoise) else noise
    values = values if isinstance(values, np.ndarray | Tensor) else np.array(values, object)
    if tuple(values.shape) in ((), (1,), tuple(shape[:-3])):
        levels = [NoiseLevel.parse(value) for value in values.flatten().tolist()]
        return [*levels] * (len(volume_indices) // len(levels))
    try:
        std = torch.as_tensor(values)
        std_map = std.expand(shape)
    except (TypeError, RuntimeError) as error:
        raise InputError(
            f"`noise` must have one value, one for each volume, or be an array that broadcasts to y's shape "
            f"{tuple(shape)}, but it has shape {tuple(values.shape)}."
        ) from error
    GaussianNoise(std.reshape(1, 1, -1).float()).validate((1, 1, std.numel()))
    return [std_map[index] for index in volume_indices]


def determine_volume_noise(y: Tensor, noise: VolumeNoise, psf: np.ndarray) -> tuple[NoiseModel, float]:
    """Return the noise model of `y`, (Z, Y, X), for a batch (1, 1, Z, Y, X), and the lower bound of x."""
    statistics = CellStatistics.from_volume(y)
    core_fraction = psf[psf > _CORE_THRESHOLD * psf.max()].sum()
    haze_ratio = _HAZE_GAIN * max(0, 1 / core_fraction - 1)
    match statistics.fit_photons() if noise is None else noise:
        case Photons() as photons:
            return photons, statistics.compute_lower_bound(photons.offset, haze_ratio)
        case NoiseLevel() as level:
            _, scale = compute_offset_and_scale(statistics.means[None])
            model = GaussianNoise(
                level.to_sigma(get_full_range(8 if y.dtype == torch.uint8 else None, scale))
            )
        case std_map:
            model = GaussianNoise(std_map[None, None])
    return model, statistics.compute_lower_bound(0, haze_ratio)
