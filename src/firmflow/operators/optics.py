"""The 3-D PSF of a fluorescence microscope, by scalar diffraction through a circular pupil.

    h(r, z) = |∫ cos(θ)^(−½)·exp(i·φ(k) + 2πi·z·k_z)·exp(2πi·k·r) dk|²,    |k| ≤ NA/λ,    k_z = (n/λ)·cos θ

φ is the aberration. A confocal PSF is the excitation's h times the emission's h convolved with the pinhole.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.fft import fftfreq, ifft2, irfft2, rfft2

from firmflow.errors import InputError
from firmflow.operators.convolution import find_fast_fft_size
from firmflow.operators.volume import MAX_PSF_RADII, Size

# The plausible range of a voxel's side, relative to the resolution along its axis.
_MIN_SAMPLING_RATIO, _MAX_SAMPLING_RATIO = 0.02, 12
# The ratio of excitation to emission wavelength for common dyes: 488/520, 561/600 and 640/680.
_EXCITATION_RATIO = 0.94


@dataclass(frozen=True)
class Optics:
    """An objective and a detector.

    Attributes:
        wavelength: Of the emission in vacuum, in nanometres.
        refractive_index: Of the immersion medium and the sample.
        pinhole: The confocal pinhole's diameter in Airy units; None for a widefield microscope.
        aberrations: The RMS phase in radians of spherical aberration, two astigmatisms and two comas.
    """

    numerical_aperture: float
    wavelength: float
    refractive_index: float
    pinhole: float | None = None
    aberrations: Sequence[float] = (0, 0, 0, 0, 0)

    def __post_init__(self) -> None:
        if not 0.01 <= self.numerical_aperture < self.refractive_index <= 2:
            raise InputError(
                f"The numerical aperture must be at least 0.01 and below the refractive index, which is at most 2, "
                f"got {self.numerical_aperture:g} and {self.refractive_index:g}."
            )
        if not 150 <= self.wavelength <= 3000:
            raise InputError(f"The wavelength must be from 150 to 3000 nanometres, got {self.wavelength:g}.")
        if self.pinhole is not None and not 0 <= self.pinhole <= 10:
            raise InputError(f"The pinhole's diameter must be from 0 to 10 Airy units, got {self.pinhole:g}.")

    @property
    def lateral_resolution(self) -> float:
        """Abbe's limit, in nanometres."""
        return self.wavelength / (2 * self.numerical_aperture)

    @property
    def axial_resolution(self) -> float:
        """The shortest period along z that a widefield microscope transmits, in nanometres."""
        n = self.refractive_index
        return self.wavelength / (n - math.sqrt(n**2 - self.numerical_aperture**2))


def make_microscope_psf(optics: Optics, voxel_size: Sequence[float]) -> np.ndarray:
    """Return a PSF for `Blur`, (Z, Y, X). `voxel_size` is (z, y, x), in nanometres."""
    resolutions = optics.axial_resolution, optics.lateral_resolution, optics.lateral_resolution
    ratios = np.divide(voxel_size, resolutions) if len(voxel_size) == 3 else np.zeros(1)
    if not (ratios.min() >= _MIN_SAMPLING_RATIO and ratios.max() <= _MAX_SAMPLING_RATIO):
        raise InputError(
            f"The voxel size, {' × '.join(f'{side:.4g}' for side in voxel_size)} nm (Z, Y, X), does not suit optics "
            f"that resolve {resolutions[0]:.0f} nm along Z and {resolutions[1]:.0f} nm laterally. "
            "Check its values and unit, the numerical aperture and the wavelength."
        )
    # A confocal PSF has no cone of defocused light. Large voxels need fewer of them for the same extent.
    extents = (
        np.array(MAX_PSF_RADII) if optics.pinhole is None else np.array([4, 6, 6]) * max(1, optics.pinhole)
    )
    planes, rows, columns = 2 * np.minimum(np.ceil(extents / ratios), MAX_PSF_RADII).astype(int) + 1
    return compute_psf(optics, voxel_size, (int(planes), int(rows), int(columns))).numpy()


