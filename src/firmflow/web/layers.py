"""8-bit views of an image, its restorations and their error map, encoded as PNG tiles."""

import io
import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from PIL import Image

from firmflow.files import heatmap, png, preview
from firmflow.files.conversion import build_samples
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.write_options import WriteOptions
from firmflow.operators.base import Region

TILE_SIZE = 512
# The standard deviation at the top of the error map's scale, in 255ths of the display range.
MAX_ERROR_LEVELS = 32
_CHECKER_SIZE = 8
_CHECKER_LEVELS = np.array([204, 153], np.uint8)
# A 16-bit photograph reaches this fraction of white. 12-bit data in a 16-bit file does not.
_MIN_PHOTOGRAPH_PEAK = 1 / 16
_MAX_SAMPLED_PLANE_COUNT = 8


@dataclass(frozen=True, eq=False)
class Layer:
    """An image that the viewer can display.

    Attributes:
        pixels: uint8, (P, H, W, S). S is grey or RGB, with optional alpha, or one index into `palette`.
        scale: The number of pixels for each of the input's, along one axis.
        metadata: The colour profile, which the browser applies.
    """

    pixels: np.ndarray
    scale: int
    metadata: Metadata
    palette: np.ndarray | None = None

    def crop(self, region: Region) -> Self:
        """`region` is in the input's pixels."""
        rows, columns = (slice(span.start * self.scale, span.stop * self.scale) for span in region)
        return replace(self, pixels=self.pixels[:, rows, columns])

    def encode_plane(self, plane_index: int) -> bytes:
        return self._encode_png(self._render_pixels(self.pixels[plane_index], 1))

    def has_tile(self, level: int, column: int, row: int) -> bool:
        side_length = self._get_tile_side_length(level)
        return row * side_length < self.pixels.shape[1] and column * side_length < self.pixels.shape[2]

    def encode_tile(self, plane_index: int, level: int, column: int, row: int) -> bytes:
        """Return the square that covers `TILE_SIZE`·2^`level` input pixels, transparent outside the image."""
        side_length = self._get_tile_side_length(level)
        reduction = 2 ** max(0, level + int(math.log2(self.scale)))
        rows, columns = (slice(index * side_length, (index + 1) * side_length) for index in (row, column))
        pixels = self._render_pixels(self.pixels[plane_index, rows, columns], reduction)
        padding = [(0, side_length // reduction - length) for length in pixels.shape[:2]]
        if np.any(padding):
            pixels = np.pad(np.insert(pixels, pixels.shape[2], 255, axis=2), [*padding, (0, 0)])
        return self._encode_png(pixels)

    def _get_tile_side_length(self, level: int) -> int:
        return int(TILE_SIZE * self.scale * 2.0**level)

    def _render_pixels(self, pixels: np.ndarray, reduction: int) -> np.ndarray:
        """Return opaque (h, w, 1 or 3) pixels. Layers overlap, so each includes its own chequerboard."""
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).reduce(reduction)
        if self.palette is not None:
            return self.palette[np.asarray(image)]
        if image.has_transparency_data:
            parity = (np.indices(image.size[::-1]) // _CHECKER_SIZE).sum(0) % 2
            background = Image.fromarray(_CHECKER_LEVELS[parity]).convert(image.mode.removesuffix("A"))
            image = Image.composite(image.convert(background.mode), background, image.getchannel("A"))
        return np.atleast_3d(np.asarray(image))

    def _encode_png(self, pixels: np.ndarray) -> bytes:
        file, samples = io.BytesIO(), np.ascontiguousarray(pixels)[None]
        png.write_image(file, samples, ImageFile(samples, metadata=self.metadata), WriteOptions())
        return file.getvalue()


@dataclass(frozen=True, eq=False)
class LayerRenderer:
    """Renders `image_file` and its restorations with the same black and white levels, so they are comparable.

    Attributes:
        display_ranges: (black, white) for each plane.
    """

    image_file: ImageFile
    display_ranges: list[tuple[float, float]]

    @classmethod
    def from_image(cls, image_file: ImageFile) -> Self:
        """A photograph uses its type's full range. Other data is stretched, separately for each channel."""
        planes, limits = image_file.planes, image_file.limits
        if limits is not None and _is_photograph(image_file):
            return cls(image_file, [limits] * len(planes))
        stack_axes = [name for name in image_file.axes if name not in "YXS"]
        channel_indices = np.zeros(len(planes), int)
        if "C" in stack_axes:
            channel_indices = np.indices(image_file.stack_shape)[stack_axes.index("C")].ravel()
        ranges = []
        for channel_index in range(channel_indices.max() + 1):
            indices = np.flatnonzero(channel_indices == channel_index)
            indices = indices[:: math.ceil(len(indices) / _MAX_SAMPLED_PLANE_COUNT)]
            ranges.append(preview.compute_display_range(planes[indices].reshape(-1, *planes.shape[2:])))
        return cls(image_file, [ranges[index] for index in channel_indices])

    @property
    def is_stretched(self) -> bool:
        return self.display_ranges[0] != self.image_file.limits

    def crop_plane(self, plane_index: int, region: Region) -> Self:
        crop, index = self.image_file.crop(region), slice(plane_index, plane_index + 1)
        alpha = None if crop.alpha is None else crop.alpha[index]
        axes = "YXS" if "S" in crop.axes else "YX"
        image_file = replace(crop, planes=crop.planes[index], alpha=alpha, axes=axes, stack_shape=())
        return replace(self, image_file=image_file, display_ranges=self.display_ranges[index])

    def render_image(self, planes: np.ndarray, filled_mask: np.ndarray | None = None) -> Layer:
        """Render (P, H, W, C) `planes` with the output file's transparency. No-data is transparent."""
        source = self.image_file if filled_mask is None else self.image_file.mark_filled(filled_mask)
        pixels = np.stack(list(map(preview.quantise_for_display, planes, self.display_ranges, strict=True)))
        if source.metadata.photometric == "miniswhite":
            pixels = 255 - pixels
        opacity = None if source.alpha is None else source.alpha / np.float32(source.max_value)
        if source.metadata.nodata is not None:
            opacity = np.where(np.isnan(source.planes).any(-1), 0, 1 if opacity is None else opacity)
        if opacity is not None:
            template = ImageFile(pixels, (opacity.clip(0, 1) * 255).round().astype(np.uint8), bit_depth=8)
            pixels = build_samples(pixels, template, template, gain=1, dither=False)
        profile = Metadata(icc_profile=source.metadata.icc_profile, chunks=source.metadata.chunks)
        return Layer(pixels, self._get_scale(planes), profile)

    def compute_error_levels(self, std: np.ndarray) -> np.ndarray:
        """Return the root mean square of `std` over the channels, (P, H, W), in 255ths of the display range."""
        return np.stack(
            [
                heatmap.compute_channel_rms(plane / (white - black)) * 255
                for plane, (black, white) in zip(std, self.display_ranges, strict=True)
            ]
        )

    def render_error_map(self, error_levels: np.ndarray) -> Layer:
        indices = [preview.quantise_for_display(plane, (0, MAX_ERROR_LEVELS)) for plane in error_levels]
        return Layer(np.stack(indices)[..., None], self._get_scale(error_levels), Metadata(), heatmap.PALETTE)

    def _get_scale(self, planes: np.ndarray) -> int:
        return planes.shape[1] // self.image_file.planes.shape[1]


def _is_photograph(image_file: ImageFile) -> bool:
    if image_file.limits == (0, 255):
        return True
    metadata = image_file.metadata
    has_colour_space = bool(image_file.is_rgb or metadata.icc_profile or metadata.chunks)
    return (
        has_colour_space
        and image_file.planes.dtype.kind == "u"
        and image_file.planes.max() > _MIN_PHOTOGRAPH_PEAK * image_file.max_value
    )
