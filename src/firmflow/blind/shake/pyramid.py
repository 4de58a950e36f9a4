"""The luminance at scales of 2^(−level/2), and the window at each scale that says most about the kernel."""

import math
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from firmflow.blind.patches import LUMINANCE_WEIGHTS, Image
from firmflow.blind.shake.window import compute_gradients
from firmflow.operators.base import Region

LEVEL_RATIO = math.sqrt(2)
# Edges are measured at this level, where noise and JPEG blocks are weak.
_EDGE_LEVEL = 4
_MIN_VALID_FRACTION = 0.75
# The fraction of the range below the maximum that counts as saturated, since noise and JPEG spread the limit.
_SATURATION_MARGIN = 0.08
_SATURATION_DILATION = 3
_MIN_SATURATED_COUNT = 10
# A larger connected area is a background such as white paper, and masking it would remove most edges.
_MAX_SATURATED_FRACTION = 0.15
_MAX_SAMPLE_COUNT = 2**18


class Pyramid:
    """Levels of `luminance`, (H, W), which are computed on first use. NaN marks an unusable pixel."""

    def __init__(self, luminance: Tensor) -> None:
        self.shape = luminance.shape
        self._levels = {0: luminance}

    def get_level(self, level: int) -> Tensor:
        if level not in self._levels:
            source_level = max(0, level - 2)
            source = self.get_level(source_level)
            values, weights = F.interpolate(
                torch.stack([source.nan_to_num(0), source.isfinite().float()])[None],
                scale_factor=LEVEL_RATIO ** (source_level - level),
                mode="bilinear",
                antialias=True,
            )[0]
            self._levels[level] = (values / weights).where(weights > _MIN_VALID_FRACTION, math.nan)
        return self._levels[level]

    @property
    def edge_strength(self) -> float:
        """The square root of the mean structure tensor's determinant."""
        vertical, horizontal, mixed = self._cumulative_structure[:, -1, -1] / self.shape.numel()
        return math.sqrt(max(0, vertical * horizontal - mixed**2))

    def select_window(self, level: int, size: int) -> Tensor:
        return self.get_level(level)[self.find_window(level, size)]

    def find_window(self, level: int, size: int) -> Region:
        """The bounds of about `size`² pixels whose structure tensor has the largest determinant.

        An edge constrains the kernel only across itself, so the determinant favours edges of all directions.
        """
        image = self.get_level(level)
        short_side = min(size, *image.shape)
        shape = np.minimum(image.shape, size**2 // short_side)
        sums = self._cumulative_structure
        cell_counts = np.subtract(sums.shape[1:], 1)
        height, width = np.maximum(1, shape * cell_counts // image.shape)
        sums = sums[:, height:] - sums[:, :-height]
        vertical, horizontal, mixed = sums[:, :, width:] - sums[:, :, :-width]
        position = np.unravel_index((vertical * horizontal - mixed**2).argmax(), mixed.shape)
        top, left = np.minimum(np.multiply(position, image.shape) // cell_counts, image.shape - shape)
        return slice(top, top + shape[0]), slice(left, left + shape[1])

    @cached_property
    def _cumulative_structure(self) -> np.ndarray:
        """The summed-area table of the structure tensor. Its weights are |∇y|, so no single edge dominates."""
        gradients = compute_gradients(self.get_level(_EDGE_LEVEL))[:, :-1, :-1].nan_to_num(0).double()
        vertical, horizontal = gradients / gradients.square().sum(0).pow(0.25).clamp_min(1e-12)
        products = torch.stack([vertical.square(), horizontal.square(), vertical * horizontal])
        return F.pad(products.cumsum(1).cumsum(2), (1, 0, 1, 0)).numpy()


def compute_luminance(image: Image) -> Tensor:
    """The luminance of (C, H, W), scaled to about [−1, 1].

    Missing and saturated pixels are NaN: clipping makes a blurred light look sharp.
    """
    weights = LUMINANCE_WEIGHTS if len(image) == 3 else np.full(len(image), 1 / len(image))
    luminance, is_saturated = np.zeros(image.shape[1:]), np.zeros(image.shape[1:], bool)
    for weight, plane in zip(weights, image, strict=True):
        values = plane.detach().cpu().double().numpy() if isinstance(plane, Tensor) else plane.astype(float)
        values = np.where(np.isfinite(values), values, math.nan)
        luminance += weight * values
        is_saturated |= _find_saturated_pixels(values)
    low, high = _find_range(luminance)
    # A hot pixel would outweigh every edge.
    normalised = ((2 * luminance - low - high) / (high - low or 1)).clip(-3, 3).astype(np.float32)
    labels, _ = ndimage.label(is_saturated)
    is_saturated &= (np.bincount(labels.ravel()) <= _MAX_SATURATED_FRACTION * labels.size)[labels]
    normalised[ndimage.maximum_filter(is_saturated, 2 * _SATURATION_DILATION + 1)] = math.nan
    return torch.from_numpy(normalised)


def _find_saturated_pixels(plane: np.ndarray) -> np.ndarray:
    """True near the maximum, if enough values equal it for it to be a limit."""
    maximum = np.fmax.reduce(plane, axis=None)
    if np.count_nonzero(plane == maximum) < _MIN_SATURATED_COUNT:
        return np.zeros(plane.shape, bool)
    return plane > maximum - _SATURATION_MARGIN * (maximum - _find_range(plane)[0])


def _find_range(plane: np.ndarray) -> tuple[float, float]:
    """The range without outliers; (0, 0) if every sampled value is NaN."""
    stride = math.ceil(math.sqrt(plane.size / _MAX_SAMPLE_COUNT))
    sample = plane[::stride, ::stride]
    low, high = (0, 0) if np.isnan(sample).all() else np.nanpercentile(sample, [0.1, 99.9])
    return float(low), float(high)
