"""Blur, downsampling and missing pixels. Any sequence of them in that order is one `ConvolutionOperator`."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal, NamedTuple, cast, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.errors import InputError
from firmflow.operators import kernels
from firmflow.operators.arrays import as_tensor
from firmflow.operators.base import MAX_OPERATOR_ERROR, Operator, Shape
from firmflow.operators.convolution import ConvolutionMap, Pair, StridedConvolution
from firmflow.operators.volume import VolumeOperator

type Border = Literal["unknown", "periodic"]
MAX_FACTOR = 16


class Stage(NamedTuple):
    """One blur or downsampling.

    Attributes:
        is_specified: Whether its kernel is an array from the user.
        is_assumed: Whether the user gave neither a kernel nor a filter's name.
    """

    convolution: StridedConvolution
    is_specified: bool
    is_assumed: bool = False


class ConvolutionOperator(Operator):
    """Strided convolutions, then a mask. With neither it is the identity.

    Arguments:
        missing_mask: True where a pixel of y is missing, (B or 1, C or 1, h, w).

    Attributes:
        convolution: The composition of `stages`.
        kernel_shape: The size of the largest user-specified kernel; (1, 1) if there is none.
    """

    def __init__(
        self, stages: Sequence[Stage] = (), missing_mask: Tensor | None = None, error: float | None = None
    ) -> None:
        self.stages, self.missing_mask, self.error = tuple(stages), missing_mask, error
        identity = StridedConvolution(torch.ones(1, 1, 1, dtype=torch.float64), periodic=True)
        convolutions = [stage.convolution for stage in stages] or [identity]
        for axis, name in enumerate(["images", "channels"]):
            if len(counts := {item.kernel_grid.shape[axis] for item in convolutions} - {1}) > 1:
                raise InputError(f"The blurs have kernels for different numbers of {name}: {sorted(counts)}.")
        self.convolution = reduce(StridedConvolution.compose, convolutions)
        shapes = [(1, 1), *(stage.convolution.kernel.shape[1:] for stage in stages if stage.is_specified)]
        self.kernel_shape: Pair = max(shape[0] for shape in shapes), max(shape[1] for shape in shapes)

    @property
    def is_identity(self) -> bool:
        return self.convolution.is_identity and self.missing_mask is None

    @property
    def has_blur_kernel(self) -> bool:
        return self.kernel_shape != (1, 1)

    @property
    def accepts_any_size(self) -> bool:
        return self.missing_mask is None

    def with_stage(self, index: int, convolution: StridedConvolution) -> ConvolutionOperator:
        """A copy in which `convolution` replaces that of one stage."""
        stages = list(self.stages)
        stages[index] = stages[index]._replace(convolution=convolution)
        return ConvolutionOperator(stages, self.missing_mask, self.error)

    def compose(self, other: ConvolutionOperator) -> ConvolutionOperator:
        """This operator followed by `other`. If this operator has a mask, `other` must be only a mask."""
        missing_mask = other.missing_mask if self.missing_mask is None else self.missing_mask
        if self.missing_mask is not None and other.missing_mask is not None:
            if self.missing_mask.shape[2:] != other.missing_mask.shape[2:]:
                raise InputError(
                    f"The two `Missing` masks differ in size: {tuple(self.missing_mask.shape[2:])} and "
                    f"{tuple(other.missing_mask.shape[2:])}."
                )
            missing_mask = self.missing_mask | other.missing_mask
        error = max((error for error in (self.error, other.error) if error is not None), default=None)
        return ConvolutionOperator([*self.stages, *other.stages], missing_mask, error)

    def for_data(self, y: Tensor) -> ConvolutionMap:
        """A pixel with a NaN or an infinity in any channel is also missing."""
        _, channels, height, width = y.shape
        self._validate_kernel_size(height * self.convolution.factor, width * self.convolution.factor)
        valid_mask = self._get_valid_mask(y, (channels, height, width))
        if y.is_floating_point() and not y.sum().isfinite():
            is_usable = y.isfinite() if valid_mask is None else y.isfinite() | ~valid_mask
            valid_mask = (
                is_usable.all(1, keepdim=True)
                if valid_mask is None
                else is_usable.all(1, keepdim=True) & valid_mask
            )
        return self._build_map(y, (channels, height, width), valid_mask)

    def for_image(self, x: Tensor) -> ConvolutionMap:
        """With unknown borders, y is only the part that x determines."""
        self._validate_kernel_size(*x.shape[2:])
        shape = (x.shape[1], *self.convolution.get_data_size(*x.shape[2:]))
        if min(shape) < 1:
            raise InputError(
                f"An image of {x.shape[2]}×{x.shape[3]} pixels is too small for this measurement."
            )
        return self._build_map(x, shape, self._get_valid_mask(x, shape))

    def _build_map(self, like: Tensor, shape: Shape, valid_mask: Tensor | None) -> ConvolutionMap:
        if valid_mask is not None and not valid_mask.flatten(1).any(1).all():
            raise InputError(
                "Every pixel of an image is missing. "
                "Check whether the mask is inverted or a plane is all NaN."
            )
        image_count, channel_count = self.convolution.kernel_grid.shape[:2]
        if image_count not in (1, len(like)) or channel_count not in (1, shape[0]):
            raise InputError(
                f"The blur has kernels for {image_count} image(s) of {channel_count} channel(s); "
                f"the data have {len(like)} of {shape[0]}."
            )
        dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
        return ConvolutionMap(
            replace(self.convolution, kernel=self.convolution.kernel.to(like.device, dtype)),
            shape,
            valid_mask,
        )

    def _validate_kernel_size(self, height: int, width: int) -> None:
        if self.kernel_shape[0] > height or self.kernel_shape[1] > width:
            raise InputError(
                f"The kernel ({self.kernel_shape[0]}×{self.kernel_shape[1]}) "
                f"is larger than the image ({height}×{width})."
            )

    def _get_valid_mask(self, batch: Tensor, shape: Shape) -> Tensor | None:
        if self.missing_mask is None:
            return None
        image_count, channels, *size = self.missing_mask.shape
        if tuple(size) != shape[1:]:
            raise InputError(
                f"The mask is {size[0]}×{size[1]} pixels, but the data are {shape[1]}×{shape[2]}."
            )
        if image_count not in (1, len(batch)) or channels not in (1, shape[0]):
            raise InputError(
                f"The mask has {image_count} image(s) of {channels} channel(s); "
                f"the data have {len(batch)} of {shape[0]}."
            )
        return ~self.missing_mask.to(batch.device)


class Blur(ConvolutionOperator):
    """True convolution, with the origin at (h//2, w//2) as in `scipy.ndimage.convolve`.

    Arguments:
        kernel: (h, w), or a PSF (Z, Y, X), with which y is a volume. It is scaled to sum to 1.
        border: "unknown" for a real photograph, whose edges were blurred with what lay outside it;
            "periodic" if the image wraps around.
        error: How inexact the kernel is: 0 if it is exact, 1 if it is measured, and up to 3 if it is estimated.
            The default is 0 if the noise is specified, and otherwise 1.
        per_channel: Whether `kernel` has one kernel for each channel, (C, h, w), or for each image of a batch
            and each channel, (B, C or 1, h, w). The channels come first for NumPy arrays too.
    """

    def __new__(  # type: ignore[misc]
        cls,
        kernel: ArrayLike | Tensor = (),
        border: Border = "unknown",
        *,
        error: float | None = None,
        per_channel: bool = False,
    ) -> Blur | VolumeOperator:
        """A 3-D kernel gives a `VolumeOperator`. `kernel` has a default because unpickling passes no arguments."""
        if error is not None and not (isinstance(error, numbers.Real) and 0 <= error <= MAX_OPERATOR_ERROR):
            raise InputError(f"`error` must be a number from 0 to {MAX_OPERATOR_ERROR:g}, not {error!r}.")
        psf = as_tensor(kernel, "The kernel").real.numpy()
        if psf.ndim == 3 and len(psf) > 1 and not per_channel:
            return VolumeOperator(_normalise_kernel(psf), _is_periodic(border), error)
        return super().__new__(cls)

    def __init__(
        self,
        kernel: ArrayLike | Tensor,
        border: Border = "unknown",
        *,
        error: float | None = None,
        per_channel: bool = False,
    ) -> None:
        convolution = _build_convolution(kernel, 1, border, per_channel)
        super().__init__([Stage(convolution, is_specified=True)], error=error)


class Downsample(ConvolutionOperator):
    """Downsampling by an integer factor f.

    Arguments:
        kernel: "bicubic", "box" or "nearest" for Pillow's filter of that name, with pixel i centred at
            f·i + (f−1)/2. None is "bicubic", unless `restore` finds that y shows a weaker filter.
            An array means `Blur(kernel)` and then `[::f, ::f]`.
        border: As for `Blur`.
    """

    def __init__(
        self,
        factor: int,
        kernel: kernels.FilterName | ArrayLike | Tensor | None = None,
        border: Border = "unknown",
    ) -> None:
        if not isinstance(factor, numbers.Real) or factor % 1 or not 1 <= factor <= MAX_FACTOR:
            raise InputError(f"The scale factor must be an integer from 1 to {MAX_FACTOR}, not {factor!r}.")
        factor = int(factor)
        if isinstance(kernel, str) and kernel not in get_args(kernels.FilterName.__value__):
            raise InputError(f'The filter must be "bicubic", "box" or "nearest", not {kernel!r}.')
        if kernel is not None and not isinstance(kernel, str):
            super().__init__([Stage(_build_convolution(kernel, factor, border), is_specified=True)])
        elif factor == 1:
            super().__init__()
        else:
            weights, origin = kernels.make_downsampling_filter(
                cast(kernels.FilterName, kernel or "bicubic"), factor
            )
            convolution = replace(_build_convolution(weights, factor, border), origin=(origin, origin))
            super().__init__([Stage(convolution, is_specified=False, is_assumed=kernel is None)])


class Missing(ConvolutionOperator):
    """Missing pixels. The values of y there are ignored.

    Arguments:
        lost: True or non-zero where a pixel of y is missing: (H, W), or in an image's layout.
    """

    def __init__(self, lost: ArrayLike | Tensor) -> None:
        from_numpy = not isinstance(lost, Tensor)
        mask = lost != 0 if isinstance(lost, Tensor) else torch.from_numpy(np.array(np.asarray(lost) != 0))
        mask, _ = self.unpack_data(mask, from_numpy)
        super().__init__(missing_mask=mask[:, :1] if (mask == mask[:, :1]).all() else mask)


def _build_convolution(
    kernel: ArrayLike | Tensor, factor: int, border: Border, per_channel: bool = False
) -> StridedConvolution:
    k = as_tensor(kernel, "The kernel").real.numpy()
    if per_channel and (k.ndim not in (3, 4) or k.size == 0):
        raise InputError(f"With `per_channel`, the kernel must be (C, h, w) or (B, C, h, w), not {k.shape}.")
    if not per_channel and (k.ndim < 2 or k.size == 0 or k.size != k.shape[-2] * k.shape[-1]):
        raise InputError(f"The kernel must be a non-empty 2-D array, but has shape {k.shape}.")
    height, width = k.shape[-2:]
    return StridedConvolution(
        torch.from_numpy(np.stack([_normalise_kernel(item) for item in k.reshape(-1, height, width)])),
        (height // 2, width // 2),
        factor,
        _is_periodic(border),
        channel_count=k.shape[-3] if per_channel else 1,
    )


def _is_periodic(border: Border) -> bool:
    if border not in ("unknown", "periodic"):
        raise InputError(f'`border` must be "unknown" or "periodic", not {border!r}.')
    return border == "periodic"


def _normalise_kernel(kernel: np.ndarray) -> np.ndarray:
    if not kernel.any():
        raise InputError("The kernel is all zero.")
    if abs(kernel.sum()) < 1e-6 * np.abs(kernel).sum():
        raise InputError("The kernel sums to zero, so it is not a blur. For such a filter, use Linear.")
    shifted_moment = _compute_second_moment(np.fft.fftshift(kernel))
    if min(kernel.shape) >= 3 and shifted_moment < 0.2 * _compute_second_moment(kernel):
        raise InputError(
            "The kernel's weight is concentrated in its corners, as in an unshifted FFT layout. "
            "Centre it with numpy.fft.fftshift."
        )
    return kernel / kernel.sum()


def _compute_second_moment(kernel: np.ndarray) -> float:
    """The kernel's second moment about its origin."""
    squared_offsets = np.ix_(*((np.arange(side) - side // 2) ** 2 for side in kernel.shape))
    return float((np.abs(kernel) * sum(squared_offsets)).sum())
