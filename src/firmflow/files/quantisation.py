"""Conversion of floats to integers, by rounding or dithering."""

import math

import numpy as np

from firmflow.files.write_options import Dither

_STRIP_VALUE_COUNT = 2**16
# In levels per pixel. Below this slope, rounding gives bands that are more than 4 pixels wide.
_MAX_BANDING_SLOPE = 0.25
# The R2 low-discrepancy sequence advances by the inverse powers of the plastic number.
_PLASTIC_NUMBER = 1.324717957244746
_GOLDEN_RATIO = 1.618033988749895


def store_values(
    values: np.ndarray,
    out: np.ndarray,
    limits: tuple[int, int] | None,
    gain: float = 1,
    dither: Dither = False,
) -> None:
    """Copy `gain` times the (P, H, W, …) `values` to `out`, as integers within `limits` if there are limits.

    With `dither`, a value is rounded up where its fractional part exceeds a threshold that is equidistributed
    on [0, 1). The mean is then unbiased, and integers are unchanged. The thresholds depend only on the
    position, and the channels share them, so grey stays neutral. Dithering doubles the squared error of
    rounding, so "smooth" restricts it to shallow gradients.
    """
    if limits is None:
        out[...] = values
        return
    # float64 rounds the upper limit of a 64-bit integer up, out of range.
    low, high = limits[0], limits[1] if limits[1] < 2**53 else math.nextafter(limits[1], 0)
    # Strips avoid a temporary array larger than `out`. float64 represents every 32-bit integer.
    strip_height = max(1, _STRIP_VALUE_COUNT // math.prod(values.shape[2:]))
    for plane_index, (source, target) in enumerate(zip(values, out, strict=True)):
        for top in range(0, len(source), strip_height):
            strip = np.multiply(source[top : top + strip_height], gain, dtype=np.float64)
            np.fmin(np.fmax(strip, low, out=strip), high, out=strip)
            if dither:
                floor = np.floor(strip)
                dithered = floor + (strip - floor > _make_thresholds(plane_index, top, strip.shape))
                is_selected = (
                    dither is True or gain * _compute_slopes(source, top, len(strip)) < _MAX_BANDING_SLOPE
                )
                np.copyto(strip, dithered, where=is_selected)
            target[top : top + strip_height] = np.rint(strip, out=strip)


def _compute_slopes(plane: np.ndarray, top: int, height: int) -> np.ndarray:
    """Return the larger absolute difference from the upper and left neighbours, for `height` rows from `top`."""
    strip = plane[top : top + height]
    vertical = np.diff(strip, axis=0, prepend=plane[None, max(top - 1, 0)])
    horizontal = np.diff(strip, axis=1, prepend=strip[:, :1])
    return np.maximum(np.abs(vertical), np.abs(horizontal))


def _make_thresholds(plane_index: int, top: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return thresholds for a strip that starts at row `top`. Their error is mostly at high frequencies."""
    rows, columns = np.ogrid[top : top + shape[0], : shape[1]]
    phases = columns / _PLASTIC_NUMBER + (rows / _PLASTIC_NUMBER**2 + plane_index / _GOLDEN_RATIO + 0.5)
    return (phases - np.floor(phases)).reshape(shape[:2] + (1,) * (len(shape) - 2))
