"""The two interfaces of an operator, and the regularised solve that every operator provides.

    solve(z, y, ρ) = z + δ,    δ = Aᵀ(AAᵀ + ρI)⁻¹(y − Az) = (AᵀA + ρI)⁻¹Aᵀ(y − Az)

An `Operator` is the user's specification, often without a size. Bound to data it becomes a
`LinearMap`, which acts on batches of real tensors of one size, dtype and device.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol, runtime_checkable

import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.numerics.axes import as_batch
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.numerics.filters import smooth_image
from firmflow.operators import cg
from firmflow.operators.spectrum import Spectrum

if TYPE_CHECKING:
    from firmflow.operators.convolution import ConvolutionMap
    from firmflow.operators.volume import VolumeOperator

type Shape = tuple[int, int, int]
type Region = tuple[slice, slice]
type Solver = Callable[[Tensor, Tensor], Tensor]

MAX_OPERATOR_ERROR = 3.0
# A tileable map's spectrum is estimated on a central region of y of at most this side length.
_SPECTRUM_REGION_SIZE = 256


def crop_or_pad(x: Tensor, shape: Shape) -> Tensor:
    """Crop or mirror-pad a batch to `shape` at the bottom and right, with zeros for a missing imaginary part."""
    for axis, size in ((2, shape[1]), (3, shape[2])):
        index = torch.arange(size, device=x.device) % (2 * x.shape[axis])
        x = x.index_select(axis, index.minimum(2 * x.shape[axis] - 1 - index))
    return torch.nn.functional.pad(x, (0, 0, 0, 0, 0, shape[0] - x.shape[1]))


@runtime_checkable
class Tileable(Protocol):
    """Optional members of a `LinearMap` that let `restore` process a large image in tiles.

    y must be (B, channels, h, w), and the map's `output_region` must be `scale_factor` times (h, w).
    """

    @property
    def halo(self) -> int:
        """The side length of the patch of x that one pixel of y depends on. Tiles overlap by more than this."""
        ...

    @property
    def scale_factor(self) -> int:
        """The number of x's pixels for each of y's, along one axis."""
        ...

    def crop_to_region(self, region: Region, like: Tensor) -> LinearMap:
        """A new map that gives only `region` of y, in the dtype and on the device of `like`."""
        ...


class LinearMap(ABC):
    """A: from images (B, *shape) to data (B, *data_shape).

    A subclass sets `shape`, `data_shape` and `like`, and implements `forward` and `adjoint`. Every other
    member has a default that is valid for any A. Override `correction` for a faster solve, and implement
    `Tileable` for large images.

    Attributes:
        shape: x's (C, H, W). A complex image has two channels, real and imaginary.
        data_shape: The shape of one y.
        like: Any tensor with the map's dtype and device.
        valid_mask: 1 where an entry of y is measured and 0 where `forward` gives zero; None if all are measured.
        channelwise: Whether A acts identically and separately on each channel. Only then may ρ differ by channel.
        is_complex: Whether x is a complex image.
        is_local: Whether each entry of y depends on a small patch of x. The model then needs fewer iterations.
        is_aliased: Whether a local A aliases much of the high frequencies onto the low ones.
        preserves_constants: Whether A·1 is 1 at every measured entry, so that y has x's units.
        data_domain: What y represents, which selects the noise estimator; None if it is unknown.
        has_hermitian_data: Whether noiseless y is conjugate symmetric, as the k-space of a real image is.
        inner_tolerance: The CG tolerance that suffices between two network calls.
    """

    shape: Shape
    data_shape: tuple[int, ...]
    like: Tensor
    valid_mask: Tensor | None = None
    channelwise: bool = False
    is_complex: bool = False
    is_local: bool = False
    is_aliased: bool = False
    preserves_constants: bool = False
    data_domain: Literal["image", "k-space", "sinogram"] | None = None
    has_hermitian_data: bool = False
    inner_tolerance: float = 0.02

    @abstractmethod
    def forward(self, x: Tensor) -> Tensor:
        """A·x."""

    @abstractmethod
    def adjoint(self, y: Tensor) -> Tensor:
        """Aᵀ·y."""

    def as_tileable(self) -> Tileable | None:
        """This map, if it implements `Tileable`."""
        return self if isinstance(self, Tileable) else None

    def select_images(self, images: slice) -> LinearMap | None:
        """The map for these images of the batch; None if the batch cannot be split."""
        return None

    def as_convolution(self) -> ConvolutionMap | None:
        """A as a kernel, a stride and a mask, if it has that structure."""
        return None

    @property
    def is_unfiltered(self) -> bool:
        """Whether each measured value of y is the same value of x, plus noise."""
        return False

    @property
    def has_pixel_data(self) -> bool:
        """Whether y is an image in x's units, to which a bit depth, clipping and compression apply."""
        return self.preserves_constants and self.data_domain == "image"

    def solve(self, z: Tensor, y: Tensor, rho: Tensor, *, use_inner_tolerance: bool = False) -> Tensor:
        """The x that minimises ‖y − Ax‖² + ρ‖x − z‖².

        Arguments:
            z: The prior mean, (B, C, H, W).
            y: The data, (B, *data_shape).
            rho: ρ > 0, (B,), or (B, C) for a channelwise map.
            use_inner_tolerance: Let an iterative solve stop at `inner_tolerance`.
        """
        return self.make_solver(y, use_inner_tolerance=use_inner_tolerance)(z, rho)

    def make_solver(self, y: Tensor, *, use_inner_tolerance: bool = False) -> Solver:
        """`solve` as a function of (z, ρ), with the work that depends only on y done once."""
        y = self.apply_mask(y)
        tolerance = (
            self.inner_tolerance if use_inner_tolerance else 1e-6 if y.dtype == torch.float32 else 1e-12
        )

        def solve(z: Tensor, rho: Tensor) -> Tensor:
            if self.channelwise and rho.ndim == 1:
                rho = rho[:, None].expand(-1, self.shape[0])
            return z + self.correction(y - self.forward(z), rho, tolerance)

        return solve

    def correction(self, residual: Tensor, rho: Tensor, tolerance: float) -> Tensor:
        """δ for the residual y − Az, by CG on the smaller form. Override it where there is a closed form."""
        system_tolerance: float | Tensor = tolerance
        if (
            precondition := self.make_preconditioner(rho.detach())
        ) is None and tolerance == self.inner_tolerance:
            # At a fixed residual, δ's error grows as the square root of the condition number.
            system_tolerance = (
                tolerance
                * (50 * rho.detach() / expand_for_broadcast(self.spectrum.norm, rho) ** 2)
                .clamp(1e-4, 1)
                .sqrt()
            )
        if math.prod(self.data_shape) > math.prod(self.shape):
            return cg.solve_system(self.apply_normal, self.adjoint(residual), rho, tolerance=system_tolerance)
        return self.adjoint(
            cg.solve_system(
                self.apply_gram, residual, rho, tolerance=system_tolerance, precondition=precondition
            )
        )

    def apply_normal(self, x: Tensor) -> Tensor:
        """AᵀA·x."""
        return self.adjoint(self.forward(x))

    def apply_gram(self, y: Tensor) -> Tensor:
        """AAᵀ·y."""
        return self.forward(self.adjoint(y))

    def make_preconditioner(self, rho: Tensor) -> cg.MatrixVectorProduct | None:
        """An approximation of (AAᵀ + ρI)⁻¹, if one is known."""
        return None

    def apply_mask(self, y: Tensor) -> Tensor:
        """Finite y with zeros where nothing is measured."""
        return y if self.valid_mask is None else y * self.valid_mask

    def zero_missing_values(self, y: Tensor) -> Tensor:
        """`apply_mask` for a y whose missing entries may be NaN or infinite."""
        return y if self.valid_mask is None else torch.where(self.valid_mask != 0, y, 0)

    @property
    def boolean_mask(self) -> Tensor | None:
        """`valid_mask` as booleans."""
        return None if self.valid_mask is None else self.valid_mask != 0

    @cached_property
    def spectrum(self) -> Spectrum:
        """The eigenvalues of AᵀA."""
        probed_map = self
        if (tileable := self.as_tileable()) is not None:
            rows, columns = (
                slice(
                    max(0, (size - _SPECTRUM_REGION_SIZE) // 2),
                    min(size, (size + _SPECTRUM_REGION_SIZE) // 2),
                )
                for size in self.data_shape[1:]
            )
            probed_map = tileable.crop_to_region((rows, columns), self.like)
        signs = torch.randint(2, (1, *probed_map.shape), generator=torch.Generator().manual_seed(0)) * 2 - 1
        with torch.no_grad():
            return Spectrum.from_lanczos(probed_map.apply_normal, signs.to(self.like))

    @cached_property
    def sampling_density(self) -> Tensor | None:
        """diag(AᵀA), (B, 1, H, W), scaled to average 1 where nothing is missing; None if uniform or unknown."""
        return None

    @cached_property
    def power_response(self) -> Tensor | None:
        """A blur's power at each frequency of a fixed square grid, (B or 1, 1, n, n); None for any other A."""
        return None

    @property
    def output_region(self) -> Region:
        """The region of x that is returned. The remainder models the unknown scene outside the borders."""
        return slice(0, self.shape[1]), slice(0, self.shape[2])

    @property
    def output_size(self) -> tuple[int, int]:
        """The height and width of `output_region`."""
        rows, columns = self.output_region
        return rows.stop - rows.start, columns.stop - columns.start

    def compute_ringing_variance(self, variance: Tensor, rho: Tensor) -> Tensor | None:
        """The variance that a solve propagates into x from data outside the borders; None if there is none.

        Arguments:
            variance: The variance of the data that would have been measured at each pixel, (B, 1, H, W).
        """
        return None

    def estimate_unmeasured_std(self, mean: Tensor) -> Tensor | None:
        """The error from parts of the null space that are too large for the model to judge; None if there are none.

        Arguments:
            mean: The restored `output_region`, (B, C, H, W), in the user's units.
        """
        return None

    def compute_initial_estimate(self, y: Tensor) -> Tensor:
        """A smooth initial estimate of x: the best constant, plus the best multiple of one smoothed solve."""
        y = self.apply_mask(y)
        ones = y.new_ones(len(y), *self.shape)
        norm = self.spectrum.norm.expand(len(y))

        def fit_multiple(x: Tensor, data: Tensor) -> Tensor:
            predicted = (self.forward(x) / expand_for_broadcast(norm, y)).flatten(1)
            # The small term keeps x near zero if it is close to A's null space, as a constant is for a gradient.
            power = predicted.square().sum(1) + 1e-6 * x.square().flatten(1).sum(1)
            gain = (predicted * data.flatten(1)).sum(1) / norm / power
            return x * expand_for_broadcast(torch.where(power > 0, gain, 0), x)

        constant = fit_multiple(ones, y)
        detail = smooth_image(
            self.solve(constant, y, 1e-3 * norm.square(), use_inner_tolerance=True) - constant
        )
        return constant + fit_multiple(detail, y - self.forward(constant))


class Operator(ABC):
    """A measurement as the user specifies it. y has an image's layout unless `unpack_data` is overridden.

    Attributes:
        error: As `Measurement.operator_error`; None if it is unspecified.
    """

    error: float | None = None

    @property
    def is_identity(self) -> bool:
        """Whether y is x plus noise."""
        return False

    @property
    def has_blur_kernel(self) -> bool:
        """Whether A is a convolution with a kernel from the user, which is likely to be inexact."""
        return False

    @property
    def accepts_any_size(self) -> bool:
        """Whether it applies to any crop of an image. A mask, k-space or a sinogram has a fixed size."""
        return False

    def as_volume(self) -> VolumeOperator | None:
        """This operator, if it acts on volumes (Z, Y, X)."""
        return None

    @abstractmethod
    def for_data(self, y: Tensor) -> LinearMap:
        """The map that gave y, (B, …) as from `unpack_data`, in y's dtype and on its device."""

    @abstractmethod
    def for_image(self, x: Tensor) -> LinearMap:
        """The map that measures x, (B, C, H, W), in x's dtype and on its device."""

    def unpack_data(self, y: Tensor, from_numpy: bool) -> tuple[Tensor, bool]:
        """A user's y as a real batch, and whether it was a batch already."""
        if y.is_complex():
            raise InputError("y is complex. For k-space, use Fourier(measured) or --kspace.")
        return as_batch(y, from_numpy)

    def pack_data(self, y: Tensor) -> Tensor:
        """One y of `data_shape` in the NumPy layout: the inverse of `unpack_data`."""
        return y.movedim(0, -1).squeeze(-1)
