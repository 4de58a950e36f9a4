"""Checks for data that contradict the specified noise or blur. Each interface formats the results itself."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from torch import Tensor

from firmflow.blind.blur import estimate_parametric_blur, find_better_kernel
from firmflow.blind.blur_spec import BlurEstimate
from firmflow.blind.noise import estimate_image_noise
from firmflow.blind.patches import InsufficientDataError
from firmflow.operators.base import LinearMap, Operator
from firmflow.restoration.input_batch import InputBatch

type OperatorKind = Literal["identity", "blur", "downsampling", "k-space", "sinogram", "other"]

MISFIT_THRESHOLD = 1.6
# With the true blur and noise, a JPEG of quality 75 reaches a misfit of 1.6.
_COMPRESSED_MISFIT_THRESHOLD = 1.8
_UNDERSTATED_NOISE_RATIO = 2.5
# Noise below this fraction of the image's standard deviation is not reported.
_MIN_RELATIVE_NOISE = 0.01


@dataclass(frozen=True)
class HighMisfit:
    """The mean's `misfit` exceeds `threshold`: the noise is understated, or the operator is wrong."""

    image_index: int
    misfit: float
    threshold: float
    operator_kind: OperatorKind
    is_noise_specified: bool


@dataclass(frozen=True)
class UnderstatedNoise:
    """`estimated_noise` far exceeds the specified `noise`, so a low misfit is not evidence of a good fit."""

    image_index: int
    noise: float
    estimated_noise: float


@dataclass(frozen=True)
class KernelMismatch:
    """`better_blur` explains the image's power spectrum much better than the specified kernel does."""

    image_index: int
    better_blur: BlurEstimate


@dataclass(frozen=True)
class UnspecifiedBlur:
    """Neither an operator nor the noise was specified, and the image's power spectrum shows `blur`."""

    image_index: int
    blur: BlurEstimate


type Diagnostic = HighMisfit | UnderstatedNoise | KernelMismatch | UnspecifiedBlur


@dataclass(frozen=True, eq=False)
class ImageChecks:
    """Noise and blur checks of one image. Each runs on first access, and an instance can be pickled.

    Attributes:
        values: A copy of the image, (H, W, C).
        valid_mask: True where it is measured, (H, W, C or 1); None if all of it is.
        specified_noise: σ in y's units; None if it was estimated.
        kernel: The kernel to check; None to search for an unspecified blur.
        should_check_blur: False if neither blur check applies to the operator.
    """

    image_index: int
    values: np.ndarray
    valid_mask: np.ndarray | None
    specified_noise: float | None
    kernel: np.ndarray | None
    should_check_blur: bool

    @cached_property
    def noise_diagnostic(self) -> UnderstatedNoise | None:
        """A denoiser can fit any data by retaining the noise, so the misfit does not detect this case."""
        if self.specified_noise is None:
            return None
        image = self._mask_missing_values()
        with suppress(InsufficientDataError):
            estimated_noise = estimate_image_noise(np.moveaxis(image, -1, 0))
            if (
                estimated_noise > _UNDERSTATED_NOISE_RATIO * self.specified_noise
                and estimated_noise > _MIN_RELATIVE_NOISE * np.ma.masked_invalid(image[::8, ::8]).std() > 0
            ):
                return UnderstatedNoise(self.image_index, self.specified_noise, estimated_noise)
        return None

    @cached_property
    def blur_diagnostic(self) -> KernelMismatch | UnspecifiedBlur | None:
        if not self.should_check_blur:
            return None
        image = self._mask_missing_values()
        if self.kernel is not None:
            better_blur = find_better_kernel(image, self.kernel)
            return None if better_blur is None else KernelMismatch(self.image_index, better_blur)
        with suppress(InsufficientDataError):
            if (blur := estimate_parametric_blur(image)).parameters:
                return UnspecifiedBlur(self.image_index, blur)
        return None

    def _mask_missing_values(self) -> np.ndarray:
        if self.valid_mask is None:
            return self.values
        return np.where(self.valid_mask, self.values, np.float32("nan"))


def check_misfits(misfits: Tensor, operator: Operator, batch: InputBatch) -> tuple[HighMisfit, ...]:
    """One diagnostic for each image whose misfit, (B,), is too high."""
    kind = _get_operator_kind(operator, batch.operator)
    # A sharp image's compression error exceeds any white noise, and an estimated map says more than its σ.
    if (batch.compressed and kind != "blur") or (batch.is_noise_estimated and kind == "identity"):
        return ()
    threshold = _COMPRESSED_MISFIT_THRESHOLD if batch.compressed else MISFIT_THRESHOLD
    return tuple(
        HighMisfit(index, misfit, threshold, kind, not batch.is_noise_estimated)
        for index, misfit in enumerate(misfits.tolist())
        if misfit > threshold
    )


def _get_operator_kind(operator: Operator, linear_map: LinearMap) -> OperatorKind:
    if linear_map.is_unfiltered:
        return "identity"
    if operator.has_blur_kernel:
        return "blur"
    if linear_map.as_convolution() is not None:
        return "downsampling"
    return linear_map.data_domain if linear_map.data_domain in ("k-space", "sinogram") else "other"


def prepare_image_checks(
    y: Tensor, operator: Operator, linear_map: LinearMap, specified_noise: Tensor | None
) -> ImageChecks | None:
    """Deferred checks of the middle image of the batch y, which represents a whole stack.

    Returns None if no check applies. The image is copied, because the caller may later overwrite y.
    """
    if (convolution_map := linear_map.as_convolution()) is None:
        return None
    has_kernel = operator.has_blur_kernel and convolution_map.scale_factor == 1
    # Without a specified noise, calibration has checked the kernel.
    should_check_blur = operator.is_identity if specified_noise is None else has_kernel
    if not should_check_blur and specified_noise is None:
        return None
    index, mask = len(y) // 2, convolution_map.mask
    kernels = convolution_map.convolution.select_kernels(slice(index, index + 1), slice(None)).kernel
    return ImageChecks(
        index,
        _copy_image(y[index]),
        None if mask is None else _copy_image(mask.expand(len(y), -1, -1, -1)[index]),
        None if specified_noise is None else specified_noise[index].item(),
        kernels.mean(0).cpu().numpy() if has_kernel else None,
        should_check_blur,
    )


def _copy_image(image: Tensor) -> np.ndarray:
    """(C, H, W) as a NumPy array (H, W, C) with its own memory."""
    if image.is_floating_point() and image.element_size() < 4:
        image = image.float()  # NumPy has no bfloat16, and a float16 variance overflows.
    return image.to("cpu", copy=True).movedim(0, -1).numpy()
