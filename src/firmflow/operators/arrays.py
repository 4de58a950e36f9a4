"""Conversion of an operator's array and shape arguments."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.errors import InputError
from firmflow.operators.base import Shape


def as_tensor(values: ArrayLike | Tensor, name: str) -> Tensor:
    """A finite float64 or complex128 copy on the CPU. `name` is the subject of the error messages."""
    if isinstance(values, Tensor):
        wide = torch.complex128 if values.is_complex() else torch.float64
        tensor = values.detach().to("cpu", copy=True).to(wide).resolve_conj()
    else:
        try:
            tensor = torch.from_numpy(np.array(values, complex if np.iscomplexobj(values) else float))
        except TypeError, ValueError:
            raise InputError(f"{name} must be an array of numbers, not {type(values).__name__}.") from None
    if not tensor.isfinite().all():
        raise InputError(f"{name} must be finite, but some values are NaN or infinite.")
    return tensor


def parse_image_shape(shape: Sequence[int]) -> tuple[Shape, bool]:
    """(C, H, W) for a user's (H, W), (C, H, W) or (H, W, C), and whether the channels came last.

    The channels are last only if that side is at most 4 and the first is not.
    """
    sides = as_tensor(shape, "The shape")
    if sides.shape not in ((2,), (3,)) or (sides < 1).any() or sides.frac().any():
        raise InputError(f"The shape must be the image's (H, W), (C, H, W) or (H, W, C), not {shape}.")
    first, second, third = map(int, [1, *sides][-3:])
    return ((third, first, second), True) if third <= 4 < first else ((first, second, third), False)
