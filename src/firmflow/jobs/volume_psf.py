"""The values of --blur that describe a 3-D PSF: a file, or a microscope's optics."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from firmflow.calibration.psf import calibrate_psf
from firmflow.calibration.volume_psf import validate_psf_axes
from firmflow.errors import InputError
from firmflow.files import images
from firmflow.files.npy import read_array
from firmflow.files.volumes import UNNAMED_AXES, VolumeLayout, format_voxel_size, get_voxel_size
from firmflow.operators.optics import Optics, make_microscope_psf

MICROSCOPE_KINDS = ("widefield", "confocal")
# By the largest numerical aperture that is usual for each: air, water and oil.
_IMMERSION_INDICES = {0.95: 1.0, 1.2: 1.333, math.inf: 1.515}


class VolumePsf(ABC):
    @abstractmethod
    def build_psfs(self, voxel_size: np.ndarray) -> tuple[list[np.ndarray], tuple[str, ...]]:
        """Return one PSF, or one for each channel, for a stack's `voxel_size`, and a notice for each correction."""


@dataclass(frozen=True, eq=False)
class MeasuredPsf(VolumePsf):
    """The PSFs of a file, (C, Z, Y, X), with its voxel size as from `get_voxel_size`."""

    psfs: np.ndarray
    name: str
    voxel_size: np.ndarray

    @classmethod
    def from_file(cls, path: str) -> Self | None:
        """Return None unless the file is a stack with a Z, time or unnamed axis."""
        if Path(path).suffix.lower() not in {".tif", ".tiff", ".npy"}:
            return None
        if Path(path).suffix.lower() == ".npy" and read_array(path).squeeze().ndim < 3:
            return None
        image = images.read_image(path)
        if (layout := VolumeLayout.from_image(image, f"Z{UNNAMED_AXES}T")) is None:
            return None
        volumes = layout.to_volumes(image.fill_nodata(0))
        if layout.depth_name == "T" or math.prod(volumes.shape[1:-3]) > 1:
            raise InputError(
                f"The PSF {path} has the axes {image.axes} and {len(image.planes)} planes; expected ZYX, with an "
                "optional channel axis C. In ImageJ, set its slices and frames in Image > Properties."
            )
        if not np.isfinite(volumes).all():
            raise InputError(f"The PSF {path} must be finite, but some values are NaN or infinite.")
        return cls(
            volumes.reshape(-1, *volumes.shape[-3:]).astype(float), path, get_voxel_size(image.metadata)
        )

    def __str__(self) -> str:
        return self.name

    def build_psfs(self, voxel_size: np.ndarray) -> tuple[list[np.ndarray], tuple[str, ...]]:
        # Resampling would hide the symmetry that identifies the axes.
        validate_psf_axes(self.psfs[0])
        ratio = np.nan_to_num(self.voxel_size / voxel_size, nan=1)
        try:
            psfs, notices = calibrate_psf(self.psfs, tuple(ratio))
        except InputError as error:
            raise InputError(
                f"{error} The voxel size is {format_voxel_size(self.voxel_size)} in {self.name}, and "
                f"{format_voxel_size(voxel_size)} in the stack."
            ) from error
        return list(psfs), notices


@dataclass(frozen=True)
class MicroscopePsf(VolumePsf):
    """The optics of each channel, or of all channels, and the `text` that specified them."""

    optics: tuple[Optics, ...]
    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `widefield:NA,NANOMETRES[,INDEX]` or `confocal:NA,NANOMETRES[,INDEX[,PINHOLE]]`."""
        kind, _, parameters = text.partition(":")
        is_confocal = kind == "confocal"
        try:
            aperture_text, wavelength_text, *optional_texts = parameters.split(",")
            aperture, optional = float(aperture_text), list(map(float, optional_texts))
            wavelengths = list(map(float, wavelength_text.split("/")))
            if len(optional) > 1 + is_confocal:
                raise ValueError(text)
        except ValueError:
            raise InputError(
                f"--blur must be {kind}:NA,NANOMETRES[,INDEX{'[,PINHOLE]' * is_confocal}], such as {kind}:1.4,520, "
                f"or {kind}:1.4,460/520 for two channels, got {text}."
            ) from None
        defaults = [next((n for limit, n in _IMMERSION_INDICES.items() if aperture <= limit), 1.0), 1.0]
        index, pinhole = *optional, *defaults[len(optional) :]
        return cls(
            tuple(
                Optics(aperture, length, index, pinhole if is_confocal else None) for length in wavelengths
            ),
            text,
        )

    def __str__(self) -> str:
        return self.text

    def build_psfs(self, voxel_size: np.ndarray) -> tuple[list[np.ndarray], tuple[str, ...]]:
        if np.isnan(voxel_size).any():
            raise InputError(
                f"--blur {self} needs the voxel size, but the file's is {format_voxel_size(voxel_size)}. "
                "Set it in ImageJ's Image > Properties or in the OME metadata, or pass a PSF file."
            )
        return [make_microscope_psf(optics, voxel_size.tolist()) for optics in self.optics], ()
