"""firmflow evaluate."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from firmflow.cli import console, options
from firmflow.errors import InputError

_LABEL_BY_SCORE = {
    "images": "images",
    "psnr": "PSNR of the mean, dB",
    "psnr_error": "  its standard error",
    "ssim": "SSIM of the mean",
    "misfit": "misfit of the mean",
    "sample_psnr": "PSNR of a sample, dB",
    "sample_misfit": "misfit of a sample (ideally 1)",
    "steps": "steps per sample",
    "seconds": "seconds per image",
}


def run_evaluate(
    image_directory: Annotated[Path, Argument(metavar="DIRECTORY", help="A directory of clean images.")],
    blur: options.Blur = None,
    border: options.Border = "unknown",
    scale: options.Scale = 1,
    missing: options.Missing = None,
    kspace: options.Kspace = None,
    angles: options.Angles = None,
    noise: options.Noise = None,
    crop: Annotated[
        int | None, Option(metavar="N", min=1, help="Use the central N×N crop of each image.")
    ] = None,
    samples: options.Samples = 0,
    steps: options.Steps = None,
    sampler: options.Sampler = None,
    seed: options.Seed = 0,
    model: options.Model = None,
    device: options.Device = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot coverage and PSNR to a PNG.")] = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Degrade clean images, restore them, and score the results and their error bars.

    --noise defaults to 1%. The calibration ratio requires two or more samples.

    \b
    firmflow evaluate photos/ --blur gaussian:1.6 --plot scores.png
    firmflow evaluate photos/ --missing box:40 --crop 128 --samples 8 --json
    """
    from firmflow.files.atomic import check_destination
    from firmflow.files.locks import lock_output
    from firmflow.jobs.conflicts import ProtectedInputs, check_output_absent
    from firmflow.jobs.evaluate import evaluate_directory
    from firmflow.jobs.options import RestoreOptions
    from firmflow.jobs.outputs import list_input_images
    from firmflow.jobs.parsing import parse_measurement_options
    from firmflow.models.checkpoint import load

    measurement_options = parse_measurement_options(
        blur=blur, border=border, scale=scale, missing=missing, kspace=kspace, angles=angles, noise=noise
    )
    restore_options = RestoreOptions(load(model), samples, steps, sampler, seed, device)
    with ExitStack() as locks, console.show_progress("evaluating") as progress:
        if plot is not None:
            if plot.suffix.lower() != ".png":
                raise InputError(f"The plot is a PNG, so {plot} must end in .png.")
            sources = list_input_images(image_directory)
            ProtectedInputs([model, *sources, *measurement_options.list_input_paths(sources)]).check_output(
                plot
            )
            check_destination(plot)
            locks.enter_context(lock_output(plot))
            check_output_absent(plot, overwrite)
        evaluation = evaluate_directory(image_directory, measurement_options, restore_options, crop, progress)
        if plot is not None:
            evaluation.save_plot(plot)
    if json:
        console.print_json(evaluation.compute_summary())
    else:
        console.print_table(["score", "value"], _format_rows(evaluation.compute_summary()))


def _format_rows(summary: dict[str, Any]) -> list[tuple[str, str]]:
    rows = [
        (label, f"{summary[key]:.4g}")
        for key, label in _LABEL_BY_SCORE.items()
        if summary.get(key) is not None
    ]
    for region, coverage_by_level in summary["coverage"].items():
        rows.append(
            (
                f"coverage of {', '.join(coverage_by_level)}: {region}",
                ", ".join(f"{fraction:.1%}" for fraction in coverage_by_level.values()),
            )
        )
    for band, ratio in summary.get("calibration", {}).items():
        rows.append((f"calibration ratio (ideally 1): {band} frequencies", f"{ratio:.2f}"))
    return rows
