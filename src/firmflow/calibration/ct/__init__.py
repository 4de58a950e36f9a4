"""Calibration of a parallel-beam CT scan. A step changes nothing unless the sinogram clearly requires it."""

from firmflow.calibration.ct import (
    angles,
    axis,
    consistency,
    detectors,
    field_of_view,
    intensities,
    orientation,
)
from firmflow.calibration.ct.scan import can_reconstruct, get_radon
from firmflow.calibration.problem import Problem
from firmflow.operators.radon import Radon

# Smaller sinograms have too few rays for the steps' statistics.
_MIN_DETECTOR_COUNT = 24
_MIN_VIEW_COUNT = 4

_STEPS = (
    intensities.convert_raw_intensities,
    angles.convert_radians,
    detectors.mask_bad_detectors,
    detectors.subtract_detector_offsets,
    intensities.subtract_air_level,
    angles.fit_angular_range,
    axis.fit_axis,
    axis.detect_resampling,
    field_of_view.crop_detectors,
    consistency.subtract_inconsistency,
    field_of_view.infer_size,
    field_of_view.add_unknown_border,
)


def calibrate_sinogram(problem: Problem) -> Problem:
    """Apply every step, if the operator is a `Radon`. An invalid y is left for the operator to reject."""
    if not isinstance(problem.operator, Radon) or not problem.y.isfinite().flatten(2).any(2).all():
        return problem
    problem = orientation.orient_sinogram(problem)
    detector_count, view_count = problem.y.shape[2:]
    if not can_reconstruct(get_radon(problem), detector_count, view_count):
        return problem
    is_small = detector_count < _MIN_DETECTOR_COUNT or view_count < _MIN_VIEW_COUNT
    if is_small or field_of_view.is_cropped_square(problem):
        return field_of_view.infer_size(problem)
    for step in _STEPS:
        problem = step(problem)
    return problem
