"""Validation scores and a run's reports: the CSV log, the learning curves and a grid of examples."""

import csv
import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from firmflow.errors import InputError
from firmflow.files.atomic import open_atomically
from firmflow.flow.posterior import Estimator
from firmflow.numerics import metrics
from firmflow.training.tasks.batch import TrainingBatch, sample_normal

LOG_NAME = "log.csv"
FIGURE_NAMES = "curves.png", "examples.png"
_MODEL_RANGE = 2.0
_CELL_SIZE = 192
_MAX_ROW_COUNT = 8


@torch.no_grad()
def restore_batches(estimator: Estimator, batches: Sequence[TrainingBatch]) -> list[Tensor]:
    """Return each batch's posterior mean at t = 0."""
    rng = np.random.default_rng(0)
    return [
        estimator.given(batch.measurement)(
            sample_normal([rng] * len(batch.x_1), batch.x_1), torch.zeros_like(batch.r_max)
        ).mean
        for batch in batches
    ]


def score_estimator(estimator: Estimator, batches: Sequence[TrainingBatch]) -> tuple[float, list[Tensor]]:
    """Return the PSNR against the clean images, and each batch's mean."""
    means = restore_batches(estimator, batches)
    return compute_mean_psnr(batches, means), means


def compute_mean_psnr(batches: Sequence[TrainingBatch], means: Sequence[Tensor]) -> float:
    """Return the mean of the batches' PSNRs in the model's range, with each squared error times its loss weight."""
    scores = []
    for batch, mean in zip(batches, means, strict=True):
        scale = 1 if batch.weight is None else batch.weight.sqrt()
        # The metric uses float64, which MPS does not support.
        scores.append(metrics.compute_psnr((scale * mean).cpu(), (scale * batch.x_1).cpu(), _MODEL_RANGE))
    return sum(scores) / len(scores)


@contextmanager
def _write_unless_blocked(path: Path) -> Iterator[BinaryIO]:
    """Like `open_atomically`, but only warn on `PermissionError`, which Windows raises if `path` is open."""
    try:
        with open_atomically(path) as file:
            yield file
    except InputError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        warnings.warn(f"{error} Training continues. Close any program that has the file open.", stacklevel=1)


def write_log(run_directory: Path, validation_history: Sequence[dict[str, float]]) -> None:
    with (
        _write_unless_blocked(run_directory / LOG_NAME) as file,
        io.TextIOWrapper(file, "utf-8", newline="") as text_file,
    ):
        writer = csv.DictWriter(text_file, list(validation_history[0]))
        writer.writeheader()
        writer.writerows(validation_history)
    figure = Figure((8, 3), layout="constrained")
    for axes, key, label in zip(
        figure.subplots(1, 2), ("loss", "psnr"), ("loss", "validation PSNR, dB"), strict=True
    ):
        axes.plot(
            [record["minutes"] for record in validation_history],
            [record[key] for record in validation_history],
            marker=".",
        )
        axes.set(xlabel="minutes", ylabel=label)
    with _write_unless_blocked(run_directory / FIGURE_NAMES[0]) as file:
        figure.savefig(file, format="png")


def write_example_grid(
    run_directory: Path, batches: Sequence[TrainingBatch], means: Sequence[Tensor]
) -> None:
    """Write one row per batch, with its first example's measurement, restoration and clean image."""
    rows = []
    for batch, mean in list(zip(batches, means, strict=True))[:_MAX_ROW_COUNT]:
        y, operator = batch.measurement.y, batch.measurement.operator
        measured_image = (
            y
            if operator.has_pixel_data
            else operator.compute_initial_estimate(y)[(..., *operator.output_region)]
        )
        cells = [
            measured_image[:1],
            mean[(slice(1), ..., *operator.output_region)],
            batch.x_1[(slice(1), ..., *operator.output_region)],
        ]
        if operator.is_complex:
            cells = [2 * cell.norm(dim=1, keepdim=True) - 1 for cell in cells]
        rows.append(
            torch.cat(
                [F.interpolate(cell, (_CELL_SIZE, _CELL_SIZE))[0].expand(3, -1, -1) for cell in cells], 2
            )
        )
    pixel_values = ((torch.cat(rows, 1) + 1) * 127.5).clamp(0, 255).byte().movedim(0, -1)
    with _write_unless_blocked(run_directory / FIGURE_NAMES[1]) as file:
        Image.fromarray(pixel_values.cpu().numpy()).save(file, "PNG", compress_level=1)
