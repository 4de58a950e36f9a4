"""Random blur kernels of shape (kernel_size, kernel_size). `kernel_size` must be odd."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from firmflow.operators import kernels
from firmflow.training.tasks.batch import sample_log_uniform, sample_weighted


def sample_kernel(kernel_size: int, rng: Generator) -> np.ndarray:
    return sample_weighted(
        rng,
        {
            sample_motion_kernel: 0.5,
            sample_gaussian_kernel: 0.3,
            sample_disk_kernel: 0.1,
            sample_linear_motion_kernel: 0.1,
        },
    )(kernel_size, rng)


def sample_motion_kernel(kernel_size: int, rng: Generator) -> np.ndarray:
    """Sample free-form motion blur: a trajectory of varying speed, convolved with a small Gaussian."""
    velocity = ndimage.gaussian_filter1d(rng.normal(size=(256, 2)), sample_log_uniform(rng, 6, 40), axis=0)
    velocity += rng.normal(0, 0.5, 2) * velocity.std()
    speed = ndimage.gaussian_filter1d(rng.normal(size=256), 20)
    points = np.cumsum(velocity * np.exp(speed / speed.std() * rng.uniform(0, 1))[:, None], 0)
    points -= (points.mean(0) + (points.min(0) + points.max(0)) / 2) / 2
    points *= rng.uniform(0.55, 1) * (kernel_size // 2 - 1) / np.abs(points).max()
    return _pad_and_normalise(
        ndimage.gaussian_filter(
            _pad_and_normalise(kernels.rasterise_trajectory(points), kernel_size), rng.uniform(0.1, 0.65)
        ),
        kernel_size,
    )


def sample_gaussian_kernel(kernel_size: int, rng: Generator, std: float | None = None) -> np.ndarray:
    """Sample a Gaussian. With probability 0.3 it is anisotropic, at a random angle."""
    std = std or sample_log_uniform(rng, max(0.4, kernel_size / 24), kernel_size / 6.5)
    aspect_ratio, angle = sample_log_uniform(rng, 0.4, 1) if rng.random() < 0.3 else 1, rng.uniform(0, np.pi)
    rows, columns = np.mgrid[:kernel_size, :kernel_size] - kernel_size // 2
    rotated = (rows + 1j * columns) * np.exp(1j * angle)
    return _pad_and_normalise(
        np.exp(-(rotated.real**2 + (rotated.imag / aspect_ratio) ** 2) / (2 * std**2)), kernel_size
    )


def sample_disk_kernel(kernel_size: int, rng: Generator) -> np.ndarray:
    return _pad_and_normalise(
        kernels.make_disk_kernel(sample_log_uniform(rng, max(1, kernel_size / 10), kernel_size / 2)),
        kernel_size,
    )


def sample_linear_motion_kernel(kernel_size: int, rng: Generator) -> np.ndarray:
    return _pad_and_normalise(
        kernels.make_motion_kernel(rng.uniform(0.4, 1) * (kernel_size - 1), rng.uniform(0, 180)), kernel_size
    )


def perturb_kernel(kernel: np.ndarray, rng: Generator) -> np.ndarray:
    """Add the error of a carefully measured PSF to `kernel`. Sharpening and smoothing are equally likely."""
    noisy_kernel = kernel * np.exp(rng.uniform(0, 0.25) * rng.normal(size=kernel.shape))
    smoothed_kernel = ndimage.gaussian_filter(kernel, sample_log_uniform(rng, 0.5, 3), mode="constant")
    return _pad_and_normalise(noisy_kernel + rng.uniform(-0.2, 0.2) * (smoothed_kernel - kernel), len(kernel))


def _pad_and_normalise(kernel: np.ndarray, kernel_size: int) -> np.ndarray:
    padded = np.pad(kernel, [((kernel_size - length) // 2,) for length in kernel.shape])
    return padded / padded.sum()
