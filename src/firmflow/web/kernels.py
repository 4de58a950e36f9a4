"""Kernels that the page derives from the user's blur: for an enlargement, and for previews."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.calibration.kernel_fit import replace_contradicted_kernel
from firmflow.calibration.problem import Problem
from firmflow.calibration.psf import calibrate_psf
from firmflow.files.image_file import ImageFile
from firmflow.files.kernels import get_pixel_size
from firmflow.jobs.ignored_pixels import select_blurred_pixels
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import BlurOption, MeasurementOptions
from firmflow.jobs.volume_psf import MeasuredPsf
from firmflow.operators.imaging import Blur, Border, ConvolutionOperator
from firmflow.restoration.arguments import resolve_operator_error
from firmflow.web.uploads import Upload


@dataclass(frozen=True, eq=False)
class EnlargedKernel(MeasuredKernel):
    """A kernel that differs from the uploaded file, so the equivalent command needs it as a download."""


@dataclass(frozen=True, eq=False)
class CheckedKernel(MeasuredKernel):
    """A kernel that is calibrated for the whole image. Its explicit `error` disables the check on a crop."""

    error: float = 1
    calibration_notices: tuple[str, ...] = ()

    @property
    def notices(self) -> tuple[str, ...]:
        return self.calibration_notices

    def build_blur(self, border: Border) -> Blur:
        return Blur(self.kernel, border, error=self.error)


def check_kernel(image_file: ImageFile, options: MeasurementOptions) -> BlurOption:
    """Return the blur that a job would use for the whole image, which may contradict the specified one."""
    blur = options.blur
    if isinstance(blur, ShakeEstimate):
        return blur  # It states its error, so a job does not check it.
    is_per_channel = isinstance(blur, MeasuredKernel) and blur.per_channel
    if not options.has_blur or options.scale != 1 or options.build_noise() is not None or is_per_channel:
        return blur
    y = torch.from_numpy(select_blurred_pixels(image_file, options)).movedim(-1, 0)[None]
    operator = MeasurementOptions(blur).build_data_operator(image_file.planes)
    notices = blur.notices if isinstance(blur, MeasuredKernel) else ()
    problem = replace_contradicted_kernel(Problem(y, operator, notices=notices))
    assert isinstance(problem.operator, ConvolutionOperator)
    return CheckedKernel(
        problem.operator.convolution.kernel[0].numpy(),
        str(blur),
        error=resolve_operator_error(problem.operator, is_noise_specified=False),
        calibration_notices=problem.notices,
    )


def load_kernel(upload: Upload, image_file: ImageFile, scale: int) -> MeasuredKernel | MeasuredPsf:
    """Convert the kernel to the result's pixels. If both files have a pixel size, the job does that."""
    if (psf := MeasuredPsf.from_file(str(upload.path))) is not None:
        return replace(psf, name=upload.name)
    source = MeasuredKernel.from_file(upload.path, upload.name)
    if scale == 1 or (source.pixel_size and get_pixel_size(image_file.metadata)):
        return source
    source.build_blur("unknown")  # Validates the values.
    kernels, _ = calibrate_psf(source.kernel.reshape(-1, *source.kernel.shape[-2:]))
    dilated = dilate_kernel(kernels if source.per_channel else kernels[0], scale)
    return EnlargedKernel(dilated, upload.name, per_channel=source.per_channel)


def dilate_kernel(kernel: np.ndarray, scale: int) -> np.ndarray:
    """Return the kernel that has the same effect before downsampling by `scale` as `kernel` has after it."""
    *channel_shape, height, width = kernel.shape
    dilated = np.zeros((*channel_shape, height // 2 * 2 * scale + 1, width // 2 * 2 * scale + 1))
    dilated[..., ::scale, ::scale][..., :height, :width] = kernel
    return dilated
