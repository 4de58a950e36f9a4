"""Conversion of restored planes to the samples that an output file stores."""

import math
from dataclasses import replace

import numpy as np

from firmflow.errors import InputError
from firmflow.files.image_file import ImageFile
from firmflow.files.quantisation import store_values
from firmflow.files.write_options import Depth, Dither

# Float data that stays below this is taken to have white at 1, allowing for noise and overshoot.
_MAX_NORMALISED_VALUE = 2


def convert_depth(image: ImageFile, depth: Depth | None) -> tuple[ImageFile, float]:
    """Return `image` with the output's `dtype` and `bit_depth`, and the gain to apply to its values.

    Between unsigned types of up to 16 bits, and from floats in [0, 1], white maps to white. All other data
    keeps its values, so it is rejected if it does not fit.
    """
    if depth == "float" or (depth is None and image.bit_depth is None):
        # float16 could overflow where its input did not.
        dtype = np.promote_types(image.planes.dtype, np.float32)
        return replace(image, stored_dtype=dtype, bit_depth=None), 1
    if depth is None or depth == image.bit_depth:
        return image, 1
    is_signed = image.dtype.kind == "i" and depth == 16
    output = replace(
        image, stored_dtype=np.dtype(f"{'i' if is_signed else 'u'}{depth // 8}"), bit_depth=depth
    )
    if image.dtype.kind == "u" and image.dtype.itemsize <= 2 and not image.metadata.is_calibrated:
        return output, output.max_value / image.max_value
    stride = max(1, math.isqrt(image.planes.size // 2**18))
    values = image.planes[:, ::stride, ::stride]
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, [5, 95]).tolist() if values.size else (0, 0)
    is_normalised = image.bit_depth is None and values.max(initial=0) < _MAX_NORMALISED_VALUE
    gain = output.max_value if is_normalised and not image.metadata.is_calibrated else 1
    min_value, max_value = np.iinfo(output.dtype).min, np.iinfo(output.dtype).max
    tolerance = (high - low) / 10
    if low + tolerance < min_value / gain or high - tolerance > max_value / gain:
        raise InputError(f"depth {depth} cannot store values from {low:.6g} to {high:.6g}; use depth float")
    nodata = image.metadata.nodata
    if nodata is not None and not (min_value <= nodata <= max_value and float(nodata).is_integer()):
        raise InputError(f"depth {depth} cannot store the no-data value {nodata:g}; use depth float")
    return output, gain


def build_samples(
    planes: np.ndarray, source_image: ImageFile, output_image: ImageFile, gain: float, dither: Dither
) -> np.ndarray:
    """Return (P, H, W, S) samples of `output_image.dtype`: `planes`, the no-data value and alpha."""
    plane_count, height, width, channel_count = planes.shape
    alpha, nodata, limits = source_image.alpha, source_image.metadata.nodata, output_image.limits
    if limits is None and alpha is None and nodata is None:
        return planes.astype(output_image.dtype, copy=False)
    samples = np.empty((plane_count, height, width, channel_count + (alpha is not None)), output_image.dtype)
    store_values(planes, samples[..., :channel_count], limits, gain, dither)
    if nodata is not None:
        for source, restored, target in zip(source_image.planes, planes, samples, strict=True):
            _write_nodata(source, restored, target[..., :channel_count], nodata, limits)
    if alpha is not None:
        opacity_gain = output_image.max_value / source_image.max_value
        for source, target in zip(alpha, samples, strict=True):
            resized = _resize_alpha(source, height, width)
            store_values((resized * opacity_gain)[None], target[None, ..., -1], limits)
    return samples


def _write_nodata(
    source: np.ndarray,
    restored: np.ndarray,
    target: np.ndarray,
    nodata: float,
    limits: tuple[int, int] | None,
) -> None:
    """Set the (H, W, C) `target` to `nodata` exactly where `source`, resized to match, is NaN."""
    if limits is not None:
        collisions = target == nodata
        rounds_up = ((restored[collisions] >= nodata) & (nodata < limits[1])) | (nodata == limits[0])
        target[collisions] = np.where(rounds_up, int(nodata) + 1, int(nodata) - 1)
    rows, columns = (
        (2 * np.arange(new_size) + 1) * old_size // (2 * new_size)
        for old_size, new_size in zip(source.shape[:2], target.shape[:2], strict=True)
    )
    target[np.isnan(source)[rows[:, None], columns]] = nodata


def _resize_alpha(alpha: np.ndarray, height: int, width: int) -> np.ndarray:
    if alpha.shape == (height, width):
        return alpha
    from PIL import Image

    # Bilinear, because a cubic's overshoot would add ringing at alpha edges.
    image = Image.fromarray(alpha if alpha.dtype == np.uint8 else alpha.astype(np.float32))
    return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
