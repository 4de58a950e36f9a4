"""A kernel for each cell of a grid, where one kernel does not explain the whole photograph, as under camera roll."""

from dataclasses import replace
from itertools import batched, pairwise, product

import numpy as np
from scipy import signal

from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.blind.shake.region import MAX_BLUR_SCORE, ImageRegion
from firmflow.blind.shake.search import adapt_kernel, refine_kernel
from firmflow.blind.shake.support import IDENTITY_KERNEL, pad_corners

_MIN_CELL_SIZE = 480
_MAX_CELLS_PER_SIDE = 3
# Relative to the strongest cell. A weaker one, such as sky, cannot contradict the common kernel.
_MIN_EDGE_STRENGTH = 0.15
# A cell's own kernel is fitted to the pixels that score it, so it is slightly better even if the blur is uniform.
_MAX_SCORE_RATIO = 0.92


class CellGrid:
    """Up to 3×3 cells of `whole`, each with a kernel that is adapted from `initial_kernel`.

    Attributes:
        kernels: By the index of each cell that has enough edges, in row-major order.
    """

    def __init__(self, whole: ImageRegion, initial_kernel: np.ndarray) -> None:
        self._row_edges, self._column_edges = map(_compute_edges, whole.pyramid.shape)
        self._cells = [
            whole.crop((slice(*rows), slice(*columns))).crop_informative_part()
            for rows, columns in product(pairwise(self._row_edges), pairwise(self._column_edges))
        ]
        min_strength = _MIN_EDGE_STRENGTH * max(cell.pyramid.edge_strength for cell in self._cells)
        self.kernels = {
            index: adapt_kernel(cell.pyramid, initial_kernel)
            for index, cell in enumerate(self._cells)
            if cell.pyramid.edge_strength > min_strength and cell.likelihood is not None
        }

    def add_cells(self, estimate: ShakeEstimate) -> ShakeEstimate:
        """Return `estimate`, with cells if any of them needs a kernel other than `estimate.kernel`."""
        kernels = [self._choose_kernel(index, estimate.kernel) for index in range(len(self._cells))]
        if all(kernel is estimate.kernel for kernel in kernels):
            return estimate
        return replace(
            estimate,
            cell_kernels=tuple(batched(kernels, len(self._column_edges) - 1, strict=True)),
            row_edges=self._row_edges[1:-1],
            column_edges=self._column_edges[1:-1],
        )

    def _choose_kernel(self, index: int, common: np.ndarray) -> np.ndarray:
        """`common` itself, unless the cell's own kernel or no blur is clearly better."""
        if index not in self.kernels:
            return common
        cell, own = self._cells[index], self.kernels[index]
        max_score = _MAX_SCORE_RATIO * cell.score_kernel(common)
        if cell.score_shake(own) < min(max_score, MAX_BLUR_SCORE):
            return pad_corners(_align_kernel(refine_kernel(cell.pyramid, own), common))
        return np.pad(IDENTITY_KERNEL, 1) if max_score > 1 else common


def has_several_cells(shape: tuple[int, ...]) -> bool:
    return max(shape) >= 2 * _MIN_CELL_SIZE


def _compute_edges(length: int) -> tuple[int, ...]:
    count = min(_MAX_CELLS_PER_SIDE, max(1, length // _MIN_CELL_SIZE))
    return tuple(length * index // count for index in range(count + 1))


def _align_kernel(kernel: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Translate `kernel` to overlap `reference`, so that the two restorations coincide where they are blended."""
    correlation = signal.correlate(reference, kernel)
    shifts = np.unravel_index(correlation.argmax(), correlation.shape) - np.array(correlation.shape) // 2
    return np.pad(kernel, [(2 * max(0, shift), 2 * max(0, -shift)) for shift in shifts])
