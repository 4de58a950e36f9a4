"""Intensity normalisation, from data of any range to the model's: x = a·x′ + b, with x′ mostly in [−1, 1].

a and b come from the 0.5 and 99.5 percentiles of the initial estimate. The model receives (y − b·A1)/a and σ/a.
"""

import math
import warnings
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from firmflow.errors import InputError

_MAX_SAMPLE_COUNT = 40_000
# Relative to a fixed 8-bit range, 16-bit data are 257 times as wide, and floats from 0 to 1 are 1/255 as wide.
_MAX_RANGE_RATIO = 7.0
_MIN_RANGE_RATIO = 0.01


@dataclass(frozen=True)
class NoiseLevel:
    """A noise level as the user specifies it: in y's units, or as a fraction of the range."""

    value: float
    is_relative: bool = False

    @classmethod
    def parse(cls, noise: float | str | NoiseLevel) -> NoiseLevel:
        """From a number, or from text such as "2.5" or "1%"."""
        if isinstance(noise, NoiseLevel):
            return noise
        is_relative = isinstance(noise, str) and noise.strip().endswith("%")
        try:
            value = float(noise.strip().removesuffix("%") if isinstance(noise, str) else noise)
        except TypeError, ValueError:
            value = math.nan
        if not 0 <= value < math.inf:
            raise InputError(
                f"The noise must be a non-negative number such as 2.5, or a percentage such as 1%, "
                f"not {noise!r}."
            )
        return cls(value / 100 if is_relative else value, is_relative)

    def to_sigma(self, full_range: float) -> float:
        """σ in y's units, if 100 % is `full_range`."""
        return self.value * full_range if self.is_relative else self.value


def subsample_values(image: Tensor, fraction: float = 1.0) -> np.ndarray:
    """A subsample (C, n) of `image`, (C, H, W), for percentiles. The image is `fraction` of the full one."""
    stride = math.ceil(math.sqrt(image[0].numel() / (fraction * _MAX_SAMPLE_COUNT)))
    return image[:, ::stride, ::stride].cpu().numpy().reshape(len(image), -1).copy()


def compute_offset_and_scale(
    values: np.ndarray, is_complex: bool = False, noise_std: float = math.inf
) -> tuple[float, float]:
    """b and a for the values, (C, n), of an initial estimate. b is 0 for a complex one.

    If `noise_std` is finite, a small region many times brighter than the scene is excluded from the range.
    """
    if is_complex:
        return 0.0, float(np.percentile(np.hypot(*values), 99.5))
    low, first_quartile, third_quartile, high = np.percentile(values, [0.5, 25, 75, 99.5]).tolist()
    robust_range = 2 * (third_quartile - first_quartile)
    # Smoothed noise alone has a robust range of σ/2, so a range below σ does not indicate a scene.
    has_bright_outliers = robust_range > noise_std and np.ptp(values) > 20 * max(robust_range, 10 * noise_std)
    if has_bright_outliers and np.mean(np.abs(values - first_quartile) > 10 * robust_range) < 0.05:
        low, high = max(low, first_quartile - robust_range), min(high, third_quartile + robust_range)
    return convert_range(low, high)


def compute_min_scale(detail_residual: np.ndarray) -> float:
    """The lower bound on a, from y minus the initial estimate.

    Smoothing flattens a halftone or fine stripes, which would then lie far outside the range.
    """
    return float(np.percentile(np.abs(detail_residual), 80))


def convert_range(low: float, high: float) -> tuple[float, float]:
    """The b and a that map `low` and `high` to −1 and 1."""
    return (high + low) / 2, (high - low) / 2


def convert_fixed_range(
    fixed_range: tuple[float, float], offset: float, scale: float, is_integer: bool
) -> tuple[float, float]:
    """The b and a of a model's `fixed_range`, validated against the `offset` and `scale` of the data."""
    b, a = convert_range(*fixed_range)
    message = (
        f"This model is for values from {fixed_range[0]:g} to {fixed_range[1]:g}, but the image ranges "
        f"from about {offset - scale:.5g} to {offset + scale:.5g}. "
        "Scale the image and its noise to the model's range."
    )
    if abs(offset - b) + scale > _MAX_RANGE_RATIO * a:
        raise InputError(message)
    if not is_integer and 0 < scale < _MIN_RANGE_RATIO * a:
        warnings.warn(message, stacklevel=2)
    return b, a


def get_full_range(bit_depth: int | None, scale: float) -> float:
    """The σ that corresponds to 100 %: 255 for 8-bit data, and the normalisation's range 2a otherwise."""
    return 255.0 if bit_depth == 8 else 2 * scale
