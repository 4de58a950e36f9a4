"""The pixels of a file that are not data: the transparent ones, and those around a blurred region."""

import numpy as np

from firmflow.files.image_file import ImageFile, get_middle_plane
from firmflow.jobs.options import MeasurementOptions
from firmflow.operators.base import Region

_MIN_COMPLETE_FRACTION = 0.9


def find_ignored_pixels(
    image_file: ImageFile, missing_mask: np.ndarray | None, excluded_mask: np.ndarray | None
) -> np.ndarray | None:
    """Return the transparent or excluded pixels that are not to be inpainted, (P, H, W); None if there are none.

    A plane that would have no pixel left is used in full.
    """
    if image_file.alpha is None and excluded_mask is None:
        return None
    mask = np.zeros(image_file.planes.shape[:3], bool) if image_file.alpha is None else image_file.alpha == 0
    if excluded_mask is not None:
        mask |= excluded_mask
    is_missing = np.False_ if missing_mask is None else missing_mask
    mask &= ~(is_missing | (mask | is_missing).all((1, 2), keepdims=True))
    return mask if mask.any() else None


def select_blurred_pixels(image_file: ImageFile, measurement_options: MeasurementOptions) -> np.ndarray:
    """Return the part of the middle plane that is opaque and in the region, with NaN at missing pixels."""
    plane, region = get_middle_plane(image_file.planes), measurement_options.region
    missing_mask = measurement_options.make_missing_mask(plane.shape[:2])
    if missing_mask is not None:
        plane = np.where(missing_mask[..., None], np.float32("nan"), plane)
    if (ignored := find_ignored_pixels(image_file, None, None if region is None else ~region)) is None:
        return plane
    square = _find_usable_square(~(ignored := get_middle_plane(ignored)))
    return np.where(ignored[square][..., None], np.float32("nan"), plane[square])


def _find_usable_square(is_usable: np.ndarray) -> Region:
    """Return the largest square in which nearly all of the boolean (H, W) `is_usable` is True, or all of it."""
    if is_usable.mean() >= _MIN_COMPLETE_FRACTION:
        return slice(None), slice(None)
    from scipy import ndimage

    is_dense = ndimage.uniform_filter(is_usable.astype(np.float32), 5) > 0.75
    distance = ndimage.distance_transform_cdt(np.pad(is_dense, 1))[1:-1, 1:-1]
    radius = max(0, distance.max() - 1)
    row, column = np.unravel_index(distance.argmax(), distance.shape)
    return slice(row - radius, row + radius + 1), slice(column - radius, column + radius + 1)
