"""Operations on a kernel's support. A kernel has odd sides, is non-negative and sums to 1."""

import numpy as np
from scipy import ndimage

from firmflow.operators.kernels import compute_centroid

IDENTITY_KERNEL = np.ones((1, 1), np.float32)
_MARGIN = 2
_MIN_RADIUS_TO_RMS = 1.7
# A trajectory is continuous, so smoothing separates its faint parts from isolated noise.
_PRUNING_STD = 0.7
_MIN_COMPONENT_MASS = 0.03
_MIN_HALO_ROUNDNESS = 0.65
# In standard deviations of the support.
_MAX_HALO_PEAK_DISTANCE = 0.75


def prune_kernel(kernel: np.ndarray, threshold: float) -> np.ndarray:
    """Zero the entries below `threshold` times the mass-weighted mean, and then small connected components.

    The peak is no reference: it is arbitrarily high where the camera paused.
    """
    smoothed = ndimage.gaussian_filter(kernel, _PRUNING_STD, mode="constant")
    labels, _ = ndimage.label(smoothed > threshold * np.average(smoothed, weights=kernel), np.ones((3, 3)))
    masses = np.bincount(labels.ravel(), kernel.ravel())
    masses[0] = 0
    pruned = kernel * (masses >= min(_MIN_COMPONENT_MASS * masses.sum(), masses.max()))[labels]
    return pruned / pruned.sum()


def centre_kernel(kernel: np.ndarray, max_radius: int, margin: int = _MARGIN) -> np.ndarray:
    """Crop to the support plus `margin`, into which it can grow, with the centroid at the central pixel."""
    centre = compute_centroid(kernel).round().astype(int)
    radii = [
        min(max_radius, np.abs(indices - middle).max() + margin)
        for indices, middle in zip(np.nonzero(kernel), centre, strict=True)
    ]
    rows, columns = (
        slice(middle + max_radius - radius, middle + max_radius + radius + 1)
        for middle, radius in zip(centre, radii, strict=True)
    )
    cropped = np.pad(kernel, max_radius)[rows, columns]
    return cropped / cropped.sum() if cropped.any() else np.pad(IDENTITY_KERNEL, margin)


def pad_corners(kernel: np.ndarray) -> np.ndarray:
    """Add zeros until the mass is away from the corners, where `Blur` would take it for an FFT layout."""
    radii = np.array(kernel.shape) // 2
    offsets = np.indices(kernel.shape) - radii[:, None, None]
    min_radii = np.ceil(_MIN_RADIUS_TO_RMS * np.sqrt((kernel * offsets**2).sum((1, 2)))).astype(int)
    return np.pad(kernel, (min_radii - radii).clip(0)[:, None].repeat(2, 1))


def is_halo(kernel: np.ndarray) -> bool:
    """Whether the support is round with the peak near its centre, which is rare for a camera's trajectory.

    It is the mean of no blur and defocus, and so fits a sharp subject against a defocused background.
    """
    support = np.argwhere(kernel)
    covariance = np.cov(support.T, ddof=0) + np.eye(2) / 12
    smoothed = ndimage.gaussian_filter(kernel, _PRUNING_STD, mode="constant")
    peak_offset = np.unravel_index(smoothed.argmax(), kernel.shape) - support.mean(0)
    minor_std, major_std = np.sqrt(np.linalg.eigvalsh(covariance))
    peak_distance = np.sqrt(peak_offset @ np.linalg.solve(covariance, peak_offset))
    return bool(minor_std > _MIN_HALO_ROUNDNESS * major_std and peak_distance < _MAX_HALO_PEAK_DISTANCE)


def extrapolate_kernel(kernel: np.ndarray, previous: np.ndarray, momentum: float) -> np.ndarray:
    """Nesterov's look-ahead. The alternation is slow, since each sharp image fits the kernel that gave it."""
    extrapolated = (kernel + momentum * (kernel - previous)).clip(0)
    return extrapolated / extrapolated.sum()
