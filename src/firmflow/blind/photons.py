"""Estimate the photon noise of a volume, and a lower bound on its intensities.

The product of second differences along all three axes removes nearly all of a blurred signal and keeps white
noise. Its energy in each cell is fitted as a linear function of the cell's mean, by a robust gamma regression.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from firmflow.measurement.noise import Photons
from firmflow.numerics.cells import CELL_SIZE, compute_cell_means

_BLOCK_SIZE = (18, 66, 66)
_MAX_BLOCK_COUNT = 64
_FIT_ITERATIONS = 12
# A cell's energy is clipped at this multiple of its fitted variance. Few cells of pure noise reach it.
_MAX_ENERGY_RATIO = 4.0
_DENSITY_GAIN = 5.0


@dataclass(frozen=True, eq=False)
class CellStatistics:
    """The mean and the noise energy of cells from blocks that are spread over a volume."""

    means: np.ndarray
    energies: np.ndarray

    @classmethod
    def from_volume(cls, y: Tensor) -> Self:
        """`y` is (Z, Y, X), of any real dtype."""
        counts = [math.ceil(side / block) for side, block in zip(y.shape, _BLOCK_SIZE, strict=True)]
        spans = (
            [slice(start, start + block) for start in np.linspace(0, max(0, side - block), count).astype(int)]
            for side, block, count in zip(y.shape, _BLOCK_SIZE, counts, strict=True)
        )
        regions = list(product(*spans))
        indices = np.random.default_rng(0).permutation(len(regions))[:_MAX_BLOCK_COUNT]
        means, energies = torch.cat([_measure_block(y[regions[index]]) for index in indices], 1).numpy()
        return cls(means, energies)

    def fit_photons(self) -> Photons:
        """Return the noise model. Its offset is where the fitted variance is zero, within 0 to the darkest cell."""
        # Constant cells are saturated or padded, or hold no photon.
        is_noisy = self.energies > 0
        if not is_noisy.any():
            return Photons(np.finfo(float).tiny, 0, float(self.means.min()))
        low = self.means.min()
        heights, energies = self.means[is_noisy] - low, self.energies[is_noisy]
        height_unit, energy_unit = heights.mean() or 1, energies.mean()
        slope, intercept = _fit_line(heights / height_unit, energies / energy_unit)
        gain = slope * energy_unit / height_unit
        offset = min(low, max(0, low - intercept * energy_unit / gain))
        return Photons(
            gain, math.sqrt(max(0, intercept * energy_unit - gain * (low - offset))), float(offset)
        )

    def compute_lower_bound(self, offset: float, haze_ratio: float) -> float:
        """Return a lower bound on x.

        Arguments:
            offset: The level that y is expected to have in the dark. It is ignored if y is clearly below it.
            haze_ratio: The largest plausible haze in the darkest cells, relative to the mean level above them.
        """
        is_dark = self.means <= np.quantile(self.means, 0.2)
        standard_error = math.sqrt(self.energies[is_dark].mean() / math.prod(CELL_SIZE))
        # Noise alone puts this quantile two standard errors below the dark level.
        dark_level = float(np.quantile(self.means, 0.02)) + 1.5 * standard_error
        bound = dark_level - haze_ratio * max(0.0, float(self.means.mean()) - dark_level)
        # A dense specimen leaves no cell empty, and shows as a median that is clearly above the dark level.
        density = float(np.median(self.means)) - dark_level - standard_error
        bound -= _DENSITY_GAIN * max(0.0, density)
        return bound if offset > dark_level + 3 * standard_error else max(bound, offset)


def _measure_block(block: Tensor) -> Tensor:
    """Return the means and the energies of the block's cells, (2, n)."""
    values = detail = block.to("cpu", torch.float64)
    for axis, side in enumerate(block.shape):
        if side >= 3:
            detail, values = detail.diff(2, axis) / math.sqrt(6), values.narrow(axis, 1, side - 2)
    return compute_cell_means(torch.stack([values, detail.square()])[None])[0].flatten(1)


def _fit_line(heights: np.ndarray, energies: np.ndarray) -> tuple[float, float]:
    """Return the positive slope and intercept of the variance. Both arguments have a mean of about 1."""
    design = np.stack([heights, np.ones_like(heights)], 1)
    parameters = np.array([0.5, 0.5])
    for _ in range(_FIT_ITERATIONS):
        variance = design @ parameters
        # The added constant keeps a few nearly empty cells from determining the fit.
        weighted = design / (variance + 0.1 * np.median(variance))[:, None] ** 2
        matrix, target = weighted.T @ design, weighted.T @ energies.clip(max=_MAX_ENERGY_RATIO * variance)
        parameters = np.linalg.lstsq(matrix, target)[0]
        if parameters.min() <= 0:
            parameters = np.where(parameters > 0, target / matrix.diagonal().clip(1e-300), 0)
        parameters = parameters.clip(1e-9)
    return float(parameters[0]), float(parameters[1])
