"""Train a model on a directory of clean images, or fine-tune one on noisy images."""

import copy
import hashlib
import math
import warnings
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from firmflow.errors import InputError
from firmflow.files.images import list_images
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models import checkpoint, migrations
from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig
from firmflow.operators.chain import Operators, combine_operators
from firmflow.training import report
from firmflow.training.loop import ProgressCallback, TrainingLoop
from firmflow.training.plan import plan_noisy_training, plan_supervised_training
from firmflow.training.processes import create_process_group
from firmflow.training.recipe import Recipe
from firmflow.training.run import RunDirectory
from firmflow.training.tasks import general
from firmflow.training.tasks.batch import BatchContext
from firmflow.training.tasks.fixed_operator import FixedOperatorTask, OperatorFactory, parse_training_noise
from firmflow.training.trainer import Trainer

type Config = str | Path | Mapping[str, Any] | Recipe | None

_DEFAULT_MINUTES = 10
_DEFAULT_BATCH_PIXELS = {"cpu": 2**14, "accelerator": 2**19}
# SURE's gradients are much noisier than supervised ones, and so is its validation. Its finite difference
# needs float32.
_NOISY_DEFAULTS = {"rate": 6e-4, "weight_decay": 0.0, "warmup": 10, "held_out": 0.1, "bfloat16": False}
_MUTABLE_RECIPE_KEYS = {"minutes", "steps", "check_every", "bfloat16", "compile"}


def train(
    folder: str | Path,
    output: str | Path,
    operator: Operators | OperatorFactory = None,
    *,
    noise: float | str | NoiseLevel | Photons | None = None,
    noisy: bool = False,
    start: str | Path | Model | None = None,
    config: Config = None,
    minutes: float | None = None,
    steps: int | None = None,
    device: str | None = None,
    progress: ProgressCallback | None = None,
) -> Model:
    """Train, or resume the run in `output`, and return the best model, `output/model.safetensors`.

    Arguments:
        folder: A directory of images, which is searched recursively.
        output: The run directory.
        operator: The operator to train for, or a function that samples an operator or a `Case` from a NumPy
            generator at each step. If both this and `noise` are None, the general family is used.
        noise: σ in y's units, a percentage of the range such as "10%", or `Photons`. If None, it is sampled.
        noisy: Whether the images are noisy, and have no clean versions. `start`, by default "default", is then
            fine-tuned to denoise them. `noise` is their own, and is estimated if it is None.
        start: The model to fine-tune: "default", a `Model` or a path. None trains from scratch.
        config: A TOML recipe, the name of a preset, or a dictionary of recipe keys.
        minutes, steps: The budget, which overrides the recipe's. The default is ten minutes.
        device: A PyTorch device such as "cpu" or "cuda:1". The default is an existing `Accelerator`'s device, or
            else a GPU if there is one.
        progress: Called after each step with the fraction of the budget used and the `TrainingState`.
    """
    run_directory = RunDirectory(Path(output))
    run_directory.check_no_foreign_files()
    saved_settings = run_directory.load_saved_settings()
    recipe = _resolve_recipe(config, minutes, steps, saved_settings, _NOISY_DEFAULTS if noisy else {})
    if noisy:
        if callable(operator) or not combine_operators(operator).is_identity:
            raise InputError(
                "Training on noisy images is only for denoising, so it takes no operator: without clean images, "
                "nothing shows the detail that a blur, a mask or a scan removed."
            )
        # Validation compares with the initial weights, so a resumed run needs them and not its own best model.
        initial_model = _load_initial_model(start or "default", recipe)
        initial_model = replace(initial_model, noise_estimator=initial_model.get_noise_estimator())
        start_digest: str | None = _compute_model_digest(initial_model)
    else:
        initial_model, start_digest = _load_run_model(run_directory, saved_settings, start, recipe)
        if isinstance(noise, Photons):
            initial_model = initial_model.with_noise_maps()
    figure_paths = {Path(output, name).resolve() for name in report.FIGURE_NAMES}
    paths = [path for path in list_images(folder, recursive=True) if path.resolve() not in figure_paths]
    if len(paths) < 2:
        raise InputError(
            f"Training needs at least two images, one of them for validation, but {folder} has {len(paths)}."
        )
    process_group = create_process_group(device)
    batch_pixels = (
        recipe.pixels or _DEFAULT_BATCH_PIXELS["cpu" if process_group.device.type == "cpu" else "accelerator"]
    )
    training_noise = parse_training_noise(noise)
    if noisy:
        plan = plan_noisy_training(
            paths, training_noise, initial_model, recipe, batch_pixels, process_group.device
        )
    else:
        plan = plan_supervised_training(paths, operator, training_noise, initial_model, recipe, batch_pixels)
    context = BatchContext(
        plan.training_dataset,
        recipe.seed,
        0,
        batch_pixels,
        recipe.batch,
        process_group.process_index,
        process_group.num_processes,
        process_group.device,
        copy.deepcopy(initial_model.get_noise_estimator()).to(process_group.device),
    )
    settings = recipe.model_dump(mode="json", exclude=_MUTABLE_RECIPE_KEYS) | {
        "images": len(paths),
        "held-out image": hashlib.sha256(plan.validation_dataset.paths[0].read_bytes()).hexdigest()[:16],
        "measurement": f"noisy images, noise {training_noise or 'auto'}"
        if noisy
        else _compute_task_fingerprint(plan.task, context),
        "start": start_digest,
    }
    with run_directory.acquire_lock() if process_group.is_main_process else nullcontext():
        # The first barrier makes every process read under the lock, and the second makes it read before any write.
        process_group.wait_for_everyone()
        training_state, saved_tensors = run_directory.load_state(settings)
        process_group.wait_for_everyone()
        trainer = Trainer(plan.select_restorer(initial_model), recipe, process_group)
        trainer.load_state_dict(saved_tensors)
        loop = TrainingLoop(initial_model, trainer, plan, context, run_directory, training_state)
        loop.run_training(progress)
        return checkpoint.load(run_directory.model_path)


