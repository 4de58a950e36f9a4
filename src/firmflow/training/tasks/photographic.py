"""Denoising, deblurring, super-resolution and inpainting. σ is in the model's units, where the range is 2.

If a batch's kernels differ, `aliased` is set explicitly, so that all processes run the same number of iterations.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.random import Generator

from firmflow.operators import kernels
from firmflow.operators.convolution import ConvolutionMap, StridedConvolution
from firmflow.training.tasks import blurs, masks
from firmflow.training.tasks.batch import BatchContext, TrainingBatch, sample_log_uniform, sample_weighted
from firmflow.training.tasks.camera import simulate_capture
from firmflow.training.tasks.real_noise import simulate_real_capture

# Large crops give the U-Net's coarse levels interior pixels. Sizes that are not multiples of its stride give them
# partial blocks at the border.
_CROP_SIZE_WEIGHTS = {48: 0.45, 56: 0.25, 64: 0.2, 88: 0.1}
_R_MAX = 8.0
_HOLE_R_MAX = 80.0


def sample_noise_std(rng: Generator) -> float:
    """Sample σ between 0.1 and 30 % of the range, and usually between 0.6 and 4 %."""
    return (
        sample_log_uniform(rng, 0.012, 0.09) if rng.random() < 0.72 else sample_log_uniform(rng, 0.002, 0.6)
    )


def make_denoising_batch(context: BatchContext) -> TrainingBatch:
    size = sample_weighted(context.shared_rng, _CROP_SIZE_WEIGHTS)
    rngs = context.make_example_rngs(size**2)
    sigma = context.stack_examples(
        rngs, lambda rng: sample_log_uniform(rng, *((0.07, 0.7) if rng.random() < 0.72 else (0.0015, 0.1)))
    )
    return simulate_capture(
        context,
        rngs,
        _make_convolution_map(context, make_identity(context), size),
        sigma,
        (25 * sigma).clamp_max(_R_MAX),
    )


def make_real_noise_batch(context: BatchContext) -> TrainingBatch:
    """Make a denoising batch with a real device's noise. The noise estimator needs larger crops."""
    size = sample_weighted(context.shared_rng, {58: 0.1, 80: 0.6, 112: 0.3})
    rngs = context.make_example_rngs(size**2)
    valid_mask = None
    sample_mask = sample_weighted(
        context.shared_rng, {None: 0.88, masks.sample_region_mask: 0.09, masks.sample_random_mask: 0.03}
    )
    if sample_mask is not None:
        valid_mask = context.stack_examples(rngs, lambda rng: sample_mask((size, size), rng)).bool()
    operator = ConvolutionMap(
        make_identity(context), (context.sample_channel_count(0.38), size, size), valid_mask
    )
    batch = simulate_real_capture(context, rngs, operator, _R_MAX)
    return batch if sample_mask else replace(batch, r_max=(25 * batch.measurement.sigma).clamp_max(_R_MAX))


def make_deblurring_batch(context: BatchContext) -> TrainingBatch:
    kernel_size = sample_weighted(context.shared_rng, {7: 0.1, 13: 0.25, 19: 0.3, 27: 0.27, 41: 0.08})
    periodic = context.shared_rng.random() < 0.5
    size = max(
        sample_weighted(context.shared_rng, _CROP_SIZE_WEIGHTS), 2 * kernel_size + (0 if periodic else 18)
    )
    rngs = context.make_example_rngs(size**2)
    convolution = sample_blur(context, rngs, kernel_size, periodic)
    operator, true_operator = _make_convolution_map(context, convolution, size), None
    sigma = context.stack_examples(rngs, sample_noise_std)
    if context.shared_rng.random() < 0.25:
        pairs = zip(convolution.kernel.cpu().numpy(), rngs, strict=True)
        kernel = torch.from_numpy(np.stack([blurs.perturb_kernel(k, rng) for k, rng in pairs])).to(sigma)
        true_operator, operator = (
            operator,
            ConvolutionMap(replace(convolution, kernel=kernel), operator.data_shape),
        )
        sigma = sigma * 0.5
    return simulate_capture(context, rngs, operator, sigma, _R_MAX, true_operator)


def make_super_resolution_batch(context: BatchContext) -> TrainingBatch:
    size = max(56, sample_weighted(context.shared_rng, _CROP_SIZE_WEIGHTS))
    rngs = context.make_example_rngs(size**2)
    operator = _make_convolution_map(context, sample_downsampling(context, rngs), size)
    return simulate_capture(
        context, rngs, operator, context.stack_examples(rngs, _sample_low_noise_std), _R_MAX
    )


