"""Regions of a periodic image. A slice may start below 0 or stop past the size, and its indices wrap around."""

from collections.abc import Iterator
from itertools import product

from torch import Tensor

type _Region = tuple[slice, slice]


def read_wrapped_region(image: Tensor, region: _Region) -> Tensor:
    """Return `region` of the last two axes. It is a view unless it wraps."""
    parts = list(_split_region(region, image))
    if len(parts) == 1:
        return image[..., *parts[0][0]]
    values = image.new_empty(*image.shape[:-2], *(span.stop - span.start for span in region))
    for in_image, in_region in parts:
        values[..., *in_region] = image[..., *in_image]
    return values


def add_to_wrapped_region(image: Tensor, region: _Region, values: Tensor) -> None:
    """Add `values` to `region` of the last two axes, in place."""
    for in_image, in_region in _split_region(region, image):
        image[..., *in_image] += values[..., *in_region]


def _split_region(region: _Region, image: Tensor) -> Iterator[tuple[_Region, _Region]]:
    """Yield the position of each contiguous part in the image, and in the region."""
    for rows, columns in product(*map(_split_span, region, image.shape[-2:], strict=True)):
        yield (rows[0], columns[0]), (rows[1], columns[1])


def _split_span(span: slice, size: int) -> Iterator[tuple[slice, slice]]:
    for offset in range(span.start // size * size, span.stop, size):
        start, stop = max(span.start, offset), min(span.stop, offset + size)
        yield slice(start - offset, stop - offset), slice(start - span.start, stop - span.start)