def _resolve_recipe(
    config: Config,
    minutes: float | None,
    steps: int | None,
    saved_settings: dict[str, Any],
    defaults: dict[str, Any],
) -> Recipe:
    """Build the recipe. Defaults and presets change between releases, so `saved_settings` overrides them."""
    if isinstance(config, str | Path):
        config = Recipe.from_file_for_run(config)
    recipe = config if isinstance(config, Recipe) else Recipe.from_dict(dict(config or {}), "the recipe")
    explicit_keys = recipe.model_fields_set
    recipe = recipe.model_copy(
        update={key: value for key, value in defaults.items() if key not in explicit_keys}
    )
    current_settings = recipe.model_dump(mode="json")
    if retained_settings := {
        key: saved_settings[key]
        for key in current_settings
        if key not in explicit_keys
        and saved_settings.get(key, current_settings[key]) != current_settings[key]
    }:
        warnings.warn(
            f"The run resumes with its saved settings ({', '.join(retained_settings)}).", stacklevel=3
        )
        recipe = Recipe.from_dict(dict(recipe) | retained_settings, "the saved run")
    if minutes is None and steps is None:
        if recipe.minutes or recipe.steps:
            return recipe
        minutes = _DEFAULT_MINUTES
    return Recipe.from_dict(dict(recipe) | {"minutes": minutes, "steps": steps}, "the budget")


def _load_run_model(
    run_directory: RunDirectory,
    saved_settings: dict[str, Any],
    start: str | Path | Model | None,
    recipe: Recipe,
) -> tuple[Model, str | None]:
    """Return the model to train, with a noise estimator, and the digest of `start` if it is a trained model.

    The default weights and a new model's layers can change between releases, so a resumed run uses its own model.
    """
    is_resumed = bool(saved_settings) and run_directory.model_path.exists()
    if is_resumed and start == "default" and saved_settings["start"]:
        digest = saved_settings["start"]
    else:
        model = _load_initial_model(start, recipe)
        digest = _compute_model_digest(model) if model.record else None
    if is_resumed:
        model = checkpoint.load(run_directory.model_path)
        model = replace(model, record=model.record[:-1])
    # The denoiser is not trained, and would replace the trained weights in `restore`.
    return replace(model, noise_estimator=model.get_noise_estimator(), denoiser=None), digest


def _load_initial_model(start: str | Path | Model | None, recipe: Recipe) -> Model:
    if start is None:
        return Model.from_config(recipe.model or ModelConfig(), recipe.seed)
    model = checkpoint.load(start)
    if recipe.model is None:
        return model
    aliased_rounds = recipe.model.aliased_rounds or model.config.aliased_rounds
    return model.with_config(replace(recipe.model, aliased_rounds=aliased_rounds))


def _compute_task_fingerprint(task: general.Task, context: BatchContext) -> str:
    """Return a string that identifies the operator and noise, rounded so that it is the same on other machines."""
    if not isinstance(task, FixedOperatorTask):
        return "general"
    fingerprints = []
    for step in range(8 if callable(task.operator) else 1):
        measurement = task(replace(context, step=step, rank=0)).measurement
        operator = measurement.operator
        probe = torch.arange(math.prod(operator.shape)).sin().view(1, *operator.shape).to(operator.like)
        fingerprints.append(
            f"{measurement.sigma[0]:.3g}, {operator.data_shape}, {operator.forward(probe)[0].norm():.3g}"
        )
    return "; ".join(fingerprints)


def _compute_model_digest(model: Model) -> str:
    """Hash only the weights that format 1 has, so that the digest matches the one saved by an older run."""
    weights = migrations.select_format_1_weights(model.estimator.state_dict())
    values = torch.cat([weight.flatten() for weight in weights.values()])
    return hashlib.sha256(values.cpu().numpy().tobytes()).hexdigest()[:16]
