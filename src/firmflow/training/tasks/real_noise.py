"""Photographs with a real device's noise and compression, whose noise map is estimated from y as in `restore`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from numpy.random import Generator
from torch import Tensor

from firmflow.measurement import KERNEL_ERROR_STD, Measurement, noise_bands
from firmflow.models.noise_estimator import NoiseConditions
from firmflow.numerics import filters
from firmflow.operators.convolution import ConvolutionMap
from firmflow.training.tasks import device_noise, scenes
from firmflow.training.tasks.batch import (
    BatchContext,
    TrainingBatch,
    compute_loss_weight,
    resample_noise_map,
    sample_log_uniform,
    sample_weighted,
)
from firmflow.training.tasks.device_noise import compute_rms
from firmflow.training.tasks.jpeg import compress_jpeg

# By channel count. "none" is clean or lightly compressed, and "jpeg" is compressed at any quality.
_KIND_WEIGHTS = {
    3: {"camera": 0.43, "photon": 0.06, "white": 0.15, "correlated": 0.05, "none": 0.19, "jpeg": 0.12},
    1: {"camera": 0.07, "photon": 0.28, "white": 0.13, "correlated": 0.05, "none": 0.23, "jpeg": 0.24},
}
_JPEG_PROBABILITIES = {
    "camera": 0.6,
    "photon": 0.08,
    "white": 0.25,
    "correlated": 0.25,
    "none": 0.45,
    "jpeg": 1,
}
# Images that users deblur or upscale have less noise than those that they denoise.
_FILTERED_NOISE_STRENGTH = 0.45
_NO_LIMIT = 1e3


class NoisyExamples(NamedTuple):
    """One example, or a batch of them along a leading axis, in the model's units.

    Attributes:
        noise: y − Ax before clipping.
        compressed, quantisation_step, keep_grain: As in `NoiseConditions`.
    """

    x: Tensor
    y: Tensor
    noise: Tensor
    clip_limits: Tensor
    compressed: Tensor
    quantisation_step: Tensor
    keep_grain: Tensor

    @property
    def conditions(self) -> NoiseConditions:
        return NoiseConditions(self.compressed, self.quantisation_step, self.keep_grain)


def simulate_real_capture(
    context: BatchContext,
    rngs: Sequence[Generator],
    operator: ConvolutionMap,
    r_max: float | Tensor,
    true_operator: ConvolutionMap | None = None,
) -> TrainingBatch:
    """As `simulate_capture`, with the noise of a real device."""
    examples = sample_noisy_examples(context, rngs, true_operator or operator)
    with torch.no_grad():
        log_noise = context.noise_estimator(examples.y, examples.conditions, operator.valid_mask)
    if true_operator is not None:
        log_noise = ((2 * log_noise).exp() + KERNEL_ERROR_STD**2).log() / 2
    sigma, log_ratio = noise_bands.split_noise(log_noise)
    # σ is the root mean square of a whole image, from which a crop's differs.
    log_offset = context.stack_examples(rngs, lambda rng: (rng.random() < 0.35) * rng.normal(0.1, 0.4))
    measurement = Measurement(
        operator.apply_mask(examples.y),
        operator,
        sigma * log_offset.exp(),
        examples.clip_limits,
        examples.compressed,
        operator_error=float(true_operator is not None),
        log_noise_ratio=resample_noise_map(log_ratio - log_offset.view(-1, 1, 1, 1), operator),
        is_noise_estimated=True,
    )
    weight = compute_loss_weight(operator, examples.x)
    return TrainingBatch(measurement, examples.x, rngs, r_max * torch.ones_like(sigma), weight)


def sample_noisy_examples(
    context: BatchContext, rngs: Sequence[Generator], operator: ConvolutionMap
) -> NoisyExamples:
    """Sample a scene for each generator, and measure it with `operator` but without its mask."""
    is_filtered = not operator.is_unfiltered
    kinds = [sample_weighted(rng, _KIND_WEIGHTS[operator.shape[0]]) for rng in rngs]
    kinds = ["none" if is_filtered and kind == "jpeg" else kind for kind in kinds]
    samples = [
        _sample_scene(context, operator.shape, *pair, is_filtered) for pair in zip(kinds, rngs, strict=True)
    ]
    x = torch.stack([scene.x for scene in samples]).to(context.device)
    signals = ConvolutionMap(operator.convolution, operator.data_shape).forward(x).cpu()
    examples = [_degrade(*parts, is_filtered) for parts in zip(samples, signals, kinds, rngs, strict=True)]
    return NoisyExamples(*(torch.stack(column).to(context.device) for column in zip(*examples, strict=True)))


class _Scene(NamedTuple):
    """An image in [0, 1], the offset and scale that normalise it, and whether its grain is to be kept."""

    x: Tensor
    offset: float
    scale: float
    keep_grain: bool


def _sample_scene(
    context: BatchContext, shape: tuple[int, int, int], kind: str, rng: Generator, is_filtered: bool
) -> _Scene:
    is_native = kind in ("camera", "photon") and not is_filtered
    x = scenes.sample_photograph(
        context,
        shape,
        rng,
        zoom=sample_log_uniform(rng, 1.05, 2.8) if rng.random() < (0.6 if is_native else 0.08) else 1,
        # Weak noise cannot be detected in dense texture, and assuming it would damage every clean one.
        is_texture=rng.random() < {"none": 0.6, "jpeg": 0.1}.get(kind, 0.01),
        grain_probability=0,
    )
    if rng.random() < (0.65 if is_native else 0.03):
        x = scenes.apply_camera_processing(x, rng)
    scale = rng.uniform(0.36, 0.52) if rng.random() < 0.7 else sample_log_uniform(rng, 0.08, 0.4)
    offset = rng.uniform(scale - 0.04, 1.04 - scale) if kind != "photon" else scale + rng.uniform(-0.02, 0.05)
    keep_grain = not is_filtered and rng.random() < {"camera": 0.92, "none": 0.92, "jpeg": 1}.get(kind, 0.62)
    grain_probability = {"none": 1, "jpeg": 1, "white": 0.2, "correlated": 0.2}.get(kind, 0)
    max_grain_std, probability = (0.046, 0.55) if shape[0] == 1 else (0.026, 0.25)
    if keep_grain and rng.random() < grain_probability * probability:
        grain = device_noise.sample_white_noise(x[:1], rng)
        grain = grain.lerp(filters.box_filter(grain[None])[0], (rng.random() < 0.6) * rng.uniform(0, 0.8))
        x = x + grain * (rng.uniform(0.006, max_grain_std) / compute_rms(grain))
    if kind == "photon" and rng.random() < 0.7:
        # Fluorescence is mostly dark, and its brightest structures lie far above the normalised range.
        x = ((x - x.min()) / (x.max() - x.min()).clamp_min(0.1)) ** rng.uniform(1, 4)
        scale = max(0.05, x.quantile(rng.uniform(0.85, 0.995)).item() / 2)
        return _Scene(x, scale * rng.uniform(0.95, 1.2), scale, keep_grain)
    return _Scene((offset + scale * x).clamp(0, 1), offset, scale, keep_grain)


def _sample_noise(signal: Tensor, kind: str, keep_grain: bool, strength: float, rng: Generator) -> Tensor:
    # In a grey photograph, noise much weaker than this cannot be distinguished from the grain that is kept.
    min_std = (0.019 if len(signal) == 1 else 0.005) if keep_grain else 0.002
    match kind:
        case "camera":
            std = sample_log_uniform(rng, *((0.006, 0.05) if rng.random() < 0.85 else (0.003, 0.15)))
            noise = max(std, 0.8 * min_std) * device_noise.sample_camera_noise(signal, rng)
        case "white":
            std = sample_log_uniform(rng, *((0.04, 0.16) if rng.random() < 0.3 else (min_std, 0.3)))
            noise = std * device_noise.sample_white_noise(signal, rng)
        case "correlated":
            noise = sample_log_uniform(rng, min_std, 0.1) * device_noise.sample_correlated_noise(signal, rng)
        case "photon":
            peak = sample_log_uniform(rng, *((8, 300) if rng.random() < 0.55 else (0.8, 1500)))
            peak *= (1 if keep_grain else sample_log_uniform(rng, 1, 4)) / strength**2
            noise = device_noise.sample_photon_noise(signal, peak, rng)
        case _:
            return torch.zeros_like(signal)
    if kind != "photon":
        noise = strength * device_noise.sample_noise_gain(signal, rng) * noise
    if kind != "camera" and rng.random() < 0.1:
        noise += (
            sample_log_uniform(rng, 0.15, 2.2) * compute_rms(noise) * device_noise.sample_stripes(signal, rng)
        )
    return noise


def _degrade(scene: _Scene, signal: Tensor, kind: str, rng: Generator, is_filtered: bool) -> NoisyExamples:
    """Add noise to `signal`, clip and compress it, and normalise the results."""
    x, has_noise = scene.x, kind not in ("none", "jpeg")
    noise = _sample_noise(signal, kind, scene.keep_grain, _FILTERED_NOISE_STRENGTH if is_filtered else 1, rng)
    if not is_filtered and rng.random() < 0.04:
        # A constant border, added after the noise.
        border, value = (
            slice(int(rng.uniform(0.05, 0.6) * x.shape[1])),
            int(rng.choice([0, 16, 128, 255])) / 255,
        )
        x[:, border], signal[:, border], noise[:, border] = value, value, 0
    is_jpeg = rng.random() < _JPEG_PROBABILITIES[kind]
    is_8_bit = is_jpeg or kind == "camera" or rng.random() < (0.5 if scene.keep_grain else 0.2)
    limits = (0 if is_8_bit or rng.random() < 0.3 else -_NO_LIMIT), (1 if is_8_bit else _NO_LIMIT)
    clipped = (signal + noise).clamp(*limits)
    y = (255 * clipped).round() / 255 if is_8_bit else clipped
    if kind == "camera" and rng.random() < 0.3:
        # The camera's own compression, before a crop and a second save.
        y, _ = compress_jpeg(y, rng.uniform(82, 99), rng, shift_probability=0.7)
    step = 0.0
    if is_jpeg:
        y, step = compress_jpeg(y, _sample_quality(kind, rng), rng, 0.1 if kind == "jpeg" else 0.3)
    elif has_noise and is_8_bit and rng.random() < 0.035:
        # Stuck pixels.
        variate = torch.from_numpy(rng.random(y.shape[1:]) / sample_log_uniform(rng, 0.002, 0.04))
        y = torch.where(variate < 1, (variate < 0.5).float(), y)
    noise = noise + y - clipped
    is_declared = is_jpeg and rng.random() < (0.6 if kind == "camera" else 0.88)
    scale = max(scene.scale, compute_rms(noise) / rng.uniform(0.6, 0.95))
    conditions = is_declared, (is_declared and rng.random() < 0.8) * step / scale, scene.keep_grain
    x, y, clip_limits = ((values - scene.offset) / scale for values in (x, y, torch.tensor(limits).float()))
    return NoisyExamples(x, y, noise / scale, clip_limits, *torch.tensor(conditions).float())


def _sample_quality(kind: str, rng: Generator) -> float:
    if kind == "jpeg":
        return sample_log_uniform(rng, 6, 40) if rng.random() < 0.6 else rng.uniform(30, 98)
    return max(35, sample_log_uniform(rng, 8, 80)) if rng.random() < 0.25 else rng.uniform(75, 100)
