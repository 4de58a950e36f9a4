"""Smoothing of (B, C, H, W) images. Edges are replicated, so a constant image stays constant."""

import math

import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq


def box_filter(x: Tensor) -> Tensor:
    """The mean of each 3×3 neighbourhood."""
    x = F.pad(x, (1, 1, 1, 1), mode="replicate")
    x = (x[..., :-2, :] + x[..., 1:-1, :]).add_(x[..., 2:, :])
    return (x[..., :-2] + x[..., 1:-1]).add_(x[..., 2:]).div_(9)


def smooth_image(x: Tensor) -> Tensor:
    """Approximately a Gaussian filter with a standard deviation of 1.4 pixels."""
    return box_filter(box_filter(box_filter(x)))


def dilate(x: Tensor, row_radius: int, column_radius: int) -> Tensor:
    """The maximum of each rectangular neighbourhood."""
    x = F.max_pool2d(x, (2 * row_radius + 1, 1), 1, (row_radius, 0))
    return F.max_pool2d(x, (1, 2 * column_radius + 1), 1, (0, column_radius))


def downsample(x: Tensor, factor: int) -> Tensor:
    """Block means, with a partial block where the size is not a multiple of `factor`."""
    return F.avg_pool2d(x, factor, ceil_mode=True)


def upsample(coarse: Tensor, factor: int, reference: Tensor) -> Tensor:
    """Undo `downsample` by bilinear interpolation, to the size of `reference`."""
    return F.interpolate(coarse, scale_factor=factor, mode="bilinear")[
        ..., : reference.shape[-2], : reference.shape[-1]
    ]


def smooth_wide(x: Tensor) -> Tensor:
    """Approximately a Gaussian filter with a standard deviation of 6 pixels."""
    return upsample(smooth_image(downsample(x, 4)), 4, x)


def fill_by_weight(weighted_sum: Tensor, weight: Tensor, min_weight: float = 0.04) -> Tensor:
    """Normalised convolution, supplemented from coarser scales where the weight is below `min_weight`."""
    weighted_sum, weight = smooth_image(weighted_sum), smooth_image(weight)
    deficit = (min_weight - weight).clamp_min(0)
    if max(weighted_sum.shape[-2:]) == 1:
        return weighted_sum / weight.clamp_min(1e-12)
    if deficit.any():
        weighted_sum = weighted_sum + deficit * upsample(
            fill_by_weight(downsample(weighted_sum, 2), downsample(weight, 2), min_weight), 2, weighted_sum
        )
    return weighted_sum / (weight + deficit)


def make_gaussian_response(reference: Tensor, std: float) -> Tensor:
    """The frequency response of a Gaussian of `std` pixels, for `apply_response` on images like `reference`."""
    rows, columns = fftfreq(reference.shape[-2]), rfftfreq(reference.shape[-1])
    return (-2 * (math.pi * std) ** 2 * (rows[:, None].square() + columns.square())).exp().to(reference)


def apply_response(x: Tensor, response: Tensor) -> Tensor:
    """Filter x with periodic borders. `response` is laid out as `rfft2`'s result."""
    return irfft2(rfft2(x) * response, s=x.shape[-2:])


def compute_hole_mask(sampling_density: Tensor) -> Tensor:
    """1 inside a hole, and 0 wherever a nearby pixel is measured."""
    return (1 - smooth_image(sampling_density) / 0.15).clamp_min(0)
