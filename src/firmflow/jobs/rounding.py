"""Detect results that the input's integer type cannot represent adequately."""

import math

import numpy as np

from firmflow.files.image_file import ImageFile

_MAX_SAMPLE_COUNT = 2**18
# Rounding is significant if its error exceeds both of these fractions, of the error bars and of the signal.
# A third of the error bars adds about a tenth to the variance, and unlike noise it does not average out.
_MIN_STD_FRACTION = 1 / 3
_MIN_SIGNAL_FRACTION = 0.02


def is_rounding_significant(mean: np.ndarray, std: np.ndarray, source_image: ImageFile) -> bool:
    """Return whether rounding any plane of `mean`, (P, H, W, C), adds a significant error to its `std`.

    An 8-bit image has black at 0, so its signal is its root mean square. Deeper data can have an offset, so
    their signal is their standard deviation. An 8-bit RGB or lossy image is for display, and never qualifies.
    """
    is_8_bit = source_image.bit_depth == 8
    if is_8_bit and (source_image.is_rgb or source_image.compressed):
        return False
    stride = max(1, math.isqrt(mean[0].size // _MAX_SAMPLE_COUNT))
    for values, errors in zip(mean[:, ::stride, ::stride], std[:, ::stride, ::stride], strict=True):
        signal = _compute_rms(values if is_8_bit else values - values.mean(dtype=float))
        threshold = max(_MIN_STD_FRACTION * _compute_rms(errors), _MIN_SIGNAL_FRACTION * signal)
        if _compute_rms(values - values.round()) > threshold:
            return True
    return False


def _compute_rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values, dtype=float).mean())
