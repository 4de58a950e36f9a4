"""Estimate independent noise whose variance is linear in the intensity, from one 2-D plane.

The DCT coefficients of such noise are uncorrelated. So a block's low frequencies show whether it is smooth,
without biasing the noise energy that its high frequencies give.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from firmflow.blind.photons import CellStatistics
from firmflow.measurement.noise import Photons

_BLOCK_SIZE = 6
# The least sum of a coefficient's two indices for it to count as a high frequency.
_MIN_HIGH_FREQUENCY = 7
_MAX_BLOCK_COUNT = 40_000
_MIN_BLOCK_COUNT = 100
_INTENSITY_BIN_COUNT = 12
_SMOOTH_FRACTION = 0.3


def estimate_image_photons(plane: np.ndarray, valid_mask: np.ndarray | None = None) -> Photons | None:
    """Return the noise of `plane`, (H, W), or None if it has too few blocks that are valid and not constant."""
    if min(plane.shape) < _BLOCK_SIZE:
        return None
    stride = max(2, math.ceil(math.sqrt(plane.size / _MAX_BLOCK_COUNT)))

    def extract_blocks(values: np.ndarray) -> np.ndarray:
        return sliding_window_view(values, (_BLOCK_SIZE, _BLOCK_SIZE))[::stride, ::stride]

    blocks = extract_blocks(plane).astype(float)
    is_usable = blocks.max((2, 3)) > blocks.min((2, 3))
    if valid_mask is not None:
        is_usable &= extract_blocks(valid_mask).all((2, 3))
    if is_usable.sum() < _MIN_BLOCK_COUNT:
        return None
    means = blocks[is_usable].mean((1, 2))
    power = fft.dctn(blocks[is_usable] - means[:, None, None], axes=(1, 2), norm="ortho") ** 2
    is_high = np.indices(power.shape[1:]).sum(0) >= _MIN_HIGH_FREQUENCY
    structure = power[:, ~is_high].sum(1)
    bins = np.digitize(means, np.linspace(means.min(), means.max(), _INTENSITY_BIN_COUNT + 1)[1:-1])
    is_smooth = np.zeros(len(means), bool)
    for index in np.unique(bins):
        is_smooth[bins == index] = structure[bins == index] <= np.quantile(
            structure[bins == index], _SMOOTH_FRACTION
        )
    return CellStatistics(means[is_smooth], power[is_smooth][:, is_high].mean(1)).fit_photons()
