"""A network that estimates an image's noise: log σ of each band of `noise_bands`, for each cell of 8×8 pixels.

Two of its blocks pool over the whole input with learnt confidences, once overall and once in soft bins of
brightness. So flat regions inform the estimate for textured regions of the same brightness.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from firmflow.measurement import noise_bands
from firmflow.models.colour import to_opponent
from firmflow.models.unet import apply_soft_rms_norm, make_conv, pad_to_multiple, zero_parameters
from firmflow.numerics import filters
from firmflow.numerics.broadcast import expand_for_broadcast

NOISE_FLOOR = 0.002
"""The least σ that is estimated, for images in [−1, 1]."""

_FINE_WIDTH = 64
_COARSE_WIDTH = 96
_FEATURE_COUNT = 72
_BRIGHTNESS_BIN_COUNT = 6
_MAX_LOG_NOISE = 1.5


class NoiseConditions(NamedTuple):
    """What is known about each image besides its pixels. Each is (B,).

    Attributes:
        compressed: 1 if the image went through lossy compression, and otherwise 0.
        quantisation_step: The geometric mean of a JPEG's luminance table, in the image's units; 0 if unknown.
        keep_grain: 1 if luminance grain below about 2 % of the range belongs to the scene, and otherwise 0.
    """

    compressed: Tensor
    quantisation_step: Tensor
    keep_grain: Tensor


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1 = make_conv(width, width, gain=1.7)
        self.conv2 = make_conv(width, width, gain=0.5)

    def forward(self, h: Tensor) -> Tensor:
        return self.conv2(F.silu(self.conv1(apply_soft_rms_norm(h)))).add_(h)


class _ContextPool(nn.Module):
    """Adds confidence-weighted means of the features, over the image and over each brightness bin."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.confidence = make_conv(width, 1, 1, gain=0.3)
        self.binned = make_conv(width, width, 1, gain=0.4)
        self.overall = nn.Linear(width, width)

    def forward(self, h: Tensor, bins: Tensor) -> Tensor:
        values = apply_soft_rms_norm(h)
        confidence = (6 * (self.confidence(values) / 6).tanh()).exp().flatten(2)
        weights = torch.cat([confidence, bins * confidence], 1)
        weights = weights / (weights.sum(2, keepdim=True) + 1e-3 * confidence.sum(2, keepdim=True))
        means = weights @ values.flatten(2).mT
        bin_means = (bins.mT @ means[:, 1:]).mT.unflatten(2, h.shape[2:])
        return h + self.overall(means[:, 0])[..., None, None] + self.binned(bin_means)


