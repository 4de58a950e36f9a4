"""Training examples: a generated scene, measured through a random PSF with unknown borders and photon noise.

If an example's PSF is marked as inexact, the estimator may receive a perturbed PSF and noise level.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from firmflow.measurement.noise import Photons
from firmflow.models.volume.start import VolumeStart, compute_start, compute_unit
from firmflow.numerics.cells import compute_cell_means
from firmflow.operators.convolution import find_fast_fft_size
from firmflow.operators.optics import Optics, compute_psf
from firmflow.operators.volume import Size, VolumeMap
from firmflow.training.volumes.scenes import Canvas, sample_log_uniform, sample_scene

_SIZES = ((16, 32, 32), (16, 40, 40), (24, 32, 32), (8, 48, 48), (32, 24, 32))
_TASK_PROBABILITIES = {"widefield": 0.5, "confocal": 0.32, "gaussian": 0.05, "denoising": 0.13}


class Example(NamedTuple):
    """`truth` is (Z, Y, X), in the units of `start`."""

    start: VolumeStart
    truth: Tensor

    def copy_to_device(self, device: torch.device) -> Example:
        if device.type == "cpu":
            return self
        start = self.start
        tensors: dict[str, Any] = {
            name: value.to(device) for name, value in vars(start).items() if isinstance(value, Tensor)
        }
        operator = VolumeMap(start.operator.psf.to(device), start.operator.size)
        return Example(replace(start, operator=operator, **tensors), self.truth.to(device))


@torch.no_grad()
def sample_example(seed: int, index: int) -> Example:
    """Return the example with this index. It is the same on every call."""
    rng = np.random.default_rng([seed, index])
    size = _SIZES[rng.integers(len(_SIZES))]
    task = str(rng.choice(list(_TASK_PROBABILITIES), p=list(_TASK_PROBABILITIES.values())))
    is_inexact = rng.random() < 0.55
    error = rng.uniform(0.2, 1.6) if is_inexact and rng.random() < 0.5 else 0.0
    true_psf, psf, aspect = _sample_psfs(rng, task, error)
    grid = tuple(
        find_fast_fft_size(a + max(8, 3 * b // 4)) for a, b in zip(size, true_psf.shape, strict=True)
    )
    scene = _confine_scene(_shift_into_view(sample_scene(Canvas(grid, aspect, rng)), size, rng), size, rng)
    scene = scene[None, None]
    operator = VolumeMap(psf, size)
    signal = VolumeMap(true_psf, grid, periodic=True).forward(scene)[operator.output_region].relu()
    truth = signal if task == "denoising" else scene[operator.output_region]

    if error and task != "denoising":
        signal = _perturb_signal(signal, error, rng)

    # The harm of a wrong PSF is greatest at high counts.
    peak_count = sample_log_uniform(rng, *((40, 20000) if task == "widefield" else (6, 2000))) * 8**error
    # The count sets the squared SNR of the contrast, so a high background does not hide the structure.
    low, high = signal.flatten()[::7].quantile(torch.tensor([0.05, 0.999])).tolist()
    gain = max(high - low, 0.05 * high) ** 2 / high / (peak_count**0.8 if task == "denoising" else peak_count)
    read = gain * sample_log_uniform(rng, 0.1, 5)
    if rng.random() < 0.15:
        gain, read = 1e-6 * gain, math.sqrt(gain * signal.mean() + read**2)
    y = Photons(gain, read).sample(signal, torch.Generator().manual_seed(int(rng.integers(2**62))))
    variance = Photons(gain, read).compute_variance(y, compute_cell_means) * rng.lognormal(
        0, 0.2 * is_inexact
    )
    unit = compute_unit(y, variance)
    return Example(compute_start(operator, y / unit, variance / unit**2, is_inexact), truth[0, 0] / unit)


def _perturb_signal(signal: Tensor, error: float, rng: Generator) -> Tensor:
    """Apply the lamp's flicker between planes, and a background subtraction that is too large."""
    flicker = torch.from_numpy(rng.lognormal(0, 0.01 * error * rng.random(), (signal.shape[2], 1, 1))).float()
    return (signal * flicker - max(0, rng.uniform(-1, 1)) * signal.min()).relu()


