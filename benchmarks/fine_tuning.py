"""The gain from a few minutes of fine-tuning, and the time profile of a training step.

gain: The default model is fine-tuned on the first 15 chest slices for denoising at σ = 10 %, and scored on the
last 30, before and after.
noisy: It is fine-tuned on 20 images of one kind, once with the clean images and once with only one noisy copy of
each, for equal CPU time. Both are scored on 10 other images. Only supervised training is told σ, which is 10 %.
step: The profile uses the general task mixture on the training photographs.
"""

import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
from accelerate import Accelerator
from scipy import ndimage

import firmflow
from benchmarks.compare import build_parser, parse_options
from benchmarks.speed import measure_throughput_fraction
from benchmarks.table import Row, print_rows
from firmflow.files.images import list_images, read_image
from firmflow.jobs.evaluate import evaluate_directory
from firmflow.jobs.options import RestoreOptions
from firmflow.jobs.parsing import parse_measurement_options
from firmflow.training.recipe import Recipe
from firmflow.training.tasks import general
from firmflow.training.tasks.batch import BatchContext
from firmflow.training.tasks.dataset import ImageDataset
from firmflow.training.trainer import Trainer

NOISE = "10%"
KINDS = "lattice", "brain", "chest"
_SIGMA = 25.5


def measure_fine_tuning_gain(
    data_directory: Path, initial_model: firmflow.Model, minutes: float
) -> list[Row]:
    slice_paths, rows = list_images(data_directory / "mri" / "chest"), []
    with tempfile.TemporaryDirectory() as directory:
        for split, paths in {"train": slice_paths[:15], "test": slice_paths[-30:]}.items():
            Path(directory, split).mkdir()
            for path in paths:
                shutil.copy(path, Path(directory, split))
        tuned_model = firmflow.train(
            Path(directory, "train"),
            Path(directory, "run"),
            noise=NOISE,
            start=initial_model,
            minutes=minutes,
        )
        for label, model in {"before": initial_model, "after": tuned_model}.items():
            summary = evaluate_directory(
                Path(directory, "test"), parse_measurement_options(noise=NOISE), RestoreOptions(model)
            ).compute_summary()
            rows.append(
                {"model": label, "psnr": summary["psnr"], "coverage": summary["coverage"]["all"]["90%"]}
            )
    return rows


def make_lattice(rng: np.random.Generator, size: int = 256) -> np.ndarray:
    """Return a strained hexagonal lattice of varying contrast, like an electron micrograph of a crystal."""
    fields = ndimage.gaussian_filter(rng.normal(size=(3, size, size)), 16, axes=(1, 2))
    fields /= fields.std()
    rows, columns = (np.indices((size, size)) + 1.5 * fields[:2]) * 2 * np.pi / rng.uniform(5, 7)
    angles = rng.uniform(0, np.pi) + np.arange(3) * np.pi / 3 * 2
    waves = sum(np.cos(rows * np.cos(angle) + columns * np.sin(angle)) for angle in angles)
    return 30 + 200 * ((waves + 1.5) / 4.5) ** 2 / (1 + np.exp(-2 * fields[2]))


def load_images(data_directory: Path, kind: str, count: int) -> list[np.ndarray]:
    if kind == "lattice":
        return [make_lattice(np.random.default_rng(seed)) for seed in range(count)]
    paths = list_images(data_directory / "mri" / kind)[:count]
    return [read_image(path).planes[0, ..., 0].astype(float) for path in paths]


def compare_noisy_training(
    data_directory: Path, initial_model: firmflow.Model, minutes: float, kind: str
) -> Iterator[Row]:
    rng, clean = np.random.default_rng(0), np.array(load_images(data_directory, kind, 30), np.float32)
    noisy = rng.normal(clean, _SIGMA).astype(np.float32)

    def score_model(model: firmflow.Model) -> tuple[float, float]:
        results = [firmflow.restore(y, model=model) for y in noisy[20:]]
        errors = np.array([result.mean for result in results]) - clean[20:]
        coverage = (abs(errors) < 1.645 * np.array([result.std for result in results])).mean()
        return float(-10 * np.log10((errors**2).mean((1, 2)) / 255**2).mean()), float(coverage)

    initial_psnr, coverage = score_model(initial_model)
    yield {"kind": kind, "training": "none", "psnr": initial_psnr, "coverage": coverage}
    for name, images, options in ("noisy", noisy, {"noisy": True}), ("supervised", clean, {"noise": _SIGMA}):
        # The budget counts CPU time, so that the machine's load does not affect the comparison.
        with (
            tempfile.TemporaryDirectory() as directory,
            mock.patch("firmflow.training.loop.time", monotonic=time.process_time),
        ):
            Path(directory, "train").mkdir()
            for index, image in enumerate(images[:20]):
                np.save(Path(directory, "train", f"{index}.npy"), image)
            model = firmflow.train(
                Path(directory, "train"),
                Path(directory, "run"),
                start=initial_model,
                minutes=minutes,
                **options,
            )
        psnr, coverage = score_model(model)
        yield {
            "kind": kind,
            "training": name,
            "psnr": psnr,
            "coverage": coverage,
            "psnr_difference": psnr - initial_psnr,
            "steps": model.record[-1]["steps"],
        }


def profile_training_step(
    data_directory: Path, initial_model: firmflow.Model, step_count: int = 40
) -> list[Row]:
    """Start with an empty cache, so that nearly every example decodes its file: the worst case for loading."""
    recipe, task = Recipe.from_file("cpu"), general.make_task_mixture(general.TASK_WEIGHTS)
    trainer = Trainer(initial_model, recipe, Accelerator(cpu=True))
    context = BatchContext(
        ImageDataset(list_images(data_directory / "photos" / "train"), 0), 0, 0, recipe.pixels or 0
    )
    batches, start_time = [], time.perf_counter()
    for index in range(step_count):
        batches.append(task(replace(context, step=index)))
    prepared_time = time.perf_counter()
    for batch in batches:
        trainer.train_step(batch, 0, 0)
    total_seconds = time.perf_counter() - start_time
    throughput_fraction = measure_throughput_fraction(
        lambda: [trainer.train_step(batch, 0, 0) for batch in batches[:10]]
    )
    return [
        {
            "seconds": total_seconds / step_count,
            "data_loading_fraction": (prepared_time - start_time) / total_seconds,
            "throughput_fraction": throughput_fraction,
        }
    ]


def main() -> None:
    parser = build_parser(__doc__, ["gain", "noisy", "step"])
    parser.add_argument("--kinds", nargs="*", choices=KINDS, default=KINDS, help="for the noisy task")
    parser.add_argument("--minutes", type=float, default=3)
    options = parse_options(parser)
    initial_model = firmflow.load(options.model)
    if "gain" in options.tasks:
        print_rows(
            measure_fine_tuning_gain(options.data_directory, initial_model, options.minutes), options.json
        )
    for kind in options.kinds if "noisy" in options.tasks else []:
        print_rows(
            compare_noisy_training(options.data_directory, initial_model, options.minutes, kind), options.json
        )
    if "step" in options.tasks:
        print_rows(profile_training_step(options.data_directory, initial_model), options.json)


if __name__ == "__main__":
    main()
