"""The inputs of a task (`BatchContext`), its output (`TrainingBatch`), and sampling functions for all tasks."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from firmflow.measurement import Measurement, noise_bands
from firmflow.measurement.noise import GaussianNoise, NoiseModel
from firmflow.models.checkpoint import load
from firmflow.models.noise_estimator import NoiseEstimator
from firmflow.operators.base import LinearMap
from firmflow.training.tasks.dataset import ImageDataset

UNOBSERVED_WEIGHT = 0.03
_MIN_NOISE_STD = 1e-5
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class TrainingBatch:
    """Clean images and their simulated measurement.

    Attributes:
        x_1: The clean images, (B, C, H, W).
        rngs: One generator per example.
        r_max: The largest r = (1−t)/t at which a sampler may evaluate each example, (B,).
        weight: The loss weight of each value of x₁, or None for uniform weights.
    """

    measurement: Measurement
    x_1: Tensor
    rngs: Sequence[Generator]
    r_max: Tensor
    weight: Tensor | None = None


@dataclass(frozen=True)
class BatchContext:
    """Everything that determines one process's part of one step's batch.

    Attributes:
        batch_pixels: The pixel count of the global batch, summed over all processes.
        batch_size: The example count of the global batch. If set, it overrides `batch_pixels`.
        noise_estimator: Gives the noise maps of the tasks with real noise. It is not trained with the model.
    """

    dataset: ImageDataset
    seed: int
    step: int
    batch_pixels: int
    batch_size: int | None = None
    rank: int = 0
    process_count: int = 1
    device: torch.device = _CPU
    noise_estimator: NoiseEstimator = field(default_factory=lambda: load().get_noise_estimator())

    @cached_property
    def shared_rng(self) -> Generator:
        """The generator for per-batch choices. It yields the same values in every process."""
        return np.random.default_rng([self.seed, self.step, 0])

    def make_example_rngs(self, area: float) -> list[Generator]:
        """Return one generator per example of this process. `area` is an example's cost in pixels."""
        size_multiple = self.process_count if self.batch_size else math.lcm(2, self.process_count)
        example_count = size_multiple * max(
            1, round((self.batch_size or self.batch_pixels / area) / size_multiple)
        )
        return [
            np.random.default_rng([self.seed, self.step, 1 + i])
            for i in range(self.rank, example_count, self.process_count)
        ]

    def stack_examples(
        self, rngs: Sequence[Generator], make_example: Callable[[Generator], float | np.ndarray | Tensor]
    ) -> Tensor:
        """Stack `make_example(rng)` for each generator, in single precision on `device`."""
        batch = torch.stack([torch.as_tensor(make_example(rng)) for rng in rngs])
        return batch.to(self.device, torch.complex64 if batch.is_complex() else torch.float32)

    def sample_channel_count(self, grey_probability: float = 0.2) -> int:
        return 3 if self.shared_rng.random() >= grey_probability and self.dataset.has_colour else 1


def sample_normal(rngs: Sequence[Generator], reference_tensor: Tensor) -> Tensor:
    """Sample standard normal noise with the shape and device of `reference_tensor`."""
    noise = torch.empty_like(reference_tensor, memory_format=torch.contiguous_format)
    for rng, image in zip(rngs, noise, strict=True):
        image.normal_(generator=make_torch_generator(rng, image.device))
    return noise


def make_torch_generator(rng: Generator, device: torch.device = _CPU) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(rng.integers(2**62)))


def add_noise(signal: Tensor, noises: Sequence[NoiseModel], rngs: Sequence[Generator]) -> Tensor:
    """Return `signal` with each example's noise added."""
    examples = zip(signal, noises, rngs, strict=True)
    return torch.stack(
        [noise.sample(image, make_torch_generator(rng, image.device)) for image, noise, rng in examples]
    )


def compute_noise_maps(y: Tensor, noises: Sequence[NoiseModel], operator: LinearMap) -> tuple[Tensor, Tensor]:
    """Return σ and `Measurement.log_noise_ratio` for specified `noises`, as `restore` computes them."""
    masks = [None] * len(y) if operator.valid_mask is None else operator.valid_mask.expand_as(y)[:, None] != 0
    examples = zip(noises, y[:, None], masks, strict=True)
    log_noise = torch.cat([noise_bands.compute_log_noise(*example) for example in examples]).to(y)
    sigma, log_ratio = noise_bands.split_noise(log_noise.clamp_min(math.log(_MIN_NOISE_STD)))
    return sigma, resample_noise_map(log_ratio, operator)


def resample_noise_map(log_ratio: Tensor, operator: LinearMap) -> Tensor:
    """Resample a map from y's cells to those of the operator's grid."""
    origin = [-span.start for span in operator.output_region]
    scale_factor = operator.output_size[0] // operator.data_shape[1]
    return noise_bands.resample_to_grid(log_ratio, origin, operator.shape[1:], scale_factor)


def simulate_data(operator: LinearMap, x: Tensor, sigma: Tensor, rngs: Sequence[Generator]) -> Tensor:
    """Return y = Ax + η, with η ~ N(0, σ²) on the valid entries."""
    return operator.apply_mask(add_noise(operator.forward(x), list(map(GaussianNoise, sigma)), rngs))


def compute_loss_weight(operator: LinearMap, x: Tensor) -> Tensor:
    """Return 1 in `operator.output_region`, and `UNOBSERVED_WEIGHT` in the margin that only explains y."""
    weight = torch.full_like(x, UNOBSERVED_WEIGHT)
    weight[(..., *operator.output_region)] = 1
    return weight


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def sample_weighted[T](rng: Generator, weights: Mapping[T, float]) -> T:
    """Sample a key of `weights` with probability proportional to its value."""
    probabilities = np.array(list(weights.values()))
    return list(weights)[rng.choice(len(probabilities), p=probabilities / probabilities.sum())]
