"""The typed options of a job, and the operators that they describe."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch

from firmflow.blind.blur_spec import BlurEstimate
from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.errors import InputError
from firmflow.files.image_file import ImageFile
from firmflow.jobs.mask_patterns import BoxPattern, MaskPattern, RandomPattern, Size
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.pairing import PairedDirectory
from firmflow.jobs.volume_psf import VolumePsf
from firmflow.measurement.noise import GaussianNoise, NoiseModel, Photons
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.checkpoint import Model
from firmflow.operators.base import Operator, Region
from firmflow.operators.chain import combine_operators
from firmflow.operators.fourier import Fourier
from firmflow.operators.imaging import Blur, Border, ConvolutionOperator, Downsample, Missing
from firmflow.operators.kernels import FilterName
from firmflow.operators.radon import Radon

# Integer quantisation alone has σ = 1/√12 ≈ 0.29.
_QUANTISATION_NOISE_STD = 0.3
# Bounds the training crop that a `BoxPattern` can require.
_MAX_BOX_SIZE = 4096


class Auto(Enum):
    """The value of an option that is to be estimated from the data."""

    AUTO = "auto"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True, eq=False)
class NoiseMap:
    """σ for each value of y, (P or 1, H, W, C or 1)."""

    planes: np.ndarray


type BlurOption = BlurEstimate | ShakeEstimate | MeasuredKernel | VolumePsf | Auto | None
type NoiseOption = NoiseLevel | Photons | NoiseMap | Auto | None


@dataclass(frozen=True, eq=False)
class MeasurementOptions:
    """The forward model and the noise. Construction validates them, so an error precedes any work.

    Attributes:
        blur: None if unspecified. `BlurEstimate()` specifies that there is no blur.
        scale: The downsampling factor.
        filter: The downsampling filter. If None, it is chosen from the data.
        missing: A boolean mask, (H, W), that is True at the missing pixels of y, or a pattern.
        kspace: A boolean mask, (H, W), that is True at the measured frequencies. `Auto.AUTO` selects the
            non-zero values of y.
        angles: The CT view angles, in degrees.
        size: The tomogram's side length. If None, it is inferred from the sinogram.
        centre: The detector coordinate of the rotation axis. If None, it is fitted.
        flat, dark: CT frames of the open beam and without the beam, (P, H, W, C).
        noise: None if unspecified.
        region: A boolean mask, (H, W), that is True at the pixels to restore. None restores all of them.
        file_paths: The files from which options were read.
        paired_directories: By option name, the directories that hold a file for each input.
    """

    blur: BlurOption = None
    border: Border = "unknown"
    scale: int = 1
    filter: FilterName | None = None
    missing: np.ndarray | MaskPattern | None = None
    kspace: np.ndarray | Auto | None = None
    angles: np.ndarray | None = None
    size: int | None = None
    centre: float | None = None
    flat: np.ndarray | None = None
    dark: np.ndarray | None = None
    noise: NoiseOption = None
    region: np.ndarray | None = None
    file_paths: tuple[Path, ...] = ()
    paired_directories: Mapping[str, PairedDirectory] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if sum([self._has_photographic_operator, self.kspace is not None, self.angles is not None]) > 1:
            raise InputError(
                "--kspace and --angles cannot be combined with each other, or with --blur, --scale or --missing."
            )
        if self.filter is not None and self.scale == 1:
            raise InputError(f"--filter {self.filter} is a downsampling filter, so it requires --scale.")
        if self.region is not None and (self.is_scan or self.scale != 1):
            raise InputError(
                "--region keeps the other pixels, so it cannot be combined with --scale, --kspace or --angles."
            )
        if self.region is not None and not self.region.any():
            raise InputError("The --region mask is all zero. It must be non-zero at the pixels to restore.")
        if isinstance(self.blur, VolumePsf):
            if self.scale != 1 or self.missing is not None or self.region is not None:
                raise InputError(
                    f"--blur {self.blur} is a 3-D PSF, so it cannot be combined with --scale, --missing or --region."
                )
        elif self.blur is not Auto.AUTO:
            _ = self._convolution_operator  # Its constructors validate the kernel and `scale`.

    @property
    def is_scan(self) -> bool:
        return self.kspace is not None or self.angles is not None

    @property
    def is_default(self) -> bool:
        """Whether every option has its default value."""
        has_operator = self._has_photographic_operator or self.is_scan
        return not has_operator and self.border == "unknown" and self.noise in (None, Auto.AUTO)

    @property
    def has_blur(self) -> bool:
        return self.blur is not None and not (
            isinstance(self.blur, BlurEstimate) and self.blur.kernel.size == 1
        )

    @property
    def keeps_measured_values(self) -> bool:
        """Whether the only degradation is a mask, so that the other pixels must not change."""
        return self.missing is not None and self.scale == 1 and not self.has_blur and self.noise is None

    @property
    def has_generated_mask(self) -> bool:
        """Whether `missing` is a pattern, which applies to an image of any size."""
        return isinstance(self.missing, RandomPattern | BoxPattern)

    @property
    def support_size(self) -> int:
        """The side length of the kernel plus that of any `BoxPattern`, in the clean image's pixels."""
        box_size = 0
        if isinstance(self.missing, BoxPattern):
            box_size = int(self.missing.make_mask((1, _MAX_BOX_SIZE)).sum())
        return max(self._convolution_operator.convolution.kernel.shape[1:]) + box_size * self.scale

    def list_input_paths(self, sources: Iterable[Path]) -> list[Path]:
        """Return the files that the options read for `sources`."""
        directories = self.paired_directories.values()
        matches = (path for source in sources for item in directories for path in item.list_matches(source))
        return [*self.file_paths, *matches]

    def build_noise(self) -> NoiseLevel | NoiseModel | None:
        """Return the library's description of the noise; None if it is unspecified or `Auto.AUTO`."""
        if not isinstance(self.noise, NoiseMap):
            return None if self.noise is Auto.AUTO else self.noise
        std = torch.from_numpy(self.noise.planes).movedim(-1, 1).double()
        # K-space has a last axis for the real and imaginary parts.
        return GaussianNoise(std if self.kspace is None else torch.stack([std, std], -1))

    def build_simulated_noise(self, default: NoiseLevel) -> NoiseLevel | NoiseModel:
        """Return the noise to add to a clean image."""
        if self.noise is Auto.AUTO:
            raise InputError("--noise auto is valid only for restore. Pass a level, such as 1%.")
        return self.build_noise() or default

    def check_noise_units(self, image_file: ImageFile) -> None:
        """Reject a σ below the quantisation noise of an integer file: it was probably meant as a fraction."""
        noise = self.noise
        if (
            not isinstance(noise, NoiseLevel)
            or noise.is_relative
            or image_file.bit_depth is None
            or self.is_scan
        ):
            return
        if 0 < noise.value <= _QUANTISATION_NOISE_STD:
            raise InputError(
                f"The noise {noise.value:g} is in the file's integer units, so it is below the quantisation "
                f"noise. Did you mean {100 * noise.value:g}%? For no noise, use 0."
            )

    def with_estimated_blur(self, estimate: BlurEstimate | ShakeEstimate) -> Self:
        """Return a copy whose blur is `estimate`, converted from y's pixels to the clean image's."""
        if isinstance(estimate, ShakeEstimate):
            estimate = estimate.scale_kernels(self.scale)
        elif estimate.parameters:
            blur_size, *angle = estimate.parameters
            estimate = replace(estimate, parameters=(round(blur_size * self.scale, 3), *angle))
        return replace(self, blur=estimate)

    def with_adapted_kernel(self, image_file: ImageFile, scale: int) -> Self:
        """Return a copy whose kernel file applies to a clean image `scale` times as large as `image_file`."""
        if not isinstance(self.blur, MeasuredKernel):
            return self
        return replace(self, blur=self.blur.adapt_to_image(image_file, scale))

    def check_sizes(self, size: Size) -> None:
        """Reject a mask whose size differs from y's (H, W)."""
        for name, mask in ("mask", self.missing), ("--region mask", self.region):
            if isinstance(mask, np.ndarray) and mask.shape != size:
                raise InputError(
                    f"The {name} is {len(mask)}×{len(mask.T)} pixels, but the data are {size[0]}×{size[1]}."
                )

    def crop_to_window(self, bounds: Region, size: Size) -> Self:
        """Return the options that restore all of the rectangle `bounds` of a y of `size`, (H, W)."""
        missing_mask, noise = self.make_missing_mask(size), self.noise
        if isinstance(noise, NoiseMap):
            if noise.planes.shape[1:3] != size:
                raise InputError(
                    f"The noise map has size {noise.planes.shape[1:3]}, but the data have {size}."
                )
            noise = NoiseMap(noise.planes[:, *bounds])
        missing_mask = None if missing_mask is None else missing_mask[bounds]
        return replace(self, border="unknown", missing=missing_mask, noise=noise, region=None)

    def make_missing_mask(self, size: Size, rng: np.random.Generator | None = None) -> np.ndarray | None:
        """Return the mask of missing pixels. `size`, y's (H, W), and `rng` apply only to a pattern."""
        if self.missing is None or isinstance(self.missing, np.ndarray):
            return self.missing
        return self.missing.make_mask(size, rng)

    def build_image_operator(self, size: Size, rng: np.random.Generator | None = None) -> Operator:
        """Return the operator that measures a clean image of `size`, (H, W)."""
        if self.kspace is Auto.AUTO:
            raise InputError("--kspace auto is valid only for restore. Pass a mask file.")
        if self.kspace is not None:
            return Fourier(self.kspace)
        if self.angles is not None:
            return self._radon_operator
        height, width = self._convolution_operator.convolution.get_data_size(*size)
        return self._build_photographic_operator((max(1, height), max(1, width)), rng)

    def build_data_operator(self, y: np.ndarray) -> Operator:
        """Return the operator that produced `y`, which is k-space or planes (P, H, W, C)."""
        if self.kspace is Auto.AUTO:
            return Fourier((y != 0).reshape(-1, *y.shape[-2:]).any(0))
        if self.kspace is not None:
            return Fourier(self.kspace)
        if self.angles is not None:
            return self._radon_operator
        return self._build_photographic_operator((y.shape[1], y.shape[2]))

    @property
    def _has_photographic_operator(self) -> bool:
        return self.blur is not None or self.scale != 1 or self.missing is not None

    @cached_property
    def _radon_operator(self) -> Radon:
        """Cached, so that files of equal geometry share one projection matrix."""
        assert self.angles is not None
        return Radon(self.angles, self.size, self.centre)

    @cached_property
    def _convolution_operator(self) -> ConvolutionOperator:
        """The blur followed by the downsampling."""
        if self.blur is Auto.AUTO or isinstance(self.blur, VolumePsf):
            raise InputError(
                f"--blur {self.blur} is valid only for restore. Pass a 2-D kernel file or a parametric blur, "
                "such as gaussian:1.5."
            )
        downsampling = Downsample(self.scale, self.filter, self.border)
        if self.blur is None or not self.has_blur:
            return downsampling
        if isinstance(self.blur, MeasuredKernel):
            return self.blur.build_blur(self.border).compose(downsampling)
        return Blur(self.blur.kernel, self.border, error=self.blur.error).compose(downsampling)

    def _build_photographic_operator(self, size: Size, rng: np.random.Generator | None = None) -> Operator:
        missing_mask = self.make_missing_mask(size, rng)
        if missing_mask is None:
            return self._convolution_operator
        return combine_operators([self._convolution_operator, Missing(missing_mask)])


@dataclass(frozen=True)
class RestoreOptions:
    """The arguments of `firmflow.restore` that do not describe the measurement."""

    model: Model
    samples: int = 0
    steps: int | None = None
    sampler: str | None = None
    seed: int = 0
    device: str | None = None
