"""Operators for which the model is conditioned only on the spectrum, as for a user-defined operator."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from firmflow.measurement import Measurement
from firmflow.operators.base import LinearMap, Shape
from firmflow.operators.convolution import ConvolutionMap, StridedConvolution
from firmflow.training.tasks import blurs, masks, photographic, scenes
from firmflow.training.tasks.batch import (
    BatchContext,
    TrainingBatch,
    sample_log_uniform,
    sample_weighted,
    simulate_data,
)

_R_MAX = 20.0


class _OpaqueMap(LinearMap):
    """A linear function and its adjoint, with no other structure exposed."""

    def __init__(
        self,
        forward: Callable[[Tensor], Tensor],
        adjoint: Callable[[Tensor], Tensor],
        reference_tensor: Tensor,
    ) -> None:
        self._forward = forward
        self._adjoint = adjoint
        self.like = reference_tensor
        self.shape = _get_image_shape(reference_tensor)
        self.data_shape = tuple(forward(reference_tensor).shape[1:])

    def forward(self, x: Tensor) -> Tensor:
        return self._forward(x)

    def adjoint(self, y: Tensor) -> Tensor:
        return self._adjoint(y)


def make_generic_operator_batch(context: BatchContext) -> TrainingBatch:
    size = sample_weighted(context.shared_rng, {48: 0.5, 64: 0.5})
    sample_operator = sample_weighted(
        context.shared_rng,
        {
            _sample_opaque_convolution: 0.4,
            _sample_hartley_operator: 0.3,
            _sample_channel_mask: 0.12,
            _sample_chromatic_blur: 0.18,
        },
    )
    reference_tensor = torch.zeros(
        1,
        context.sample_channel_count(
            0.4 if sample_operator in (_sample_opaque_convolution, _sample_hartley_operator) else 0
        ),
        size,
        size,
        device=context.device,
    )
    operator = sample_operator(context, reference_tensor)
    rngs = context.make_example_rngs((1 if operator.is_local else 2) * size**2)
    x = context.stack_examples(rngs, lambda rng: scenes.sample_photograph(context, operator.shape, rng))
    sigma = context.stack_examples(rngs, photographic.sample_noise_std)
    measurement = Measurement(simulate_data(operator, x, sigma, rngs), operator, sigma)
    return TrainingBatch(measurement, x, rngs, torch.full_like(sigma, _R_MAX))


def _sample_opaque_convolution(context: BatchContext, reference_tensor: Tensor) -> LinearMap:
    """Sample a blur, downsampling or mask, and hide its structure in an `_OpaqueMap`."""
    channels, size, _ = _get_image_shape(reference_tensor)
    kind = sample_weighted(context.shared_rng, {"blur": 0.5, "downsampling": 0.3, "mask": 0.2})
    valid_mask = None
    if kind == "blur":
        convolution = photographic.sample_blur(
            context, [context.shared_rng], 13, context.shared_rng.random() < 0.7
        )
    elif kind == "downsampling":
        convolution = photographic.sample_downsampling(context, [context.shared_rng])
    else:
        convolution = StridedConvolution(reference_tensor.new_ones(1, 1, 1))
        valid_mask = context.stack_examples(
            [context.shared_rng], lambda rng: masks.sample_random_mask((size, size), rng)
        ).bool()
    convolution_map = ConvolutionMap(
        convolution, (channels, *convolution.get_data_size(size, size)), valid_mask
    )
    return _OpaqueMap(
        convolution_map.forward,
        convolution_map.adjoint,
        reference_tensor.new_zeros(1, *convolution_map.shape),
    )


def _sample_hartley_operator(context: BatchContext, reference_tensor: Tensor) -> LinearMap:
    """Sample rows of the Hartley transform. Random signs make them incoherent, like a Gaussian matrix's rows."""
    rng, size = context.shared_rng, reference_tensor.shape[-1]
    if rng.random() < 0.5:
        signs, rows = (
            rng.choice([-1, 1], reference_tensor.shape),
            rng.random(reference_tensor.shape) < sample_log_uniform(rng, 0.15, 0.7),
        )
    else:
        signs, rows = np.ones(1, dtype=np.int64), np.fft.ifftshift(masks.sample_kspace_mask(size, rng))
    sign_tensor, row_mask = (torch.from_numpy(values).to(reference_tensor) for values in (signs, rows))

    def apply_hartley(x: Tensor) -> Tensor:
        spectrum = torch.fft.fft2(x, norm="ortho")
        return spectrum.real - spectrum.imag

    return _OpaqueMap(
        lambda x: row_mask * apply_hartley(sign_tensor * x),
        lambda y: sign_tensor * apply_hartley(row_mask * y),
        reference_tensor,
    )


def _sample_channel_mask(context: BatchContext, reference_tensor: Tensor) -> LinearMap:
    """Sample a different mask for each channel: a Bayer pattern, or independent random masks."""
    rng, (channels, size, _) = context.shared_rng, _get_image_shape(reference_tensor)
    if rng.random() < 0.5:
        bayer_cell = np.roll([[0, 1], [1, 2]], rng.integers(2, size=2).tolist(), (0, 1))
        valid_mask = np.tile(bayer_cell, (size // 2, size // 2)) == np.arange(channels)[:, None, None]
    else:
        valid_mask = rng.random(_get_image_shape(reference_tensor)) < rng.uniform(0.2, 0.9)
    return ConvolutionMap(
        StridedConvolution(reference_tensor.new_ones(1, 1, 1)),
        _get_image_shape(reference_tensor),
        torch.from_numpy(valid_mask)[None].to(reference_tensor.device),
    )


def _sample_chromatic_blur(context: BatchContext, reference_tensor: Tensor) -> LinearMap:
    """Sample an orthogonal mixing of the channels, followed by a different blur of each output channel."""
    rng, (channels, size, _) = context.shared_rng, _get_image_shape(reference_tensor)
    mixing_matrix = torch.from_numpy(
        np.linalg.qr(np.eye(channels) + rng.normal(0, rng.random(), (channels,) * 2))[0]
    ).to(reference_tensor)
    kernel = context.stack_examples(
        [rng] * channels, lambda rng: blurs.sample_gaussian_kernel(13, rng, sample_log_uniform(rng, 0.3, 2.5))
    )
    convolution_map = ConvolutionMap(StridedConvolution(kernel, (6, 6), periodic=True), (1, size, size))
    return _OpaqueMap(
        lambda x: convolution_map.forward(torch.einsum("ij,bjhw->ibhw", mixing_matrix, x)).transpose(0, 1),
        lambda y: torch.einsum("ij,ibhw->bjhw", mixing_matrix, convolution_map.adjoint(y.transpose(0, 1))),
        reference_tensor,
    )


def _get_image_shape(reference_tensor: Tensor) -> Shape:
    _, channels, height, width = reference_tensor.shape
    return channels, height, width
