"""A batch in the user's units, and its division into tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from firmflow.measurement import scaling, tiling
from firmflow.numerics.wrapping import read_wrapped_region
from firmflow.operators.base import LinearMap

# The tile overlap that the network needs in addition to the operator's halo, in x's pixels.
_NETWORK_HALO = 32
# A single tile that wraps around needs less, because only its seam has to be hidden.
_MIN_SEAM_OVERLAP = 16
# Clipping gives many pixels the maximum value, whereas a single pixel can be 1023 by chance.
_MIN_CLIPPED_COUNT = 5
# Counts near zero often equal 1. Clipped noise that spans many integer steps rarely does.
_MIN_SINGLE_COUNT_FRACTION = 0.1


class InitialisedTile(NamedTuple):
    """A tile's operator, data and initial estimate, in the user's units."""

    operator: LinearMap
    y: Tensor
    initial_estimate: Tensor


@dataclass(frozen=True, eq=False)
class InputBatch:
    """Images that are restored together.

    Attributes:
        y: The user's data, (B, *data_shape), of any real dtype.
        like: A tensor with the working dtype and device.
        max_tile_size: The side length of the largest tile, in x's pixels.
        network_stride: Tiles start at multiples of this, in x's pixels.
        compressed, operator_error, is_noise_estimated, has_srgb_curve: As for `Measurement`.
        has_photon_noise: Whether the user specified `Photons`.
        quantisation_step: As for `restore`.
    """

    y: Tensor
    operator: LinearMap
    like: Tensor
    max_tile_size: int
    network_stride: int
    compressed: bool
    operator_error: float
    is_noise_estimated: bool
    has_photon_noise: bool
    quantisation_step: float | None = None
    has_srgb_curve: bool = False

    @property
    def can_raise_noise(self) -> bool:
        """Whether a high misfit means that σ is too small. A sharp image's compression error always gives one."""
        return self.is_noise_estimated and (not self.compressed or self.operator_error > 0)

    @property
    def scale_factor(self) -> int:
        """The number of output pixels for each pixel of a tile's region, along one axis."""
        return 1 if (tileable := self.operator.as_tileable()) is None else tileable.scale_factor

    @cached_property
    def tiles(self) -> list[tiling.Tile]:
        """Regions of y; or one region of the output's size, if the operator is not tileable."""
        if (tileable := self.operator.as_tileable()) is None:
            size = self.operator.output_size
            return tiling.split_into_tiles(size, max(size), 1, 1)
        factor = tileable.scale_factor
        _, height, width = self.operator.data_shape
        split = partial(
            tiling.split_into_tiles,
            (height, width),
            max_tile_size=self.max_tile_size // factor,
            overlap=math.ceil((_NETWORK_HALO + tileable.halo) / factor),
            alignment=math.lcm(self.network_stride, factor) // factor,
        )
        tiles, operator = split(), self.operator.as_convolution()
        if operator is None or operator.is_unfiltered or not operator.convolution.periodic:
            return tiles
        if len(tiles) > 1:
            return split(periodic=True)
        # The network pads its input, so one tile that does not wrap shows a seam if the image has none.
        is_plain_downsampling = factor > 1 and not operator.is_aliased
        if is_plain_downsampling and tiling.has_seamless_texture(
            self.y, operator.mask, operator.halo // factor
        ):
            return split(periodic=True, overlap=math.ceil(max(_MIN_SEAM_OVERLAP, operator.halo) / factor))
        return tiles

    @property
    def period(self) -> tuple[int, int] | None:
        """The output's size, if the tiles wrap around it."""
        return self.operator.output_size if self.tiles[0].region[0].start < 0 else None

    @cached_property
    def clip_limits(self) -> Tensor | None:
        """The values at which each integer image clips, (B, 2); None for other data."""
        if self.y.is_floating_point() or not self.operator.has_pixel_data:
            return None
        limits = list(map(_find_clip_limits, self.y, self.get_valid_masks(), strict=True))
        return torch.tensor(limits, dtype=torch.float64, device=self.y.device)

    @cached_property
    def holds_counts(self) -> bool:
        """Whether integer y is photon counts, whose zeros are measured values and not clipped ones."""
        if self.has_photon_noise or not self.is_noise_estimated:
            return self.has_photon_noise
        values = scaling.subsample_values(self.y[0])
        has_single_counts = np.sum(values == 1) > _MIN_SINGLE_COUNT_FRACTION * np.sum(values > 0)
        return self.y.element_size() > 1 and bool(has_single_counts)

    def get_valid_masks(self) -> list[Tensor | None]:
        """For each image, true where it is measured, (C or 1, h, w); None if all of it is."""
        mask = self.operator.boolean_mask
        return [None] * len(self.y) if mask is None else list(mask.expand(len(self.y), -1, -1, -1))

    def get_grid_origin(self, tile: tiling.Tile, operator: LinearMap) -> tuple[int, int]:
        """The (row, column) of the output at which the grid of the tile's `operator` starts."""
        source, target = operator.output_region, tile.upscale_region(self.scale_factor)
        return target[0].start - source[0].start, target[1].start - source[1].start

    def crop_to_tile(self, tile: tiling.Tile, like: Tensor) -> tuple[LinearMap, Tensor]:
        """The tile's operator, in the dtype and on the device of `like`, and its data in float64."""
        if (tileable := self.operator.as_tileable()) is None:
            return self.operator, self.y.double()
        operator = tileable.crop_to_region(tile.region, like)
        # The model is conditioned on the spectrum, so tiles join smoothly only if they share it.
        operator.spectrum = self.operator.spectrum.convert_like(like)
        return operator, read_wrapped_region(self.y, tile.region).to(
            torch.float64, memory_format=torch.contiguous_format
        )

    @cached_property
    def single_tile(self) -> InitialisedTile | None:
        """The only tile, cached so that its initial estimate is computed once; None if there are several."""
        return self._initialise_tile(self.tiles[0]) if len(self.tiles) == 1 else None

    def initialise_tiles(self) -> Iterator[InitialisedTile]:
        """Every tile, computed one at a time to bound the memory."""
        return (
            map(self._initialise_tile, self.tiles) if self.single_tile is None else iter([self.single_tile])
        )

    def _initialise_tile(self, tile: tiling.Tile) -> InitialisedTile:
        # Before the offset is subtracted, float32 may not resolve 64-bit data. Only cropping converts a map.
        use_float64 = self.y.element_size() == 8 and self.operator.as_tileable() is not None
        like = self.y.new_empty(0, dtype=torch.float64) if use_float64 else self.like
        operator, y = self.crop_to_tile(tile, like)
        y = operator.zero_missing_values(y.to(like))
        if operator.has_pixel_data:
            y = torch.stack([_clamp_outliers(image) for image in y])
        return InitialisedTile(operator, y, operator.compute_initial_estimate(y))


