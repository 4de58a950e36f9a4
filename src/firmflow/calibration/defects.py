"""Pixels that measure nothing of the scene: stuck and dead pixels, and black or white margins and captions.

They hold zero or their channel's lowest or highest value. So does a clipped part of the scene, but its
surroundings approach that value gradually, whereas a defect has a step around it of many times the local slope.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from firmflow.calibration.problem import Problem
from firmflow.measurement import MAX_DEFECT_AREA
from firmflow.operators.imaging import ConvolutionOperator, Missing

_MIN_STEP_TO_SLOPE = 5.0
_MAX_STEP_TO_SLOPE = 100.0
# Once an image is known to have defects, a smaller step suffices.
_RELAXED_STEP_TO_SLOPE = 1.5
# An overlay's ratio is a mean over its whole outline, so it varies less.
_OVERLAY_STEP_TO_SLOPE = 2.5
# With a narrow kernel a few such pixels can be glints or stars, but not many, nor most of the isolated extremes.
_MIN_DEFECT_COUNT = 8
_MIN_DEFECT_FRACTION = 0.25
_MAX_WIDE_KERNEL_PEAK = 0.2
# A smaller slope, in steps of integer data, means a noiseless graphic, whose single pixels are intended.
_MIN_NOISY_SLOPE = 0.5
_WINDOW_SIZE = 5
_DISTANCES = np.hypot(*np.indices((_WINDOW_SIZE, _WINDOW_SIZE)) - _WINDOW_SIZE // 2)
_HALO_WEIGHT = 3.0
_CAPTION_WINDOW_SIZE = 9
_MIN_PAIR_COUNT = 12
_CHUNK_SIZE = 2**16


class _Components(NamedTuple):
    """The connected regions of extreme values in one plane. The other arrays are indexed by label, from 1."""

    labels: np.ndarray
    area: np.ndarray
    step_count: np.ndarray
    step_to_slope: np.ndarray


def mask_defects(problem: Problem) -> Problem:
    """Mark defects as missing. Under a blur or a downsampling, do so for margins and captions too."""
    operator = problem.operator
    if not isinstance(operator, ConvolutionOperator) or min(problem.y.shape[2:]) < _WINDOW_SIZE:
        return problem
    convolution = operator.convolution
    if problem.is_noise_specified and convolution.is_identity:
        return problem  # The user's noise describes every value, and without a blur a defect harms no other pixel.
    is_kernel_wide = bool(convolution.kernel.max() * convolution.factor**2 <= _MAX_WIDE_KERNEL_PEAK)
    y = (problem.y.float() if problem.y.dtype == torch.bfloat16 else problem.y).cpu().numpy()
    valid_mask = operator.for_data(problem.y).boolean_mask
    is_valid = None if valid_mask is None else np.broadcast_to(valid_mask.cpu().numpy(), y.shape)
    defects, overlays = np.zeros((2, len(y), 1, *y.shape[2:]), bool)
    for image, channel in np.ndindex(y.shape[:2]):
        plane, plane_mask = y[image, channel], None if is_valid is None else is_valid[image, channel]
        if (components := _find_extreme_components(plane, plane_mask, is_kernel_wide)) is not None:
            defects[image, 0] |= _select_defects(components, is_kernel_wide)
            if not convolution.is_identity:
                overlays[image, 0] |= _select_overlays(components)
    if overlays.any():
        from scipy import ndimage

        # Small components beside a caption are its dots and accents.
        overlays |= defects & ndimage.maximum_filter(overlays, _CAPTION_WINDOW_SIZE, axes=(2, 3))
    if (count := np.count_nonzero(defects & ~overlays)) > 0:
        problem = _add_mask(problem, defects, f"{count:,} stuck or dead pixel(s) were filled in.")
    if (count := np.count_nonzero(overlays)) > 0:
        problem = _add_mask(
            problem, overlays, f"{count:,} pixels of a margin or caption were left unchanged."
        )
        problem = replace(problem, preserved_mask=torch.from_numpy(overlays))
    return problem


def _add_mask(problem: Problem, mask: np.ndarray, notice: str) -> Problem:
    assert isinstance(problem.operator, ConvolutionOperator)
    return problem.with_correction(notice, operator=problem.operator.compose(Missing(torch.from_numpy(mask))))


def _find_extreme_components(
    plane: np.ndarray, valid_mask: np.ndarray | None, is_kernel_wide: bool
) -> _Components | None:
    """Return None if no extreme pixel has a large step, which is the usual case and is quick to decide."""
    values = plane if valid_mask is None else plane[valid_mask]
    if values.size == 0:
        return None
    is_extreme = (plane == values.min()) | (plane == values.max()) | (plane == 0)
    is_ordinary = ~is_extreme
    if valid_mask is not None:
        is_extreme, is_ordinary = is_extreme & valid_mask, is_ordinary & valid_mask
    padded = np.pad(is_ordinary, 1)
    is_adjacent = padded[:-2, 1:-1] | padded[2:, 1:-1] | padded[1:-1, :-2] | padded[1:-1, 2:]
    boundary = np.nonzero(is_extreme & is_adjacent)
    if boundary[0].size == 0:
        return None
    steps, slopes = _measure_steps(plane, is_ordinary, boundary)
    min_slope = _MIN_NOISY_SLOPE * np.issubdtype(plane.dtype, np.integer)
    is_measurable = np.isfinite(slopes) & (is_kernel_wide | (slopes > min_slope))
    slopes = np.maximum(slopes, min_slope)
    if not (is_measurable & (steps > _MIN_STEP_TO_SLOPE * slopes)).any():
        return None

    from scipy import ndimage  # Slow to import, and most images return above.

    labels, count = ndimage.label(is_extreme, np.ones((3, 3)))
    step_labels = labels[boundary][is_measurable]
    ratios = steps[is_measurable] / np.maximum(slopes, steps / _MAX_STEP_TO_SLOPE)[is_measurable]
    step_count = np.bincount(step_labels, minlength=count + 1)
    geometric_mean = np.exp(np.bincount(step_labels, np.log(ratios), count + 1) / step_count.clip(1))
    area = np.bincount(labels.ravel())
    area[0] = 0
    return _Components(labels, area, step_count, geometric_mean)


def _measure_steps(
    plane: np.ndarray, is_ordinary: np.ndarray, positions: tuple[np.ndarray, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Return each position's smallest step to an ordinary neighbour, and the mean slope between ordinary pixels.

    The slope is NaN where the window has too few pairs of them.
    """
    value_windows, mask_windows = (
        sliding_window_view(np.pad(array, _WINDOW_SIZE // 2), (_WINDOW_SIZE, _WINDOW_SIZE))
        for array in (plane, is_ordinary)
    )
    steps, slopes = [], []
    for start in range(0, len(positions[0]), _CHUNK_SIZE):
        chunk = tuple(axis[start : start + _CHUNK_SIZE] for axis in positions)
        windows = np.where(mask_windows[chunk], value_windows[chunk].astype(float), np.nan)
        offsets = np.abs(windows - plane[chunk][:, None, None])
        steps.append(np.nanmin(offsets[:, 1:-1, 1:-1], (1, 2)))
        differences = np.abs(np.hstack([np.diff(windows, axis=i).reshape(len(windows), -1) for i in (1, 2)]))
        slope = _average_finite(differences, _MIN_PAIR_COUNT)
        # A star raises its four neighbours above the window's outer ring, and a defect does not.
        halo = _average_finite(offsets[:, _DISTANCES >= 2], 1) - _average_finite(
            offsets[:, _DISTANCES == 1], 1
        )
        slopes.append(np.maximum(slope, _HALO_WEIGHT * np.nan_to_num(halo)))
    return np.concatenate(steps), np.concatenate(slopes)


def _average_finite(values: np.ndarray, min_count: int) -> np.ndarray:
    """Each row's mean without its NaNs; NaN if fewer than `min_count` values remain."""
    counts = np.isfinite(values).sum(1)
    return np.nansum(values, 1) / np.where(counts < min_count, np.nan, counts)


def _select_defects(components: _Components, is_kernel_wide: bool) -> np.ndarray:
    is_small = (components.area > 0) & (components.area <= MAX_DEFECT_AREA)
    is_defect = is_small & (components.step_to_slope > _MIN_STEP_TO_SLOPE)
    if is_defect.sum() >= max(_MIN_DEFECT_COUNT, _MIN_DEFECT_FRACTION * is_small.sum()):
        return (is_small & (components.step_to_slope > _RELAXED_STEP_TO_SLOPE))[components.labels]
    return (is_defect & is_kernel_wide)[components.labels]


def _select_overlays(components: _Components) -> np.ndarray:
    is_large = (components.area > MAX_DEFECT_AREA) & (components.step_count > MAX_DEFECT_AREA)
    return (is_large & (components.step_to_slope > _OVERLAY_STEP_TO_SLOPE))[components.labels]
