"""firmflow restore."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Exit, Option

from firmflow.cli import console, options
from firmflow.cli.garbage_collection import pause_gc
from firmflow.errors import InputError

if TYPE_CHECKING:
    from firmflow.jobs.restore_file import RestoreReport


def run_restore(
    inputs: Annotated[list[Path], Argument(metavar="INPUT...", help="Image files, or directories of them.")],
    output: Annotated[
        str | None,
        Option(
            "--output", "-o", metavar="OUT", help="A file or directory. By default, the input's directory."
        ),
    ] = None,
    blur: options.Blur = None,
    border: options.Border = "unknown",
    scale: options.Scale = 1,
    filter: Annotated[
        Literal["bicubic", "box", "nearest"] | None,
        Option(help="The filter that --scale undoes. By default it is chosen from the image."),
    ] = None,
    missing: options.Missing = None,
    region: Annotated[
        str | None,
        Option(metavar="MASK", help="Restore only where this image is non-zero. No other pixel changes."),
    ] = None,
    kspace: options.Kspace = None,
    angles: options.Angles = None,
    size: Annotated[
        int | None, Option(metavar="N", min=1, help="CT: the tomogram's side length, if known.")
    ] = None,
    centre: Annotated[
        float | None,
        Option(
            metavar="C", help="CT: the rotation axis's detector, counted from 0. By default it is fitted."
        ),
    ] = None,
    flat: Annotated[
        str | None, Option(metavar="FILE", help="CT: open-beam frames, if the input is raw intensities.")
    ] = None,
    dark: Annotated[str | None, Option(metavar="FILE", help="CT: frames without the beam.")] = None,
    noise: options.Noise = None,
    std: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="Write the standard deviation: floats to .tif or .npy, or a heat map to .png.",
        ),
    ] = None,
    kernel_out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write the kernel of --blur auto to .txt, .csv, .npy, .tif or .png."),
    ] = None,
    depth: Annotated[
        Literal["8", "16", "float"] | None, Option(help="The output's sample type. By default, the input's.")
    ] = None,
    quality: Annotated[
        int | None,
        Option(metavar="Q", min=1, max=100, help="From 1 to 100, for JPEG, WebP, AVIF and JPEG XL."),
    ] = None,
    keep_location: Annotated[
        bool, Option("--keep-location", help="Copy the GPS position to the outputs.")
    ] = False,
    samples: options.Samples = 0,
    steps: options.Steps = None,
    sampler: options.Sampler = None,
    seed: options.Seed = 0,
    model: options.Model = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Restore degraded images. The noise is estimated unless you pass --noise.

    With --missing alone, no other pixel changes. --blur, --missing, --region, --kspace and --noise accept a
    directory that has a file with the name of each input.

    \b
    firmflow restore photo.jpg
    firmflow restore photo.jpg --blur auto --std error.png
    firmflow restore blurred.png --blur kernel.txt --noise 1% -o sharp.png
    firmflow restore small.png --scale 2 --samples 4
    firmflow restore scans/ --missing dust.png -o clean/
    firmflow restore sinogram.npy --angles 60
    """
    with pause_gc():
        from firmflow.files.write_options import Depth, WriteOptions
        from firmflow.jobs import outputs
        from firmflow.jobs.conflicts import check_job
        from firmflow.jobs.options import RestoreOptions
        from firmflow.jobs.parsing import parse_measurement_options
        from firmflow.jobs.restore_file import AlreadyRestored, restore_file
        from firmflow.models.checkpoint import load

    measurement_options = parse_measurement_options(
        blur=blur,
        border=border,
        scale=scale,
        filter=filter,
        missing=missing,
        region=region,
        kspace=kspace,
        angles=angles,
        noise=noise,
        size=size,
        centre=centre,
        flat=flat,
        dark=dark,
    )
    restore_options = RestoreOptions(load(model), samples, steps, sampler, seed, device)
    depths: dict[str | None, Depth] = {"8": 8, "16": 16, "float": "float"}
    write_options = WriteOptions(depths.get(depth), quality, keep_location)
    plan = outputs.plan_outputs(inputs, output, std, kernel_out)
    check_job(plan, measurement_options, model, samples)
    has_failed = False
    for source, destination in plan:
        try:
            with (
                console.show_progress(source.name) as progress,
                warnings.catch_warnings(record=True) as caught,
            ):
                report = restore_file(
                    source,
                    destination,
                    measurement_options,
                    restore_options,
                    write_options,
                    overwrite,
                    progress,
                )
        except AlreadyRestored:
            console.print_status(f"{source}: already restored. To restore it again, add --overwrite.")
        except InputError as error:
            console.print_error(str(error))
            has_failed = True
        else:
            _print_report(source, report, [str(warning.message) for warning in caught], json)
            del report  # Frees the result before the next file is restored.
    if has_failed:
        raise Exit(2)


def _print_report(source: Path, report: RestoreReport, library_warnings: list[str], as_json: bool) -> None:
    from firmflow.cli.diagnostics import format_diagnostic  # Imports PyTorch.

    result = report.result
    blur = result.measurement_options.blur
    messages = [*library_warnings, *map(format_diagnostic, result.diagnostics)]
    if report.is_rounding_significant:
        messages.append(
            "Rounding to integers adds significant error, so the output is dithered. Use --depth float."
        )
    notices = list(result.notices)
    if report.is_promoted_to_float:
        notices.append("Rounding to integers would add significant error, so the output is floating-point.")
    if report.is_location_removed:
        notices.append("The GPS position is not copied. To keep it, add --keep-location.")
    if as_json:
        console.print_json(
            {
                "input": str(source),
                "output": str(report.paths.image),
                "std": report.paths.std and str(report.paths.std),
                "kernel": report.paths.kernel and str(report.paths.kernel),
                "samples": [str(path) for path in report.paths.samples],
                "noise": result.noise,
                "channel_noise": report.channel_noise,
                "misfit": result.misfit,
                "blur": None if blur is None else str(blur),
                "lost": result.missing_fraction,
                "warnings": messages,
                "notices": notices,
                "seconds": report.seconds,
            }
        )
    else:
        summary_items = [*result.summary_items, f"misfit {result.misfit:.2f}", f"{report.seconds:.1f} s"]
        console.print_status(f"{source}: {', '.join(summary_items)}")
        for path in report.paths.list_all():
            console.print_result(str(path))
    for notice in notices:
        console.print_status(f"Note: {source}: {notice}")
    for message in messages:
        console.print_warning(f"{source}: {message}")
