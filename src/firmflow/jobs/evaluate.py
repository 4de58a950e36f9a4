"""Evaluate a model on a directory of clean image files."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from firmflow.errors import InputError
from firmflow.evaluation import Evaluation
from firmflow.files import images
from firmflow.jobs.options import MeasurementOptions, RestoreOptions
from firmflow.jobs.outputs import list_input_images
from firmflow.jobs.parsing import resolve_paired_options
from firmflow.measurement.noise import NoiseModel
from firmflow.measurement.scaling import NoiseLevel

_DEFAULT_NOISE = NoiseLevel(0.01, is_relative=True)


def evaluate_directory(
    image_directory: Path,
    measurement_options: MeasurementOptions,
    restore_options: RestoreOptions,
    crop_size: int | None = None,
    progress: Callable[[float], None] | None = None,
) -> Evaluation:
    """Score each plane of each file as one image, cropped to a central square of `crop_size` if it is set."""
    if not (paths := list_input_images(image_directory)):
        raise InputError(f"There are no images in {image_directory}.")
    restore_arguments = {
        "model": restore_options.model,
        "samples": restore_options.samples,
        "steps": restore_options.steps,
        "sampler": restore_options.sampler,
        "device": restore_options.device,
    }
    evaluation = Evaluation(restore_arguments, restore_options.seed)
    unreadable_count = 0
    for processed_count, path in enumerate(paths, 1):
        try:
            image_file = images.read_image(path)
        except InputError as error:
            warnings.warn(f"Skipping an image. {error}", stacklevel=1)
            unreadable_count += 1
            continue
        if crop_size is not None:
            rows, columns = (
                slice(max(0, length - crop_size) // 2, (length + crop_size) // 2)
                for length in image_file.planes.shape[1:3]
            )
            image_file = image_file.crop((rows, columns))
        paired_options = resolve_paired_options(measurement_options, path)
        noise = paired_options.build_simulated_noise(_DEFAULT_NOISE)
        _, height, width, _ = image_file.planes.shape
        try:
            paired_options.check_noise_units(image_file)
            operator = paired_options.build_image_operator((height, width))
            for index, plane in enumerate(torch.from_numpy(image_file.planes).movedim(-1, 1)):
                plane_noise = (
                    noise.select((slice(index, index + 1),)) if isinstance(noise, NoiseModel) else noise
                )
                evaluation.add_image(f"{path.name}/{index}", plane, operator, plane_noise)
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        if progress is not None:
            progress(processed_count / len(paths))
    if unreadable_count == len(paths):
        raise InputError(f"There are no readable images in {image_directory}.")
    return evaluation
