"""Random crops from a set of image files, in bounded memory.

The files are assigned cyclically to an infinite sequence of slots, each holding one region of one file. A step
crops from a pool of consecutive slots, which advances every few steps. Files are therefore decoded rarely, a
dataset of any size fits in memory, and a step's data do not depend on earlier reads.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.files import images
from firmflow.measurement import scaling
from firmflow.numerics import filters

_MAX_POOL_SIZE = 768
_SLOTS_PER_FILE = 4
_STEPS_PER_POOL_ADVANCE = 8
_MAX_REGION_BYTES = 3 * 768**2
_RANGE_SAMPLE_COUNT = 4000
# The fraction of white noise's σ that remains in the smoothed initial estimate.
_SMOOTHED_NOISE_FRACTION = 0.2


@dataclass(frozen=True)
class ImageRegion:
    """A region of an image file.

    Attributes:
        pixels: (H, W, C), in the file's units.
        offset, scale: The intensity normalisation's b and a.
        full_range: The σ that a relative noise of 100 % denotes, in the file's units.
        values: A sample of the smoothed values in the model's units, (C, n), or None if the range is fixed.
        path: The file that the region is from.
    """

    pixels: np.ndarray
    offset: float
    scale: float
    full_range: float
    values: np.ndarray | None = None
    path: Path | None = None

    def estimate_noisy_range(self, sigma: float, rng: np.random.Generator) -> np.ndarray:
        """Return the (b, a) that `restore` would estimate at noise `sigma`. All are in the model's units.

        Noise widens the estimated range, so at inference black is above −1. Training must match that.
        """
        if self.values is None:
            return np.array([0.0, 1.0])
        offset, scale = scaling.compute_offset_and_scale(
            rng.normal(self.values, _SMOOTHED_NOISE_FRACTION * sigma)
        )
        return np.array([offset, scale] if scale > 0.5 else [0.0, 1.0])

    def sample_crop(self, size: tuple[int, int], channels: int, rng: np.random.Generator) -> Tensor:
        """Sample a (channels, *size) crop in the model's units. A smaller region is padded by reflection."""
        pixels = _sample_window(self.pixels, size, rng).astype(np.float32)
        if pixels.shape[:2] != size:
            padding = [
                (0, crop_size - image_size) for crop_size, image_size in zip(size, pixels.shape, strict=False)
            ]
            pixels = np.pad(pixels, [*padding, (0, 0)], "symmetric")
        x = (torch.from_numpy(pixels).movedim(-1, 0) - self.offset) / self.scale
        return (x.mean(0, keepdim=True) if channels == 1 else x.expand(channels, -1, -1)).contiguous()


