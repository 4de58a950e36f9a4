"""The noise of real devices, for one image (C, H, W) with values in [0, 1]. Each function returns the noise."""

import numpy as np
import torch
import torch.nn.functional as F
from numpy.random import Generator
from torch import Tensor

from firmflow.measurement.noise import Photons
from firmflow.numerics import filters
from firmflow.training.tasks.batch import make_torch_generator, sample_log_uniform
from firmflow.training.tasks.scenes import make_smooth_field

_RGB_TO_YCBCR = torch.tensor(
    [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]
)
_YCBCR_TO_RGB = _RGB_TO_YCBCR.inverse()
_BILINEAR_KERNEL = torch.tensor([[0.25, 0.5, 0.25], [0.5, 1.0, 0.5], [0.25, 0.5, 0.25]])


def compute_rms(x: Tensor) -> float:
    return x.square().mean().sqrt().item() + 1e-12


def sample_camera_noise(clean: Tensor, rng: Generator) -> Tensor:
    """Sample sensor noise after demosaicing, a tone curve and in-camera noise reduction, at unit RMS."""
    x = clean.clamp(0, 1).expand(3, -1, -1)
    noise = torch.tensordot(_RGB_TO_YCBCR, _sample_demosaiced_noise(x, rng), 1)
    luminance, chroma = noise.tensor_split([1])
    sharpening = 1 + (rng.random() < 0.6) * rng.uniform(0, 2) * (
        1 - filters.make_gaussian_response(x, rng.uniform(0.6, 2))
    )
    blotches = 1 + (rng.random() < 0.4) * rng.uniform(0, 1.5) * filters.make_gaussian_response(
        x, sample_log_uniform(rng, 1.5, 6)
    )
    filtered = filters.apply_response(
        luminance, _sample_lowpass(x, rng, 0.8, 2.2, 0.4) * sharpening * blotches
    )
    filtered = filtered / compute_rms(filtered)
    if rng.random() < 0.4:
        # Noise reduction leaves isolated grains, which give heavy tails.
        filtered = filtered * (filtered.abs() + 0.3) ** rng.uniform(0, 0.9)
    if rng.random() < 0.55:
        # It also leaves more noise near edges.
        grey = x.mean(0)[None, None]
        edge_strength = filters.smooth_image((grey - filters.smooth_image(grey)).abs())[0]
        unfiltered = luminance.lerp(filters.box_filter(luminance[None])[0], rng.random()) / compute_rms(
            luminance
        )
        residual = rng.uniform(0, 1.2) * filtered + rng.uniform(0, 1.5) * unfiltered
        filtered = filtered + (edge_strength / sample_log_uniform(rng, 0.01, 0.05)).tanh() * residual
    filtered = filtered / compute_rms(filtered)
    if len(clean) == 1:
        return filtered
    chroma = filters.apply_response(chroma, _sample_lowpass(x, rng, 0.85, 5, 0.12) * blotches)
    chroma = chroma * (sample_log_uniform(rng, 0.15, 1.6) / compute_rms(chroma))
    noise = torch.tensordot(_YCBCR_TO_RGB, torch.cat([filtered, chroma]), 1)
    return noise / compute_rms(noise)


def sample_photon_noise(clean: Tensor, peak: float, rng: Generator) -> Tensor:
    """Sample shot and read noise, for `peak` photons at the value 1."""
    read_std = (rng.random() < 0.6) * sample_log_uniform(rng, 0.1, 4) / peak
    signal = clean.clamp_min(0)
    y = Photons(1 / peak, read_std).sample(signal, make_torch_generator(rng))
    noise = y - signal
    if rng.random() < 0.3:
        # The excess noise of a photomultiplier's gain.
        noise = noise + rng.uniform(0.2, 1) * (y.clamp_min(0) / peak).sqrt() * _sample_normal(
            clean.shape, rng
        )
    if rng.random() < 0.15:
        # A scanning detector correlates the noise along its lines.
        noise = noise.lerp(noise.roll(1, int(rng.integers(1, 3))), rng.uniform(0, 0.4))
    return noise


def sample_white_noise(clean: Tensor, rng: Generator) -> Tensor:
    """Sample spatially white noise of about unit RMS, sometimes correlated between the channels."""
    noise = _sample_normal(clean.shape, rng)
    return noise.lerp(noise[:1], rng.uniform(0.4, 1)) if rng.random() < 0.15 else noise


def sample_correlated_noise(clean: Tensor, rng: Generator) -> Tensor:
    """Sample noise as upscaling or zero-filled k-space leaves it, at unit RMS."""
    response = filters.make_gaussian_response(clean, sample_log_uniform(rng, 0.35, 1.8))
    noise = filters.apply_response(
        sample_white_noise(clean, rng), (response > 0.5).float() if rng.random() < 0.3 else response
    )
    return noise / compute_rms(noise)


def sample_noise_gain(clean: Tensor, rng: Generator) -> Tensor:
    """Sample a factor near 1 that varies with position, as under vignetting, and with the channel."""
    log_gain = np.zeros(clean.shape)
    if rng.random() < 0.3:
        log_gain += rng.uniform(0, 0.6) * make_smooth_field(clean.shape[-1], rng)
    if rng.random() < 0.2:
        log_gain += rng.uniform(-0.5, 0.5, (len(clean), 1, 1))
    return torch.from_numpy(log_gain).float().exp()


def sample_stripes(clean: Tensor, rng: Generator) -> Tensor:
    """Sample an offset of unit variance for each row, or for each column."""
    _, height, width = clean.shape
    return _sample_normal((1, height, 1) if rng.random() < 0.5 else (1, 1, width), rng)


def _sample_demosaiced_noise(x: Tensor, rng: Generator) -> Tensor:
    toe, saturation = sample_log_uniform(rng, 0.04, 0.5), rng.uniform(1, 2.2)
    linear = (x + toe) ** 2.2 - toe**2.2
    tone_slope = (1 - rng.uniform(0, 0.9) * x**3) / (x + toe) ** 1.2
    white_balance = torch.tensor([rng.uniform(1.2, 2.6), 1, rng.uniform(1.2, 2.6)]).float().view(3, 1, 1)
    raw = linear.mean(0, keepdim=True).lerp(linear, 1 / saturation).clamp_min(0) / white_balance
    rows, columns = ((torch.arange(side) + int(rng.integers(2))) % 2 for side in x.shape[1:])
    bayer_mask = (rows[:, None] + columns == torch.arange(3).view(3, 1, 1)).float()
    raw_std = (raw + sample_log_uniform(rng, 3e-4, 0.05)).sqrt()
    mosaic = bayer_mask * white_balance * raw_std * _sample_normal(x.shape, rng)

    def interpolate(values: Tensor) -> Tensor:
        total, weight = F.conv2d(
            torch.stack([values, bayer_mask]), _BILINEAR_KERNEL.expand(3, 1, 3, 3), padding=1, groups=3
        )
        return total / weight

    samples = mosaic.sum(0, keepdim=True)
    noise = interpolate(mosaic) + rng.uniform(0, 0.9) * (samples - interpolate(samples * bayer_mask).mean(0))
    return noise.mean(0, keepdim=True).lerp(noise, saturation) * tone_slope


def _sample_lowpass(x: Tensor, rng: Generator, probability: float, max_std: float, max_leak: float) -> Tensor:
    response = filters.make_gaussian_response(
        x, (rng.random() < probability) * sample_log_uniform(rng, 0.3, max_std)
    )
    return response + (rng.random() < 0.5) * rng.uniform(0, max_leak) * (1 - response)


def _sample_normal(shape: tuple[int, ...], rng: Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(shape, np.float32))
