"""The parts of a run that differ between clean and noisy images: its data, task, validation and trained network."""

import copy
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.flow.posterior import Estimator
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.checkpoint import Model
from firmflow.models.fused import FusedEstimator
from firmflow.models.published import PublishedEstimator
from firmflow.operators.chain import Operators, combine_operators
from firmflow.training import report
from firmflow.training.recipe import Recipe
from firmflow.training.sure import SureValidator
from firmflow.training.tasks import general
from firmflow.training.tasks.dataset import ImageDataset, RegionPool
from firmflow.training.tasks.fixed_operator import FixedOperatorTask, OperatorFactory
from firmflow.training.tasks.noisy import NoisyDataset, NoisyTask, has_noise_map


@dataclass(frozen=True)
class TrainingPlan:
    """What a run trains, and on what.

    Attributes:
        training_dataset, validation_dataset: Of the `RegionPool` subclass that `task` samples from.
        score_estimator: Returns the validation PSNR of some weights on the task's batches, and each batch's mean.
        trains_denoiser: Whether the run trains `Model.denoiser`, and not the main estimator.
    """

    task: general.Task
    training_dataset: Any
    validation_dataset: Any
    score_estimator: Callable[[Estimator, Sequence[Any]], tuple[float, list[Tensor]]] = report.score_estimator
    trains_denoiser: bool = False

    def select_restorer(self, model: Model) -> Model:
        """Return the part of `model` that the run trains."""
        return model.denoiser if self.trains_denoiser and model.denoiser else model

    def replace_estimator(self, model: Model, estimator: FusedEstimator | PublishedEstimator) -> Model:
        """Return `model` with `estimator` in the part that the run trains."""
        restorer = replace(self.select_restorer(model), estimator=estimator)
        return replace(model, denoiser=restorer) if self.trains_denoiser else restorer


def plan_supervised_training(
    paths: list[Path],
    operator: Operators | OperatorFactory,
    noise: NoiseLevel | Photons | None,
    model: Model,
    recipe: Recipe,
    batch_pixels: int,
) -> TrainingPlan:
    if operator is None and noise is None:
        task, use_full_images = general.make_task_mixture(recipe.tasks), False
    else:
        # Only blur and downsampling apply to crops. A mask, k-space or a sinogram has a fixed size.
        use_full_images = not (callable(operator) or combine_operators(operator).accepts_any_size)
        task = FixedOperatorTask(operator, noise, None if use_full_images else recipe.crop)
    datasets = _split_dataset(
        paths,
        recipe,
        lambda paths, pixels: ImageDataset(paths, recipe.seed, model.config.range, use_full_images, pixels),
        batch_pixels,
    )
    return TrainingPlan(task, *datasets)


def plan_noisy_training(
    paths: list[Path],
    noise: NoiseLevel | Photons | None,
    model: Model,
    recipe: Recipe,
    batch_pixels: int,
    device: torch.device,
) -> TrainingPlan:
    """Train the restorer that `restore` selects for most of the images."""
    if not model.config.has_std(0):
        raise InputError(
            "Training on noisy images needs the fused estimator, but `start` has the published one."
        )
    training_dataset, validation_dataset = _split_dataset(
        paths,
        recipe,
        lambda paths, pixels: NoisyDataset(paths, recipe.seed, model, noise, pixels),
        batch_pixels,
    )
    map_fraction = np.mean(list(map(has_noise_map, training_dataset.iterate_first_regions())))
    restorer = model.denoiser if model.denoiser and map_fraction > 0.5 else model
    initial_estimator = copy.deepcopy(restorer.estimator).to(device)
    pixel_count = sum(map(validation_dataset.get_area, validation_dataset.iterate_first_regions()))
    return TrainingPlan(
        NoisyTask(initial_estimator, recipe.crop),
        training_dataset,
        validation_dataset,
        SureValidator(initial_estimator, pixel_count),
        trains_denoiser=restorer is not model,
    )


def _split_dataset[Dataset: RegionPool](
    paths: list[Path], recipe: Recipe, make_dataset: Callable[[list[Path], int], Dataset], batch_pixels: int
) -> tuple[Dataset, Dataset]:
    """Return the training and validation sets. `make_dataset` takes their paths and their `batch_pixels`.

    If no validation file is readable, the split rotates them into the training set, which skips them.
    """
    shuffled = deque(paths[i] for i in np.random.default_rng(recipe.seed).permutation(len(paths)))
    validation_count = min(len(paths) - 1, max(1, round(recipe.held_out * len(paths))))
    for _ in paths:
        validation_dataset = make_dataset(list(shuffled)[:validation_count], 0)
        with suppress(InputError):
            _ = validation_dataset.first_region
            break
        shuffled.rotate(-1)
    return make_dataset(list(shuffled)[validation_count:], batch_pixels), validation_dataset
