"""firmflow degrade."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from firmflow.cli import console, options
from firmflow.cli.garbage_collection import pause_gc


def run_degrade(
    source: Annotated[Path, Argument(metavar="INPUT", help="A clean image.")],
    output: Annotated[Path, Option("--output", "-o", metavar="OUT", help="The file to write.")],
    blur: options.Blur = None,
    border: options.Border = "unknown",
    scale: options.Scale = 1,
    missing: options.Missing = None,
    kspace: options.Kspace = None,
    angles: options.Angles = None,
    noise: options.Noise = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
) -> None:
    """Simulate a measurement of a clean image, as a test input for restore.

    With unknown borders only the valid region is written, so a blurred image is slightly smaller.

    \b
    firmflow degrade photo.png --blur motion:15,30 --noise 1% -o blurred.png
    firmflow degrade slice.tif --angles 60 --noise 5 -o sinogram.npy
    """
    with pause_gc():
        from firmflow.jobs.degrade import degrade_file
        from firmflow.jobs.parsing import parse_measurement_options

    measurement_options = parse_measurement_options(
        blur=blur, border=border, scale=scale, missing=missing, kspace=kspace, angles=angles, noise=noise
    )
    sigma = degrade_file(source, output, measurement_options, seed, overwrite)
    console.print_status(f"{source}: noise {sigma:.4g}")
    console.print_result(str(output))
