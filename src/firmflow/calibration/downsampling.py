"""Choose the filter of a downsampling whose filter the user did not specify.

Without antialiasing, each pixel of y is one pixel of its block, but y cannot show which: Pillow keeps the middle
one, and OpenCV and slicing the first. The image with the least expected error is the mean over those positions,
which is smoother than the scene. Relative to it, the sampling is a centred filter that sharpens.
"""

from dataclasses import replace

import numpy as np
import torch

from firmflow.blind.filter_classifier import classify_filter
from firmflow.calibration.problem import Problem
from firmflow.operators.imaging import ConvolutionOperator, Stage
from firmflow.operators.kernels import crop_zero_margins

# Replacing the filter of an antialiased image costs about 1 dB, so that must be improbable.
_MAX_ANTIALIASED_PROBABILITY = 0.3
# From this probability of no filter, given that y is aliased, the box filter has no weight. Assuming too weak a
# filter only softens the result, whereas too strong a one amplifies the aliasing.
_UNFILTERED_PROBABILITY = 0.5
_UNFILTERED_OPERATOR_ERROR = 2.0
_BOX_NOTICE = "The image is too sharp for bicubic downsampling, so a filter like a box was assumed."
_UNFILTERED_NOTICE = (
    "The image appears to be downsampled without antialiasing, so that was assumed; "
    'naming the filter "nearest" gives a sharper result that may be shifted.'
)


def choose_downsampling_filter(problem: Problem) -> Problem:
    """The middle image decides for the batch. After a blur, aliasing is negligible."""
    operator = problem.operator
    if not isinstance(operator, ConvolutionOperator) or [stage.is_assumed for stage in operator.stages] != [
        True
    ]:
        return problem
    index, factor = len(problem.y) // 2, operator.convolution.factor
    valid_mask = operator.for_data(problem.y).boolean_mask
    missing_mask = (
        None if valid_mask is None else ~valid_mask.expand(len(problem.y), -1, -1, -1)[index].all(0)
    )
    if (probabilities := classify_filter(problem.y[index], factor, missing_mask)) is None:
        return problem
    antialiased, box, unfiltered = probabilities.tolist()
    if antialiased > _MAX_ANTIALIASED_PROBABILITY:
        return problem
    weight = min(1, unfiltered / (box + unfiltered) / _UNFILTERED_PROBABILITY)
    kernel = crop_zero_margins(_make_weak_filter(factor, weight)[None])
    origin = ((kernel.shape[1] + factor) // 2 - 1,) * 2
    convolution = replace(operator.convolution, kernel=torch.from_numpy(kernel), origin=origin)
    return problem.with_correction(
        _UNFILTERED_NOTICE if unfiltered > box else _BOX_NOTICE,
        operator=ConvolutionOperator(
            [Stage(convolution, is_specified=False)],
            operator.missing_mask,
            weight * _UNFILTERED_OPERATOR_ERROR,
        ),
    )


def _make_weak_filter(factor: int, weight: float) -> np.ndarray:
    """A centred kernel of side `factor` + 2: a box if `weight` is 0, and the module's sharpening filter if it is 1."""
    # At larger factors the lobes lose more for the middle pixel than they gain for the first.
    lobe = -0.27 if factor == 2 else 0
    sharpening = np.pad([lobe, *[1] * (2 - factor % 2), lobe], (factor - 1) // 2)
    profile = weight * sharpening / sharpening.sum() + (1 - weight) * np.pad(np.full(factor, 1 / factor), 1)
    return np.outer(profile, profile)
