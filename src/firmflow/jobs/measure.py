"""Measure the flux of labelled regions in one file."""

import csv
import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from firmflow.blind.blur_spec import BlurEstimate
from firmflow.errors import InputError
from firmflow.files.atomic import check_destination, open_atomically
from firmflow.files.image_file import ImageFile
from firmflow.files.labels import read_labels
from firmflow.jobs.conflicts import ProtectedInputs, check_output_absent
from firmflow.jobs.inputs import read_input
from firmflow.jobs.options import Auto, MeasurementOptions, RestoreOptions
from firmflow.jobs.parsing import resolve_paired_options
from firmflow.jobs.restore import restore_data
from firmflow.jobs.restore_file import name_source_in_errors
from firmflow.jobs.volume_psf import VolumePsf
from firmflow.jobs.volumes import find_volume_layout, restore_stack
from firmflow.restoration import Result
from firmflow.restoration.diagnostics import Diagnostic
from firmflow.restoration.flux.regions import validate_labels
from firmflow.restoration.flux.table import make_flux_table

_COLUMN_BY_AXIS = {"T": "time", "Z": "z", "C": "channel"}


class FluxReport(NamedTuple):
    """The table, and the restoration's diagnostics and notices."""

    table: np.recarray
    diagnostics: list[Diagnostic]
    notices: tuple[str, ...]


def measure_file(
    source: Path,
    label_path: Path,
    measurement_options: MeasurementOptions,
    restore_options: RestoreOptions,
    progress: Callable[[float], None] | None = None,
) -> FluxReport:
    """Restore `source` and measure it. Labels that have its Z axis are 3-D regions."""
    data, options = read_input(source, resolve_paired_options(measurement_options, source))
    if options.keeps_measured_values:
        # `restore` would take the measured values as exact, but their noise determines the interval.
        options = replace(options, noise=Auto.AUTO)
    stack_axes, labels = _get_stack_axes(data), read_labels(label_path)
    with name_source_in_errors(label_path):
        plane_labels, label_axes = _broadcast_labels(labels, stack_axes)
        if isinstance(data, ImageFile) and not options.is_scan:
            size = tuple(options.scale * length for length in data.planes.shape[1:3])
            validate_labels(
                plane_labels.squeeze(0) if len(plane_labels) == 1 else plane_labels, len(data.planes), size
            )
    depth_name: str | None
    with name_source_in_errors(source):
        if isinstance(data, ImageFile) and isinstance(options.blur, VolumePsf):
            report, depth_name = _measure_volumes(data, plane_labels, options, restore_options, progress)
        else:
            if options.blur is None and stack_axes and not options.is_scan:
                # Keeps the planes independent. Denoising them together would not change their flux.
                options = replace(options, blur=BlurEstimate())
            result = restore_data(data, options, restore_options, progress)
            assert result.measure is not None
            report = FluxReport(result.measure(plane_labels), result.diagnostics, result.notices)
            depth_name = "Z" if "Z" in label_axes else None
    return report._replace(table=_index_by_axes(report.table, stack_axes, depth_name))


def _measure_volumes(
    image: ImageFile,
    plane_labels: np.ndarray,
    options: MeasurementOptions,
    restore_options: RestoreOptions,
    progress: Callable[[float], None] | None,
) -> tuple[FluxReport, str]:
    """Return a report whose `image` column has each volume's first plane, and the name of the depth axis."""
    options.check_noise_units(image)
    layout = find_volume_layout(image, options, restore_options)
    assert layout is not None
    labels = layout.to_volumes(np.broadcast_to(plane_labels[..., None], image.planes.shape))
    plane_indices = layout.to_volumes(np.indices(image.planes[:, :1, :1].shape)[0, ...])[..., 0, 0, 0]
    tables = []

    def measure_channel(channel: tuple[int, ...], result: Result) -> None:
        if labels[channel].any():
            tables.append(table := result.measure(labels[channel]))
            table.image, table.channel = plane_indices[channel].ravel()[table.image], channel[1]

    stack = restore_stack(image, layout, options, restore_options, progress, measure_channel)
    table = np.concatenate(tables).view(np.recarray)
    return FluxReport(table, stack.diagnostics, stack.notices), layout.depth_name


def check_table_path(path: Path, input_paths: list[str | Path | None], overwrite: bool) -> None:
    if path.suffix.lower() != ".csv":
        raise InputError(f"The output {path} must have the suffix .csv.")
    ProtectedInputs(input_paths).check_output(path)
    check_output_absent(path, overwrite)
    check_destination(path)


def format_csv(table: np.recarray) -> str:
    text = io.StringIO()
    rows = (
        [f"{value:.10g}" if isinstance(value, float) else value for value in row] for row in table.tolist()
    )
    csv.writer(text, lineterminator="\n").writerows([table.dtype.names or (), *rows])
    return text.getvalue()


def write_table(path: Path, table: np.recarray) -> None:
    with open_atomically(path) as file:
        file.write(format_csv(table).encode())


def _get_stack_axes(data: ImageFile | np.ndarray) -> list[tuple[str, int]]:
    """Return the name and length of each axis that indexes the planes."""
    if isinstance(data, np.ndarray):
        return [("Q", len(data))] if data.ndim == 4 else []
    return list(zip((name for name in data.axes if name not in "YXS"), data.stack_shape, strict=True))


def _broadcast_labels(labels: np.ndarray, stack_axes: list[tuple[str, int]]) -> tuple[np.ndarray, list[str]]:
    """Return (1 or P, H, W) labels, and the names of the image's stack axes along which they vary."""
    label_shape, size = [length for length in labels.shape[:-2] if length > 1], labels.shape[-2:]
    if not label_shape:
        return labels.reshape(1, *size), []
    for shared_axes in "", "C", "CT":
        shape = [1 if name in shared_axes else length for name, length in stack_axes]
        if [length for length in shape if length > 1] == label_shape:
            full_shape = *(length for _, length in stack_axes), *size
            plane_labels = np.broadcast_to(labels.reshape(*shape, *size), full_shape).reshape(-1, *size)
            return plane_labels, [name for name, _ in stack_axes if name not in shared_axes]
    image_axes = ", ".join(f"{name} = {length}" for name, length in stack_axes) or "one plane"
    raise InputError(
        f"The labels are a stack of {'×'.join(map(str, label_shape))} planes, but the image has {image_axes}. "
        "Labels must be one plane, or have the image's stack axes, of which they may omit C, or C and T."
    )


def _index_by_axes(
    table: np.recarray, stack_axes: list[tuple[str, int]], depth_name: str | None
) -> np.recarray:
    """Replace the `image` column by one for each stack axis, and sum over the depth axis.

    Planes have independent noise, so their variances add.
    """
    columns = {}
    indices = np.unravel_index(table.image, [length for _, length in stack_axes]) if stack_axes else ()
    for position, ((name, _), index) in enumerate(zip(stack_axes, indices, strict=True)):
        if name != depth_name:
            columns[_COLUMN_BY_AXIS.get(name, f"plane{position or ''}")] = index
    # The samples of an RGB plane are consecutive channels.
    columns["channel"] = columns.pop("channel", 0) * (table.channel.max() + 1) + table.channel
    columns["label"] = table.label
    keys, row_indices = np.unique(np.stack(list(columns.values()), 1), axis=0, return_inverse=True)
    area, flux, variance, clipped_count = (
        np.bincount(row_indices, values)
        for values in (table.area, table.flux, table.flux_std**2, table.is_clipped)
    )
    return make_flux_table(dict(zip(columns, keys.T, strict=True)), area, flux, variance, clipped_count > 0)
