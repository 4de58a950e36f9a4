"""Errors that belong to a detector. They are stripes in the sinogram, and would be rings in the tomogram.

An object's own rings around the axis are stripes too, but those are symmetric about the axis.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from firmflow.blind.sinograms import (
    compute_robust_std,
    compute_value_range,
    estimate_ray_noise,
    interpolate_missing_rays,
)
from firmflow.calibration.ct.axis import estimate_centre
from firmflow.calibration.ct.scan import convert_to_batch, copy_sinograms, get_angles
from firmflow.calibration.problem import Problem

# With fewer views or degrees, a small feature of the object can stay on one detector.
_MIN_VIEW_COUNT = 12
_MIN_ANGULAR_SPAN = 150.0
_MEDIAN_RADIUS = 3
# A detector's score omits its largest deviations, which may be chance crossings of the object's features.
_IGNORED_VIEW_COUNT = 3
_SIDE_WIDTH = 5
# A bad detector's deviation exceeds both this multiple of its neighbours' and this fraction of the range.
_MIN_DEVIATION_RATIO = 5.0
_MIN_RELATIVE_DEVIATION = 0.005
# Offsets below this fraction of the range are ignored.
_MIN_RELATIVE_OFFSET = 1e-3
_MIN_STRIPE_RATIO = 2.0
_MAX_MIRROR_CORRELATION = 0.6
_MAX_LISTED_COUNT = 8


def mask_bad_detectors(problem: Problem) -> Problem:
    """Mark as missing the detectors that are stuck, or that disagree with their neighbours in many views."""
    sinograms, angles = copy_sinograms(problem), get_angles(problem)
    is_bad = np.stack([_find_stuck_detectors(sinogram) for sinogram in sinograms])
    sinograms[is_bad] = np.nan
    if _has_enough_rotation(angles):
        is_bad |= np.stack([_find_deviant_detectors(sinogram, angles) for sinogram in sinograms])
    if not is_bad.any():
        return problem
    sinograms[is_bad] = np.nan
    indices = np.flatnonzero(is_bad.any(0))
    names = ", ".join(map(str, indices[:_MAX_LISTED_COUNT])) + ", …" * (len(indices) > _MAX_LISTED_COUNT)
    return problem.with_correction(
        f"{len(indices)} bad detector(s) count as missing: {names}.", y=convert_to_batch(sinograms, problem)
    )


def subtract_detector_offsets(problem: Problem) -> Problem:
    """Subtract each detector's own offset. Offsets that vary slowly along the detector are not identifiable."""
    angles = get_angles(problem)
    if not _has_enough_rotation(angles):
        return problem
    sinograms = copy_sinograms(problem)
    offsets = np.stack([_estimate_offsets(sinogram, angles) for sinogram in sinograms])
    if not offsets.any():
        return problem
    return problem.with_correction(
        f"The detectors have offsets with a standard deviation of {offsets[offsets.any(1)].std():.2g}, which are "
        "subtracted.",
        y=convert_to_batch(sinograms - offsets[..., None], problem),
    )


def _has_enough_rotation(angles: np.ndarray) -> bool:
    return len(angles) >= _MIN_VIEW_COUNT and np.ptp(angles) >= _MIN_ANGULAR_SPAN


def _get_windows(values: np.ndarray, radius: int) -> np.ndarray:
    """Each detector's neighbourhood, along a new last axis."""
    padding = [(radius, radius)] + [(0, 0)] * (values.ndim - 1)
    return sliding_window_view(np.pad(values, padding, "reflect"), 2 * radius + 1, 0)


