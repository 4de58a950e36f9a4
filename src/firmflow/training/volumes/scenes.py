"""Generated fluorescent specimens on a periodic grid: filaments, points, shells, textured blobs and sheets."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor
from torch.fft import fftfreq, irfftn, rfftfreq, rfftn

from firmflow.operators.volume import Size


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class Canvas:
    """A periodic grid. Lengths are in lateral voxels, and one plane is `aspect` of them."""

    def __init__(self, size: Size, aspect: float, rng: Generator) -> None:
        self.size, self.rng = size, rng
        self.spacing = np.array([aspect, 1, 1])
        self.extent = self.spacing * size
        k_z, k_y, k_x = fftfreq(size[0], aspect), fftfreq(size[1]), rfftfreq(size[2])
        self.squared_frequency = k_z[:, None, None] ** 2 + k_y[:, None] ** 2 + k_x**2

    def sample_positions(self, count: int) -> np.ndarray:
        return self.rng.random((count, 3)) * self.extent

    def sample_count(self, low: float, high: float) -> int:
        """Return a number of objects, with `low` to `high` of them in each 32³ voxels."""
        return math.ceil(sample_log_uniform(self.rng, low, high) * math.prod(self.size) / 32**3)

    def sample_brightness(self, count: int) -> np.ndarray:
        return self.rng.lognormal(0, self.rng.uniform(0, 0.9), count)

    def smooth(self, x: Tensor, std: float) -> Tensor:
        return irfftn(rfftn(x) * self._get_gaussian_response(std), s=self.size)

    def sample_field(self, correlation_length: float) -> Tensor:
        """Return a Gaussian random field with unit variance."""
        shape = (*self.squared_frequency.shape, 2)
        spectrum = torch.view_as_complex(torch.from_numpy(self.rng.standard_normal(shape, np.float32)))
        field = irfftn(spectrum * self._get_gaussian_response(correlation_length), s=self.size)
        return (field - field.mean()) / field.std().clamp_min(1e-20)

    def rasterise_points(self, positions: np.ndarray, weights: np.ndarray) -> Tensor:
        """Return the sum of the `weights` in each voxel, for `positions` of shape (n, 3)."""
        indices = np.rint(positions / self.spacing).astype(int).T
        flat_indices = np.ravel_multi_index(tuple(indices), self.size, mode="wrap")
        return (
            torch.from_numpy(np.bincount(flat_indices, weights, math.prod(self.size))).float().view(self.size)
        )

    def rasterise_sources(self, centres: np.ndarray, weights: np.ndarray, radius: float) -> Tensor:
        """Return Gaussian sources of std `radius` at subvoxel `centres`."""
        offsets = np.stack(np.meshgrid(*[[-0.33, 0, 0.33]] * 3), -1).reshape(-1, 3) * self.spacing
        image = self.rasterise_points((centres[:, None] + offsets).reshape(-1, 3), weights.repeat(27))
        return self.smooth(image, radius).relu() if radius > 0.6 else image

    def compute_distance(self, centre: np.ndarray, transform: np.ndarray) -> Tensor:
        """Return the norm of `transform` times each voxel's periodic displacement from `centre`."""
        z, y, x = (
            torch.from_numpy((np.arange(side) * step - origin + extent / 2) % extent - extent / 2).float()
            for side, step, origin, extent in zip(self.size, self.spacing, centre, self.extent, strict=True)
        )
        rows = (a * z[:, None, None] + (b * y[:, None] + c * x) for a, b, c in transform.tolist())
        return sum((row.square_() for row in rows), torch.zeros(())).sqrt_()

    def _get_gaussian_response(self, std: float) -> Tensor:
        return (-2 * (math.pi * std) ** 2 * self.squared_frequency).clamp_min(-40).exp()


def draw_points(canvas: Canvas) -> Tensor:
    count = canvas.sample_count(2, 150)
    radius = sample_log_uniform(canvas.rng, 0.3, 2.5)
    return canvas.rasterise_sources(canvas.sample_positions(count), canvas.sample_brightness(count), radius)