class NoiseEstimator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(5, 32), nn.SiLU(), nn.Linear(32, _FINE_WIDTH + _COARSE_WIDTH))
        self.input_conv = make_conv(_FEATURE_COUNT, _FINE_WIDTH)
        self.missing_conv = zero_parameters(nn.Conv2d(16, _FINE_WIDTH, 3, padding=1, bias=False))
        self.fine_block = _Block(_FINE_WIDTH)
        self.downsampler = nn.Conv2d(_FINE_WIDTH, _COARSE_WIDTH, 2, stride=2)
        self.energy_conv = make_conv(noise_bands.BAND_COUNT, _COARSE_WIDTH)
        self.blocks = nn.ModuleList(_Block(_COARSE_WIDTH) for _ in range(3))
        self.pools = nn.ModuleList(_ContextPool(_COARSE_WIDTH) for _ in range(2))
        self.output_conv = make_conv(_COARSE_WIDTH, noise_bands.BAND_COUNT, gain=0.1)

    def forward(self, y: Tensor, conditions: NoiseConditions, valid_mask: Tensor | None = None) -> Tensor:
        """Return log σ, (B, 8, ⌈H/8⌉, ⌈W/8⌉), before any clipping.

        Arguments:
            y: (B, 1 or 3, H, W), in the model's units. It must be finite.
            valid_mask: 1 at measured pixels and 0 at missing ones, (B, 1 or C, H, W).
        """
        is_grey = y.shape[1] == 1
        if valid_mask is not None:
            y = torch.where(valid_mask > 0, y, filters.fill_by_weight(y * valid_mask, valid_mask))
        y = F.pad(y, (0, 0, 0, 0, 0, 2)) if is_grey else to_opponent(y)
        y = pad_to_multiple(y, noise_bands.CELL_SIZE)
        bands, colour = split_bands(y), filters.downsample(y, 4).clamp(-4, 4)
        shifts = self.embed(_encode_conditions(conditions, is_grey))[..., None, None]

        h = self.input_conv(_compute_features(bands, colour, conditions.compressed, is_grey))
        if valid_mask is not None:
            missing = pad_to_multiple(1 - valid_mask.mean(1, keepdim=True), noise_bands.CELL_SIZE)
            h = h + self.missing_conv(F.pixel_unshuffle(missing, 4))
        h = self.downsampler(self.fine_block(h + shifts[:, :_FINE_WIDTH]))
        h = h + self.energy_conv(compute_band_energy(bands).log() / 3 + 2.3) + shifts[:, _FINE_WIDTH:]
        h, bins = self.blocks[0](h), _compute_brightness_bins(colour, is_grey)
        for pool, block in zip(self.pools, self.blocks[1:], strict=True):
            h = block(pool(h, bins))
        log_variance = 2 * (self.output_conv(apply_soft_rms_norm(h)) - 3.5)
        log_noise = log_variance.logaddexp(y.new_tensor(2 * math.log(NOISE_FLOOR))) / 2
        log_noise = log_noise.clamp_max(_MAX_LOG_NOISE).contiguous()
        return log_noise[:, ::2].repeat_interleave(2, 1) if is_grey else log_noise


def split_bands(x: Tensor) -> list[Tensor]:
    """Return the detail of each octave, scaled so that white noise keeps its standard deviation."""
    bands = []
    for octave in range(noise_bands.OCTAVE_COUNT):
        x = filters.downsample(x, 2) if octave else x
        bands.append((x - filters.box_filter(x)).mul_(2**octave * math.sqrt(9 / 8)))
    return bands


def compute_band_energy(bands: list[Tensor]) -> Tensor:
    """Return the mean square of luminance and of chroma in each cell, plus `NOISE_FLOOR`², (B, 8, h, w)."""
    energies = []
    for octave, band in enumerate(bands):
        squares = filters.downsample(band.square(), noise_bands.CELL_SIZE >> octave)
        energies += [squares[:, :1], squares[:, -2:].mean(1, keepdim=True)]
    return torch.cat(energies, 1) + NOISE_FLOOR**2


def _encode_conditions(conditions: NoiseConditions, is_grey: bool) -> Tensor:
    compressed, step, keep_grain = conditions
    has_step = (step > 0).to(step)
    log_step = has_step * (step.clamp(0.005, 5).log() + 2) / 1.5
    return 2 * torch.stack([compressed, torch.full_like(step, is_grey), has_step, log_step, keep_grain], 1)


def _compute_features(bands: list[Tensor], colour: Tensor, compressed: Tensor, is_grey: bool) -> Tensor:
    """Return the bands, range-compressed by asinh, with the colour and three constants, at ¼ resolution."""
    first, second, third, fourth = ((band / 0.02).asinh() / 1.5 for band in bands)
    ones = torch.ones_like(colour[:, :1])
    features = [F.pixel_unshuffle(first, 4), F.pixel_unshuffle(second, 2), third]
    features += [filters.upsample(fourth, 2, colour), colour]
    features += [ones * expand_for_broadcast(compressed, ones), ones * is_grey, ones]
    return torch.cat(features, 1).contiguous(memory_format=torch.channels_last)


def _compute_brightness_bins(colour: Tensor, is_grey: bool) -> Tensor:
    """Return each cell's soft membership of the bins, (B, bins, cells)."""
    luminance = filters.downsample(colour[:, :1], 2).flatten(2).clamp(-1.8, 1.8)
    brightness = luminance if is_grey else luminance / math.sqrt(3)
    centres = torch.linspace(-1, 1, _BRIGHTNESS_BIN_COUNT).to(colour)[:, None]
    return (-((brightness - centres) / 0.3).square()).softmax(1)
