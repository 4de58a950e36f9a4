"""Replace a kernel that the image's power spectrum contradicts.

The misfit cannot show this fault: a restoration explains the data under a wrong kernel too, by ringing.
"""

import numpy as np
from torch import Tensor

from firmflow.blind.blur import find_better_kernel
from firmflow.calibration.problem import Problem
from firmflow.operators.imaging import Blur, ConvolutionOperator


def replace_contradicted_kernel(problem: Problem) -> Problem:
    """A kernel is used as it is if the user specified the noise or the kernel's error."""
    operator = problem.operator
    if (
        not isinstance(operator, ConvolutionOperator)
        or not operator.has_blur_kernel
        or operator.convolution.factor > 1
        or operator.convolution.kernel[..., 0, 0].numel() > 1
        or problem.is_noise_specified
        or operator.error is not None
    ):
        return problem
    kernel, valid_mask = (
        operator.convolution.kernel.flatten(0, -2).numpy(),
        operator.for_data(problem.y).boolean_mask,
    )
    # A stack's first and last images must confirm what its middle one shows.
    for index in dict.fromkeys([0, len(problem.y) - 1, len(problem.y) // 2]):
        image = problem.y[index].cpu().float()
        if valid_mask is not None:
            image = image.where(valid_mask.expand(len(problem.y), -1, -1, -1)[index].cpu(), np.nan)
        blur = find_better_kernel(image, kernel, distrust_scene=True)
        if blur is None or (blur.kernel.size == 1 and not _is_sharp_throughout(image, kernel)):
            return problem
    assert blur is not None
    replacement = Blur(blur.kernel, "periodic" if operator.convolution.periodic else "unknown", error=1)
    return problem.with_correction(
        f"The image's spectrum contradicts the specified blur, so '{blur}' was used, which fits much better. "
        "To use a kernel as it is, specify the noise.",
        operator=replacement.compose(ConvolutionOperator(missing_mask=operator.missing_mask)),
    )


def _is_sharp_throughout(image: Tensor, kernel: np.ndarray) -> bool:
    """A caption alone makes the whole spectrum look sharp, so most quadrants must contradict `kernel`."""
    quadrants = [quadrant for half in image.chunk(2, 1) for quadrant in half.chunk(2, 2)]
    return sum(find_better_kernel(quadrant, kernel) is not None for quadrant in quadrants) >= 3
