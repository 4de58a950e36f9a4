"""The error that an estimated kernel adds to a restoration.

If the kernel's error is δk, the mean's is about k⁻¹∗δk∗x. Unlike noise it grows with the image's contrast, so
it is taken as a fraction of the local root mean square of x − k∗x, which is what the deblurring changed.
"""

import torch.nn.functional as F
from torch import Tensor

from firmflow.measurement import Measurement

# For each unit of `operator_error` above a measured kernel's 1. It gives 90 % coverage on validation photographs.
_RELATIVE_ERROR = 0.25
_WINDOW_SIZE = 7


def add_kernel_uncertainty(std: Tensor, mean: Tensor, measurement: Measurement) -> Tensor:
    """Return `std` with that error added. Both tensors are on the operator's full grid."""
    operator = measurement.operator.as_convolution()
    if operator is None or measurement.operator_error <= 1:
        return std
    predicted, region = operator.forward(mean), (..., *operator.output_region)
    *_, height, width = predicted.shape
    change = operator.apply_mask(F.adaptive_avg_pool2d(mean[region], (height, width)) - predicted)
    variance = F.avg_pool2d(change.square(), _WINDOW_SIZE, 1, _WINDOW_SIZE // 2, count_include_pad=False)
    relative_error = _RELATIVE_ERROR * (measurement.operator_error - 1)
    total = std.clone()
    total[region] = std[region].hypot(relative_error * F.interpolate(variance, operator.output_size).sqrt())
    return total
