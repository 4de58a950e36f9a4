"""firmflow measure."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from firmflow.cli import console, options
from firmflow.cli.garbage_collection import pause_gc


def run_measure(
    source: Annotated[Path, Argument(metavar="IMAGE", help="The measured image, not a restored one.")],
    labels: Annotated[
        Path,
        Option("--labels", metavar="LABELS", help="An image in which each integer above 0 marks one region."),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="OUT.csv", help="By default, the table is printed.")
    ] = None,
    blur: options.Blur = None,
    border: options.Border = "unknown",
    scale: options.Scale = 1,
    missing: options.Missing = None,
    kspace: options.Kspace = None,
    angles: options.Angles = None,
    noise: options.Noise = None,
    model: options.Model = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Measure each region's flux, the sum of its values, with a 90 % interval, as a CSV table.

    \b
    firmflow measure cells.tif --labels nuclei.tif
    firmflow measure spots.tif --labels spots-labels.tif --blur psf.tif --noise photons:2.2,3,100 -o flux.csv
    """
    with pause_gc():
        from firmflow.cli.diagnostics import format_diagnostic
        from firmflow.jobs import measure
        from firmflow.jobs.options import RestoreOptions
        from firmflow.jobs.parsing import parse_measurement_options
        from firmflow.models.checkpoint import load

    measurement_options = parse_measurement_options(
        blur=blur, border=border, scale=scale, missing=missing, kspace=kspace, angles=angles, noise=noise
    )
    if output is not None:
        input_paths = [source, labels, model, *measurement_options.list_input_paths([source])]
        measure.check_table_path(output, input_paths, overwrite)
    restore_options = RestoreOptions(load(model), device=device)
    with console.show_progress(source.name) as progress:
        table, diagnostics, notices = measure.measure_file(
            source, labels, measurement_options, restore_options, progress
        )
    for notice in notices:
        console.print_status(f"Note: {source}: {notice}")
    for diagnostic in diagnostics:
        console.print_warning(f"{source}: {format_diagnostic(diagnostic)}")
    if clipped_count := table.is_clipped.sum():
        console.print_warning(
            f"{source}: {clipped_count} of {len(table)} regions contain clipped values, which bias their flux. "
            "See the is_clipped column."
        )
    if output is not None:
        measure.write_table(output, table)
    if json:
        for row in table.tolist():
            console.print_json(dict(zip(table.dtype.names or (), row, strict=True)))
    elif output is None:
        sys.stdout.write(measure.format_csv(table))
    else:
        console.print_result(str(output))
