"""Parallel-beam CT: (Ax)[c + d, θ] = Σᵣ x(d·cos θ + r·sin θ, r·cos θ − d·sin θ), with x bilinear between pixels.

With the axis c at the middle detector, that is `skimage.transform.radon`. AᵀA is nearly a convolution with the
response views/(π|f|), so the ramp filter preconditions CG. Applied to the image it takes a third of the
iterations that it takes on the sinogram, for few views as for many.
"""

import copy
import math
import numbers
from dataclasses import dataclass
from typing import Self
from weakref import WeakKeyDictionary

import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.fft import fftfreq, irfft2, rfft2, rfftfreq

from firmflow.errors import InputError
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators import cg
from firmflow.operators.arrays import as_tensor
from firmflow.operators.autograd import LinearAutogradFunction
from firmflow.operators.base import LinearMap, Operator, Region, Shape
from firmflow.operators.convolution import find_fast_fft_size
from firmflow.operators.radon_null_space import (
    estimate_truncation_variance,
    estimate_wedge_variance,
    find_missing_wedge,
)

# The two matrices take about 40 bytes for each pixel and view in float32.
MAX_PIXEL_VIEWS = 10**8
_FULL_VIEW_TOLERANCE = 1e-3
_MAX_TOLERANCE = 0.03


@dataclass(frozen=True)
class ScanGeometry:
    """Everything that determines the projection matrix.

    Attributes:
        angles: The views in degrees.
        size: The result's (H, W).
        centre: The detector coordinate of the rotation axis, which passes through the pixel (H//2, W//2).
        margin: The number of pixels by which x extends past each side of the result.
        is_resampled: Whether the sinogram was interpolated from rays at whole distances from the axis.
    """

    angles: tuple[float, ...]
    size: tuple[int, int]
    detector_count: int
    centre: float
    margin: int = 0
    is_resampled: bool = False


