"""Blur, decimation and missing pixels as one map: A = (mask)·(decimation by f)·(periodic convolution).

    y[i] = Σⱼ k[j]·x[f·i + origin − j]

With unknown borders x's grid is larger than the output by at least the kernel's extent, so
that the wrap-around affects no measured pixel. Periodic AAᵀ is diagonal in the Fourier basis of y's
grid. That is the solve if the borders are periodic and nothing is missing, and CG's preconditioner otherwise.

A periodic map with f = 1 may have any number of spatial axes, for `forward`, `adjoint` and the solve.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fft import fftn, irfft2, irfftn, rfft2, rfftn

from firmflow.numerics.broadcast import expand_for_broadcast, select_broadcast
from firmflow.numerics.filters import fill_by_weight
from firmflow.numerics.wrapping import read_wrapped_region
from firmflow.operators import cg
from firmflow.operators.base import LinearMap, Region, Shape, Solver
from firmflow.operators.spectrum import Spectrum

type Pair = tuple[int, int]
# A bicubic filter aliases a tenth of its power, a box filter a third, and motion blur before ×3 about half.
_ALIASING_THRESHOLD = 0.25


@dataclass(frozen=True, eq=False)
class StridedConvolution:
    """A convolution followed by decimation, for an image of any size.

    Attributes:
        kernel: k, (B·channel_count, h, w), where B is 1 if the whole batch shares it. Each sums to 1.
        origin: The entry of k that lies over x[f·i].
        factor: f.
        periodic: Whether the image wraps around. If not, the scene outside it is unknown.
        aliased: Whether the decimation counts as aliasing. If None, that is determined from the first kernel.
        channel_count: The number of kernels for each image: 1 if its channels share one.
    """

    kernel: Tensor
    origin: tuple[int, ...] = (0, 0)
    factor: int = 1
    periodic: bool = False
    aliased: bool | None = None
    channel_count: int = 1

    @property
    def kernel_grid(self) -> Tensor:
        """The kernels by image and channel, (B or 1, C or 1, h, w)."""
        return self.kernel.unflatten(0, (-1, self.channel_count))

    def with_kernel_grid(self, kernel_grid: Tensor) -> StridedConvolution:
        return replace(self, kernel=kernel_grid.flatten(0, 1), channel_count=kernel_grid.shape[1])

    def select_kernels(self, images: slice, channels: slice) -> StridedConvolution:
        """The convolution for a part of the batch."""
        if len(self.kernel) == 1:
            return self
        return self.with_kernel_grid(select_broadcast(self.kernel_grid, (images, channels)))

    def compose(self, other: StridedConvolution) -> StridedConvolution:
        """This convolution followed by `other`."""
        counts = torch.broadcast_shapes(self.kernel_grid.shape[:2], other.kernel_grid.shape[:2])
        first, second = (stage.kernel_grid.expand(*counts, -1, -1).flatten(0, 1) for stage in (self, other))
        return StridedConvolution(
            F.conv_transpose2d(second[None], first[:, None], stride=self.factor, groups=len(first))[0],
            (self.origin[0] + self.factor * other.origin[0], self.origin[1] + self.factor * other.origin[1]),
            self.factor * other.factor,
            self.periodic and other.periodic,
            channel_count=counts[1],
        )

    @property
    def is_identity(self) -> bool:
        return self.factor == 1 and math.prod(self.kernel.shape[1:]) == 1

    @property
    def margins(self) -> tuple[Pair, ...]:
        """The pixels of x before and after the output region that y depends on, for each axis."""
        if self.periodic:
            return ((0, 0),) * len(self.origin)
        return tuple(
            (max(0, side - 1 - origin), max(0, origin + 1 - self.factor))
            for side, origin in zip(self.kernel.shape[1:], self.origin, strict=True)
        )

    @cached_property
    def aliased_fraction(self) -> float:
        """The fraction of the first kernel's power at frequencies that the decimation aliases."""
        kernel = self.kernel[0].detach().cpu().double()
        indices = (torch.arange(side).double() for side in kernel.shape)
        rows, columns = (torch.sinc((i[:, None] - i) / self.factor) / self.factor for i in indices)
        return 1 - ((kernel * (rows @ kernel @ columns)).sum() / kernel.square().sum()).item()

    def get_data_size(self, height: int, width: int) -> Pair:
        """The size of the largest y that an image of this size determines."""
        rows, columns = self.margins
        return (height - sum(rows)) // self.factor, (width - sum(columns)) // self.factor

    def compute_transfer_function(self, grid: tuple[int, ...], power: int = 1) -> Tensor:
        """The DFT of k**power on x's `grid`, (B, C or 1, H, W), shifted so that y starts at the grid's corner."""
        transfer = self.kernel_grid**power * (1 + 0j)
        for size, side, origin, (before, _) in zip(
            grid, self.kernel.shape[1:], self.origin, self.margins, strict=True
        ):
            phase_indices = torch.outer(torch.arange(size), torch.arange(side) - origin - before) % size
            dft_matrix = torch.exp(phase_indices.double() * (-2j * math.pi / size))
            transfer = transfer.movedim(2, -1) @ dft_matrix.to(transfer).T
        return transfer

    def compute_gram_eigenvalues(self, transfer: Tensor) -> Tensor:
        """The eigenvalues of periodic AAᵀ on y's grid: |transfer|², averaged over the aliases."""
        squared = transfer.real.square() + transfer.imag.square()
        return squared.unflatten(-1, (self.factor, -1)).unflatten(2, (self.factor, -1)).mean((2, -2))


