"""The kernel, from coarse to fine.

At a scale where the blur spans a few pixels, the alternation converges from no blur. That scale is unknown, and
at a much coarser one the scene's own structure can be mistaken for blur, so there are several starts.
The support follows the kernel, so no size is specified.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from firmflow.blind.shake.kernel_step import update_kernel
from firmflow.blind.shake.pyramid import LEVEL_RATIO, Pyramid
from firmflow.blind.shake.resampling import resize_kernel
from firmflow.blind.shake.sparse_image import estimate_sparse_image
from firmflow.blind.shake.support import (
    IDENTITY_KERNEL,
    centre_kernel,
    extrapolate_kernel,
    prune_kernel,
)
from firmflow.blind.shake.window import Window

_MAX_RADIUS = 56
_MAX_RADIUS_FRACTION = 1 / 6
# The largest kernel's radius at the level where a search starts.
_START_RADIUS = 5
_MIN_START_LEVEL = 3
_FINE_LEVEL_COUNT = 2
_MOMENTUM = 0.5
_DEFAULT_SPARSITY = 0.02
_REFINEMENT_MARGIN = 3


class Start(NamedTuple):
    """A search from no blur, `skipped_level_count` levels finer than the largest kernel needs."""

    skipped_level_count: int
    sparsity: float = _DEFAULT_SPARSITY


# A high sparsity loses faint parts of a trajectory, but also the scene's structure that can trap the others.
STARTS = Start(0), Start(2), Start(1, sparsity=0.12)


class _Schedule(NamedTuple):
    """The alternations at one level.

    Attributes:
        edge_costs: λ of each sharp image.
        edge_threshold, sparsity: As for `update_kernel`.
        max_growth: The pixels by which the support can grow in one alternation; None for no limit.
    """

    window_size: int
    edge_costs: Sequence[float]
    edge_threshold: float
    sparsity: float
    pruning_threshold: float
    max_growth: int | None = None


_COARSE = _Schedule(
    320, np.geomspace(2.5, 0.6, 5).tolist(), 3, sparsity=_DEFAULT_SPARSITY, pruning_threshold=0.1
)
_FINE = _COARSE._replace(window_size=448, pruning_threshold=0.06)
_REFINEMENT = _Schedule(512, [1.0, *[0.45] * 6], 4, sparsity=0.003, pruning_threshold=0.045, max_growth=2)


def get_max_radius(pyramid: Pyramid) -> int:
    return min(_MAX_RADIUS, int(_MAX_RADIUS_FRACTION * min(pyramid.shape)))


def search_kernel(pyramid: Pyramid, start: Start) -> np.ndarray:
    level = _find_start_level(get_max_radius(pyramid)) - start.skipped_level_count
    return _descend_levels(pyramid, IDENTITY_KERNEL, level, start.sparsity)


def adapt_kernel(pyramid: Pyramid, kernel: np.ndarray) -> np.ndarray:
    """The kernel of `pyramid`, from the `kernel` of another part of the photograph."""
    level = _find_start_level(get_max_radius(pyramid)) - 1
    return _descend_levels(pyramid, resize_kernel(kernel, LEVEL_RATIO**-level), level)


def refine_kernel(pyramid: Pyramid, kernel: np.ndarray) -> np.ndarray:
    """Recover the faint parts of the trajectory, which the search's pruning removes.

    Weaker pruning also admits noise and the scene's own softness, so the two kernels are averaged.
    """
    kernel = centre_kernel(kernel, get_max_radius(pyramid), _REFINEMENT_MARGIN)
    mean = (kernel + _alternate_steps(pyramid, 0, kernel, _REFINEMENT)).astype(float)
    return centre_kernel(mean, get_max_radius(pyramid), margin=1)


def _find_start_level(radius: int) -> int:
    return max(_MIN_START_LEVEL, math.ceil(math.log(max(1, radius / _START_RADIUS), LEVEL_RATIO)))


def _descend_levels(
    pyramid: Pyramid, kernel: np.ndarray, start_level: int, sparsity: float = _DEFAULT_SPARSITY
) -> np.ndarray:
    """The kernel at full resolution, from `kernel` at `start_level`."""
    for level in range(start_level, -1, -1):
        if level < start_level:
            kernel = resize_kernel(kernel, LEVEL_RATIO)
        kernel = centre_kernel(kernel, math.ceil(get_max_radius(pyramid) / LEVEL_RATIO**level))
        schedule = _FINE if level < _FINE_LEVEL_COUNT else _COARSE
        kernel = _alternate_steps(pyramid, level, kernel, schedule._replace(sparsity=sparsity))
    return kernel


def _alternate_steps(pyramid: Pyramid, level: int, kernel: np.ndarray, schedule: _Schedule) -> np.ndarray:
    window, previous = Window(pyramid.select_window(level, schedule.window_size), kernel.shape), kernel
    for edge_cost in schedule.edge_costs:
        start, previous = extrapolate_kernel(kernel, previous, _MOMENTUM), kernel
        sharp = estimate_sparse_image(window, start, edge_cost)
        kernel = update_kernel(window, sharp, start, schedule.edge_threshold, schedule.sparsity)
        if schedule.max_growth is not None:
            nearby = kernel * ndimage.maximum_filter(previous > 0, 2 * schedule.max_growth + 1)
            kernel = nearby if nearby.any() else previous
        kernel = prune_kernel(kernel, schedule.pruning_threshold)
    return kernel
