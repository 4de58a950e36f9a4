"""Parametric blur kernels. Each sums to 1 and has odd sides, with its origin in the middle."""

import math
from typing import Literal

import numpy as np

type FilterName = Literal["bicubic", "box", "nearest"]


def make_gaussian_kernel(std: float) -> np.ndarray:
    """A Gaussian of `std` pixels, sampled out to four times that."""
    radius = max(1, math.ceil(4 * std))
    profile = np.exp(-0.5 * (np.arange(-radius, radius + 1) / std) ** 2)
    return np.outer(profile, profile) / profile.sum() ** 2


def make_disk_kernel(radius: float) -> np.ndarray:
    """A defocus disc: each pixel's fraction of its area."""
    oversampling, side = 8, 2 * math.ceil(radius - 0.5) + 1
    axis = (np.arange(side * oversampling) + 0.5) / oversampling - side / 2
    coverage = np.clip((radius - np.hypot(axis[:, None], axis)) * oversampling + 0.5, 1e-12, 1)
    kernel = coverage.reshape(side, oversampling, side, oversampling).sum((1, 3))
    return kernel / kernel.sum()


def make_motion_kernel(length: float, degrees: float) -> np.ndarray:
    """A linear motion blur of `length` pixels, at `degrees` anticlockwise from the horizontal."""
    point_count = max(2, math.ceil(16 * length))
    positions = ((np.arange(point_count) + 0.5) / point_count - 0.5) * length
    angle = math.radians(degrees)
    return rasterise_trajectory(np.stack([-math.sin(angle) * positions, math.cos(angle) * positions], 1))


def rasterise_trajectory(points: np.ndarray) -> np.ndarray:
    """The kernel of a trajectory that spends equal times at `points`, (n, 2) rows and columns."""
    radii = np.ceil(np.abs(points).max(0) - 1e-6).astype(int)
    rows, columns = (
        np.clip(1 - np.abs(points[:, axis, None] - np.arange(-radius, radius + 1)), 0, None)
        for axis, radius in enumerate(radii)
    )
    kernel = rows.T @ columns
    return kernel / kernel.sum()


def make_downsampling_filter(name: FilterName, factor: int) -> tuple[np.ndarray, int]:
    """The kernel and the origin of Pillow's filter of this name."""
    if name == "nearest":
        return np.ones((1, 1)), factor // 2
    if name == "box":
        return np.full((factor, factor), 1 / factor**2), factor - 1
    return make_bicubic_kernel(factor)


def make_bicubic_kernel(factor: int) -> tuple[np.ndarray, int]:
    """Pillow's antialiased bicubic filter, and the origin that centres pixel i at f·i + (f−1)/2."""
    centre = (factor - 1) / 2
    taps = np.arange(math.floor(centre - 2 * factor) + 1, math.ceil(centre + 2 * factor))
    d = np.abs(taps - centre) / factor
    profile = np.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2)
    return np.outer(profile, profile) / profile.sum() ** 2, int(taps[-1])


def compute_centroid(weights: np.ndarray) -> np.ndarray:
    """The weighted mean of the indices of `weights`, for each axis."""
    return np.indices(weights.shape).reshape(weights.ndim, -1) @ weights.ravel() / weights.sum()


def crop_zero_margins(kernels: np.ndarray) -> np.ndarray:
    """Remove equally many zeros from both ends of each spatial axis of (N, …), which keeps the origin."""
    _, *indices = np.nonzero(kernels)
    region = (
        slice(margin := min(index.min(), side - 1 - index.max()), side - margin)
        for index, side in zip(indices, kernels.shape[1:], strict=True)
    )
    return np.ascontiguousarray(kernels[:, *region])