def _find_clip_limits(image: Tensor, valid_mask: Tensor | None) -> tuple[int, int]:
    """The limits of an integer image's dtype, or of a smaller bit depth if the image saturates there."""
    dtype_info = torch.iinfo(image.dtype)
    values, is_valid = image.cpu().numpy(), True if valid_mask is None else valid_mask.cpu().numpy()
    minimum = int(values.min(initial=dtype_info.max, where=is_valid))
    maximum = int(values.max(initial=0, where=is_valid))
    is_saturated = (
        maximum >= 255
        and maximum & (maximum + 1) == 0
        and np.count_nonzero((values == maximum) & is_valid) >= _MIN_CLIPPED_COUNT
    )
    return (
        0 if minimum >= 0 and (dtype_info.min == 0 or is_saturated) else dtype_info.min,
        maximum if is_saturated else dtype_info.max,
    )


def _clamp_outliers(image: Tensor) -> Tensor:
    """Clamp values of (C, h, w) so extreme that an FFT's rounding error would corrupt the other pixels."""
    low, high = np.percentile(scaling.subsample_values(image, 0.1).astype(float), [0.5, 99.5])
    margin = min(1e4 * (high - low), torch.finfo(image.dtype).max - max(-low, high))
    return image.clamp(low - margin, high + margin) if margin else image
