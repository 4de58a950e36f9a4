"""Convert option strings to typed values. Each file that an option names is read here, once."""

import math
import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from firmflow.blind.blur_spec import parse_blur_spec
from firmflow.errors import InputError
from firmflow.files.images import READABLE_SUFFIXES, read_image
from firmflow.files.kernels import read_angles
from firmflow.files.masks import read_mask
from firmflow.jobs.mask_patterns import BoxPattern, MaskPattern, RandomPattern
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import Auto, BlurOption, MeasurementOptions, NoiseMap, NoiseOption
from firmflow.jobs.pairing import PairedDirectory
from firmflow.jobs.projections import read_frames
from firmflow.jobs.volume_psf import MICROSCOPE_KINDS, MeasuredPsf, MicroscopePsf
from firmflow.measurement.noise import Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.operators.imaging import Border
from firmflow.operators.kernels import FilterName

_MAX_VIEW_COUNT = 10**5
# These values never name a path, even if a directory has that name.
_LITERAL = re.compile(r"auto|none|[-+]?[\d.]+(e[-+]?\d+)?%?|(random|box|photons):.*")


def parse_measurement_options(
    *,
    blur: str | None = None,
    border: Border = "unknown",
    scale: int = 1,
    filter: FilterName | None = None,
    missing: str | None = None,
    kspace: str | None = None,
    angles: str | None = None,
    size: int | None = None,
    centre: float | None = None,
    flat: str | None = None,
    dark: str | None = None,
    noise: str | None = None,
    region: str | None = None,
) -> MeasurementOptions:
    """Parse the CLI options of the same names. None means that the option was omitted."""
    texts = {
        "blur": blur,
        "missing": missing,
        "kspace": kspace,
        "angles": angles,
        "flat": flat,
        "dark": dark,
        "noise": noise,
        "region": region,
    }
    paths = {name: Path(text) for name, text in texts.items() if text and not _LITERAL.fullmatch(text)}
    directories = {
        name: PairedDirectory(path) for name, path in paths.items() if name != "angles" and path.is_dir()
    }
    return MeasurementOptions(
        border=border,
        scale=scale,
        filter=filter,
        size=size,
        centre=centre,
        file_paths=tuple(paths.values()),
        paired_directories=directories,
        **{
            name: _PARSERS[name](text)
            for name, text in texts.items()
            if text is not None and name not in directories
        },
    )


def resolve_paired_options(options: MeasurementOptions, source: Path) -> MeasurementOptions:
    """Return `options` with the file that matches `source` from each of its `paired_directories`."""
    if not options.paired_directories:
        return options
    paths = {name: directory.find_match(source) for name, directory in options.paired_directories.items()}
    values = {name: _PARSERS[name](str(path)) for name, path in paths.items()}
    try:
        return replace(options, paired_directories={}, **values)
    except InputError as error:
        raise InputError(f"{source}: {error}") from error


def parse_noise(text: str) -> NoiseLevel | Photons | Auto:
    """Parse `auto`, σ in the file's units, a percentage or `photons:GAIN[,READ[,OFFSET]]`. Reads no file."""
    if text == "auto":
        return Auto.AUTO
    if not text.startswith("photons"):
        return NoiseLevel.parse(text)
    try:
        parameters = [float(parameter) for parameter in text.removeprefix("photons:").split(",")]
    except ValueError:
        parameters = []
    if not 1 <= len(parameters) <= 3:
        raise InputError(
            f"Photon noise must be photons:GAIN[,READ[,OFFSET]], such as photons:2,1.5, got {text}."
        )
    return Photons(*parameters)


def parse_noise_or_map(text: str) -> NoiseOption:
    """Parse like `parse_noise`, or read the path of an image that holds σ for each pixel."""
    if _LITERAL.fullmatch(text) or not (
        Path(text).suffix.lower() in READABLE_SUFFIXES or Path(text).is_file()
    ):
        return parse_noise(text)
    return NoiseMap(read_image(text).fill_nodata(0))


def parse_blur(text: str) -> BlurOption:
    """Parse `auto`, the path of a kernel file, or a specification string such as `gaussian:1.5`."""
    if text == "auto":
        return Auto.AUTO
    if text.partition(":")[0] in MICROSCOPE_KINDS:
        return MicroscopePsf.parse(text)
    # In `gaussian:1.5`, ".5" is not a file suffix. A colon at index 1 follows a Windows drive letter.
    if os.path.lexists(text) or (Path(text).suffix and text.find(":") < 2):
        return MeasuredPsf.from_file(text) or MeasuredKernel.from_file(text, text)
    return parse_blur_spec(text)


def parse_missing(text: str) -> np.ndarray | MaskPattern:
    """Parse `random:FRACTION`, `box:SIDE`, or the path of a mask file."""
    if not text.startswith(("random:", "box:")):
        return read_mask(text)
    pattern_name, _, parameter = text.partition(":")
    try:
        value = float(parameter.removesuffix("%")) / (100 if parameter.endswith("%") else 1)
    except ValueError:
        value = math.nan
    if pattern_name == "random" and 0 < value < 1:
        return RandomPattern(value)
    if pattern_name == "box" and 1 <= value < math.inf:
        return BoxPattern(value)
    raise InputError(f"--missing must be a mask file or a pattern such as random:70% or box:40, got {text}.")


def parse_kspace(text: str) -> np.ndarray | Auto:
    """Parse `auto`, or the path of a mask file."""
    return Auto.AUTO if text == "auto" else read_mask(text)


def parse_angles(text: str) -> np.ndarray:
    """Return angles in degrees, from a count of equally spaced views over 180° or from a file."""
    if not text.isdecimal():
        return read_angles(text)
    if not 1 <= (view_count := int(text)) <= _MAX_VIEW_COUNT:
        raise InputError(
            f"--angles must be a file of angles in degrees or a view count from 1 to {_MAX_VIEW_COUNT}, "
            f"got {text}."
        )
    return np.linspace(0, 180, view_count, endpoint=False)


_PARSERS: dict[str, Callable[[str], Any]] = {
    "blur": parse_blur,
    "missing": parse_missing,
    "kspace": parse_kspace,
    "angles": parse_angles,
    "flat": read_frames,
    "dark": read_frames,
    "noise": parse_noise_or_map,
    "region": read_mask,
}
