"""Conversion between a user's arrays and batches of real tensors, without copying large arrays."""

import warnings
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.errors import InputError
from firmflow.operators.base import Operator


@dataclass(frozen=True)
class ArrayLayout:
    """The array type and axis order of the user's images.

    Attributes:
        omits_channel_axis: Whether a grey image has no channel axis.
    """

    from_numpy: bool
    batched: bool
    omits_channel_axis: bool
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def read_input(cls, y: ArrayLike | Tensor, operator: Operator) -> tuple[Tensor, ArrayLayout]:
        """y as a batch, in its original dtype, and the layout for the results."""
        from_numpy = not isinstance(y, Tensor)
        data = y.detach() if isinstance(y, Tensor) else _convert_to_tensor(y)
        if data.dtype == torch.bool:
            data = data.float()
        batch, batched = operator.unpack_data(data, from_numpy)
        omits_channel_axis = not (data.ndim == 3 and data.shape[-1] == 1) if from_numpy else data.ndim == 2
        dtype = torch.float64 if batch.dtype == torch.float64 else torch.float32
        # Normalisation needs float64, which MPS lacks.
        return batch.cpu() if batch.is_mps else batch, cls(
            from_numpy, batched, omits_channel_axis, dtype, batch.device
        )

    def allocate_zeros(self, *shape: int) -> Tensor:
        """(…, C, H, W), with strides that let `to_user_images` return it without a copy."""
        if not self.from_numpy:
            return torch.zeros(shape, dtype=self.dtype, device=self.device)
        return torch.zeros(*shape[:-3], *shape[-2:], shape[-3], dtype=self.dtype).movedim(-1, -3)

    def to_user_images(self, x: Tensor) -> np.ndarray | Tensor:
        """(…, B, C, H, W) in the user's layout."""
        x = x if self.batched else x.squeeze(-4)
        if self.omits_channel_axis and x.shape[-3] == 1 and (self.from_numpy or not self.batched):
            x = x.squeeze(-3)
        elif self.from_numpy:
            x = x.movedim(-3, -1)
        return x.numpy() if self.from_numpy else x

    def to_user_scalars(self, values: Tensor, image_axis: int = -1) -> float | np.ndarray | Tensor:
        """Values for each image, without the `image_axis` if the user passed a single image."""
        values = values if self.batched else values.squeeze(image_axis)
        if values.ndim == 0:
            return values.item()
        return values.cpu().numpy() if self.from_numpy else values.to(self.device, self.dtype)


def _convert_to_tensor(y: ArrayLike) -> Tensor:
    array = np.asarray(y)
    if array.dtype.kind not in "buifc":
        raise InputError(f"y must be an array of numbers, not {type(y).__name__} of {array.dtype}.")
    if np.ma.isMaskedArray(y):
        array = np.where(np.ma.getmaskarray(y), np.nan, array)
    if not array.dtype.isnative or any(stride < 0 or stride % array.itemsize for stride in array.strides):
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    # PyTorch warns about read-only arrays, but y is never written.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return torch.from_numpy(array)
