"""Convert `MeasurementOptions` to arguments of `firmflow.train`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from firmflow.errors import InputError
from firmflow.files import images
from firmflow.jobs.options import Auto, MeasurementOptions, NoiseMap
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.operators.base import Operator


def get_training_noise(measurement_options: MeasurementOptions, noisy: bool) -> NoiseLevel | Photons | None:
    """Return the `noise` argument."""
    if noisy and measurement_options.noise is Auto.AUTO:
        return None
    if isinstance(noise := measurement_options.noise, NoiseMap | Auto):
        raise InputError(
            "For train, --noise must be a level or photons:GAIN[,READ[,OFFSET]]. "
            f"Omit it to {'estimate the noise' if noisy else 'train on a range of levels'}."
        )
    return noise


def build_training_task(
    image_directory: Path, measurement_options: MeasurementOptions, crop_size: int
) -> tuple[Operator | Callable[[np.random.Generator], Operator] | None, int]:
    """Return the `operator` argument, and `crop_size` raised to at least twice the operator's support."""
    for name, directory in measurement_options.paired_directories.items():
        raise InputError(f"For train, --{name} cannot be a directory, got {directory.path}.")
    if measurement_options.is_default:
        return None, crop_size
    crop_size = max(crop_size, 2 * measurement_options.support_size)
    for path in images.list_images(image_directory, recursive=True):
        try:
            image_file = images.read_image(path)
        except InputError:
            continue  # The dataset reports unreadable files when it loads them.
        measurement_options.check_noise_units(image_file)
        if measurement_options.has_generated_mask:
            return partial(measurement_options.build_image_operator, (crop_size, crop_size)), crop_size
        _, height, width, _ = image_file.planes.shape
        return measurement_options.build_image_operator((height, width)), crop_size
    raise InputError(f"There are no readable images in {image_directory}.")
