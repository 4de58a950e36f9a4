"""The training loop: optimiser steps, validation and saving, until the budget is exhausted."""

import math
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from firmflow.errors import ConvergenceWarning, InputError
from firmflow.models.checkpoint import Model, load
from firmflow.training import report
from firmflow.training.plan import TrainingPlan
from firmflow.training.run import RunDirectory, TrainingState
from firmflow.training.tasks.batch import BatchContext
from firmflow.training.trainer import Trainer

type ProgressCallback = Callable[[float, TrainingState], None]
"""Called after each step with the fraction of the budget that has been used."""

_MAX_CONSECUTIVE_NAN_STEPS = 20


@dataclass
class TrainingLoop:
    """One process's part of a run.

    Attributes:
        initial_model: The model from which the run started.
        context: The batch context of step 0.
        best_psnr: The saved model's validation PSNR, or None until it is computed.
    """

    initial_model: Model
    trainer: Trainer
    plan: TrainingPlan
    context: BatchContext
    run_directory: RunDirectory
    training_state: TrainingState
    best_psnr: float | None = None

    def run_training(self, progress: ProgressCallback | None) -> None:
        # Denormal gradients make CPU convolutions several times slower.
        torch.set_flush_denormal(True)
        try:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self._run_steps(progress)
        finally:
            torch.set_flush_denormal(False)

    def _run_steps(self, progress: ProgressCallback | None) -> None:
        training_state, process_group = self.training_state, self.trainer.process_group
        start_time, nan_step_count = time.monotonic() - training_state.seconds, 0
        losses: list[float] = []
        if not self.run_directory.model_path.exists():
            self._validate_and_save(losses)
        elif self._get_progress_fraction() >= 1 and process_group.is_main_process:
            # Another program can have blocked the run's last write of the log.
            report.write_log(self.run_directory.path, training_state.validation_history)
        while (progress_fraction := self._get_progress_fraction()) < 1:
            loss = self.trainer.train_step(
                self.plan.task(replace(self.context, step=training_state.step)),
                training_state.step,
                progress_fraction,
            )
            nan_step_count = nan_step_count + 1 if math.isnan(loss) else 0
            if nan_step_count == _MAX_CONSECUTIVE_NAN_STEPS:
                raise InputError(
                    f"The loss was NaN for {_MAX_CONSECUTIVE_NAN_STEPS} consecutive steps. "
                    f"{self.run_directory.model_path} is still the best model. "
                    f"Start a new run from it, with rate below {self.trainer.peak_learning_rate:g}."
                )
            losses += [] if nan_step_count else [loss]
            training_state.step += 1
            # Average the elapsed time, so that all processes use the same learning rate and stop at the same step.
            elapsed = torch.tensor(time.monotonic() - start_time, device=process_group.device)
            training_state.seconds = process_group.reduce(elapsed, "mean").item()
            if (
                training_state.step % self.trainer.recipe.check_every == 0
                or self._get_progress_fraction() >= 1
            ):
                self._validate_and_save(losses)
                losses = []
            if progress is not None and process_group.is_main_process:
                progress(min(1, self._get_progress_fraction()), training_state)
        process_group.wait_for_everyone()

    def _get_progress_fraction(self) -> float:
        recipe = self.trainer.recipe
        return max(
            self.training_state.step / (recipe.steps or math.inf),
            self.training_state.seconds / 60 / (recipe.minutes or math.inf),
        )

    def _validate_and_save(self, losses: list[float]) -> None:
        """Score the EMA weights on the validation set, then save the state, the reports and any improved model."""
        trainer, training_state, run_directory = self.trainer, self.training_state, self.run_directory
        if not trainer.process_group.is_main_process:
            return
        validation_context = replace(
            self.context, dataset=self.plan.validation_dataset, seed=0, rank=0, process_count=1
        )
        batches = [
            self.plan.task(replace(validation_context, step=step))
            for step in range(trainer.recipe.check_batches)
        ]
        psnr, means = self.plan.score_estimator(trainer.ema_estimator, batches)
        minutes = training_state.seconds / 60
        is_first_save = not run_directory.model_path.exists()
        if self.best_psnr is None and not is_first_save:
            # Recompute the score: the logged ones can be from a release with different validation batches.
            saved_estimator = self.plan.select_restorer(load(run_directory.model_path)).estimator
            self.best_psnr, _ = self.plan.score_estimator(
                saved_estimator.to(validation_context.device), batches
            )
        loss = sum(losses) / len(losses) if losses else math.nan
        training_state.validation_history.append(
            {"step": training_state.step, "minutes": minutes, "loss": loss, "psnr": psnr}
        )
        # A directory with a model and no state is rejected, so the first save writes the state first. Later saves
        # write it last, so that it never records a best model that was not written.
        if is_first_save:
            run_directory.save_state(training_state, trainer.state_dict())
        if self.best_psnr is None or psnr > self.best_psnr:
            self.best_psnr = psnr
            stage = {
                "minutes": minutes,
                "steps": training_state.step,
                "psnr": psnr,
                **training_state.settings,
            }
            stage |= {
                "device": validation_context.device.type,
                "processes": self.context.process_count,
                "threads": torch.get_num_threads(),
            }
            model = self.plan.replace_estimator(self.initial_model, trainer.ema_estimator)
            replace(model, record=[*model.record, stage]).save(run_directory.model_path)
            report.write_example_grid(run_directory.path, batches, means)
        run_directory.save_state(training_state, trainer.state_dict())
        report.write_log(run_directory.path, training_state.validation_history)
