"""Random masks, (1, H, W), true where a pixel or a frequency is measured."""

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from firmflow.training.tasks.batch import sample_log_uniform, sample_weighted


def sample_random_mask(size: tuple[int, int], rng: Generator) -> np.ndarray:
    missing_fraction = rng.uniform(0.5, 0.85) if rng.random() < 0.6 else rng.uniform(0.01, 0.95)
    return _ensure_nonempty(rng.random((1, *size)) >= missing_fraction)


def sample_region_mask(size: tuple[int, int], rng: Generator) -> np.ndarray:
    """Sample a mask with rectangular or elliptical holes of up to 80 pixels, and polylines."""
    image = Image.new("1", size[::-1], 1)
    canvas = ImageDraw.Draw(image)
    max_hole_size = min(80, 0.65 * min(size))
    for i in range(rng.integers(1, 4)):
        centre = rng.uniform(0.2, 0.8, 2) * size[::-1] if rng.random() < 0.7 else rng.random(2) * size[::-1]
        if rng.random() < 0.35:
            points = centre + np.cumsum(rng.normal(0, min(size) / 5, (rng.integers(2, 7), 2)), 0)
            canvas.line(points.ravel().tolist(), 0, round(sample_log_uniform(rng, 1, 12)), "curve")
        else:
            hole_size = (
                sample_log_uniform(rng, 3, max_hole_size / 2) if i else rng.uniform(0.4, 1) * max_hole_size
            )
            half_size = hole_size / 2 * rng.uniform(0.75, 1, 2)
            (canvas.rectangle if rng.random() < 0.6 else canvas.ellipse)(
                [*(centre - half_size), *(centre + half_size)], 0
            )
    return _ensure_nonempty(np.array(image)[None])


def sample_kspace_mask(size: int, rng: Generator) -> np.ndarray:
    """Sample radial spokes, full rows or single frequencies, with a higher density near the centre."""
    sampling_fraction = sample_log_uniform(rng, 0.07, 0.55)
    rows, columns = np.mgrid[:size, :size] - size // 2
    pattern = sample_weighted(rng, {"spokes": 0.5, "rows": 0.25, "points": 0.25})
    if pattern == "spokes":
        spoke_count = max(3, round(-np.log(1 - sampling_fraction) * size))
        angles = (np.arange(spoke_count) + rng.random()) * np.pi / spoke_count
        cos, sin = np.cos(angles), np.sin(angles)
        spoke_distance = np.abs(rows[..., None] * cos - columns[..., None] * sin) / np.maximum(
            abs(cos), abs(sin)
        )
        return (spoke_distance.min(-1) <= 0.5)[None]
    distance = np.abs(rows[:, :1]) if pattern == "rows" else np.hypot(rows, columns)
    sampling_fraction = max(sampling_fraction, 0.2) if pattern == "rows" else sampling_fraction
    priority = rng.random(distance.shape) * (distance + 1) ** rng.uniform(0, 2)
    priority[distance <= size * rng.uniform(0.02, 0.06)] = 0
    mask = np.broadcast_to(priority <= np.quantile(priority, sampling_fraction), (size, size))
    return np.array(mask.T if rng.random() < 0.5 else mask)[None]


def _ensure_nonempty(mask: np.ndarray) -> np.ndarray:
    mask.flat[0] |= not mask.any()
    return mask
