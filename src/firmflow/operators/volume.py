"""A 3-D convolution on one volume or tile: a periodic `ConvolutionMap` on a padded grid, then a crop.

y occupies the grid's first corner. The padding holds the unknown scene outside the borders. It is one PSF
radius wide and serves both ends of an axis, which halves the grid's volume against a margin for each end.
"""

from functools import cached_property
from typing import NoReturn, cast

import numpy as np
import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.operators.base import Operator, Shape
from firmflow.operators.convolution import ConvolutionMap, StridedConvolution, find_fast_fft_size

type Size = tuple[int, ...]

MIN_SIDE = 4
# The radii to which a PSF is cropped if the volume needs several tiles.
MAX_PSF_RADII = (32, 48, 48)


def compute_grid_size(size: Size, psf_size: Size) -> Size:
    """Return the size of x's grid for a y of `size` with unknown borders."""
    return tuple(
        find_fast_fft_size(side + psf_side // 2) if psf_side > 1 else side
        for side, psf_side in zip(size, psf_size, strict=True)
    )


class VolumeMap:
    """A, from x of (1, 1, *grid) to y of (1, 1, *size).

    Arguments:
        psf: (Z, Y, X), with its origin at its size // 2, in the working dtype and on the working device.
        periodic: Whether the volume wraps around. If not, the scene outside it is unknown.
    """

    def __init__(self, psf: Tensor, size: Size, periodic: bool = False) -> None:
        self.psf, self.size = psf, size
        self.grid = size if periodic else compute_grid_size(size, psf.shape)
        self.output_region = ..., slice(size[0]), slice(size[1]), slice(size[2])
        convolution = StridedConvolution(psf[None], tuple(side // 2 for side in psf.shape), periodic=True)
        self.periodic_map = ConvolutionMap(convolution, cast(Shape, (1, *self.grid)))

    @property
    def is_identity(self) -> bool:
        return self.psf.numel() == 1

    def forward(self, x: Tensor) -> Tensor:
        return x if self.is_identity else self.periodic_map.forward(x)[self.output_region]

    def adjoint(self, y: Tensor) -> Tensor:
        return y if self.is_identity else self.periodic_map.adjoint(y)

    def correction(self, residual: Tensor, rho: Tensor) -> Tensor:
        """Return δ = Aᵀ(AAᵀ + ρI)⁻¹·residual on the periodic grid, with a zero residual outside y."""
        if self.is_identity:
            return residual / (1 + rho)
        return self.periodic_map.compute_periodic_correction(residual, rho)

    def extend_to_grid(self, y: Tensor) -> Tensor:
        """Return y on x's grid, with each voxel of the padding equal to the nearest voxel of y."""
        for axis, side, grid_side in zip((2, 3, 4), self.size, self.grid, strict=True):
            index = torch.arange(grid_side, device=y.device)
            y = y.index_select(axis, index.clamp_max(side - 1) * (index < (side + grid_side) // 2))
        return y

    def compute_sensitivity(self) -> Tensor:
        """Return Aᵀ·1: the fraction of each voxel's light that reaches y."""
        return self.adjoint(self.psf.new_ones(1, 1, *self.size))

    @cached_property
    def power_response(self) -> Tensor:
        """|DFT of the PSF|² on a fixed grid of 16³ frequencies."""
        return self.periodic_map.convolution.compute_transfer_function((16, 16, 16))[0, 0].abs().square()


class VolumeOperator(Operator):
    """A blur of volumes (…, Z, Y, X), as `Blur` returns for a 3-D PSF. Only `restore` applies it.

    Attributes:
        psf: (Z, Y, X), with a sum of 1 and its origin at its size // 2.
    """

    def __init__(self, psf: np.ndarray, periodic: bool = False, error: float | None = None) -> None:
        self.psf, self.periodic, self.error = psf, periodic, error

    @property
    def is_identity(self) -> bool:
        return self.psf.size == 1

    @property
    def has_blur_kernel(self) -> bool:
        return not self.is_identity

    def as_volume(self) -> VolumeOperator:
        return self

    def for_data(self, y: Tensor) -> NoReturn:
        raise InputError(
            f"An operator on volumes (its PSF has shape {self.psf.shape}) must be the only operator, and only "
            "`restore` supports it. For 2-D images, use a 2-D kernel."
        )

    def for_image(self, x: Tensor) -> NoReturn:
        self.for_data(x)

    def unpack_data(self, y: Tensor, from_numpy: bool) -> tuple[Tensor, bool]:
        """NumPy arrays and tensors have the same axis order. The result keeps y's leading axes."""
        if y.is_complex():
            raise InputError("y is complex, but a volume must be real.")
        if y.ndim < 3 or 0 in y.shape or min(y.shape[-3:]) < MIN_SIDE:
            raise InputError(
                f"With a 3-D PSF or Stack(), y must be a volume (Z, Y, X) with at least {MIN_SIDE} voxels along each "
                f"axis, but it has shape {tuple(y.shape)}. Channel and time axes come before Z. For one 2-D kernel "
                "per channel, use Blur(kernels, per_channel=True)."
            )
        return y, y.ndim > 3


class Stack(VolumeOperator):
    """No blur: y is (…, Z, Y, X), and each plane or frame is denoised with the help of its neighbours."""

    def __init__(self) -> None:
        super().__init__(np.ones((1, 1, 1)))
