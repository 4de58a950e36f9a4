"""A decoded image, and the mapping between its planes and the array layout of its file."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from firmflow.errors import InputError
from firmflow.files.metadata import Metadata
from firmflow.files.quantisation import store_values
from firmflow.files.write_options import Depth

_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_MAX_EXACT_FLOAT32 = 2**24


@dataclass(frozen=True, eq=False)
class ImageFile:
    """The contents of an image file, with its orientation applied.

    Attributes:
        planes: (P, H, W, C) in the file's units, with C = 1 or 3. They have the file's dtype, except that
            integers become floats if some are no-data, which is NaN, or too large for float32.
        alpha: (P, H, W) in the file's dtype, not premultiplied.
        compressed: Whether the file's compression is lossy.
        bit_depth: The significant bits of integer data, which can be fewer than the dtype's. None for floats.
        axes: The file's axes in order: Y, X, S for colour and alpha, and any others, which make up P.
        stack_shape: The lengths of the axes that make up P.
        suffix: The suffix of the default, lossless output format.
        quantisation_step: The geometric mean of a DCT JPEG's luminance quantisation table, in the units of
            `planes`. None if unknown.
        is_rgb: True if the file declares its channels to be RGB. False if it is greyscale or declares separate
            channels, which are then separate planes. None if it declares nothing, as in .npy.
        stored_dtype: The file's dtype, if it can differ from that of `planes`.
    """

    planes: np.ndarray
    alpha: np.ndarray | None = None
    compressed: bool = False
    bit_depth: int | None = None
    axes: str = "YX"
    stack_shape: tuple[int, ...] = ()
    metadata: Metadata = field(default_factory=Metadata)
    suffix: str = ".tif"
    quantisation_step: float | None = None
    is_rgb: bool | None = None
    stored_dtype: np.dtype | None = None

    @classmethod
    def from_array(
        cls,
        array: np.ndarray,
        axes: str | None = None,
        *,
        bit_depth: int | None = None,
        compressed: bool = False,
        quantisation_step: float | None = None,
        orientation: int = 1,
        premultiplied: bool = False,
        metadata: Metadata | None = None,
    ) -> Self:
        """Create an image from `array`, which is (H, W) or (H, W, S) unless `axes` is given.

        S is grey, grey and alpha, RGB or RGBA. `orientation` is the EXIF tag's value.
        """
        if array.dtype == bool:
            array, bit_depth = array.astype(np.uint8), 1
        if array.dtype.kind == "u" and bit_depth and bit_depth <= 8:
            array = array.astype(np.uint8, copy=False)
            if bit_depth < 8:
                array = np.linspace(0, 255, 2**bit_depth).round().astype(np.uint8).take(array, mode="clip")
            bit_depth = 8
        if array.dtype.kind not in "uif":
            raise InputError(f"its dtype is {array.dtype}, but an image must be real-valued")
        if array.itemsize > 8:
            raise InputError(f"its dtype is {array.dtype}; save it as float64")
        axes = axes or "YXS"[: array.ndim]
        array = np.moveaxis(array, *_get_axis_permutation(axes))
        array = array if "S" in axes else array[..., None]
        stack_shape, array = (
            array.shape[:-3],
            _apply_orientation(array.reshape(-1, *array.shape[-3:]), orientation),
        )
        channel_count, dtype = 3 if array.shape[-1] >= 3 else 1, array.dtype.newbyteorder("=")
        planes = np.require(array[..., :channel_count], dtype, ["C", "W"])
        alpha = array[..., -1].astype(dtype, order="C") if array.shape[-1] > channel_count else None
        bit_depth = None if dtype.kind == "f" else bit_depth or 8 * dtype.itemsize
        metadata = metadata or Metadata()
        if metadata.density and orientation in _TRANSPOSING_ORIENTATIONS:
            metadata = replace(metadata, density=metadata.density[::-1])
        image = cls(
            planes,
            alpha,
            compressed,
            bit_depth,
            axes,
            stack_shape,
            metadata,
            quantisation_step=quantisation_step,
            is_rgb=channel_count == 3,
        )
        if premultiplied and alpha is not None:
            opacity = np.where(alpha > 0, alpha / np.float32(image.max_value), 1)
            store_values(planes / opacity[..., None], planes, image.limits)
        values = _convert_stored_values(planes, metadata.nodata)
        return replace(image, planes=values, stored_dtype=None if values.dtype == dtype else dtype)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the file's samples."""
        return self.planes.dtype if self.stored_dtype is None else self.stored_dtype

    @property
    def limits(self) -> tuple[int, int] | None:
        """The (minimum, maximum) representable values of integer data, or None for floats."""
        if self.bit_depth is None:
            return None
        low = -(2 ** (self.bit_depth - 1)) if self.dtype.kind == "i" else 0
        return low, low + 2**self.bit_depth - 1

    @property
    def max_value(self) -> int:
        """The value of white and of opaque alpha."""
        return self.limits[1] if self.limits else 1

    def crop(self, region: tuple[slice, slice]) -> Self:
        """Return the (rows, columns) `region` of every plane."""
        index = (slice(None), *region)
        alpha = None if self.alpha is None else self.alpha[index]
        top, left = (part.indices(size)[0] for part, size in zip(region, self.planes.shape[1:3], strict=True))
        metadata = self.metadata.resample(left=left, top=top)
        return replace(self, planes=self.planes[index], alpha=alpha, metadata=metadata)

    def mark_filled(self, mask: np.ndarray) -> Self:
        """Return the source image for an output whose (H, W) `mask` is inpainted: opaque, and not no-data."""
        alpha = None if self.alpha is None else np.where(mask, self.max_value, self.alpha)
        is_filled = mask[..., None] & np.isnan(self.planes)
        return replace(self, planes=np.where(is_filled, 0, self.planes), alpha=alpha)

    def fill_nodata(self, value: float) -> np.ndarray:
        """Return the planes with `value` in place of no-data."""
        return (
            self.planes
            if self.metadata.nodata is None
            else np.where(np.isnan(self.planes), value, self.planes)
        )

    def get_default_suffix(self, depth: Depth | None = None) -> str:
        """Return the suffix of the default output format for `depth`."""
        return ".tif" if depth == "float" and self.suffix == ".png" else self.suffix

    def to_file_layout(self, samples: np.ndarray) -> tuple[np.ndarray, str]:
        """Return the (P, H, W, S) `samples` in the file's axis order, and the axis names."""
        axes = self.axes if "S" in self.axes or samples.shape[-1] == 1 else self.axes + "S"
        array = samples.reshape(*self.stack_shape, *samples.shape[1 : 4 if "S" in axes else 3])
        file_axes, memory_axes = _get_axis_permutation(axes)
        return np.moveaxis(array, memory_axes, file_axes), axes


