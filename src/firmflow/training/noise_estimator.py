"""Train a model's noise estimator alone: python -m firmflow.training.noise_estimator IMAGES START OUTPUT MINUTES

The loss is the Gaussian negative log-likelihood of the simulated noise's energy in each band and cell. The
restoration network is then trained on the frozen estimator's maps.
"""

import argparse
import copy
import itertools
import time
from dataclasses import replace
from pathlib import Path

import torch
from numpy.random import Generator
from torch import Tensor

from firmflow.files.images import list_images
from firmflow.measurement.noise_bands import CELL_SIZE
from firmflow.models.checkpoint import Model, load
from firmflow.models.colour import to_opponent
from firmflow.models.noise_estimator import compute_band_energy, split_bands
from firmflow.models.unet import pad_to_multiple
from firmflow.operators.convolution import ConvolutionMap
from firmflow.training.muon import Muon
from firmflow.training.tasks import masks, photographic
from firmflow.training.tasks.batch import BatchContext, sample_weighted
from firmflow.training.tasks.dataset import ImageDataset
from firmflow.training.tasks.real_noise import sample_noisy_examples

_BATCH_PIXELS = 120_000
_PEAK_LEARNING_RATE = 1.2e-3
_WEIGHT_DECAY = 0.05
_WARMUP_STEPS = 30
# Above this log ratio of true to estimated energy the loss is linear. Without the limit, a small probability
# that a texture is noise would raise the estimate far above the most probable level.
_MAX_LOG_RATIO = 1.5


def compute_noise_loss(log_noise: Tensor, noise: Tensor) -> Tensor:
    """Return the loss of the map `log_noise` for the true `noise`, (B, C, H, W). Its minimum is 0."""
    energy = compute_band_energy(split_bands(to_opponent(pad_to_multiple(noise, CELL_SIZE))))
    log_ratio = energy.log() - 2 * log_noise
    limited = log_ratio.clamp_max(_MAX_LOG_RATIO)
    return (limited.exp() * (1 + log_ratio - limited) - log_ratio - 1).mean() / 2


def train_noise_estimator(image_directory: Path, model: Model, minutes: float, seed: int = 0) -> Model:
    """Return `model` with its noise estimator trained further on a directory of clean images."""
    network = copy.deepcopy(model.get_noise_estimator())
    dataset = ImageDataset(list_images(image_directory, recursive=True), seed, batch_pixels=_BATCH_PIXELS)
    output_layers = {network.output_conv.weight, network.missing_conv.weight}
    kernels = [w for w in network.parameters() if w.ndim == 4 and len(w) > 1 and w not in output_layers]
    remaining = [w for w in network.parameters() if w not in set(kernels)]
    optimisers = Muon(kernels, 0, _WEIGHT_DECAY), torch.optim.AdamW(remaining, 0, (0.9, 0.99), weight_decay=0)
    start_time = time.monotonic()
    for step in itertools.count():
        if (progress := (time.monotonic() - start_time) / 60 / minutes) >= 1:
            break
        context = BatchContext(dataset, seed, step, _BATCH_PIXELS)
        size = sample_weighted(context.shared_rng, {56: 0.2, 96: 0.6, 128: 0.2})
        rngs = context.make_example_rngs(size**2)
        operator = _sample_operator(context, rngs, size)
        examples = sample_noisy_examples(context, rngs, operator)
        network.zero_grad()
        compute_noise_loss(
            network(examples.y, examples.conditions, operator.valid_mask), examples.noise
        ).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser in optimisers:
            optimiser.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * min(
                (step + 1) / _WARMUP_STEPS, 1 - progress
            )
            optimiser.step()
    return replace(model, noise_estimator=network)


def _sample_operator(context: BatchContext, rngs: list[Generator], size: int) -> ConvolutionMap:
    kind = sample_weighted(
        context.shared_rng, {"identity": 0.78, "blur": 0.1, "downsampling": 0.04, "mask": 0.08}
    )
    convolution = photographic.make_identity(context)
    if kind == "blur":
        convolution = photographic.sample_blur(context, rngs, 19, periodic=False)
    elif kind == "downsampling":
        convolution = photographic.sample_downsampling(context, rngs)
        size //= 2
    sample_mask = masks.sample_random_mask if context.shared_rng.random() < 0.5 else masks.sample_region_mask
    mask = (
        context.stack_examples(rngs, lambda rng: sample_mask((size, size), rng)).bool()
        if kind == "mask"
        else None
    )
    return ConvolutionMap(convolution, (context.sample_channel_count(0.42), size, size), mask)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="a directory of clean images")
    parser.add_argument("start", help='a model file, or "default"')
    parser.add_argument("output", type=Path, help="the model file to write")
    parser.add_argument("minutes", type=float)
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")
    torch.set_flush_denormal(True)
    train_noise_estimator(options.images, load(options.start), options.minutes).save(options.output)


if __name__ == "__main__":
    main()
