"""Clean images for the general family: augmented photographs, and graphics and phantoms derived from them."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from firmflow.blind.patches import LUMINANCE_WEIGHTS
from firmflow.measurement import scaling
from firmflow.numerics import filters
from firmflow.training.tasks.batch import BatchContext, sample_log_uniform


def sample_photograph(
    context: BatchContext,
    shape: tuple[int, int, int],
    rng: Generator,
    *,
    zoom: float = 1,
    is_texture: bool = False,
    grain_probability: float = 0.25,
) -> Tensor:
    """Sample an augmented crop in the model's units, with the variation of intensity normalisation at inference.

    Arguments:
        zoom: The factor by which the crop is upscaled.
        is_texture: Whether to search for a crop that is textured throughout, as noise is.
    """
    if zoom == 1 and rng.random() < (0.5 if is_texture else 0.25):
        # A crop that is downsampled by 2 has more detail per pixel.
        zoom = 0.5
    crop_shape = shape[0], math.ceil(shape[1] / zoom), math.ceil(shape[2] / zoom)
    crops = [_sample_augmented_crop(context, crop_shape, rng) for _ in range(12 if is_texture else 1)]
    x = max(crops, key=_measure_least_detail) if is_texture else crops[0]
    if zoom != 1:
        x = F.interpolate(x[None], shape[1:], mode="area" if zoom < 1 else "bicubic")[0]
    if rng.random() < (0.1 if is_texture else 0.35):
        x = _blend_with_box_filter(x, rng.uniform(0.1, 0.55))
    if len(x) == 3 and rng.random() < 0.45:
        x = _subsample_chroma(x, rng)
    if rng.random() < grain_probability:
        x = x + _sample_grain(x.shape[1:], rng)
    if rng.random() < 0.03:
        x = _posterise(x, rng)
    if rng.random() < (0.08 if is_texture else 0.02):
        x = _make_pattern(shape, rng)
    if context.dataset.fixed_range is not None:
        return x
    if rng.random() < (0.6 if is_texture else 0.15):
        # Simulate a small image, whose normalisation depends on this crop alone.
        smoothed = filters.smooth_image(x[None])[0]
        offset, scale = scaling.compute_offset_and_scale(scaling.subsample_values(smoothed))
        x = (x - offset) / max(scale, 0.35, scaling.compute_min_scale((x - smoothed).numpy()))
    # Thin lines and strong blur lower the initial estimate's contrast, so normalisation applies a higher gain.
    gain = sample_log_uniform(rng, 1, 2.5) if rng.random() < 0.06 else sample_log_uniform(rng, 0.8, 1.25)
    return gain * x + rng.normal(0, 0.08)


def apply_camera_processing(x: Tensor, rng: Generator) -> Tensor:
    """Imitate a camera's native pixels: a soft lens, sharpening, and faint detail lost to noise reduction."""
    padded = F.pad(x, (8, 8, 8, 8), mode="replicate")
    lens = filters.make_gaussian_response(padded, (rng.random() < 0.55) * sample_log_uniform(rng, 0.4, 1.6))
    highpass = 1 - filters.make_gaussian_response(padded, rng.uniform(0.8, 2))
    x = filters.apply_response(padded, lens * (1 + (rng.random() < 0.6) * rng.uniform(0, 1.3) * highpass))
    x = x[None, :, 8:-8, 8:-8]
    if rng.random() < 0.5:
        detail, threshold = x - filters.smooth_image(x), sample_log_uniform(rng, 0.005, 0.03) ** 2
        x = x - detail * threshold / (filters.box_filter(detail.square().mean(1, keepdim=True)) + threshold)
    return x[0]


def make_phantom(context: BatchContext, size: int, rng: Generator) -> Tensor:
    """Return a greyscale image in about [0, 1], usually an object on a zero background, as in a scan."""
    x = _sample_augmented_crop(context, (1, size, size), rng)
    if rng.random() < 0.3:
        x = torch.lerp(x, _posterise(x, rng), rng.uniform(0.5, 1))
    low, high = x.min().item(), x.max().item()
    x = (x - low) / max(high - low, 0.6)
    x = torch.lerp(x, torch.ones_like(x), rng.uniform(0, 0.4) if rng.random() < 0.5 else 0)
    if rng.random() < 0.7:
        rows, columns = np.mgrid[:size, :size] - size * rng.uniform(0.25, 0.75, (2, 1, 1))
        radius = size * sample_log_uniform(rng, 0.3, 0.9)
        distance = np.hypot(rows * rng.uniform(0.8, 1.25), columns) + 0.04 * size * make_smooth_field(
            size, rng
        )
        signed_distance = torch.from_numpy(radius - distance).float()
        if rng.random() < 0.4:
            rim = (-((signed_distance - rng.uniform(1, 6)) / rng.uniform(1, 4)).square()).exp()
            x = torch.lerp(x, torch.tensor(rng.uniform(0, 1.3)).float(), rim)
        x = x * (signed_distance + 0.5).clamp(0, 1)
    if rng.random() < 0.5:
        x = _blend_with_box_filter(x, rng.uniform(0.3, 0.75))
    return x / max(x.max().item(), 0.3) * sample_log_uniform(rng, 0.6, 1.5)


