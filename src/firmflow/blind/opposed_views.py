"""The rotation axis from opposed views, which needs no air around the object.

The view at θ + 180° is the mirror image of the view at θ about the axis. With the correct axis, the views and
their mirror images form one sequence that is smooth in θ.
"""

import math

import numpy as np

from firmflow.blind.sinograms import interpolate_missing_rays

# Interpolation over a wider gap, in degrees, cannot follow the object's features.
_MAX_GAP = 25.0
# The axis is searched where a view and its mirror image share at least this fraction of the detectors.
_MIN_OVERLAP = 0.4


def compute_mirror_errors(sinogram: np.ndarray, angles: np.ndarray) -> np.ndarray | None:
    """The mean squared error of interpolating views from mirrored ones, for the axis at 0, ½, 1, ….

    It is infinite where the overlap is too small. Returns None if no view has a mirrored neighbour.
    """
    is_measured = np.isfinite(sinogram).mean(0) > 0.5
    sinogram, angles = interpolate_missing_rays(sinogram[:, is_measured]), angles[is_measured]
    detector_count, view_count = sinogram.shape
    all_angles = np.r_[angles, angles + 180] % 360
    order = all_angles.argsort()
    neighbours = np.stack([np.roll(order, 1), np.roll(order, -1)])
    gaps = np.stack(
        [all_angles[order] - all_angles[neighbours[0]], all_angles[neighbours[1]] - all_angles[order]]
    )
    gaps = gaps % 360 + 1e-6
    is_mirrored = neighbours >= view_count
    is_selected = (order < view_count) & is_mirrored.any(0) & (gaps.max(0) <= _MAX_GAP)
    if not is_selected.any():
        return None
    terms = sinogram[:, neighbours[:, is_selected] % view_count] * (gaps[::-1] / gaps.sum(0))[:, is_selected]
    mirrored = (terms * is_mirrored[:, is_selected]).sum(1)
    direct = sinogram[:, order[is_selected]] - (terms * ~is_mirrored[:, is_selected]).sum(1)

    def convolve_columns(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        length = 2 * detector_count
        return np.fft.irfft((np.fft.rfft(a, length, 0) * np.fft.rfft(b, length, 0)).sum(1), length)[:-1]

    ones = np.ones_like(direct)
    counts = convolve_columns(ones, ones)
    errors = convolve_columns(direct**2 + mirrored**2, ones) - 2 * convolve_columns(direct, mirrored)
    return np.where(counts >= _MIN_OVERLAP * ones.size, errors.clip(0) / counts, math.inf)


def find_minimum(errors: np.ndarray) -> float:
    """The detector coordinate of the lowest of `compute_mirror_errors`, refined by a parabola."""
    index = int(errors.argmin())
    before, lowest, after = np.pad(errors, 1, constant_values=math.inf)[index : index + 3]
    if not 0 < (curvature := before + after - 2 * lowest) < math.inf:
        return index / 2
    return float(index + (before - after) / (2 * curvature)) / 2
