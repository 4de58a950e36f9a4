"""Whether an image's channels are red, green and blue, and whether a grey image is a colour mosaic."""

import math

import torch
from torch import Tensor

from firmflow.numerics import filters

_MAX_SIDE = 512
_MOSAIC_WINDOW_SIZE = 256
_MIN_BLOCK_COUNT = 64
# In most photographs the correlation is about 0.9. Channels of similar contrast need stronger evidence to be
# separated, because restoring them together costs little.
_MIN_RGB_CORRELATION = 0.2
_MIN_RGB_CORRELATION_IF_UNEQUAL = 0.8
_MAX_RGB_CONTRAST_RATIO = 8.0
# The ratio is at least 1 for white noise and for ordinary scenes.
_MAX_MOSAIC_DIFFERENCE_RATIO = 0.85


def are_channels_unrelated(image: Tensor, valid_mask: Tensor | None = None) -> bool:
    """Whether the three channels of `image`, (3, H, W), have their edges at unrelated positions.

    Covariances are taken between the even and the odd rows of 8×4 blocks, so white noise does not bias them.
    An image without enough structure counts as RGB.
    """
    stride = math.ceil(max(image.shape[1:]) / _MAX_SIDE)
    values = image[:, ::stride, ::stride].cpu().double()
    if valid_mask is not None:
        values = values.where(valid_mask[:, ::stride, ::stride].cpu(), torch.nan)
    if (height := values.shape[1] // 2 * 2) == 0:
        return False
    blocks = filters.downsample(torch.stack([values[:, 0:height:2], values[:, 1:height:2]]), 4)
    edges = torch.cat([blocks.diff(dim=axis).flatten(2) for axis in (2, 3)], 2)
    # Magnitudes, because an edge between two colours can rise in one channel and fall in another.
    magnitudes = edges[..., edges.isfinite().all(1).all(0)].abs()
    even, odd = magnitudes - magnitudes.mean(2, keepdim=True)
    if even.shape[1] < _MIN_BLOCK_COUNT:
        return False
    covariance = (even @ odd.T + odd @ even.T) / 2
    variance = covariance.diag()
    if (variance > 0.5 * even.square().sum(1)).sum() < 2:
        return False
    correlation = (covariance / variance.outer(variance).sqrt())[[0, 0, 1], [1, 2, 2]].abs().nan_to_num()
    has_unequal_contrast = variance.max() > _MAX_RGB_CONTRAST_RATIO**2 * variance.min()
    return bool(
        correlation.max()
        < (_MIN_RGB_CORRELATION_IF_UNEQUAL if has_unequal_contrast else _MIN_RGB_CORRELATION)
    )


def is_colour_mosaic(image: Tensor, valid_mask: Tensor | None = None) -> bool:
    """Whether pixels of `image`, (H, W), differ less from their second neighbours than from their first."""
    top, left = (max(0, side - _MOSAIC_WINDOW_SIZE) // 2 for side in image.shape)
    region = slice(top, top + _MOSAIC_WINDOW_SIZE), slice(left, left + _MOSAIC_WINDOW_SIZE)
    values = image[region].cpu().double()
    if valid_mask is not None:
        values = values.where(valid_mask[region].cpu(), torch.nan)
    return min(values.shape) >= 16 and all(
        (v[2:] - v[:-2]).abs().nanmean() < _MAX_MOSAIC_DIFFERENCE_RATIO * v.diff(dim=0).abs().nanmean()
        for v in (values, values.T)
    )
