"""The variance from the two large parts of a scan's null space: a missing wedge, and the object outside the detector.

Their errors extend across the image, past the range over which the model judges its own. The constants are fitted
to simulated scans of phantoms and of the validation photographs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftfreq, rfftfreq

from firmflow.numerics import filters

# The model's own std suffices for a wedge of up to this many degrees.
_MAX_BRIDGED_WIDTH = 20.0
# A wedge that is wider by this many degrees has as much error as the model restores in it.
_UNIT_EXCESS_WIDTH = 45.0
# The object's finite size determines lower frequencies, in cycles for each image, even inside the wedge.
_MIN_CYCLE_COUNT = 2.0
# The std of the Gaussian window for the local energy, as a fraction of the image's side.
_WINDOW_FRACTION = 0.05
# The error at the axis, relative to the root mean square value: a constant, plus a multiple of margin / detector count.
_TRUNCATION_ERRORS = 0.04, 0.16
_MAX_BORDER_FACTOR = 4.5


class Wedge(NamedTuple):
    """Directions without a view, in degrees. `excess_width` is `width` minus the mean spacing of the views."""

    start: float
    width: float
    excess_width: float


def find_missing_wedge(angles: Sequence[float]) -> Wedge | None:
    """The widest gap between the views, if the model cannot bridge it."""
    directions = sorted(angle % 180 for angle in angles)
    ends = [*directions[1:], directions[0] + 180]
    width, start = max((end - start, start) for start, end in zip(directions, ends, strict=True))
    excess_width = width - (180 - width) / max(1, len(angles) - 1)
    return Wedge(start, width, excess_width) if excess_width > _MAX_BRIDGED_WIDTH else None


def estimate_wedge_variance(mean: Tensor, wedge: Wedge) -> Tensor:
    """A multiple of the local energy that `mean`, (B, C, H, W), has in the wedge, all of which is inferred."""
    height, width = mean.shape[2:]
    padded = F.pad(mean - mean.mean((2, 3), keepdim=True), (0, width, 0, height))
    rows, columns = fftfreq(2 * height)[:, None], rfftfreq(2 * width)
    is_missing = (torch.atan2(-rows, columns).rad2deg() - wedge.start) % 180 < wedge.width
    is_missing &= rows.hypot(columns) > _MIN_CYCLE_COUNT / max(height, width)
    inferred = filters.apply_response(padded, is_missing.to(mean))
    window = filters.make_gaussian_response(padded, _WINDOW_FRACTION * max(height, width))
    energy = filters.apply_response(inferred.square(), window)[..., :height, :width].clamp_min(0)
    return ((wedge.excess_width - _MAX_BRIDGED_WIDTH) / _UNIT_EXCESS_WIDTH) ** 2 * energy


def estimate_truncation_variance(mean: Tensor, margin: int, detector_count: int) -> Tensor:
    """The unknown mass outside adds a smooth bias, which grows steeply towards the edge of the field of view."""
    rows, columns = (torch.arange(side).to(mean) - side // 2 for side in mean.shape[2:])
    radii = rows[:, None].hypot(columns) / (detector_count / 2)
    level = mean[..., radii < 1].square().mean(-1).sqrt()[..., None, None]
    axis_error = _TRUNCATION_ERRORS[0] + _TRUNCATION_ERRORS[1] * margin / detector_count
    return (level * axis_error * (1 + 2 * radii**6).clamp_max(_MAX_BORDER_FACTOR)).square()