class RegionPool[Region](ABC):
    """A lazily decoded set of image files.

    Arguments:
        batch_pixels: The pixel count of one step. If there are more files than slots in the pool, the pool
            advances at about the rate at which steps consume its pixels.
    """

    def __init__(self, paths: Sequence[Path], seed: int, batch_pixels: int = 0) -> None:
        self.paths = [paths[i] for i in np.random.default_rng(seed).permutation(len(paths)).tolist()]
        self.seed = seed
        self.batch_pixels = batch_pixels
        self.pool_size = min(_MAX_POOL_SIZE, _SLOTS_PER_FILE * len(paths))
        self._regions: dict[int, Region] = {}
        self._unreadable_paths: set[Path] = set()

    @abstractmethod
    def _read_region(self, path: Path, rng: np.random.Generator) -> Region:
        """Return a region of the file, or raise `InputError` if the file is unusable."""

    @abstractmethod
    def get_area(self, region: Region) -> int:
        """Return the region's pixel count."""

    @cached_property
    def first_region(self) -> Region:
        return self._load_cached_region(0)

    @cached_property
    def _pool_stride(self) -> int:
        """The number of slots by which the pool advances."""
        if len(self.paths) <= self.pool_size:
            return 1
        # Use the maximum area, so that one small image does not cause large ones to be decoded too often.
        area = max(map(self.get_area, self.iterate_first_regions()))
        consumed_count = _STEPS_PER_POOL_ADVANCE * self.batch_pixels // area
        return min(max(1, consumed_count), self.pool_size // _STEPS_PER_POOL_ADVANCE)

    def iterate_first_regions(self) -> Iterator[Region]:
        """Yield a region of each of the first few files, which represent the dataset."""
        return map(self._load_cached_region, range(min(16, len(self.paths), self.pool_size)))

    def sample_region(self, step: int, rng: np.random.Generator) -> Region:
        first_slot = step // _STEPS_PER_POOL_ADVANCE * self._pool_stride
        for slot in [slot for slot in self._regions if slot < first_slot]:
            del self._regions[slot]
        return self._load_cached_region(first_slot + int(rng.integers(self.pool_size)))

    def _load_cached_region(self, slot: int) -> Region:
        """Return the region in `slot`, reading it on first use. The next file replaces an unreadable one."""
        for attempt in range(len(self.paths)):
            if slot in self._regions:
                break
            path = self.paths[(slot + attempt) % len(self.paths)]
            if path not in self._unreadable_paths:
                try:
                    self._regions[slot] = self._read_region(path, np.random.default_rng([self.seed, slot]))
                except InputError as error:
                    self._unreadable_paths.add(path)
                    warnings.warn(f"Skipping an image. {error}", stacklevel=1)
        if slot not in self._regions:
            raise InputError(
                f"None of these {len(self.paths)} images is usable. The first is {self.paths[0]}."
            )
        return self._regions[slot]


class ImageDataset(RegionPool[ImageRegion]):
    """A set of clean training images.

    Arguments:
        fixed_range: The two values that map to −1 and 1, or None to normalise each image's intensity.
        use_full_images: Whether a region is the full image, regardless of its size.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        seed: int,
        fixed_range: tuple[float, float] | None = None,
        use_full_images: bool = False,
        batch_pixels: int = 0,
    ) -> None:
        super().__init__(paths, seed, batch_pixels)
        self.fixed_range = fixed_range
        self.use_full_images = use_full_images

    @cached_property
    def has_colour(self) -> bool:
        return any(region.pixels.shape[2] == 3 for region in self.iterate_first_regions())

    def get_area(self, region: ImageRegion) -> int:
        return math.prod(region.pixels.shape[:2])

    def _read_region(self, path: Path, rng: np.random.Generator) -> ImageRegion:
        image_file = images.read_image(path)
        pixels = image_file.planes[rng.integers(len(image_file.planes))]
        if not self.use_full_images:
            pixels = crop_to_region_size(pixels, pixels.itemsize, rng)
        validate_pixels(pixels, path)
        # Subsampling by 2 gives nearly the same percentiles in a quarter of the time.
        subsampled = torch.from_numpy(pixels[::2, ::2].astype(np.float32)).movedim(-1, 0)
        offset, scale = scaling.compute_offset_and_scale(
            values := scaling.subsample_values(filters.box_filter(subsampled[None])[0])
        )
        if scale <= 0:  # The percentiles coincide in a sparse image.
            offset, scale = scaling.convert_range(float(pixels.min()), float(pixels.max()))
        full_range = scaling.get_full_range(image_file.bit_depth, scale)
        if self.fixed_range is not None:
            return ImageRegion(
                pixels.copy(), *scaling.convert_range(*self.fixed_range), full_range, path=path
            )
        sampled_values = rng.choice(values, _RANGE_SAMPLE_COUNT, axis=1)
        return ImageRegion(pixels.copy(), offset, scale, full_range, (sampled_values - offset) / scale, path)


def validate_pixels(pixels: np.ndarray, path: Path) -> None:
    if not np.isfinite(pixels).all():
        raise InputError(f"{path} contains NaN or infinity.")
    if pixels.min() == pixels.max():
        raise InputError(f"{path} is constant: every value is {pixels.min()}.")


def crop_to_region_size(pixels: np.ndarray, item_size: int, rng: np.random.Generator) -> np.ndarray:
    """Sample a region of (H, W, C) `pixels` that fits a slot, if each value takes `item_size` bytes."""
    region_size = math.isqrt(_MAX_REGION_BYTES // (pixels.shape[2] * item_size))
    return _sample_window(pixels, (region_size, region_size), rng)


def sample_window_origin(
    image_size: Sequence[int], window_size: Sequence[int], rng: np.random.Generator
) -> list[int]:
    """The window's centre is sampled uniformly and then clamped, so borders are not undersampled."""
    return [
        max(0, min(int(rng.integers(length)) - window_length // 2, length - window_length))
        for length, window_length in zip(image_size, window_size, strict=True)
    ]


def _sample_window(pixels: np.ndarray, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    top, left = sample_window_origin(pixels.shape[:2], size, rng)
    return pixels[top : top + size[0], left : left + size[1]]