def make_aliased_batch(context: BatchContext) -> TrainingBatch:
    """Make a batch of downsampling after motion blur, or after a prefilter that is too narrow for the factor."""
    kernel_size = sample_weighted(context.shared_rng, {13: 0.25, 19: 0.4, 27: 0.35})
    factor = sample_weighted(context.shared_rng, {2: 0.3, 3: 0.55, 4: 0.15})
    periodic, is_motion_blur = context.shared_rng.random() < 0.6, context.shared_rng.random() < 0.6
    kernel_size = kernel_size if is_motion_blur else 9
    size = max(60, 2 * kernel_size + (0 if periodic else 18))
    rngs = context.make_example_rngs(size**2)
    kernel = context.stack_examples(
        rngs,
        lambda rng: (
            blurs.sample_motion_kernel(kernel_size, rng)
            if is_motion_blur
            else blurs.sample_gaussian_kernel(kernel_size, rng, factor * rng.uniform(0.17, 0.3))
        ),
    )
    operator = _make_convolution_map(
        context,
        StridedConvolution(kernel, (kernel_size // 2, kernel_size // 2), factor, periodic, aliased=True),
        size,
    )
    return simulate_capture(context, rngs, operator, context.stack_examples(rngs, sample_noise_std), _R_MAX)


def make_random_inpainting_batch(context: BatchContext) -> TrainingBatch:
    size = sample_weighted(context.shared_rng, _CROP_SIZE_WEIGHTS)
    rngs = context.make_example_rngs(size**2)
    valid_mask = context.stack_examples(rngs, lambda rng: masks.sample_random_mask((size, size), rng)).bool()
    operator = ConvolutionMap(
        make_identity(context), (context.sample_channel_count(), size, size), valid_mask
    )
    return simulate_capture(
        context, rngs, operator, context.stack_examples(rngs, _sample_low_noise_std), 2 * _R_MAX
    )


def make_region_inpainting_batch(context: BatchContext) -> TrainingBatch:
    size = sample_weighted(context.shared_rng, {64: 0.6, 88: 0.33, 128: 0.07})
    rngs = context.make_example_rngs(size**2)
    valid_mask = context.stack_examples(rngs, lambda rng: masks.sample_region_mask((size, size), rng)).bool()
    operator = ConvolutionMap(
        make_identity(context), (context.sample_channel_count(), size, size), valid_mask
    )
    return simulate_capture(
        context, rngs, operator, context.stack_examples(rngs, _sample_low_noise_std), _HOLE_R_MAX
    )


def make_combined_batch(context: BatchContext) -> TrainingBatch:
    """Make a batch of blur with downsampling, or of either with missing pixels."""
    size = sample_weighted(context.shared_rng, {64: 0.7, 88: 0.3})
    rngs = context.make_example_rngs(size**2)
    convolution = sample_blur(
        context,
        rngs,
        sample_weighted(context.shared_rng, {9: 0.5, 17: 0.5}),
        context.shared_rng.random() < 0.3,
    )
    sample_mask = sample_weighted(
        context.shared_rng, {None: 0.3, masks.sample_random_mask: 0.35, masks.sample_region_mask: 0.35}
    )
    if sample_mask is None or context.shared_rng.random() < 0.15:
        factor = sample_weighted(context.shared_rng, {2: 0.6, 3: 0.4})
        convolution = replace(convolution, factor=factor, aliased=factor == 3)
    elif context.shared_rng.random() < 0.3:
        convolution = sample_downsampling(context, rngs)
    operator = _make_convolution_map(context, convolution, size)
    if sample_mask is not None:
        valid_mask = context.stack_examples(
            rngs, lambda rng: sample_mask(operator.data_shape[1:], rng)
        ).bool()
        operator = ConvolutionMap(convolution, operator.data_shape, valid_mask)
    return simulate_capture(
        context,
        rngs,
        operator,
        context.stack_examples(rngs, sample_noise_std),
        _HOLE_R_MAX if sample_mask else _R_MAX,
    )


def sample_blur(
    context: BatchContext, rngs: Sequence[Generator], kernel_size: int, periodic: bool
) -> StridedConvolution:
    return StridedConvolution(
        context.stack_examples(rngs, lambda rng: blurs.sample_kernel(kernel_size, rng)),
        (kernel_size // 2, kernel_size // 2),
        1,
        periodic,
    )


def sample_downsampling(context: BatchContext, rngs: Sequence[Generator]) -> StridedConvolution:
    factor = sample_weighted(context.shared_rng, {2: 0.48, 3: 0.24, 4: 0.28})
    prefilter = sample_weighted(context.shared_rng, {"bicubic": 0.33, "gaussian": 0.55, "none": 0.12})
    if prefilter == "none":
        return replace(make_identity(context), factor=factor)
    if prefilter == "bicubic":
        kernel, origin = kernels.make_bicubic_kernel(factor)
        periodic = context.shared_rng.random() < 0.25
        return StridedConvolution(
            torch.from_numpy(kernel)[None].float().to(context.device), (origin, origin), factor, periodic
        )
    kernel_size = 4 * factor + 5
    gaussians = context.stack_examples(
        rngs, lambda rng: blurs.sample_gaussian_kernel(kernel_size, rng, factor * rng.uniform(0.22, 0.85))
    )
    return StridedConvolution(
        gaussians,
        (kernel_size // 2, kernel_size // 2),
        factor,
        context.shared_rng.random() < 0.7,
        aliased=False,
    )


def _sample_low_noise_std(rng: Generator) -> float:
    """Sample σ with extra mass near the quantisation noise, which is typical of inputs to upscaling and inpainting."""
    return sample_log_uniform(rng, 0.002, 0.012) if rng.random() < 0.15 else sample_noise_std(rng)


def make_identity(context: BatchContext) -> StridedConvolution:
    return StridedConvolution(torch.ones(1, 1, 1, device=context.device), periodic=True)


def _make_convolution_map(
    context: BatchContext, convolution: StridedConvolution, size: int
) -> ConvolutionMap:
    return ConvolutionMap(
        convolution, (context.sample_channel_count(), *convolution.get_data_size(size, size))
    )
