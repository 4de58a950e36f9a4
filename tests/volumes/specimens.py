"""Small test volumes. Their helices and ellipsoidal PSF tails are not in the volume model's training data."""

from functools import cache

import numpy as np
from scipy import signal

import firmflow

NOISE = firmflow.Photons(2.0, 3.0, 100.0)


def make_psf(axial_std: float = 1.8, lateral_std: float = 1.2, radius: int = 5) -> np.ndarray:
    """A Moffat profile, whose tails are heavier than a Gaussian's."""
    z, y, x = np.indices((2 * radius + 1,) * 3) - radius
    psf = (1 + ((z / axial_std) ** 2 + (y**2 + x**2) / lateral_std**2) / 6) ** -4
    return psf / psf.sum()


@cache
def make_helices(size: tuple[int, int, int]) -> np.ndarray:
    """Helical tubes about lines along X, from 0.02 to 1."""
    z, y, x = np.indices(size)
    phase = x / 3 + 2 * (y // 14) + z // 10
    distance = np.hypot(1.6 * (z % 10 - 4.5) - 4 * np.sin(phase), y % 14 - 6.5 - 4 * np.cos(phase))
    return 0.02 + 0.98 * (2.6 - distance).clip(0, 1)


def add_photon_noise(photons: np.ndarray, seed: int = 0) -> np.ndarray:
    rng = np.random.default_rng(seed)
    y = NOISE.gain * rng.poisson(photons) + rng.normal(NOISE.offset, NOISE.read, photons.shape)
    return y.round().astype(np.uint16)


def simulate_volume(
    psf: np.ndarray, size: tuple[int, int, int] = (12, 24, 28), photons: float = 200, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return y and the truth in y's units. The specimen extends past every border."""
    scene = photons * make_helices(tuple(np.add(size, psf.shape) - 1))
    truth = scene[tuple(slice(p // 2, p // 2 + side) for p, side in zip(psf.shape, size, strict=True))]
    return add_photon_noise(signal.fftconvolve(scene, psf, "valid"), seed), NOISE.gain * truth + NOISE.offset


def compute_gain(estimate: np.ndarray, reference: np.ndarray, truth: np.ndarray) -> float:
    """The PSNR of `estimate` minus that of `reference`, in dB."""
    return 10 * np.log10(np.mean((reference - truth) ** 2) / np.mean((estimate - truth) ** 2))
