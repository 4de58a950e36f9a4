"""A bounded sample of an image's patches, so that time and memory do not depend on its size."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from firmflow.errors import InputError
from firmflow.numerics.axes import as_batch

if TYPE_CHECKING:
    from torch import Tensor

type Image = np.ndarray | Tensor
# JPEG's luminance: only it retains its noise when the chroma is subsampled.
LUMINANCE_WEIGHTS = np.array([0.299, 0.587, 0.114])
_MAX_CHANNELS = 4


class InsufficientDataError(InputError):
    """Too few valid pixels remain for an estimate."""


def split_batch(y: Image) -> tuple[list[Image], bool]:
    """Views of y's images as (C, H, W), and whether y is a batch. NumPy users need not import PyTorch."""
    is_tensor = hasattr(y, "detach")
    array: Any = y if is_tensor else np.asarray(y)
    if array.is_complex() if is_tensor else array.dtype.kind not in "buif":
        raise InputError(f"An image must hold real numbers, but the data have dtype {array.dtype}.")
    batch, batched = as_batch(array, not is_tensor)
    return list(batch), batched


def sample_patches(
    image: Image, size: tuple[int, int], max_count: int, missing_mask: Image | None = None
) -> np.ndarray:
    """At most `max_count` patches, spread evenly and overlapping by at most half, as float64 (n, C, h, w).

    (h, w) is `size`, or the image's where that is less. A pixel that is missing, or is not finite in every
    channel, is NaN. Channels that are constant, or copy the first, are dropped: alpha, or grey as RGB.
    """
    image = image[:: math.ceil(len(image) / _MAX_CHANNELS)]
    patch_shape = np.minimum(size, image.shape[1:])
    max_offsets = np.subtract(image.shape[1:], patch_shape)
    counts = (np.ceil(max_offsets / np.ceil(patch_shape / 2)).astype(int) + 1).tolist()
    short_axis = int(counts[1] < counts[0])
    counts[short_axis] = max(1, int(counts[short_axis] * min(1, math.sqrt(max_count / math.prod(counts)))))
    counts[1 - short_axis] = min(counts[1 - short_axis], max_count // counts[short_axis])
    rows, columns = (
        np.linspace(0, length, count).round().astype(int)[:, None] + np.arange(patch)
        for length, count, patch in zip(max_offsets, counts, patch_shape, strict=True)
    )
    mosaic = _gather_pixels(image, rows.ravel(), columns.ravel())
    unusable = ~np.isfinite(mosaic).all(0)
    if missing_mask is not None:
        unusable |= _gather_pixels(missing_mask[None], rows.ravel(), columns.ravel())[0] != 0
    mosaic[:, unusable] = np.nan
    grid = mosaic[_find_distinct_channels(mosaic, unusable)].reshape(-1, *rows.shape, *columns.shape)
    return grid.transpose(1, 3, 0, 2, 4).reshape(math.prod(counts), -1, *patch_shape)


def _gather_pixels(image: Any, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    pixels = image[:, rows[:, None], columns]
    if not isinstance(pixels, np.ndarray):
        pixels = pixels.detach().cpu().double().numpy()
    return np.array(pixels, float, order="C")


def _find_distinct_channels(mosaic: np.ndarray, unusable: np.ndarray) -> list[int]:
    first_values = mosaic.reshape(len(mosaic), -1)[:, unusable.argmin()]
    nonconstant = [c for c, plane in enumerate(mosaic) if ((plane != first_values[c]) & ~unusable).any()] or [
        0
    ]
    return nonconstant[:1] + [
        c for c in nonconstant[1:] if ((mosaic[c] != mosaic[nonconstant[0]]) & ~unusable).any()
    ]
