"""Test volumes and PSFs that share no code and no kind with the volume model's training data.

Scenes are drawn at twice the resolution and averaged. The PSFs use the vectorial model of Richards and Wolf,
with the spherical aberration of a sample whose refractive index differs from the immersion medium's.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy import ndimage, signal, special
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

type Size = tuple[int, ...]


@dataclass(frozen=True)
class Microscope:
    """Lengths are in micrometres. `depth` is that of the specimen below the coverslip."""

    numerical_aperture: float
    wavelength: float
    immersion_index: float
    sample_index: float
    depth: float
    pixel_size: float
    plane_spacing: float
    pinhole: float | None = None

    def compute_psf(self, shape: Size) -> np.ndarray:
        plane_offsets = np.arange(3 * shape[0]) - 3 * shape[0] // 2
        rows, columns = ((np.arange(3 * side) - 3 * side // 2) * self.pixel_size / 3 for side in shape[1:])
        radius = np.hypot(rows[:, None], columns)
        psf = self._compute_intensity(self.wavelength, plane_offsets, radius)
        if self.pinhole is not None:
            disk = radius <= self.pinhole * 0.61 * self.wavelength / self.numerical_aperture
            psf = signal.fftconvolve(psf, disk[None].astype(float), "same", axes=(1, 2)).clip(0)
            psf *= self._compute_intensity(0.9 * self.wavelength, plane_offsets, radius)
        first = psf.max((1, 2)).argmax() - shape[0] // 2
        psf = psf[first : first + shape[0]].reshape(shape[0], shape[1], 3, shape[2], 3).sum((2, 4))
        return psf / psf.sum()

    def _compute_intensity(
        self, wavelength: float, plane_offsets: np.ndarray, radius: np.ndarray
    ) -> np.ndarray:
        n, k = self.immersion_index, 2 * np.pi / wavelength
        theta = (np.arange(400) + 0.5) / 400 * np.arcsin(self.numerical_aperture / n)
        sine, cosine = np.sin(theta), np.cos(theta)
        sample_term = np.sqrt(self.sample_index**2 - (n * sine) ** 2 + 0j) - n**2 / self.sample_index * cosine
        path = np.outer(plane_offsets * self.plane_spacing, n * cosine) + self.depth * sample_term
        pupil = np.exp(1j * k * path) * np.sqrt(cosine) * sine
        radii = np.linspace(0, radius.max(), 600)
        intensity = sum(
            weight * np.abs(pupil * factor @ special.jv(order, k * n * np.outer(sine, radii))) ** 2
            for order, (weight, factor) in enumerate([(1, 1 + cosine), (2, sine), (1, 1 - cosine)])
        )
        return np.stack([np.interp(radius, radii, profile) for profile in intensity])


def draw_membranes(points: np.ndarray, extent: np.ndarray, rng: Generator) -> np.ndarray:
    """The walls of Voronoi cells, as in an epithelium."""
    distances, cells = KDTree(rng.random((int(extent.prod() / 24**3), 3)) * extent).query(points, 2)
    return (distances[:, 1] - distances[:, 0] < 2.5) * rng.uniform(0.2, 1, cells.max() + 1)[cells].sum(1)


def draw_dendrites(points: np.ndarray, extent: np.ndarray, rng: Generator) -> np.ndarray:
    """Branching solid tubes that taper, with a soma at each root."""
    nodes = []
    for root in rng.random((int(extent.prod() / 48**3) + 1, 3)) * extent:
        nodes.append((*root, 5.0))
        branches = [(root, rng.normal(size=3), 2.6) for _ in range(3)]
        while branches:
            position, direction, radius = branches.pop()
            for _ in range(rng.integers(10, 35)):
                direction = direction / np.linalg.norm(direction) + rng.normal(0, 0.1, 3)
                nodes.append((*(position := position + 0.6 * direction), radius))
            if radius > 1:
                branches += [(position, direction + rng.normal(0, 0.6, 3), 0.7 * radius) for _ in range(2)]
    table, image = np.array(nodes), np.zeros(len(points))
    for radius in np.unique(table[:, 3]):
        distance = KDTree(table[table[:, 3] == radius, :3]).query(points, distance_upper_bound=radius)[0]
        image[np.isfinite(distance)] = 1.5 / np.sqrt(radius)
    return image


def _draw_solids(contains: Callable[[np.ndarray, float], np.ndarray]) -> Callable[..., np.ndarray]:
    """Randomly rotated copies of a solid. `contains` receives coordinates, (3, n), and a size from 0 to 1."""

    def draw(points: np.ndarray, extent: np.ndarray, rng: Generator) -> np.ndarray:
        image = np.zeros(len(points))
        centres = rng.random((int(extent.prod() / 24**3), 3)) * extent
        nearest = KDTree(centres).query(points, distance_upper_bound=14)[1]
        for index, centre in enumerate(centres):
            indices = np.flatnonzero(nearest == index)
            local = Rotation.random(rng=rng).apply(points[indices] - centre).T
            image[indices] = rng.uniform(0.3, 1) * contains(local, rng.random())
        return image

    return draw


SCENES = {
    "membranes": draw_membranes,
    "dendrites": draw_dendrites,
    "rings": _draw_solids(lambda p, size: np.hypot(np.hypot(*p[:2]) - 4 - 5 * size, p[2]) < 1.8),
    "crystals": _draw_solids(lambda p, size: (np.abs(p.T) < np.array([2.5, 5, 9]) * (0.5 + size / 2)).all(1)),
}


def draw_scene(kind: str, size: Size, aspect: float, rng: Generator) -> np.ndarray:
    """Return a scene of `size`, whose planes are `aspect` pixels apart, with a background of about 1 %."""
    spacing = np.array([aspect, 1, 1])
    fine_size = [2 * side for side in size]
    points = (np.indices(fine_size, np.float32).reshape(3, -1).T + 0.5) * spacing / 2
    fine = SCENES[kind](points, spacing * size, rng)
    scene = fine.reshape(size[0], 2, size[1], 2, size[2], 2).mean((1, 3, 5))
    labelling = ndimage.gaussian_filter(rng.normal(size=size), 4 / spacing)
    return (scene + 0.01) * np.exp(0.25 * labelling / labelling.std())
