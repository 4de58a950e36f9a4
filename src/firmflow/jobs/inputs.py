"""Read the input of a restoration, with the options that the file itself holds."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from firmflow.errors import InputError
from firmflow.files import data_exchange, images, npy
from firmflow.files.image_file import ImageFile
from firmflow.jobs.options import MeasurementOptions
from firmflow.jobs.projections import build_sinograms


def read_input(
    source: Path, options: MeasurementOptions
) -> tuple[ImageFile | np.ndarray, MeasurementOptions]:
    """Return an image file, sinograms or k-space. A raw scan supplies the angles and frames that `options` lacks."""
    if source.suffix.lower() in data_exchange.SUFFIXES:
        scan = data_exchange.read_raw_scan(source)
        view_count = len(scan.projections)
        angles = np.linspace(0, 180, view_count, endpoint=False) if scan.angles is None else scan.angles
        defaults: dict[str, Any] = {"angles": angles, "flat": scan.flat, "dark": scan.dark}
        options = replace(
            options, **{name: value for name, value in defaults.items() if getattr(options, name) is None}
        )
        image_file = ImageFile(scan.projections, axes="QYX", stack_shape=(view_count,))
    else:
        for name in "size", "centre", "flat", "dark":
            if options.angles is None and getattr(options, name) is not None:
                raise InputError(f"--{name} applies to a CT scan, so it requires --angles.")
        if options.kspace is not None:
            return npy.read_array(source), options
        image_file = images.read_image(source)
    if options.angles is None:
        return image_file, options
    try:
        sinograms = build_sinograms(image_file.planes, len(options.angles), options.flat, options.dark)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error
    if sinograms is not image_file.planes:
        image_file = ImageFile(sinograms, axes="QYX", stack_shape=(len(sinograms),), suffix=image_file.suffix)
    return image_file, options