def _find_deviant_detectors(sinogram: np.ndarray, angles: np.ndarray) -> np.ndarray:
    low, high = compute_value_range(sinogram)
    filled = interpolate_missing_rays(sinogram)
    deviations = np.abs(filled - np.sort(_get_windows(filled, _MEDIAN_RADIUS))[..., _MEDIAN_RADIUS])
    scores = np.sort(deviations, 1)[:, :-_IGNORED_VIEW_COUNT].mean(1)
    curvatures = compute_robust_std(_get_windows(filled, 1) @ [1, -2, 1], 1) / math.sqrt(6)
    # A feature of the object moves from view to view, so it also raises the scores on one side.
    neighbour_scores = _get_windows(scores, _SIDE_WIDTH)
    side_scores = np.median([neighbour_scores[:, :_SIDE_WIDTH], neighbour_scores[:, -_SIDE_WIDTH:]], 2)
    baseline = np.maximum(
        side_scores.max(0), 0.8 * np.median(_get_windows(curvatures, 4 * _MEDIAN_RADIUS), 1)
    )
    is_deviant = scores > np.maximum(_MIN_DEVIATION_RATIO * baseline, _MIN_RELATIVE_DEVIATION * (high - low))
    # The reflection makes a slope at either end look like a deviation.
    is_deviant[:_MEDIAN_RADIUS] = is_deviant[-_MEDIAN_RADIUS:] = False
    if is_deviant.any():
        centre = estimate_centre(np.where(is_deviant[:, None], np.nan, sinogram), angles)
        mirror_indices = round(2 * centre) - np.arange(len(scores))
        mirror_scores = _get_windows(scores, 2).max(1)[mirror_indices.clip(0, len(scores) - 1)]
        is_deviant &= mirror_scores < 0.4 * scores
    return is_deviant


def _find_stuck_detectors(sinogram: np.ndarray) -> np.ndarray:
    # Constant detectors at either end are padding, or air without noise.
    low, high = compute_value_range(sinogram)
    spreads = np.fmax.reduce(sinogram, 1) - np.fmin.reduce(sinogram, 1)
    is_varying = spreads > _MIN_RELATIVE_OFFSET * (high - low)
    is_enclosed = np.maximum.accumulate(is_varying) & np.maximum.accumulate(is_varying[::-1])[::-1]
    # Without noise, a few views can also leave a detector in the air between two objects.
    is_in_air = (np.fmax.reduce(sinogram, 1) == 0) & (estimate_ray_noise(sinogram) == 0)
    return is_enclosed & (spreads == 0) & (np.isfinite(sinogram).sum(1) > 3) & ~is_in_air


def _estimate_offsets(sinogram: np.ndarray, angles: np.ndarray) -> np.ndarray:
    """A Wiener estimate from the median second difference over the views."""
    low, high = compute_value_range(sinogram)
    detector_count, view_count = sinogram.shape
    curvatures = np.diff(interpolate_missing_rays(sinogram), 2, axis=0)
    # Stripes are common to both halves of the scan, whereas the noise and the object's detail are not.
    first, second = (
        np.diff(np.median(half, 1), 2) for half in np.array_split(curvatures[:, angles.argsort()], 2, 1)
    )
    common_std, difference_std = (compute_robust_std(first + sign * second) / 2 for sign in (1, -1))
    offset_std = math.sqrt(max(0, common_std**2 - difference_std**2) / math.comb(8, 4))
    if common_std <= _MIN_STRIPE_RATIO * difference_std or offset_std <= _MIN_RELATIVE_OFFSET * (high - low):
        return np.zeros(detector_count)
    stripes = (first + second).clip(-6 * common_std, 6 * common_std)
    # `stripes` starts at detector 2, so the axis c is at index 2c − 4 of its convolution with itself.
    correlations = np.convolve(stripes, stripes)
    is_near_axis = np.abs(np.arange(len(correlations)) + 4 - 2 * estimate_centre(sinogram, angles)) <= 1
    if correlations[is_near_axis].max(initial=0) > _MAX_MIRROR_CORRELATION * stripes @ stripes:
        return np.zeros(detector_count)
    medians = np.median(curvatures, 1)
    # The median also holds the object's mean curvature, which is large only at a few edges.
    variances = (1.25 * compute_robust_std(curvatures - medians[:, None], 1)) ** 2 / view_count
    variances += offset_std**2 / 4 + np.maximum(0, medians**2 - 6 * (3.5 * offset_std) ** 2)
    second_difference = np.diff(np.eye(detector_count), 2, axis=0)
    covariance = second_difference @ second_difference.T + np.diag(variances / offset_std**2)
    return second_difference.T @ np.linalg.solve(covariance, medians)
