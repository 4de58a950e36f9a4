"""Windows of y around regions, which make a convolution's cost proportional to the regions' total size."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BATCH_VALUE_COUNT = 2**18
_MAX_CORE_VALUE_COUNT = 2**19
# The bound of a core on a side where it has no neighbour.
_UNBOUNDED = 2**30


class WindowBatch(NamedTuple):
    """Windows of one size, in y's pixels.

    A large region has several overlapping windows, whose cores partition space. Sums are taken over the cores.

    Attributes:
        region_indices: (N,).
        starts: (N, axes).
        cores: The start and stop on each axis, (N, axes, 2).
    """

    size: tuple[int, ...]
    region_indices: Tensor
    starts: Tensor
    cores: Tensor


class Grids:
    """N grids of one `size` that start at `starts`, (N, axes), and may extend past an image."""

    def __init__(self, starts: Tensor, size: Sequence[int]) -> None:
        self.positions = [
            (start[:, None] + torch.arange(length)).view(
                -1, *(length if other_axis == axis else 1 for other_axis in range(len(size)))
            )
            for axis, (start, length) in enumerate(zip(starts.T, size, strict=True))
        ]

    def gather_values(self, image: Tensor, cell_size: int = 1) -> Tensor:
        """Return (N, C, *size) from `image`, (C, …), which has one value per cell and replicated edges."""
        index = (
            (position // cell_size).clamp(0, length - 1)
            for position, length in zip(self.positions, image.shape[1:], strict=True)
        )
        return image[:, *index].movedim(0, 1)

    def compute_box_mask(self, boxes: Tensor) -> Tensor:
        """Return (N, 1, *size), true inside `boxes`, (N or 1, axes, 2)."""
        mask = torch.tensor(True)
        for position, bounds in zip(self.positions, boxes.unbind(1), strict=True):
            start, stop = bounds.T.view(2, -1, *[1] * len(self.positions))
            mask = mask & ((start <= position) & (position < stop))
        return mask[:, None]


def plan_windows(
    boxes: np.ndarray, data_size: Sequence[int], margins: Sequence[int]
) -> Iterator[WindowBatch]:
    """Cover each of `boxes`, (R, axes, 2), and `margins` around it, with windows inside y."""
    core_length = round(_MAX_CORE_VALUE_COUNT ** (1 / len(data_size)))
    windows_by_size = defaultdict(list)
    for region_index, box in enumerate(boxes.tolist()):
        spans = (
            _split_span(start, stop, length, margin, max(core_length, 4 * margin))
            for (start, stop), length, margin in zip(box, data_size, margins, strict=True)
        )
        for window in product(*spans):
            size, start, core = zip(*window, strict=True)
            windows_by_size[size].append((region_index, start, core))
    for size, windows in windows_by_size.items():
        batch_size = max(1, BATCH_VALUE_COUNT // math.prod(size))
        for first in range(0, len(windows), batch_size):
            yield WindowBatch(
                size, *map(torch.tensor, zip(*windows[first : first + batch_size], strict=True))
            )


def _split_span(
    start: int, stop: int, data_length: int, margin: int, core_length: int
) -> Iterator[tuple[int, int, tuple[int, int]]]:
    """Yield the length, start and core of each window on one axis."""
    count = math.ceil((stop - start) / core_length)
    for low, high in pairwise(start + (stop - start) * index // count for index in range(count + 1)):
        # The weights are truncated at a window's edge, so a join needs a wider margin than a region's boundary.
        length = min(data_length, _round_length(high - low + 2 * margin * (1 if count == 1 else 2)))
        yield (
            length,
            min(max(0, (low + high - length) // 2), data_length - length),
            (-_UNBOUNDED if low == start else low, _UNBOUNDED if high == stop else high),
        )


def _round_length(length: int) -> int:
    """Round up by at most a quarter, so that regions of similar size share a batch."""
    step = max(1, 2 ** (length.bit_length() - 3))
    return step * math.ceil(length / step)
