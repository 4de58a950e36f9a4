"""Restore one file: read it, lock and validate its outputs, restore it and write them."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from firmflow.blind.blur_spec import BlurEstimate
from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.errors import InputError
from firmflow.files.image_file import ImageFile
from firmflow.files.locks import lock_output
from firmflow.files.write_options import Depth, WriteOptions
from firmflow.jobs.inputs import read_input
from firmflow.jobs.options import Auto, MeasurementOptions, RestoreOptions
from firmflow.jobs.output_writer import OutputWriter
from firmflow.jobs.outputs import Destination, OutputPaths
from firmflow.jobs.parsing import resolve_paired_options
from firmflow.jobs.restore import FileRestorationResult, restore_data
from firmflow.jobs.rounding import is_rounding_significant
from firmflow.jobs.settings import ESTIMATED_BLUR_KEY, collect_settings, has_settings

_DEFAULT_WRITE_OPTIONS = WriteOptions()


class AlreadyRestored(Exception):
    """Every output of an input in a batch exists, and has the requested settings."""


@dataclass(frozen=True, eq=False)
class RestoreReport:
    """A result and the files that hold it.

    Attributes:
        channel_noise: σ for each of the file's channels, as the median over the other stack axes.
        is_promoted_to_float: Whether the output is floating-point because rounding would be significant.
        is_rounding_significant: Whether the output has integers although rounding is significant.
        is_location_removed: Whether the input has a GPS position that the outputs omit.
        seconds: The elapsed time, including reading and writing.
    """

    result: FileRestorationResult
    paths: OutputPaths
    channel_noise: list[float]
    is_promoted_to_float: bool
    is_rounding_significant: bool
    is_location_removed: bool
    seconds: float


def restore_file(
    source: Path,
    destination: Destination,
    measurement_options: MeasurementOptions,
    restore_options: RestoreOptions,
    write_options: WriteOptions = _DEFAULT_WRITE_OPTIONS,
    overwrite: bool = False,
    progress: Callable[[float], None] | None = None,
) -> RestoreReport:
    """Read, restore and write `source`. The outputs are validated and locked before the restoration starts.

    In a batch, existing outputs with the same settings are kept, and `AlreadyRestored` is raised if that is
    all of them.
    """
    start_time = time.perf_counter()
    data, measurement_options = read_input(source, resolve_paired_options(measurement_options, source))
    source_image = data if isinstance(data, ImageFile) and not measurement_options.is_scan else None
    y = data.planes if isinstance(data, ImageFile) else data
    settings = collect_settings(y, measurement_options, restore_options, write_options)

    def make_writer(depth: Depth | None) -> OutputWriter:
        suffix = _choose_output_suffix(data, measurement_options.is_scan, depth)
        paths = destination.get_paths(suffix, restore_options.samples)
        options = replace(write_options, depth=depth, dither="smooth", settings=settings)
        return OutputWriter(paths, source_image, measurement_options.scale, options)

    writer, float_writer = make_writer(write_options.depth), make_writer("float")
    can_promote = not destination.is_explicit_path and write_options.depth is None
    writer.validate()
    if destination.std is not None and not restore_options.model.config.has_std(restore_options.samples):
        raise InputError(
            "This model uses the published estimator, so --std requires --samples 2 or more, "
            f"got {restore_options.samples}."
        )
    if destination.kernel is not None and not isinstance(measurement_options.blur, Auto | BlurEstimate):
        raise InputError("--kernel-out requires --blur auto, or a parametric blur such as gaussian:1.5.")
    with ExitStack() as locks:
        for path in filter(None, [writer.paths.image, writer.paths.std, writer.paths.kernel]):
            locks.enter_context(lock_output(path))
        # An earlier run may have chosen the floating-point output.
        was_promoted = (
            can_promote
            and float_writer.paths.image != writer.paths.image
            and has_settings(float_writer.paths.image, settings)
        )
        if not (float_writer if was_promoted else writer).list_pending_paths(overwrite, destination.is_batch):
            raise AlreadyRestored
        with name_source_in_errors(source):
            result = restore_data(data, measurement_options, restore_options, progress)

        needs_float = _needs_float(result, source_image, write_options.depth)
        if needs_float and can_promote:
            writer = float_writer
            writer.validate()
            locks.enter_context(lock_output(writer.paths.image))
        elif needs_float:
            writer = replace(writer, options=replace(writer.options, dither=True))
        pending_paths = writer.list_pending_paths(overwrite, destination.is_batch)
        if measurement_options.blur is Auto.AUTO:
            settings |= {ESTIMATED_BLUR_KEY: str(result.measurement_options.blur)}
            writer = replace(writer, options=replace(writer.options, settings=settings))
        if source_image is not None and result.missing_mask is not None:
            writer = replace(writer, source_image=source_image.mark_filled(result.missing_mask))
        blur = result.measurement_options.blur
        kernel = blur.kernel if isinstance(blur, BlurEstimate | ShakeEstimate) else None
        with _reject_out_of_memory(source):
            writer.write_outputs(pending_paths, overwrite, result.mean, result.std, result.samples, kernel)
    has_location = source_image is not None and source_image.metadata.has_location
    return RestoreReport(
        result,
        writer.paths,
        _compute_channel_noise(result.plane_noise, data),
        is_promoted_to_float=needs_float and can_promote,
        is_rounding_significant=needs_float and not can_promote,
        is_location_removed=has_location and not write_options.keep_location,
        seconds=time.perf_counter() - start_time,
    )


@contextmanager
def _reject_out_of_memory(source: Path) -> Iterator[None]:
    """Convert a failed allocation to an `InputError`, so that a batch continues with its next input."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch's CPU allocator raises a plain RuntimeError.
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "CPUAllocator" not in str(error):
            raise
        raise InputError(
            f"{source}: The result does not fit in memory. Use fewer samples, a smaller scale or a crop."
        ) from error


@contextmanager
def name_source_in_errors(source: Path) -> Iterator[None]:
    with _reject_out_of_memory(source):
        try:
            yield
        except InputError as error:
            raise InputError(f"{source}: {error}") from error


def _choose_output_suffix(data: ImageFile | np.ndarray, is_scan: bool, depth: Depth | None) -> str:
    """A scan's result is floating-point, so it needs .npy or TIFF. A photograph keeps its format."""
    if isinstance(data, np.ndarray):
        return ".npy"
    return ".tif" if is_scan and data.suffix != ".npy" else data.get_default_suffix(depth)


def _needs_float(result: FileRestorationResult, source_image: ImageFile | None, depth: Depth | None) -> bool:
    """Return whether the output has the input's integer type, and rounding to it is significant."""
    if source_image is None or source_image.bit_depth is None or depth not in (None, source_image.bit_depth):
        return False
    if result.std is None or result.measurement_options.keeps_measured_values:
        return False
    return is_rounding_significant(result.mean, result.std, source_image)


def _compute_channel_noise(plane_noise: np.ndarray, data: ImageFile | np.ndarray) -> list[float]:
    """Reduce σ of shape (P, C) over the stack axes, except for a channel axis."""
    if isinstance(data, np.ndarray):
        return np.median(plane_noise, 0).tolist()
    stack_axes = [name for name in data.axes if name not in "YXS"]
    reduced_axes = tuple(index for index, name in enumerate(stack_axes) if name != "C")
    return np.median(plane_noise.reshape(*data.stack_shape, -1), reduced_axes).ravel().tolist()
