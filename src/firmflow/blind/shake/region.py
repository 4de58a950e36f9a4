"""A part of a photograph over which the blur is taken as uniform, and how well a kernel explains it.

A kernel's score is d·s^0.35. d is the deblurred image's edge density, and s the cost of the power spectrum's fit,
each relative to its value for no blur. Neither suffices: a kernel that is fitted to a sharp scene's edges lowers
d, and the spectrum does not constrain the kernel's phase.
"""

from functools import cached_property

import numpy as np
from torch import Tensor

from firmflow.blind.blur import build_likelihood
from firmflow.blind.likelihood import Likelihood
from firmflow.blind.periodogram import fill_missing
from firmflow.blind.shake.pyramid import Pyramid
from firmflow.blind.shake.sparse_image import measure_edge_density
from firmflow.blind.shake.support import IDENTITY_KERNEL, is_halo
from firmflow.operators.base import Region

MAX_BLUR_SCORE = 0.78
"""A sharp photograph scores above this with any kernel that is fitted to it."""
_MAX_HALO_SCORE = 0.55
_SPECTRUM_EXPONENT = 0.35
# If the spectrum's fit improves by less, a low d comes from a few edges that an unstable kernel amplifies.
_MAX_SPECTRUM_RATIO = 0.93
_DENSITY_WINDOW_SIZE = 320
# The fit of no blur can diverge on a strongly blurred image.
_MAX_SHARP_COST = 1.0
_INFORMATIVE_SIZE = 640
_MAX_MISSING_FRACTION = 0.7


class ImageRegion:
    """A part of the result of `compute_luminance`."""

    def __init__(self, luminance: Tensor) -> None:
        self.pyramid = Pyramid(luminance)

    def crop(self, bounds: Region) -> ImageRegion:
        return ImageRegion(self.pyramid.get_level(0)[bounds])

    def crop_informative_part(self) -> ImageRegion:
        """A crop of bounded size, over which even a rolling camera's blur is nearly uniform."""
        return self.crop(self.pyramid.find_window(0, _INFORMATIVE_SIZE))

    @cached_property
    def likelihood(self) -> Likelihood | None:
        """None if the region is constant, or too much of it is missing."""
        luminance = self.pyramid.get_level(0).numpy()
        if np.isnan(luminance).mean() > _MAX_MISSING_FRACTION:
            return None
        return build_likelihood(fill_missing(luminance[None])[0], None)

    def score_kernel(self, kernel: np.ndarray) -> float:
        """1 for no blur, and lower for a better kernel. `likelihood` must not be None."""
        if kernel.size == 1:
            return 1.0
        (cost, density), (sharp_cost, sharp_density) = self._measure_fit(kernel), self._sharp_fit
        spectrum_ratio, density_ratio = cost / min(sharp_cost, _MAX_SHARP_COST), density / sharp_density
        if spectrum_ratio > _MAX_SPECTRUM_RATIO:
            density_ratio = max(1, density_ratio)
        return density_ratio * spectrum_ratio**_SPECTRUM_EXPONENT

    def score_shake(self, kernel: np.ndarray) -> float:
        """`score_kernel`, or 1 for a halo unless the evidence for it is very strong."""
        score = self.score_kernel(kernel)
        return 1.0 if score > _MAX_HALO_SCORE and is_halo(kernel) else score

    @cached_property
    def _sharp_fit(self) -> tuple[float, float]:
        return self._measure_fit(IDENTITY_KERNEL)

    def _measure_fit(self, kernel: np.ndarray) -> tuple[float, float]:
        assert self.likelihood is not None
        window = self.pyramid.select_window(0, _DENSITY_WINDOW_SIZE)
        return self.likelihood.fit_scene(kernel).cost, measure_edge_density(window, kernel)