def draw_filaments(canvas: Canvas) -> Tensor:
    rng, count, step_count = canvas.rng, canvas.sample_count(1.5, 14), int(canvas.rng.uniform(40, 200))
    turns = rng.normal(0, sample_log_uniform(rng, 0.005, 0.3), (count, step_count, 3))
    directions = (rng.normal(size=(count, 1, 3)) + turns.cumsum(1)) * [rng.uniform(0.1, 1), 1, 1]
    steps = 0.4 * directions / np.linalg.norm(directions, axis=2, keepdims=True)
    centres = (canvas.sample_positions(count)[:, None] + steps.cumsum(1)).reshape(-1, 3)
    weights = canvas.sample_brightness(count).repeat(step_count)
    radius = sample_log_uniform(rng, 0.4, 2.0)
    image = canvas.rasterise_sources(centres, weights, radius)
    if radius < 0.8 or rng.random() < 0.5:
        return image
    # A threshold at about half of a typical filament's peak gives tubes with sharp edges.
    level = 0.4 * image.square().sum() / image.sum()
    return (2 * image / level - 1.5).clamp(0, 1)


def draw_ellipsoids(canvas: Canvas) -> Tensor:
    """Return hollow shells, solid blobs, or blobs with a brighter shell."""
    rng, image = canvas.rng, torch.zeros(canvas.size)
    typical_radius, edge_width = sample_log_uniform(rng, 3.5, 14), sample_log_uniform(rng, 0.7, 2)
    shell_gain, interior_gain = [(1, 0), (0, 1), (1, rng.uniform(0, 0.6))][rng.integers(3)]
    count = min(16, math.ceil(rng.uniform(0.04, 0.4) * canvas.extent.prod() / (4 * typical_radius**3)))
    for centre, brightness in zip(
        canvas.sample_positions(count), canvas.sample_brightness(count), strict=True
    ):
        transform = np.eye(3) + rng.normal(0, rng.uniform(0, 0.3), (3, 3))
        depth = (
            typical_radius * rng.uniform(0.6, 1.3) - canvas.compute_distance(centre, transform)
        ) / edge_width
        shell = (1 - depth.abs() / 1.5).relu()
        image += brightness * (shell_gain * shell + interior_gain * (depth + 0.5).clamp(0, 1))
    return image


def draw_level_sets(canvas: Canvas) -> Tensor:
    """Return the sheets, regions or soft peaks of a random field above a threshold."""
    rng, length = canvas.rng, sample_log_uniform(canvas.rng, 1.5, 8)
    height = canvas.sample_field(length) - rng.uniform(-0.3, 1.4)
    depth = height * length / sample_log_uniform(rng, 0.5, 1.5)
    return [(rng.uniform(1, 2.2) - depth.abs()).clamp(0, 1), depth.clamp(0, 1), height.relu()][
        rng.choice(3, p=[0.5, 0.35, 0.15])
    ]


_KINDS: tuple[Callable[[Canvas], Tensor], ...] = (
    draw_points,
    draw_filaments,
    draw_ellipsoids,
    draw_level_sets,
)


def sample_scene(canvas: Canvas) -> Tensor:
    """Return a positive volume with one to three kinds of structure and a smooth background."""
    rng, scene = canvas.rng, torch.zeros(canvas.size)
    for _ in range(rng.choice([1, 2, 3], p=[0.65, 0.28, 0.07])):
        layer = _KINDS[rng.choice(len(_KINDS), p=[0.12, 0.25, 0.25, 0.38])](canvas)
        if rng.random() < 0.5:
            layer *= (rng.uniform(0.1, 0.6) * canvas.sample_field(sample_log_uniform(rng, 0.8, 8))).exp()
        scene += layer / layer.square().mean().sqrt().clamp_min(1e-20) * sample_log_uniform(rng, 0.4, 1)
    variation = (rng.uniform(0, 0.5) * canvas.sample_field(10)).exp()
    return scene + variation * sample_log_uniform(rng, 0.002, 0.2 if rng.random() < 0.8 else 3)
