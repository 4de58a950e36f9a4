"""firmflow train."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from firmflow.cli import console, options

if TYPE_CHECKING:
    from firmflow.training.run import TrainingState


def run_train(
    image_directory: Annotated[
        Path, Argument(metavar="DIRECTORY", help="Images, in any format that restore reads.")
    ],
    output: Annotated[Path, Option("--output", "-o", metavar="RUN", help="The run directory.")],
    config: Annotated[
        str | None, Option(metavar="FILE", help="A TOML recipe, or a preset: cpu, gpu or paper.")
    ] = None,
    start: Annotated[
        str | None,
        Option("--from", metavar="default|FILE", help="Fine-tune the default model or a model file."),
    ] = None,
    noisy: Annotated[
        bool, Option("--noisy", help="The images are noisy, not clean. Fine-tune a model to denoise them.")
    ] = False,
    minutes: Annotated[
        float | None, Option(metavar="M", help="The time budget. By default, 10 minutes.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="The step budget.")] = None,
    blur: options.Blur = None,
    border: options.Border = "unknown",
    scale: options.Scale = 1,
    missing: options.Missing = None,
    kspace: options.Kspace = None,
    angles: options.Angles = None,
    noise: options.Noise = None,
    device: options.Device = None,
) -> None:
    """Train a model on your own images. Run the same command again to resume.

    The images must be clean, unless you pass --noisy. With no other options it trains for every kind of
    measurement.

    \b
    firmflow train cells/ -o run --from default --noise 10% --minutes 5
    firmflow train noisy-cells/ -o run --noisy --minutes 5
    firmflow restore cell.tif --model run/model.safetensors
    """
    from firmflow import training
    from firmflow.jobs.parsing import parse_measurement_options
    from firmflow.jobs.train import build_training_task, get_training_noise
    from firmflow.training.recipe import Recipe

    recipe = Recipe() if config is None else Recipe.from_file_for_run(config)
    measurement_options = parse_measurement_options(
        blur=blur, border=border, scale=scale, missing=missing, kspace=kspace, angles=angles, noise=noise
    )
    training_noise = get_training_noise(measurement_options, noisy)
    operator, crop_size = build_training_task(image_directory, measurement_options, recipe.crop)
    reported_validation_count = 0

    def report_progress(fraction: float, training_state: TrainingState) -> None:
        nonlocal reported_validation_count
        best_psnr = max(validation["psnr"] for validation in training_state.validation_history)
        text = f"step {training_state.step}, best validation PSNR {best_psnr:.2f} dB"
        update_progress(fraction, text)
        if not sys.stderr.isatty() and reported_validation_count != len(training_state.validation_history):
            reported_validation_count = len(training_state.validation_history)
            remaining_minutes = training_state.seconds * (1 - fraction) / fraction / 60
            console.print_status(f"{text}, {remaining_minutes:.1f} minutes left")

    try:
        with console.show_progress("training") as update_progress:
            model = training.train(
                image_directory,
                output,
                operator,
                noise=training_noise,
                noisy=noisy,
                start=start,
                config=recipe if crop_size == recipe.crop else recipe.model_copy(update={"crop": crop_size}),
                minutes=minutes,
                steps=steps,
                device=device,
                progress=report_progress,
            )
    except KeyboardInterrupt:
        console.print_status("Interrupted. Run the same command again to resume from the last checkpoint.")
        raise Exit(130) from None
    if os.environ.get("RANK", "0") != "0":
        return  # In distributed training, only rank 0 prints.
    stage = model.record[-1]
    if stage["steps"]:
        console.print_status(
            f"The best model is from step {stage['steps']}, with a validation PSNR of {stage['psnr']:.2f} dB."
        )
    else:
        console.print_status("No step improved the validation PSNR, so the model has the initial weights.")
    console.print_result(str(output / "model.safetensors"))