def make_smooth_field(size: int, rng: Generator) -> np.ndarray:
    """Return a smooth random field, (size, size), of about unit magnitude."""
    position = np.moveaxis(np.mgrid[:size, :size], 0, -1) / size
    return np.sin(position @ rng.normal(0, 3, (2, 4)) + rng.uniform(0, 2 * np.pi, 4)).sum(-1) / 2**0.5


def make_point_sources(shape: tuple[int, int, int], rng: Generator) -> np.ndarray:
    """Return an image of a few point sources, such as hot pixels or stars, of up to several times the range."""
    rows, columns = np.mgrid[: shape[1], : shape[2]]
    points = np.zeros(shape)
    for _ in range(rng.integers(1, 5)):
        distance = np.hypot(rows - rng.integers(shape[1]), columns - rng.integers(shape[2]))
        profile = np.exp(-0.5 * (distance / sample_log_uniform(rng, 0.2, 2.5)) ** 2)
        points += np.minimum(sample_log_uniform(rng, 1, 30) * profile, 7) * rng.uniform(
            0.6, 1, (shape[0], 1, 1)
        )
    return points


def _sample_augmented_crop(context: BatchContext, shape: tuple[int, int, int], rng: Generator) -> Tensor:
    """Sample a randomly flipped crop, usually the more detailed of two, since flat crops contribute little error."""
    region = context.dataset.sample_region(context.step, rng)
    crops = [region.sample_crop(shape[1:], shape[0], rng) for _ in range(2 if rng.random() < 0.7 else 1)]
    x = max(crops, key=lambda crop: crop.diff().square().sum().item())
    x = x.flip([axis for axis in (1, 2) if rng.random() < 0.5])
    return x.mT if shape[1] == shape[2] and rng.random() < 0.5 else x


def _measure_least_detail(crop: Tensor) -> float:
    """Return the mean absolute gradient of the crop's smoothest block of 16×16 pixels."""
    return filters.downsample(crop[:1].diff().abs(), 16).min().item()


def _blend_with_box_filter(x: Tensor, amount: float) -> Tensor:
    """Smooth x. Scans and native-resolution photographs are smoother than downsampled photographs."""
    return torch.lerp(x, filters.box_filter(x[None])[0], amount)


def _subsample_chroma(x: Tensor, rng: Generator) -> Tensor:
    """Halve the chroma resolution, as a colour filter array or JPEG does. Downsampled photographs lack this."""
    luminance = (x.new_tensor(LUMINANCE_WEIGHTS)[:, None, None] * x).sum(0)
    chroma = filters.upsample(filters.downsample((x - luminance)[None], 2), 2, x)
    chroma = torch.lerp(chroma, filters.smooth_image(chroma), rng.random())[0]
    return luminance + rng.uniform(0.55, 1.05) * chroma


def _sample_grain(size: tuple[int, ...], rng: Generator) -> Tensor:
    """Sample film or sensor grain of up to three 8-bit levels. Downsampled photographs lack this."""
    white_noise = torch.from_numpy(rng.standard_normal((1, *size), np.float32))
    return sample_log_uniform(rng, 0.006, 0.035) * _blend_with_box_filter(white_noise, rng.uniform(0.3, 0.9))


def _make_pattern(shape: tuple[int, int, int], rng: Generator) -> Tensor:
    """Return pixel-exact checks or stripes, a rotated halftone, or a gradient, in two colours."""
    position = np.mgrid[: shape[1], : shape[2]] + rng.integers(12, size=(2, 1, 1))
    angle = rng.uniform(0, np.pi)
    u, v = np.tensordot([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]], position, 1)
    match rng.integers(3):
        case 0:
            cells = position // int(sample_log_uniform(rng, 1, 12))
            weight = (cells * (rng.random((2, 1, 1)) < 0.75)).sum(0) % 2
        case 1:
            frequency = sample_log_uniform(rng, 0.1, 3)
            wave = np.sin(frequency * u) + (rng.random() < 0.5) * np.sin(frequency * v)
            weight = (1 + np.tanh(wave * sample_log_uniform(rng, 0.5, 10))) / 2
        case _:
            weight = (u - u.min()) / max(np.ptp(u), 1)
    first, second = rng.uniform(-1, 1, (2, shape[0], 1, 1))
    return torch.from_numpy(first + weight * (second - first)).float()


def _posterise(x: Tensor, rng: Generator) -> Tensor:
    """Quantise x to a few constant colours, with sharp edges along its intensity contours."""
    intensity = filters.smooth_image(x.mean(0)[None, None])[0, 0]
    thresholds = intensity.quantile(torch.from_numpy(np.sort(rng.random(rng.integers(1, 5)))).float())
    colours = torch.from_numpy(rng.uniform(-1, 1, (len(x), len(thresholds) + 1))).float()
    return colours[:, torch.bucketize(intensity.contiguous(), thresholds)]
