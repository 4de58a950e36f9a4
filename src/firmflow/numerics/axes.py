"""The axis order of a user's image. It handles arrays and tensors, and imports neither library."""

from typing import Any

from firmflow.errors import InputError


def as_batch[Array: Any](y: Array, channels_last: bool) -> tuple[Array, bool]:
    """A view of y as (B, C, H, W), and whether it was a batch already."""
    if y.ndim not in ((2, 3) if channels_last else (2, 3, 4)) or 0 in y.shape:
        raise InputError(
            "An image is a NumPy array (H, W) or (H, W, C), or a tensor (C, H, W) or (B, C, H, W), "
            f"but the data have shape {tuple(y.shape)}."
        )
    if y.ndim == 3 and channels_last:
        y = y.swapaxes(1, 2).swapaxes(0, 1)
    if y.ndim > 2 and y.shape[-3] > 4 and y.shape[-2 if channels_last else -1] == 3:
        raise InputError(
            f"The data would be {y.shape[-3]} channels of {y.shape[-2]}×{y.shape[-1]} pixels, so their axes "
            "appear to be swapped. Channels come last in a NumPy array, and before the rows in a tensor."
        )
    return y[(None,) * (4 - y.ndim)], y.ndim == 4