def _shift_into_view(scene: Tensor, size: Size, rng: Generator) -> Tensor:
    """Return the one of three random periodic shifts of `scene` with the most variance in the middle of y."""
    centre = tuple(slice(side // 8, side - side // 8) for side in size)
    shifted = (scene.roll(rng.integers(scene.shape).tolist(), (0, 1, 2)) for _ in range(3))
    return max(shifted, key=lambda candidate: candidate[centre].var().item())


def _confine_scene(scene: Tensor, size: Size, rng: Generator) -> Tensor:
    """Return `scene`, or sometimes an isolated specimen: `scene` attenuated outside a slab or box."""
    envelope = torch.ones(())
    for axis in range(rng.choice([0, 1, 3], p=[0.72, 0.14, 0.14])):
        side = scene.shape[axis]
        distance = (
            (torch.arange(side) - size[axis] * rng.uniform(0.4, 0.6) + side / 2) % side - side / 2
        ).abs()
        profile = ((size[axis] * rng.uniform(0.25, 0.55) - distance) / 2).sigmoid() ** 2
        envelope = envelope * profile.view(-1, *[1] * (2 - axis))
    return torch.lerp(scene.min().expand_as(scene), scene, envelope)


def _sample_psfs(rng: Generator, task: str, error: float) -> tuple[Tensor, Tensor, float]:
    """Return the true PSF, the PSF that the estimator receives, and the voxel's aspect ratio."""
    if task in ("gaussian", "denoising"):
        # For denoising, the blur gives planes or frames any correlation from none to nearly full.
        axial_range = (0.2, 8) if task == "denoising" else (0.6, 3.5)
        stds = np.array([sample_log_uniform(rng, *axial_range), *[sample_log_uniform(rng, 0.5, 2.2)] * 2])
        psf = _make_gaussian_psf(stds * rng.lognormal(0, 0.12 * error, 3))
        aspect = sample_log_uniform(rng, 0.3 if task == "denoising" else 1, 4)
        return _make_gaussian_psf(stds), torch.ones(1, 1, 1) if task == "denoising" else psf, aspect
    index = rng.choice([1.0, 1.33, 1.515])
    optics = Optics(
        index * rng.uniform(0.55, 0.94),
        520,
        index,
        sample_log_uniform(rng, 0.5, 3) if task == "confocal" else None,
        (rng.normal(size=5) * [0.5, 0.2, 0.2, 0.2, 0.2] * rng.random()).tolist(),
    )
    lateral = optics.lateral_resolution * sample_log_uniform(rng, 0.22, 0.8 if task == "confocal" else 1.5)
    axial = np.clip(optics.axial_resolution * sample_log_uniform(rng, 0.15, 1.1), lateral, 5 * lateral)
    side = 2 * int(rng.integers(6, 10) if task == "confocal" else rng.integers(10, 19)) + 1
    shape = 2 * int(rng.integers(5, 9) if task == "confocal" else rng.integers(7, 15)) + 1, side, side
    true_psf = psf = compute_psf(optics, (axial, lateral, lateral), shape)
    if error:
        aberrations = optics.aberrations + error * rng.normal(size=5) * [0.4, 0.15, 0.15, 0.1, 0.1]
        axial_gain, lateral_gain = rng.lognormal(0, [0.15 * error, 0.1 * error])
        voxel_size = axial * axial_gain, lateral * lateral_gain, lateral * lateral_gain
        psf = compute_psf(replace(optics, aberrations=aberrations.tolist()), voxel_size, shape)
        # An error in the ratio of the halo to the core, and in the centre.
        psf = psf ** rng.lognormal(0, 0.08 * error)
        for axis in range(3):
            psf = torch.lerp(psf, psf.roll(int(rng.choice([-1, 1])), axis), 0.2 * error * rng.random() ** 2)
        if rng.random() < 0.4:
            psf = psf[2:-2, 3:-3, 3:-3]
        # A measured PSF has noise and a residual background.
        floor = psf.max() * error * sample_log_uniform(rng, 1e-5, 1e-3)
        psf = (psf + floor * torch.from_numpy(rng.standard_normal(psf.shape, np.float32))).relu()
    return true_psf, psf / psf.sum(), axial / lateral


def _make_gaussian_psf(stds: np.ndarray) -> Tensor:
    radii = np.ceil(3 * stds).clip(max=12)
    z, y, x = (
        (-0.5 * (torch.arange(-r, r + 1).float() / std) ** 2).exp()
        for r, std in zip(radii, stds, strict=True)
    )
    psf = z[:, None, None] * y[:, None] * x
    return psf / psf.sum()
