"""Richardson–Lucy deconvolution. Its updates are multiplicative, so a non-negative image stays so and cannot ring."""

from dataclasses import replace

import torch
from torch import Tensor

from firmflow.operators.convolution import ConvolutionMap

_ITERATION_COUNT = 20


def make_nonnegative_map(operator: ConvolutionMap) -> ConvolutionMap:
    """The same map without its kernel's negative entries."""
    kernel = operator.convolution.kernel.clamp_min(0)
    convolution = replace(operator.convolution, kernel=kernel / kernel.sum((-2, -1), keepdim=True))
    return ConvolutionMap(convolution, operator.data_shape, operator.mask)


def deconvolve(
    y: Tensor, blur: ConvolutionMap, start: Tensor | None = None, is_lower_bound: Tensor | None = None
) -> Tensor:
    """Return a non-negative image that explains the positive part of y.

    Arguments:
        blur: From `make_nonnegative_map`.
        start: The non-negative initial image, which is kept where nothing is measured. The default is Aᵀy.
        is_lower_bound: True where y is clipped.
    """
    y = y.clamp_min(0)
    # The FFT's rounding error is relative to the largest value.
    epsilon = 1e-6 * y.amax((1, 2, 3), keepdim=True) + 1e-12
    sensitivity = blur.adjoint(torch.ones_like(y)).clamp_min(0.05 / blur.scale_factor**2)
    if (x := start) is None:
        x = blur.adjoint(y) / sensitivity
        x = torch.where(x > epsilon, x, 0)
    for _ in range(_ITERATION_COUNT):
        ratio = y / blur.forward(x).maximum(epsilon)
        if is_lower_bound is not None:
            ratio = torch.where(is_lower_bound, ratio.clamp_min(1), ratio)
        x = x * (1 + blur.adjoint(ratio - 1) / sensitivity).clamp_min(0)
    return x
