"""Each image's intensity range, from a bounded sample of its initial estimate."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from firmflow.measurement import scaling
from firmflow.restoration.input_batch import InputBatch


@dataclass(frozen=True, eq=False)
class IntensitySample:
    """Values from all tiles of one image, in the user's units.

    Attributes:
        values: Of the initial estimate, (C, n).
        detail_residual: Of y minus the initial estimate, (C, n); zero unless y holds pixels.
    """

    values: np.ndarray
    detail_residual: np.ndarray
    is_complex: bool

    def find_range(self, noise_std: float = math.inf) -> tuple[float, float]:
        """The offset b and scale a. Without `noise_std`, in x's units, they are provisional: outliers count."""
        return scaling.compute_offset_and_scale(self.values, self.is_complex, noise_std)


def sample_intensities(batch: InputBatch) -> list[IntensitySample]:
    """One sample for each image. It does not depend on the noise level."""
    tile_fraction, factor = 1 / len(batch.tiles), batch.scale_factor
    values, residuals = [], []
    for operator, y, initial_estimate in batch.initialise_tiles():
        if operator.valid_mask is not None and not operator.valid_mask.any():
            continue
        estimate = initial_estimate[(..., *operator.output_region)]
        decimated = estimate[..., ::factor, ::factor]
        is_comparable = operator.has_pixel_data and decimated.shape == y.shape
        residual = operator.apply_mask(y - decimated) if is_comparable else torch.zeros_like(decimated)
        values.append([scaling.subsample_values(image, tile_fraction) for image in estimate])
        residuals.append([scaling.subsample_values(image, tile_fraction) for image in residual])
    return [
        IntensitySample(image_values, image_residual, batch.operator.is_complex)
        for image_values, image_residual in zip(
            np.concatenate(values, -1), np.concatenate(residuals, -1), strict=True
        )
    ]
