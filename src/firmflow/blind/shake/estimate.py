"""The result of estimating camera shake: one kernel, or a kernel for each cell of a grid."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from firmflow.blind.shake.resampling import resize_kernel
from firmflow.operators.base import Region

# The width of the linear cross-fade between two cells, in y's pixels.
_FADE_WIDTH = 96


@dataclass(frozen=True, eq=False)
class ShakeEstimate:
    """A free-form blur.

    Attributes:
        kernel: (h, w), summing to 1. If the blur varies, this is the kernel where the image has most edges.
        error: The value for `Blur(kernel, error=...)`.
        cell_kernels: If the blur varies, the kernel of each cell, by row and then by column.
        row_edges, column_edges: The boundaries between the cells, in y's pixels.
    """

    shape: ClassVar[str] = "shake"
    parameters: ClassVar[tuple[float, ...]] = ()

    kernel: np.ndarray
    error: float
    cell_kernels: tuple[tuple[np.ndarray, ...], ...] = ()
    row_edges: tuple[int, ...] = ()
    column_edges: tuple[int, ...] = ()

    def __str__(self) -> str:
        height, width = (np.ptp(indices) + 1 for indices in np.nonzero(self.kernel))
        text = f"shake of {height}×{width} pixels"
        cell_count = sum(map(len, self.cell_kernels))
        return f"{text}, varying over {cell_count} regions" if cell_count else text

    def scale_kernels(self, factor: int) -> Self:
        """Return the blur in the pixels of an image `factor` times as large as y."""
        if factor == 1:
            return self
        cells = tuple(tuple(resize_kernel(kernel, factor) for kernel in row) for row in self.cell_kernels)
        return replace(self, kernel=resize_kernel(self.kernel, factor), cell_kernels=cells)

    def crop_to_window(self, bounds: Region) -> Self:
        """Return the blur of `y[bounds]`."""
        return replace(
            self,
            row_edges=tuple(edge - bounds[0].start for edge in self.row_edges),
            column_edges=tuple(edge - bounds[1].start for edge in self.column_edges),
        )

    def iterate_cells(self, size: tuple[int, int]) -> Iterator[tuple[Region, np.ndarray, ShakeEstimate]]:
        """Yield each cell's bounds in a y of `size`, its blending weights there, and its uniform blur.

        The cells overlap, and their weights sum to 1 at every pixel.
        """
        row_weights, column_weights = map(
            _compute_axis_weights, (self.row_edges, self.column_edges), size, strict=True
        )
        for row_weight, kernels in zip(row_weights, self.cell_kernels or [[self.kernel]], strict=True):
            for column_weight, kernel in zip(column_weights, kernels, strict=True):
                if row_weight.any() and column_weight.any():
                    rows, columns = _find_support(row_weight), _find_support(column_weight)
                    weights = np.outer(row_weight[rows], column_weight[columns])
                    yield (rows, columns), weights, ShakeEstimate(kernel, self.error)


def _compute_axis_weights(edges: tuple[int, ...], length: int) -> np.ndarray:
    """(len(edges) + 1, length)."""
    positions = np.array([-np.inf, *edges, np.inf])[:, None]
    ramps = (0.5 + (np.arange(length) + 0.5 - positions) / _FADE_WIDTH).clip(0, 1)
    return (ramps[:-1] - ramps[1:]).astype(np.float32)


def _find_support(weights: np.ndarray) -> slice:
    indices = np.flatnonzero(weights)
    return slice(int(indices[0]), int(indices[-1]) + 1)