class RadonMap(LinearMap):
    """From (B, C, H, W) to sinograms (B, C, detectors, views), in the dtype and on the device of `like`."""

    channelwise = True
    data_domain = "sinogram"
    inner_tolerance = 0.12
    data_shape: Shape

    def __init__(self, geometry: ScanGeometry, channel_count: int, like: Tensor) -> None:
        from firmflow.operators.radon_matrix import (  # Imports SciPy, which is slow.
            append_shift,
            build_products,
        )

        self.geometry, self.like = geometry, like.new_empty(0)
        height, width = (side + 2 * geometry.margin for side in geometry.size)
        self.shape = channel_count, height, width
        self.data_shape = channel_count, geometry.detector_count, len(geometry.angles)
        self._products = build_products(
            torch.tensor(geometry.angles, dtype=torch.float64).deg2rad().to(like.dtype),
            (height, width),
            geometry.detector_count,
            math.floor(geometry.centre) if geometry.is_resampled else geometry.centre,
            2 * max(height, width) if geometry.margin else geometry.detector_count,
            like.device,
        )
        if geometry.is_resampled:
            self._products = append_shift(self._products, geometry.detector_count, geometry.centre % 1, like)

    def with_valid_mask(self, valid_mask: Tensor) -> Self:
        """A copy that measures only where `valid_mask`, (B, *data_shape), is 1. It shares the matrix."""
        masked = copy.copy(self)
        masked.valid_mask, masked.spectrum = valid_mask, self.spectrum
        masked.channelwise = valid_mask.equal(valid_mask[:, :1].expand_as(valid_mask))
        return masked

    def select_images(self, images: slice) -> Self:
        return self if self.valid_mask is None else self.with_valid_mask(self.valid_mask[images])

    @property
    def output_region(self) -> Region:
        margin, (height, width) = self.geometry.margin, self.geometry.size
        return slice(margin, margin + height), slice(margin, margin + width)

    def estimate_unmeasured_std(self, mean: Tensor) -> Tensor | None:
        geometry, variances = self.geometry, []
        if (wedge := find_missing_wedge(geometry.angles)) is not None:
            variances.append(estimate_wedge_variance(mean, wedge))
        if geometry.margin:
            variances.append(estimate_truncation_variance(mean, geometry.margin, geometry.detector_count))
        return torch.stack(variances).sum(0).sqrt() if variances else None

    def forward(self, x: Tensor) -> Tensor:
        views = LinearAutogradFunction.apply(x.flatten(2), *self._products)
        return self.apply_mask(views.unflatten(2, (-1, self.data_shape[1])).mT)

    def adjoint(self, y: Tensor) -> Tensor:
        rays = self.apply_mask(y).mT.flatten(2)
        return LinearAutogradFunction.apply(rays, *self._products[::-1]).unflatten(2, self.shape[1:])

    def correction(self, residual: Tensor, rho: Tensor, tolerance: float) -> Tensor:
        side, views = max(self.shape[1:]), self.data_shape[2]
        grid = (find_fast_fft_size(side * 5 // 4),) * 2
        f = torch.hypot(fftfreq(grid[0])[:, None], rfftfreq(grid[1])).to(self.like).clamp(0.3 / side, 0.5)
        # sinc⁴ is the interpolation. Where the views no longer overlap, each has the power of a ray's length.
        power = (views / (math.pi * f) * f.sinc() ** 4).clamp_min(side / 2)
        ramp = 1 / (power + expand_for_broadcast(rho.detach(), residual))

        def precondition(x: Tensor) -> Tensor:
            return irfft2(rfft2(x, s=grid) * ramp, s=grid)[..., : self.shape[1], : self.shape[2]]

        # At a fixed residual, δ's error grows as the square root of the condition number, and ‖A‖² ≈ views·side.
        system_tolerance = (tolerance * (1 + views * side / rho.detach()).rsqrt()).clamp_min(
            torch.finfo(rho.dtype).eps
        )
        if tolerance == self.inner_tolerance:
            # With few views, most of the error is in the null space, which a tighter tolerance cannot reduce.
            system_tolerance = system_tolerance.clamp_min(
                min(_MAX_TOLERANCE, _FULL_VIEW_TOLERANCE * (side / views) ** 2)
            )
        return cg.solve_system(
            self.apply_normal,
            self.adjoint(residual),
            rho,
            tolerance=system_tolerance,
            precondition=precondition,
        )


# Each Radon's most recent map. It is stored outside the operator, which stays small to copy and to pickle.
_CACHED_MAPS: WeakKeyDictionary[Radon, RadonMap] = WeakKeyDictionary()


def count_diagonal_detectors(side: int) -> int:
    """The detector count that covers the diagonal of a square, as with scikit-image's `circle=False`."""
    return math.ceil(math.sqrt(2) * side)


class Radon(Operator):
    """A sinogram, (detectors, views), laid out and scaled as by `skimage.transform.radon`.

    The detector count distinguishes the two `circle` settings. `for_image` uses `circle=False`.

    Arguments:
        angles: The views in degrees.
        size: The image's side, or its (H, W). If None, `restore` infers it from the sinogram.
        centre: The detector coordinate of the rotation axis, counted from 0. If None, it is `detectors // 2`,
            unless `restore` finds that the sinogram contradicts that.
    """

    def __init__(
        self,
        angles: ArrayLike | Tensor,
        size: int | tuple[int, int] | None = None,
        centre: float | None = None,
    ) -> None:
        self.angles = as_tensor(angles, "The angles")
        if self.angles.ndim != 1 or len(self.angles) == 0 or self.angles.is_complex():
            raise InputError("The angles must be a list of degrees, one for each view.")
        if centre is not None and not (isinstance(centre, numbers.Real) and math.isfinite(centre)):
            raise InputError(f"The centre must be the detector coordinate of the axis, not {centre!r}.")
        self.size = None if size is None else _parse_size(size)
        self.centre, self.margin = None if centre is None else float(centre), 0
        self.is_resampled = False
        self._cache_owner: Radon | None = None
        if self.size is not None:
            self._validate_matrix_size(self.size)

    def with_geometry(
        self,
        *,
        angles: ArrayLike | None = None,
        size: int | None = None,
        centre: float | None = None,
        margin: int | None = None,
        is_resampled: bool | None = None,
    ) -> Radon:
        """A copy with the given members of its `ScanGeometry` replaced. It shares this operator's cache."""
        operator = Radon(
            self.angles if angles is None else angles,
            size or self.size,
            self.centre if centre is None else centre,
        )
        operator.margin = self.margin if margin is None else margin
        operator.is_resampled = self.is_resampled if is_resampled is None else is_resampled
        operator._cache_owner = self._cache_owner or self
        return operator

    def accepts_shape(self, detector_count: int, view_count: int) -> bool:
        """Whether a sinogram can have this shape."""
        has_detectors = self.size is None or detector_count in _list_detector_counts(self.size)
        return has_detectors and view_count == len(self.angles)

    def get_centre(self, detector_count: int) -> float:
        """`centre`, or its default for `detector_count`."""
        if self.centre is not None and not 0 <= self.centre <= detector_count - 1:
            raise InputError(
                f"The centre is {self.centre:g}, but the detectors are numbered from 0 to {detector_count - 1}."
            )
        return detector_count // 2 if self.centre is None else self.centre

    def for_data(self, y: Tensor) -> LinearMap:
        _, channel_count, detector_count, view_count = y.shape
        if not self.accepts_shape(detector_count, view_count):
            rows = " or ".join(map(str, _list_detector_counts(self.size))) if self.size else "any number of"
            image = f"a {self.size[0]}×{self.size[1]} image gives" if self.size else "it must have"
            raise InputError(
                f"The sinogram is {detector_count}×{view_count}, but {image} {rows} rows (detectors) and "
                f"{len(self.angles)} columns (angles)."
                + (" It may be transposed." if self.accepts_shape(view_count, detector_count) else "")
            )
        linear_map = self._get_map(self.size or (detector_count,) * 2, channel_count, detector_count, y)
        is_finite = y.isfinite()
        return linear_map if is_finite.all() else linear_map.with_valid_mask(is_finite.to(y))

    def for_image(self, x: Tensor) -> LinearMap:
        _, channel_count, height, width = x.shape
        if self.size not in (None, (height, width)):
            raise InputError(f"The image is {(height, width)}, but Radon was given the size {self.size}.")
        return self._get_map((height, width), channel_count, count_diagonal_detectors(max(height, width)), x)

    def _validate_matrix_size(self, size: tuple[int, int]) -> None:
        height, width = (side + 2 * self.margin for side in size)
        if height * width * len(self.angles) > MAX_PIXEL_VIEWS:
            raise InputError(
                f"{len(self.angles)} views of a {height}×{width} image are too many: pixels "
                f"times views may be at most {MAX_PIXEL_VIEWS:,}. Bin the detectors, or use fewer views."
            )

    def _get_map(
        self, size: tuple[int, int], channel_count: int, detector_count: int, like: Tensor
    ) -> RadonMap:
        """Cached for the slices of a scan: the matrix and its spectrum take two fifths of a restoration's time."""
        self._validate_matrix_size(size)
        geometry = ScanGeometry(
            tuple(self.angles.tolist()),
            size,
            detector_count,
            self.get_centre(detector_count),
            self.margin,
            self.is_resampled,
        )
        cache_key, owner = (geometry, channel_count, like.dtype, like.device), self._cache_owner or self
        cached = _CACHED_MAPS.pop(owner, None)
        if (
            cached is None
            or (cached.geometry, cached.shape[0], cached.like.dtype, cached.like.device) != cache_key
        ):
            del cached  # Two may not fit in memory.
            cached = RadonMap(geometry, channel_count, like)
        _CACHED_MAPS[owner] = cached
        return cached


def _parse_size(size: int | tuple[int, int]) -> tuple[int, int]:
    sides = as_tensor(size, "The size").flatten()
    if len(sides) not in (1, 2) or (sides < 1).any() or sides.frac().any():
        raise InputError(f"The size must be the image's side or its (H, W), in pixels, not {size}.")
    return int(sides[0]), int(sides[-1])


def _list_detector_counts(size: tuple[int, int]) -> list[int]:
    """Those of `circle=False` and, for a square, of `circle=True`."""
    return [count_diagonal_detectors(max(size)), *([size[0]] if size[0] == size[1] else [])]
