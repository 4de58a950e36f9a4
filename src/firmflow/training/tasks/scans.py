"""MRI and CT of phantoms made from photographs.

These operators need more iterations and longer solves, so a batch has half the usual pixel count.
"""

import numpy as np
import torch
from numpy.random import Generator

from firmflow.measurement import Measurement
from firmflow.operators.fourier import FourierMap
from firmflow.operators.radon import Radon
from firmflow.training.tasks import masks, scenes
from firmflow.training.tasks.batch import (
    BatchContext,
    TrainingBatch,
    sample_log_uniform,
    sample_weighted,
    simulate_data,
)

_R_MAX = 20.0


def make_mri_batch(context: BatchContext) -> TrainingBatch:
    size = sample_weighted(context.shared_rng, {48: 0.45, 64: 0.5, 88: 0.05})
    rngs = context.make_example_rngs(2 * size**2)
    is_real, is_multicoil = context.shared_rng.random(2) < (0.12, 0.15)
    x = context.stack_examples(rngs, lambda rng: scenes.make_phantom(context, size, rng))
    if is_real:
        x = 2 * x - 1
    else:
        phase = context.stack_examples(rngs, lambda rng: _sample_phase(size, rng))[:, None]
        x = torch.cat([x * phase.cos(), x * phase.sin()], 1)
    coils = context.stack_examples(rngs, lambda rng: _sample_coil_maps(size, rng)) if is_multicoil else None
    operator = FourierMap(
        context.stack_examples(rngs, lambda rng: masks.sample_kspace_mask(size, rng)), coils, bool(is_real)
    )
    sigma = context.stack_examples(
        rngs, lambda rng: sample_log_uniform(rng, *((0.004, 0.03) if rng.random() < 0.6 else (0.002, 0.2)))
    )
    measurement = Measurement(simulate_data(operator, x, sigma, rngs), operator, sigma)
    return TrainingBatch(measurement, x, rngs, torch.full_like(sigma, _R_MAX))


def make_ct_batch(context: BatchContext) -> TrainingBatch:
    size = sample_weighted(context.shared_rng, {64: 0.9, 88: 0.1})
    rngs = context.make_example_rngs(2 * size**2)
    view_count = round(
        size
        * sample_log_uniform(context.shared_rng, 0.09, 0.5 if context.shared_rng.random() < 0.85 else 1.2)
    )
    arc_degrees = 180 if context.shared_rng.random() < 0.9 else context.shared_rng.uniform(110, 170)
    x = 2 * context.stack_examples(rngs, lambda rng: scenes.make_phantom(context, size, rng)) - 1
    operator = Radon(
        (np.arange(view_count) + context.shared_rng.random()) * arc_degrees / view_count, size
    ).for_image(x)
    # A ray sums about `size` pixels, so the sampled factor is the per-pixel noise of one view.
    sigma = size**0.5 * context.stack_examples(
        rngs, lambda rng: sample_log_uniform(rng, 0.03 if rng.random() < 0.6 else 0.007, 0.3)
    )
    measurement = Measurement(simulate_data(operator, x, sigma, rngs), operator, sigma)
    return TrainingBatch(measurement, x, rngs, torch.full_like(sigma, _R_MAX))


def _sample_phase(size: int, rng: Generator) -> np.ndarray:
    offset = rng.uniform(-np.pi, np.pi) if rng.random() < 0.7 else 0
    return offset + 1.5 * rng.random() ** 4 * scenes.make_smooth_field(size, rng)


def _sample_coil_maps(size: int, rng: Generator) -> np.ndarray:
    """Sample four smooth coil sensitivities whose squared magnitudes sum to 1."""
    maps = np.stack(
        [
            np.exp(scenes.make_smooth_field(size, rng) + 1j * scenes.make_smooth_field(size, rng))
            for _ in range(4)
        ]
    )
    return maps / np.linalg.norm(maps, axis=0)
