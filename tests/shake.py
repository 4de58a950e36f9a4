"""A free-form kernel for tests, and a comparison of kernels."""

import numpy as np
from scipy import signal

from firmflow.operators.kernels import rasterise_trajectory

_TIME = np.linspace(-1, 1, 200)
SHAKE_KERNEL = rasterise_trajectory(np.stack([8 * _TIME**2 - 3, 7 * _TIME + 2 * np.sin(3 * _TIME)], 1))


def compute_similarity(first, second):
    """The maximum of the normalised cross-correlation, after smoothing that hides a subpixel shift."""
    first, second = (signal.convolve(kernel, np.outer([1, 2, 1], [1, 2, 1])) for kernel in (first, second))
    return signal.correlate(first, second).max() / np.linalg.norm(first) / np.linalg.norm(second)
