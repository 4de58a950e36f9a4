"""Broadcasting of per-image values against a batch."""

from torch import Tensor


def expand_for_broadcast(values: Tensor, reference: Tensor) -> Tensor:
    """Give `values`, (B,) or (B, C), trailing axes so that it broadcasts against `reference`."""
    return values.reshape(*values.shape, *[1] * (reference.ndim - values.ndim))


def select_broadcast(values: Tensor, index: tuple[slice, ...]) -> Tensor:
    """Index `values` like the array that it broadcasts against."""
    return values[
        tuple(slice(None) if size == 1 else part for size, part in zip(values.shape, index, strict=False))
    ]
