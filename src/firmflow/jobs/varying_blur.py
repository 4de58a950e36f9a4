"""Restore an image whose blur varies: each cell with its own kernel, cross-faded into its neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.operators.base import Region

# In y's pixels, beyond the kernel's radius. The restoration is poorer near a window's border.
_CONTEXT = 24


@dataclass(frozen=True, eq=False)
class BlurCell:
    """A window of y that has one blur.

    Attributes:
        bounds: The window, which includes context of zero weight.
        weights: The window's share of each of its pixels, (h, w).
    """

    bounds: Region
    weights: np.ndarray
    blur: ShakeEstimate

    def add_weighted(self, values: np.ndarray, total: np.ndarray) -> None:
        """Add the window's restoration, (…, f·h, f·w, C), to that of the whole image."""
        factor = values.shape[-2] // self.weights.shape[1]
        rows, columns = (slice(factor * span.start, factor * span.stop) for span in self.bounds)
        total[..., rows, columns, :] += values * self.weights.repeat(factor, 0).repeat(factor, 1)[..., None]


def split_into_cells(blur: ShakeEstimate, size: tuple[int, int]) -> Iterator[BlurCell]:
    """Yield the windows of a y of `size`, (H, W). Their weights sum to 1 at every pixel."""
    for support, weights, cell_blur in blur.iterate_cells(size):
        margin = _CONTEXT + max(cell_blur.kernel.shape) // 2
        rows, columns = (
            slice(max(0, span.start - margin), min(length, span.stop + margin))
            for span, length in zip(support, size, strict=True)
        )
        padding = [
            (inner.start - outer.start, outer.stop - inner.stop)
            for inner, outer in zip(support, (rows, columns), strict=True)
        ]
        yield BlurCell((rows, columns), np.pad(weights, padding), cell_blur)