def compute_psf(optics: Optics, voxel_size: Sequence[float], shape: Size) -> Tensor:
    """Return the PSF with a sum of 1 and its focus at `shape` // 2. `voxel_size` is (z, y, x), in nanometres."""
    # The pupil must lie below the Nyquist frequency. An odd factor keeps the focus at a voxel's centre.
    factors = [2 * math.ceil(0.75 * step / optics.lateral_resolution - 0.5) + 1 for step in voxel_size[1:]]
    steps = [step / factor for step, factor in zip(voxel_size[1:], factors, strict=True)]
    # The periodic grid is larger than `shape`, so that little defocused light wraps around into it.
    grid = [find_fast_fft_size(2 * side * factor) for side, factor in zip(shape[1:], factors, strict=True)]
    k_y, k_x = (fftfreq(size, step) for size, step in zip(grid, steps, strict=True))
    k = torch.complex(*torch.broadcast_tensors(k_x, k_y[:, None]))
    depths = (torch.arange(shape[0]) - shape[0] // 2) * voxel_size[0]
    psf = _compute_intensity(optics, k, depths)
    if optics.pinhole is not None:
        argument = (2 * math.pi * 0.61 * optics.pinhole * 2 * optics.lateral_resolution) * k.abs()
        disk_response = torch.where(argument > 0, 2 * torch.special.bessel_j1(argument) / argument, 1)
        psf = irfft2(rfft2(psf) * disk_response[:, : grid[1] // 2 + 1], s=grid).clamp_min(0)
        psf *= _compute_intensity(
            replace(optics, wavelength=_EXCITATION_RATIO * optics.wavelength), k, depths
        )
    for axis, side, factor in zip((1, 2), shape[1:], factors, strict=True):
        indices = (torch.arange(side * factor) - side // 2 * factor - factor // 2) % psf.shape[axis]
        psf = psf.index_select(axis, indices).unflatten(axis, (side, factor)).sum(axis + 1)
    return psf / psf.sum()


def _compute_intensity(optics: Optics, k: Tensor, depths: Tensor) -> Tensor:
    """Return h at each of `depths`, with its axis at index 0. `k` is k_x + i·k_y at each point of the grid."""
    position = k * (optics.wavelength / optics.numerical_aperture)
    rim_width = max(position[0, 1].abs(), position[1, 0].abs())
    coverage = ((1 - position.abs()) / rim_width + 0.5).clamp(0, 1)
    is_inside = coverage > 0
    position = position[is_inside]
    r2 = position.abs().square().clamp_max(1)
    cosine = (1 - r2 * (optics.numerical_aperture / optics.refractive_index) ** 2).sqrt()
    astigmatism, coma = 6**0.5 * position.square(), 8**0.5 * (3 * r2 - 2) * position
    zernike = 5**0.5 * (6 * r2**2 - 6 * r2 + 1), astigmatism.real, astigmatism.imag, coma.real, coma.imag
    phase = torch.tensor(optics.aberrations, dtype=r2.dtype) @ torch.stack(zernike)
    phase = phase + torch.outer(depths, cosine * (2 * math.pi * optics.refractive_index / optics.wavelength))
    # Only rays that stay within half the grid's period are kept, because the others would wrap around.
    period = 1 / max(k[0, 1].abs(), k[1, 0].abs())
    displacement = torch.outer(depths.abs(), (1 - cosine.square()).sqrt() / cosine)
    taper = (4 - 6 * displacement / period).clamp(0, 1)
    pupil = torch.zeros(len(depths), *k.shape, dtype=k.dtype)
    pupil[:, is_inside] = torch.polar(taper * coverage[is_inside] * cosine.rsqrt(), phase)
    field = ifft2(pupil)
    return field.real.square() + field.imag.square()
