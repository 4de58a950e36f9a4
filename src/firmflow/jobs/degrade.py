"""Simulate a measurement of a clean image file."""

import warnings
from pathlib import Path

import torch

from firmflow.errors import InputError
from firmflow.files import images, npy
from firmflow.files.atomic import check_destination
from firmflow.files.image_file import ImageFile
from firmflow.files.locks import lock_output
from firmflow.jobs.conflicts import ProtectedInputs, check_output_absent
from firmflow.jobs.options import MeasurementOptions
from firmflow.jobs.parsing import resolve_paired_options
from firmflow.measurement.scaling import NoiseLevel
from firmflow.measurement.simulation import simulate_measurement


def degrade_file(
    source: Path,
    output: Path,
    measurement_options: MeasurementOptions,
    seed: int = 0,
    overwrite: bool = False,
) -> float:
    """Write y = Ax + η and return σ. A photograph keeps its dtype, so integers are rounded and clipped."""
    image_file = images.read_image(source)
    ProtectedInputs(measurement_options.list_input_paths([source])).check_output(output)
    measurement_options = resolve_paired_options(measurement_options, source).with_adapted_kernel(
        image_file, 1
    )
    if measurement_options.kspace is None:
        images.check_writable(output, None if measurement_options.is_scan else image_file)
    elif output.suffix.lower() != ".npy":
        raise InputError(f"K-space is complex, so {output} must end in .npy.")
    check_destination(output)
    with lock_output(output):
        check_output_absent(output, overwrite)
        sigma = _write_measurement(image_file, output, measurement_options, seed)
    if image_file.metadata.has_location:
        warnings.warn(f"{source}: The GPS position is not copied to {output}.", stacklevel=1)
    return sigma


def _write_measurement(
    image_file: ImageFile, output: Path, measurement_options: MeasurementOptions, seed: int
) -> float:
    _, height, width, _ = image_file.planes.shape
    operator = measurement_options.build_image_operator((height, width))
    measurement_options.check_noise_units(image_file)
    noise = measurement_options.build_simulated_noise(NoiseLevel(0))
    x = torch.from_numpy(image_file.planes).movedim(-1, 1)
    y, _, sigma, linear_map = simulate_measurement(x, operator, noise, torch.Generator().manual_seed(seed))
    if measurement_options.kspace is not None:
        kspace = operator.pack_data(y[0]) if len(y) == 1 else torch.complex(*y.unbind(-1))
        npy.write_array(output, kspace.numpy())
    else:
        source_image = None if measurement_options.is_scan else image_file.crop(linear_map.output_region)
        images.write_image(output, y.movedim(1, -1).numpy(), source_image, 1 / measurement_options.scale)
    return sigma
