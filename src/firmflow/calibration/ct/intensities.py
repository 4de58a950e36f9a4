"""The level of the rays that pass through air: the open beam of raw intensities, or an offset of line integrals."""

import math
from typing import NamedTuple

import numpy as np

from firmflow.blind.sinograms import compute_robust_std, compute_value_range, interpolate_missing_rays
from firmflow.calibration.ct.scan import convert_to_batch, copy_sinograms
from firmflow.calibration.problem import Problem
from firmflow.errors import InputError

# Air must reach this fraction of the views' ends.
_MIN_AIR_FRACTION = 0.25
# The next three are fractions of the sinogram's range.
_AIR_TOLERANCE = 0.02
_MAX_AIR_RISE = 0.02
_MIN_OFFSET = 0.001
# The tail of a soft edge is not an offset: its level is at most this multiple of its rise.
_MAX_TAIL_RATIO = 5.0
# The open beam is at least this fraction of the range of raw intensities, which are not negative.
_MIN_OPEN_BEAM = 0.9


class _Air(NamedTuple):
    """The lowest plateau at the ends of the views. `uncertainty` bounds the error of `level`."""

    level: float
    uncertainty: float
    noise_std: float


def convert_raw_intensities(problem: Problem) -> Problem:
    """Replace intensities I by −log(I/I₀), if the ends of the views are a bright plateau I₀."""
    sinograms = copy_sinograms(problem)
    open_beams = np.array([_find_open_beam(sinogram) for sinogram in sinograms])
    # A slice that misses the object has no contrast, and so no evidence.
    is_raw = np.isfinite(open_beams)
    if 2 * is_raw.sum() < len(sinograms):
        return problem
    if problem.is_noise_specified:
        raise InputError(
            "The sinogram holds raw intensities, whose noise changes with the logarithm. Omit `noise`, or pass "
            "the line integrals −log(I/I₀) and their noise."
        )
    open_beams[~is_raw] = [compute_value_range(sinogram)[1] for sinogram in sinograms[~is_raw]]
    return problem.with_correction(
        "The sinogram holds raw intensities, so it is converted to line integrals with an open beam of "
        f"{np.median(open_beams):.4g}.",
        y=convert_to_batch(compute_line_integrals(sinograms, open_beams[:, None, None]), problem),
    )


def compute_line_integrals(intensities: np.ndarray, open_beam: np.ndarray) -> np.ndarray:
    """−log(`intensities`/`open_beam`), with NaN where either is not positive."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where((intensities > 0) & (open_beam > 0), np.log(open_beam / intensities), np.nan)


def subtract_air_level(problem: Problem) -> Problem:
    """Subtract each slice's constant offset, if the rays through air show one."""
    sinograms = copy_sinograms(problem)
    offsets = np.array([_find_offset(sinogram) for sinogram in sinograms])
    if not offsets.any():
        return problem
    return problem.with_correction(
        f"Rays through air measure {np.median(offsets[offsets != 0]):.3g}, so that offset is subtracted.",
        y=convert_to_batch(sinograms - offsets[:, None, None], problem),
    )


def _find_open_beam(sinogram: np.ndarray) -> float:
    """I₀, or NaN if the sinogram does not look like intensities."""
    low, high = compute_value_range(sinogram)
    if high < _MIN_OPEN_BEAM * (high - low) or (air := _find_air(-sinogram)) is None:
        return math.nan
    has_object = -air.level - low > 5 * air.noise_std
    return -air.level if has_object and air.level < 0 else math.nan


def _find_offset(sinogram: np.ndarray) -> float:
    if (air := _find_air(sinogram)) is None:
        return 0.0
    low, high = compute_value_range(sinogram)
    has_object = high - air.level > 5 * air.noise_std
    return (
        air.level if has_object and abs(air.level) > max(air.uncertainty, _MIN_OFFSET * (high - low)) else 0.0
    )


def _find_air(sinogram: np.ndarray) -> _Air | None:
    low, high = compute_value_range(sinogram)
    width = max(4, len(sinogram) // 32)
    sinogram = interpolate_missing_rays(sinogram[:, np.isfinite(sinogram).any(0)])
    ends = np.hstack([sinogram[:width], sinogram[: -width - 1 : -1]])
    noise_std = float(compute_robust_std(np.diff(ends, 2, axis=0))) / math.sqrt(6)
    means, tolerance = ends.mean(0), _AIR_TOLERANCE * (high - low)
    is_air = means <= np.quantile(means, 0.1) + 4 * noise_std / math.sqrt(width) + tolerance
    outer, inner = ends[: width // 2, is_air], ends[width // 2 :, is_air]
    level, standard_error = float(np.median(outer)), 1.25 * noise_std / math.sqrt(outer.size)
    rise = max(0.0, abs(np.median(inner) - level) - 3 * standard_error)
    is_lowest = level - low <= 3 * noise_std + 2 * tolerance
    if is_air.mean() < _MIN_AIR_FRACTION or rise > _MAX_AIR_RISE * (high - low) or not is_lowest:
        return None
    return _Air(level, 5 * standard_error + _MAX_TAIL_RATIO * rise, noise_std)
