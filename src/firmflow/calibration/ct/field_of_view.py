"""The size of the tomogram, and the unknown border that an object wider than the detector needs."""

import math
from dataclasses import replace

import numpy as np

from firmflow.blind.sinograms import (
    compute_robust_std,
    find_object_extent,
    interpolate_missing_rays,
    is_truncated,
)
from firmflow.calibration.ct.scan import compute_mean_sinogram, copy_sinograms, get_angles, get_radon
from firmflow.calibration.problem import Problem
from firmflow.operators.radon import MAX_PIXEL_VIEWS, count_diagonal_detectors

# The best margin, as a fraction of the detector count, against the mean view's ends over its middle. A wider
# one spreads the object's mass too far, and a narrower one piles it up at the border.
_END_RATIOS = 0.2, 0.55, 0.85, 1.05
_MARGIN_FRACTIONS = 0.07, 0.125, 0.375, 0.45
# The air that a crop keeps around the object, as a fraction of its radius.
_CROP_PADDING = 0.1
# A crop may omit rays below this fraction of the peak, which covers a real detector's offsets.
_MIN_CROP_LEVEL = 0.03
_MAX_ALIGNED_ANGLE = 0.5
_NEIGHBOUR_ANGLE = 10.0
_MIN_STEP_RATIO = 1.35


def crop_detectors(problem: Problem) -> Problem:
    """Keep the detectors around the axis that a smaller size covers.

    That size is the specified one or, if all detectors would exceed the limit on the matrix, the object's.
    """
    operator, (detector_count, view_count) = get_radon(problem), problem.y.shape[2:]
    centre, max_side = operator.get_centre(detector_count), math.isqrt(MAX_PIXEL_VIEWS // view_count)
    if operator.size is not None:
        if operator.accepts_shape(detector_count, view_count):
            return problem
        side = operator.size[0]
    else:
        if _infer_side(problem) <= max_side:
            return problem
        first, last = find_object_extent(
            interpolate_missing_rays(compute_mean_sinogram(problem)), _MIN_CROP_LEVEL
        )
        side = math.ceil(2 * (1 + _CROP_PADDING) * max(centre - first, last - centre))
        if side > max_side:
            return problem
    start = min(max(0, round(centre) - side // 2), detector_count - side)
    return problem.with_correction(
        f"The tomogram has a side of {side}, so only detectors {start} to {start + side - 1} are used.",
        y=problem.y[:, :, start : start + side],
        operator=operator.with_geometry(size=side, centre=centre - start),
    )


def infer_size(problem: Problem) -> Problem:
    """Set an unspecified size: n for ⌈√2·n⌉ detectors and an object inside an n×n square, else their count."""
    operator = get_radon(problem)
    return (
        replace(problem, operator=operator.with_geometry(size=_infer_side(problem)))
        if operator.size is None
        else problem
    )


def _infer_side(problem: Problem) -> int:
    detector_count = problem.y.shape[2]
    side = math.floor(detector_count / math.sqrt(2))
    is_square = count_diagonal_detectors(side) == detector_count and _is_inside_square(problem, side)
    return side if is_square else detector_count


def _is_inside_square(problem: Problem, side: int) -> bool:
    """The square's projection has a known width at each angle. Detectors outside it measure only noise."""
    sinograms, radians = copy_sinograms(problem), np.deg2rad(get_angles(problem))
    detector_count = sinograms.shape[1]
    half_widths = side / 2 * (np.abs(np.cos(radians)) + np.abs(np.sin(radians))) + 2
    distances = np.abs(np.arange(detector_count) - get_radon(problem).get_centre(detector_count))
    is_outside, is_measured = distances[:, None] > half_widths, np.isfinite(sinograms)
    outside, inside = sinograms[is_outside & is_measured], sinograms[~is_outside & is_measured]
    if outside.size == 0 or inside.size == 0:
        return outside.size == 0
    # A small protrusion from the square hardly changes the mean.
    if np.abs(outside).max() > 7 * compute_robust_std(outside) + 0.05 * np.abs(inside).max():
        return False
    return abs(outside.mean()) <= max(0.002 * abs(inside.mean()), 4 * outside.std() / math.sqrt(outside.size))


def add_unknown_border(problem: Problem) -> Problem:
    """Extend x past the result if the object is wider than the detector."""
    operator, sinogram = get_radon(problem), compute_mean_sinogram(problem)
    if operator.size is None or not is_truncated(sinogram):
        return problem
    profile, quarter = interpolate_missing_rays(sinogram).mean(1), len(sinogram) // 4
    end_level, middle_level = (profile[0] + profile[-1]) / 2, profile[quarter:-quarter].mean()
    end_ratio = end_level / middle_level if middle_level > 0 else math.inf
    grid_side = len(sinogram) * (1 + 2 * np.interp(end_ratio, _END_RATIOS, _MARGIN_FRACTIONS))
    max_side = math.isqrt(MAX_PIXEL_VIEWS // sinogram.shape[1])
    margin = int(min(grid_side - min(operator.size), max_side - max(operator.size))) // 2
    if margin < 1:
        return problem
    return problem.with_correction(
        f"The object is wider than the detector, so {margin} pixels past each side are estimated too.",
        operator=operator.with_geometry(margin=margin),
    )


def is_cropped_square(problem: Problem) -> bool:
    """Whether y is scikit-image's `circle=True` sinogram of an image that is not zero outside the circle.

    The operator is then exact, although the views are cut off. The outermost ray of an axis-aligned view runs
    along the image's side, and half of it leaves the image at a slightly different angle.
    """
    sinogram, angles = interpolate_missing_rays(compute_mean_sinogram(problem)), get_angles(problem)
    ends, directions = np.abs(np.r_[sinogram[0], sinogram[-1]]), np.r_[angles, angles + 180]
    aligned = np.flatnonzero(np.abs((directions + 45) % 90 - 45) < _MAX_ALIGNED_ANGLE)
    differences = (directions - directions[aligned, None] + 180) % 360 - 180
    differences[np.abs(differences) < _MAX_ALIGNED_ANGLE] = math.inf
    neighbours = [np.abs(differences - sign * _NEIGHBOUR_ANGLE).argmin(1) for sign in (-1, 1)]
    has_step = ends[aligned].sum() > _MIN_STEP_RATIO * ends[neighbours].sum() / 2
    return bool(has_step) and is_truncated(np.abs(sinogram))
