"""Robust statistics of one sinogram, (detectors, views), in float64. NaN marks a missing ray."""

import math
from collections.abc import Sequence

import numpy as np

NYQUIST_BAND = 0.485, 0.5
_MEDIAN_TO_STD = 1.4826
# A view with a wider gap, or with a larger missing fraction, cannot be interpolated accurately.
_MAX_GAP_WIDTH = 4
_MAX_MISSING_FRACTION = 0.1
# Rays below this fraction of the peak count as air.
_MIN_OBJECT_LEVEL = 0.002
# The object is cut off if this fraction of the views' ends exceeds this fraction of the peak.
_MIN_TRUNCATED_FRACTION = 0.05
_MIN_END_LEVEL = 0.08
# It must also extend this many detectors past the end. A disc that fills the detector extends about one.
_MIN_OVERHANG = 4.0


def compute_robust_std(deviations: np.ndarray, axis: int | None = None) -> np.ndarray:
    """The standard deviation of finite Gaussian `deviations` from zero, among outliers."""
    return _MEDIAN_TO_STD * np.median(np.abs(deviations), axis)


def estimate_ray_noise(sinogram: np.ndarray) -> float:
    """A quick σ for thresholds, from second differences along the detector. Fine detail raises it."""
    differences = np.diff(sinogram, 2, axis=0)
    differences = differences[np.isfinite(differences)]
    return float(compute_robust_std(differences)) / math.sqrt(6) if differences.size else 0.0


def compute_value_range(sinogram: np.ndarray) -> tuple[float, float]:
    """The lowest and highest values, without outliers."""
    low, high = np.percentile(sinogram[np.isfinite(sinogram)], [2, 98])
    return float(low), float(high)


def interpolate_missing_rays(sinogram: np.ndarray) -> np.ndarray:
    """Fill each view's gaps linearly. A view without any measured ray becomes zero."""
    filled, detectors = np.nan_to_num(sinogram, posinf=0, neginf=0), np.arange(len(sinogram))
    is_measured = np.isfinite(sinogram)
    for view in np.flatnonzero(is_measured.any(0) & ~is_measured.all(0)):
        measured = detectors[is_measured[:, view]]
        filled[:, view] = np.interp(detectors, measured, sinogram[measured, view])
    return filled


def find_complete_views(sinogram: np.ndarray) -> np.ndarray:
    """True for each view whose gaps are small enough to interpolate."""
    is_missing = ~np.isfinite(sinogram)
    missing_counts = np.pad(is_missing, ((_MAX_GAP_WIDTH + 1, 0), (0, 0))).cumsum(0)
    has_wide_gap = (missing_counts[_MAX_GAP_WIDTH + 1 :] - missing_counts[: len(sinogram)]) > _MAX_GAP_WIDTH
    return ~has_wide_gap.any(0) & (is_missing.mean(0) <= _MAX_MISSING_FRACTION)


def find_object_extent(sinogram: np.ndarray, min_level: float = _MIN_OBJECT_LEVEL) -> tuple[int, int]:
    """The first and last detectors at which any view of a finite sinogram exceeds `min_level` of the peak."""
    magnitudes = np.abs(sinogram[:-2] + sinogram[1:-1] + sinogram[2:]).max(1) / 3
    threshold = max(3 * estimate_ray_noise(sinogram), min_level * magnitudes.max())
    covered = np.flatnonzero(magnitudes > threshold)
    return (int(covered[0]), int(covered[-1]) + 2) if len(covered) else (0, len(sinogram) - 1)


def measure_power(sinogram: np.ndarray, frequencies: Sequence[float]) -> float:
    """The views' mean power at `frequencies`, in cycles for each detector. For white noise it is σ²."""
    filled = interpolate_missing_rays(sinogram[:, np.isfinite(sinogram).any(0)])
    # The taper keeps the ends of a truncated view from leaking into every frequency.
    taper = np.minimum(1, 4 * np.hanning(len(filled)))
    waves = np.exp(2j * np.pi * np.outer(frequencies, np.arange(len(filled)))) * taper / np.linalg.norm(taper)
    return float(np.square(np.abs(waves @ filled)).mean())


def is_truncated(sinogram: np.ndarray) -> bool:
    """Whether the object extends past the detector in some views."""
    if (peak := compute_value_range(sinogram)[1]) <= 0:
        return False
    filled = interpolate_missing_rays(sinogram)
    outer, inner = (np.r_[filled[index], filled[-1 - index]] for index in (0, 2))
    # Near a smooth boundary the squared chord is linear in the distance, which predicts where it ends.
    noise_std, masses = estimate_ray_noise(sinogram), filled.sum(0)
    lower_bound = (outer - 3 * noise_std).clip(0)
    is_cut_off = 2 * lower_bound**2 > np.maximum(0, _MIN_OVERHANG * (inner**2 - outer**2))
    fraction = np.mean(is_cut_off & (outer > _MIN_END_LEVEL * peak))
    # An object that is cut off in only some views loses mass in those.
    loses_mass = masses.std() > 2 * noise_std * math.sqrt(len(filled)) + 1e-3 * abs(masses.mean())
    return bool(fraction > (_MIN_TRUNCATED_FRACTION if loses_mass else 0.5))
