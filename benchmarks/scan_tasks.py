"""MRI and CT measurements, simulated with NumPy and scikit-image, independently of firmflow's operators.

σ is 1 % of the RMS of y's measured values, and PSNR's peak is the slice's maximum.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from skimage.transform import downscale_local_mean, radon

import firmflow
from benchmarks.case import BenchmarkCase, make_rng
from benchmarks.tasks import list_files, read_image
from firmflow.operators.base import Operator

RELATIVE_NOISE_STD = 0.01


@dataclass(frozen=True, kw_only=True, eq=False)
class MriCase(BenchmarkCase):
    """A complex image, measured at the frequencies in `sampling_mask` and scored by its magnitude."""

    sampling_mask: np.ndarray

    @property
    def operator(self) -> Operator:
        return firmflow.Fourier(self.sampling_mask)


@dataclass(frozen=True, kw_only=True, eq=False)
class CtCase(BenchmarkCase):
    """Attenuation, projected at `angles`. It is non-negative, so every method's estimate is clipped at 0."""

    angles: np.ndarray
    clip_range: tuple[float, float] = 0, np.inf

    @property
    def operator(self) -> Operator:
        return firmflow.Radon(self.angles, len(self.truth))


def measure_kspace(
    name: str, magnitude: np.ndarray, sampling_mask: np.ndarray, phase_std: float = 0
) -> MriCase:
    """`phase_std` is the standard deviation, in radians, of a random quadratic phase across the image."""
    rng = make_rng(name)
    u, v = np.meshgrid(*(np.linspace(-1, 1, side) for side in magnitude.shape), indexing="ij")
    quadratic = np.tensordot(rng.standard_normal(5), [u, v, u * u, u * v, v * v], 1)
    truth = magnitude * np.exp(1j * phase_std * quadratic / quadratic.std())
    kspace = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(truth), norm="ortho"))
    noise = RELATIVE_NOISE_STD * float(
        np.sqrt(np.mean(np.abs(kspace[sampling_mask]) ** 2) / 2)
    )  # Per real or imaginary part.
    y = sampling_mask * (
        kspace + noise * (rng.standard_normal(kspace.shape) + 1j * rng.standard_normal(kspace.shape))
    )
    peak = float(magnitude.max())
    return MriCase(
        name=name, truth=truth, y=y.astype(np.complex64), noise=noise, peak=peak, sampling_mask=sampling_mask
    )


def measure_sinogram(name: str, truth: np.ndarray, view_count: int) -> CtCase:
    angles = np.arange(view_count) * 180 / view_count
    y = radon(truth, angles, circle=False)
    noise = RELATIVE_NOISE_STD * float(np.sqrt(np.mean(y**2)))
    y = (y + noise * make_rng(name).standard_normal(y.shape)).astype(np.float32)
    return CtCase(name=name, truth=truth, y=y, noise=noise, peak=float(truth.max()), angles=angles)


def load_mri_cases(data_directory: Path, percent: int, phase_std: float = 0) -> list[MriCase]:
    sampling_mask = read_image(data_directory / "mri" / "masks" / f"radial{percent}.png", "L") > 0.5
    paths = list_files(data_directory / "mri" / "brain")
    return [measure_kspace(path.stem, read_image(path, "L"), sampling_mask, phase_std) for path in paths]


def load_ct_cases(data_directory: Path, view_count: int) -> list[CtCase]:
    """Load the slices as Hounsfield units plus 1024, averaged over 2×2 blocks to 256²."""
    return [
        measure_sinogram(path.stem, downscale_local_mean(np.load(path) + 1024.0, 2), view_count)
        for path in list_files(data_directory / "ct", "*.npy")
    ]
