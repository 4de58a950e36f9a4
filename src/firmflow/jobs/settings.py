"""The settings that an output's metadata records. Files are identified by a checksum, never by a path."""

import zlib
from collections.abc import Iterable, Mapping
from dataclasses import astuple
from pathlib import Path

import numpy as np

from firmflow.errors import InputError
from firmflow.files import images, xmp
from firmflow.files.write_options import Setting, WriteOptions
from firmflow.jobs.mask_patterns import BoxPattern, RandomPattern
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import MeasurementOptions, NoiseMap, RestoreOptions
from firmflow.jobs.version import get_version
from firmflow.jobs.volume_psf import MeasuredPsf
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel

# A result of the restoration, so it is unknown when an existing output is compared.
ESTIMATED_BLUR_KEY = "estimated_blur"


def collect_settings(
    y: np.ndarray,
    measurement_options: MeasurementOptions,
    restore_options: RestoreOptions,
    write_options: WriteOptions,
) -> dict[str, Setting]:
    """Return everything that determines the output for the input values `y`, by CLI option name."""
    weights = restore_options.model.to_saved()[0].values()
    values = {
        "version": get_version(),
        "input": y,
        "model": _format_checksum(weight.cpu().numpy() for weight in weights),
        **{
            name: getattr(measurement_options, name)
            for name in (
                "blur",
                "border",
                "scale",
                "filter",
                "missing",
                "kspace",
                "angles",
                "size",
                "noise",
                "region",
            )
        },
        "centre": measurement_options.centre,
        **{name: getattr(restore_options, name) for name in ("samples", "steps", "sampler", "seed")},
        **{name: getattr(write_options, name) for name in ("depth", "quality", "keep_location")},
    }
    return {name: _format_setting(value) for name, value in values.items() if value is not None}


def has_settings(path: Path, settings: Mapping[str, object]) -> bool:
    """Return whether `path` was written with `settings`. A .npy file has no metadata, so it never matches."""
    if path.suffix.lower() == ".npy":
        return False
    try:
        recorded_settings = xmp.read_settings(images.read_image(path).metadata.xmp)
    except InputError:
        return False
    recorded_settings.pop(ESTIMATED_BLUR_KEY, None)
    return recorded_settings == settings


def _format_setting(value: object) -> Setting:
    match value:
        case str() | int():
            return value
        case np.ndarray() as array:
            return _format_checksum([array])
        case MeasuredKernel(kernel=array) | MeasuredPsf(psfs=array) | NoiseMap(planes=array):
            return _format_checksum([array])
        case NoiseLevel():
            return f"{100 * value.value:g}%" if value.is_relative else value.value
        case Photons():
            return "photons:" + ",".join(f"{parameter:g}" for parameter in astuple(value))
        case RandomPattern():
            return f"random:{value.missing_fraction:g}"
        case BoxPattern():
            return f"box:{value.side_length:g}"
        case _:
            return str(value)


def _format_checksum(arrays: Iterable[np.ndarray]) -> str:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return f"crc32:{checksum:08x}"