def find_fast_fft_size(size: int) -> int:
    """The first even length from `size` up whose prime factors are at most 7."""
    size += size % 2
    while pow(210, size.bit_length(), size):
        size += 2
    return size


class ConvolutionMap(LinearMap):
    """A `StridedConvolution` and a mask at one size.

    Arguments:
        convolution: The blur and decimation, in the working dtype and on the working device.
        data_shape: y's (C, h, w).
        valid_mask: True where a pixel of y is measured, (B or 1, C or 1, h, w); None if all are.
    """

    is_local = True
    preserves_constants = True
    data_domain = "image"
    inner_tolerance = 0.025
    data_shape: Shape

    def __init__(
        self, convolution: StridedConvolution, data_shape: Shape, valid_mask: Tensor | None = None
    ) -> None:
        self.convolution, self.data_shape, self.like = convolution, data_shape, convolution.kernel
        self.mask = None if valid_mask is None or valid_mask.all() else valid_mask
        self._has_channel_masks = self.mask is not None and self.mask.shape[1] > 1
        self.channelwise = not self._has_channel_masks and convolution.channel_count == 1
        f = convolution.factor
        self.is_aliased = f > 1 and (
            convolution.aliased_fraction > _ALIASING_THRESHOLD
            if convolution.aliased is None
            else convolution.aliased
        )
        self.data_grid = tuple(
            find_fast_fft_size(size + math.ceil(sum(margin) / f)) if sum(margin) else size
            for size, margin in zip(data_shape[1:], convolution.margins, strict=True)
        )
        self.shape = cast(Shape, (data_shape[0], *(f * size for size in self.data_grid)))

    @cached_property
    def valid_mask(self) -> Tensor | None:  # type: ignore[override]
        return None if self.mask is None else self.mask.to(self.like)

    @property
    def boolean_mask(self) -> Tensor | None:
        return self.mask

    @property
    def is_unfiltered(self) -> bool:
        return self.convolution.is_identity

    @property
    def halo(self) -> int:
        return max(self.convolution.kernel.shape[1:])

    @property
    def scale_factor(self) -> int:
        return self.convolution.factor

    @property
    def output_region(self) -> Region:
        (top, _), (left, _) = self.convolution.margins
        _, height, width = self.data_shape
        return slice(top, top + self.convolution.factor * height), slice(
            left, left + self.convolution.factor * width
        )

    @cached_property
    def interior_region(self) -> Region:
        """The region of x inside the full image's borders. A tile's extends across its joins with other tiles."""
        return self.output_region

    def as_convolution(self) -> ConvolutionMap:
        return self

    def with_pixels_masked(self, missing_mask: Tensor) -> ConvolutionMap:
        """The same map without these pixels of y. It retains the spectrum, on which the model is conditioned."""
        masked_map = ConvolutionMap(
            self.convolution,
            self.data_shape,
            ~missing_mask if self.mask is None else ~missing_mask & self.mask,
        )
        masked_map.spectrum, masked_map.interior_region = self.spectrum, self.interior_region
        return masked_map

    def crop_to_region(self, region: Region, like: Tensor) -> ConvolutionMap:
        """The map for a `region` of y, which may wrap around. Unless that is all of y, its borders are unknown."""
        rows, columns = region
        shape = self.data_shape[0], rows.stop - rows.start, columns.stop - columns.start
        periodic = self.convolution.periodic and shape == self.data_shape and rows.start == columns.start == 0
        convolution = replace(self.convolution, kernel=self.convolution.kernel.to(like), periodic=periodic)
        cropped_map = ConvolutionMap(
            convolution,
            shape,
            None if self.mask is None else read_wrapped_region(self.mask, region).to(like.device),
        )
        cropped_map.channelwise, cropped_map._has_channel_masks = self.channelwise, self._has_channel_masks
        interior_rows, interior_columns = (
            slice(None if span.start else output_span.start, None if span.stop != size else output_span.stop)
            for span, output_span, size in zip(
                region, cropped_map.output_region, self.data_shape[1:], strict=True
            )
        )
        cropped_map.interior_region = interior_rows, interior_columns
        return cropped_map

    def forward(self, x: Tensor) -> Tensor:
        if self.convolution.is_identity:
            return self.apply_mask(x)
        f, grid = self.convolution.factor, self.shape[1:]
        return self._crop_and_mask(irfftn(rfftn(x, s=grid) * self._transfer, s=grid)[..., ::f, ::f])

    def adjoint(self, y: Tensor) -> Tensor:
        y = self.apply_mask(y)
        return (
            y
            if self.convolution.is_identity
            else self._apply_adjoint_to_spectrum(self._compute_data_spectrum(y), self._transfer)
        )

    def apply_gram(self, y: Tensor) -> Tensor:
        return self._apply_filter(y, self._get_half_spectrum(self._gram_eigenvalues))

    def make_preconditioner(self, rho: Tensor) -> cg.MatrixVectorProduct:
        inverse = 1 / (
            self._get_half_spectrum(self._gram_eigenvalues)
            + expand_for_broadcast(rho, self._gram_eigenvalues)
        )
        return lambda y: self._apply_filter(y, inverse)

    def make_solver(self, y: Tensor, *, use_inner_tolerance: bool = False) -> Solver:
        if self.convolution.is_identity or self.mask is not None or self.data_grid != self.data_shape[1:]:
            return super().make_solver(y, use_inner_tolerance=use_inner_tolerance)
        data_spectrum = self._compute_data_spectrum(y)

        def solve(z: Tensor, rho: Tensor) -> Tensor:
            predicted = (
                self._compute_data_spectrum(z) * self._transfer
                if self.convolution.factor == 1
                else self._compute_data_spectrum(self.forward(z))
            )
            return z + self._solve_spectrum(data_spectrum - predicted, rho)

        return solve

    def compute_periodic_correction(self, residual: Tensor, rho: Tensor) -> Tensor:
        """δ by the FFT solve. Where `residual` is smaller than y's grid, the missing data are taken to be Az."""
        return self._solve_spectrum(self._compute_data_spectrum(residual), rho)

    def _solve_spectrum(self, residual_spectrum: Tensor, rho: Tensor) -> Tensor:
        power = self._gram_eigenvalues[..., : residual_spectrum.shape[-1]]
        return self._apply_adjoint_to_spectrum(
            residual_spectrum * (1 / (power + expand_for_broadcast(rho, power))), self._transfer
        )

    def correction(self, residual: Tensor, rho: Tensor, tolerance: float) -> Tensor:
        if self.convolution.is_identity:
            return residual / expand_for_broadcast(1 + rho, residual)
        return super().correction(residual, rho, tolerance)

    @cached_property
    def spectrum(self) -> Spectrum:
        """Computed on a fixed grid, so that it depends on neither the image's size nor the tile."""
        f = self.convolution.factor
        side = 1 if self.convolution.is_identity else 48 * f
        values = self.convolution.compute_gram_eigenvalues(
            self.convolution.compute_transfer_function((side, side))
        ).flatten(1)
        if self.mask is None or not self._has_channel_masks:
            return Spectrum.from_eigenvalues(values, 1 / f**2)
        # `sampling_density` is shared by all channels, so a per-channel mask is represented in the spectrum.
        valid_fraction = self.mask.flatten(1).count_nonzero(1)[:, None] / self.mask[0].numel()
        return Spectrum.from_eigenvalues(values, valid_fraction / f**2)

    @cached_property
    def sampling_density(self) -> Tensor | None:
        valid_mask = None if self._has_channel_masks else self.valid_mask
        if self.convolution.is_identity or (valid_mask is None and self.shape == self.data_shape):
            return valid_mask
        valid_mask = self.like.new_ones(1, 1, *self.data_shape[1:]) if valid_mask is None else valid_mask
        squares = self._get_half_spectrum(self.convolution.compute_transfer_function(self.shape[1:], power=2))
        squares = squares.mean(1, keepdim=True)
        full_density = squares[..., :1, :1].real / self.convolution.factor**2
        return (
            self._apply_adjoint_to_spectrum(self._compute_data_spectrum(valid_mask), squares) / full_density
        ).clamp_min(0)

    @cached_property
    def power_response(self) -> Tensor | None:
        if self.convolution.is_identity or self.convolution.factor > 1:
            return None
        transfer = self.convolution.compute_transfer_function((64, 64))
        return self.convolution.compute_gram_eigenvalues(transfer).mean(1, keepdim=True)

    def compute_ringing_variance(self, variance: Tensor, rho: Tensor) -> Tensor | None:
        if self.convolution.factor > 1 or self.shape == self.data_shape:
            return None
        outside = variance.clone()
        outside[(..., *self.interior_region)] = 0
        on_data_grid = outside.roll([-span.start for span in self.output_region], (2, 3))
        power = self._get_half_spectrum(self._gram_eigenvalues)
        wiener = irfft2(self._transfer.conj() / (power + expand_for_broadcast(rho, power)), s=self.data_grid)
        response = rfft2(wiener.square().mean(1, keepdim=True))
        return irfft2(rfft2(on_data_grid) * response, s=self.data_grid).clamp_min(0)

    def compute_initial_estimate(self, y: Tensor) -> Tensor:
        """G∗Aᵀy / G∗AᵀA1: a local weighted average of the data, with a larger radius inside holes."""
        density = self.convolution.factor**2
        return fill_by_weight(self.adjoint(y) * density, self.adjoint(torch.ones_like(y[:, :1])) * density)

    @cached_property
    def _full_transfer(self) -> Tensor:
        return self.convolution.compute_transfer_function(self.shape[1:])

    @cached_property
    def _transfer(self) -> Tensor:
        return self._get_half_spectrum(self._full_transfer).contiguous()

    @cached_property
    def _gram_eigenvalues(self) -> Tensor:
        return self.convolution.compute_gram_eigenvalues(self._full_transfer)

    @staticmethod
    def _get_half_spectrum(spectrum: Tensor) -> Tensor:
        return spectrum[..., : spectrum.shape[-1] // 2 + 1]

    def _crop_and_mask(self, on_grid: Tensor) -> Tensor:
        return self.apply_mask(on_grid[tuple(map(slice, (None, None, *self.data_shape[1:])))])

    def _apply_filter(self, y: Tensor, response: Tensor) -> Tensor:
        return self._crop_and_mask(
            irfftn(rfftn(self.apply_mask(y), s=self.data_grid) * response, s=self.data_grid)
        )

    def _compute_data_spectrum(self, y: Tensor) -> Tensor:
        """The DFT on y's grid: half of it suffices unless the adjoint must tile it."""
        return (rfftn if self.convolution.factor == 1 else fftn)(y, s=self.data_grid)

    def _apply_adjoint_to_spectrum(self, spectrum: Tensor, transfer: Tensor) -> Tensor:
        """From y's DFT to x's grid: insert zeros between the pixels, then correlate with the kernel."""
        if (f := self.convolution.factor) > 1:
            spectrum = spectrum.tile(f, f // 2 + 1)[..., : transfer.shape[-1]]
        return irfftn(spectrum * transfer.conj(), s=self.shape[1:])
