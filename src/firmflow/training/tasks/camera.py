"""Camera effects beyond y = Ax + η: clipping, JPEG compression and an inexact blur kernel."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from firmflow.measurement import MIN_COMPRESSED_NOISE, Measurement
from firmflow.measurement.noise import GaussianNoise, NoiseModel, Photons
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.operators.convolution import ConvolutionMap
from firmflow.training.tasks import scenes
from firmflow.training.tasks.batch import (
    UNOBSERVED_WEIGHT,
    BatchContext,
    TrainingBatch,
    add_noise,
    compute_loss_weight,
    compute_noise_maps,
    sample_log_uniform,
    simulate_data,
)
from firmflow.training.tasks.jpeg import compress_jpeg
from firmflow.training.tasks.real_noise import simulate_real_capture


def simulate_capture(
    context: BatchContext,
    rngs: Sequence[Generator],
    operator: ConvolutionMap,
    sigma: Tensor,
    r_max: float | Tensor,
    true_operator: ConvolutionMap | None = None,
) -> TrainingBatch:
    """Sample photographs and measure them with `operator`.

    If `true_operator` is set, it produces y, and the model is still conditioned on `operator`.
    """
    # Denoising with real noise is a task of its own.
    if not (operator.is_unfiltered and operator.valid_mask is None) and context.shared_rng.random() < (
        0.18 if true_operator is None else 0.8
    ):
        return simulate_real_capture(context, rngs, operator, r_max, true_operator)
    x = context.stack_examples(rngs, lambda rng: scenes.sample_photograph(context, operator.shape, rng))
    weight = compute_loss_weight(operator, x)
    # A JPEG with the identity operator is the most common input.
    jpeg_probability = 0.17 if operator.is_unfiltered else 0.08
    is_clipped, has_point_sources, is_saturated, is_compressed = context.shared_rng.random(4) < (
        0.14,
        0.05,
        0.35,
        jpeg_probability,
    )
    clip_limits = None
    if is_clipped:
        quantiles = context.stack_examples(
            rngs, lambda rng: np.abs(np.array([0, 1]) - 0.35 * rng.random(2) ** 2)
        )
        # On the CPU, because `quantile` can compute its ranks in float64, which MPS does not support.
        pairs = zip(x.cpu(), quantiles.cpu(), strict=True)
        clip_limits = torch.stack([image.quantile(quantile) for image, quantile in pairs]).to(x.device)
        clip_limits[:, 1] = clip_limits[:, 1].maximum(clip_limits[:, 0] + 0.5 + 3 * sigma)
        low, high = (expand_for_broadcast(limit, x) for limit in clip_limits.unbind(1))
        x = x.clamp(low, None if is_saturated else high)
    if has_point_sources or (is_clipped and is_saturated):
        x = x + context.stack_examples(rngs, lambda rng: scenes.make_point_sources(operator.shape, rng))
    weight[x > (high + 0.05 if is_clipped else 3)] = UNOBSERVED_WEIGHT

    is_compressed = is_compressed and operator.valid_mask is None
    if is_compressed:
        # In most JPEG files, compression is the dominant noise.
        sigma = sigma.minimum(
            context.stack_examples(
                rngs, lambda rng: sample_log_uniform(rng, 0.001, 0.03) + (rng.random() < 0.5)
            )
        )
    log_noise_ratio = None
    if not is_compressed and true_operator is None and context.shared_rng.random() < 0.15:
        signal = operator.forward(x)
        noises = [_sample_varying_noise(*args) for args in zip(signal, sigma.tolist(), rngs, strict=True)]
        y = operator.apply_mask(add_noise(signal, noises, rngs))
        sigma, log_noise_ratio = compute_noise_maps(y, noises, operator)
    else:
        y = simulate_data(true_operator or operator, x, sigma, rngs)
    if is_compressed:
        y = torch.stack([_apply_jpeg_compression(image, rng) for image, rng in zip(y, rngs, strict=True)])
        # Compression removes part of the noise, so σ is underestimated at inference.
        sigma = (
            sigma * context.stack_examples(rngs, lambda rng: sample_log_uniform(rng, 0.75, 1.05))
        ).clamp_min(MIN_COMPRESSED_NOISE)
    if is_clipped:
        y = operator.apply_mask(y.clamp(low, high))
    if true_operator is not None:
        sigma = sigma.hypot(context.stack_examples(rngs, lambda rng: sample_log_uniform(rng, 0.009, 0.015)))
    measurement = Measurement(
        y,
        operator,
        sigma,
        clip_limits,
        bool(is_compressed),
        operator_error=float(true_operator is not None),
        log_noise_ratio=log_noise_ratio,
    )
    return TrainingBatch(measurement, x, rngs, r_max * torch.ones_like(sigma), weight)


def _sample_varying_noise(y: Tensor, sigma: float, rng: Generator) -> NoiseModel:
    """Sample photon noise, or a smooth map, of about `sigma` for one image."""
    if rng.random() < 0.6:
        return Photons(sigma**2, sigma * sample_log_uniform(rng, 0.05, 0.7), -1)
    log_gain = rng.uniform(0.15, 0.8) * scenes.make_smooth_field(y.shape[-1], rng)
    return GaussianNoise(sigma * torch.from_numpy(log_gain).exp().to(y))


def _apply_jpeg_compression(y: Tensor, rng: Generator) -> Tensor:
    low, high = min(-1.25, y.min().item()), max(1.25, y.max().item())
    decoded, _ = compress_jpeg((y - low) / (high - low), rng.integers(75, 100).item(), rng)
    return decoded * (high - low) + low