def get_middle_plane(planes: np.ndarray) -> np.ndarray:
    """Return the plane that represents a stack in previews and blur estimation."""
    return planes[len(planes) // 2]


def _convert_stored_values(planes: np.ndarray, nodata: float | None) -> np.ndarray:
    """Replace `nodata` with NaN, and convert integers beyond float32's precision to float64."""
    is_missing = None
    if nodata is not None:
        with np.errstate(over="ignore"):
            is_missing = planes == planes.dtype.type(nodata)
    is_wide_integer = planes.dtype.kind in "ui" and planes.itemsize > 2
    if is_wide_integer and max(-int(planes.min(initial=0)), int(planes.max(initial=0))) > _MAX_EXACT_FLOAT32:
        planes = planes.astype(np.float64)
    if is_missing is not None and is_missing.any():
        planes = np.where(is_missing, np.float32("nan"), planes)
    return planes


def _get_axis_permutation(axes: str) -> tuple[list[int], range]:
    """Return the indices of the Y, X and S axes in the file and in memory."""
    file_axes = [axes.index(name) for name in "YXS" if name in axes]
    return file_axes, range(-len(file_axes), 0)


def _apply_orientation(array: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in _TRANSPOSING_ORIENTATIONS:
        array = array.swapaxes(1, 2)
    return array[:, :: -1 if orientation in (3, 4, 7, 8) else 1, :: -1 if orientation in (2, 3, 6, 7) else 1]
