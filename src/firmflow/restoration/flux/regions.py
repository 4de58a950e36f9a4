"""Validation of a label image, and the bounding boxes of its regions."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import ndimage
from torch import Tensor

from firmflow.errors import InputError
from firmflow.numerics.broadcast import expand_for_broadcast
from firmflow.restoration.flux.windows import Grids

# `find_objects` allocates one entry for each integer up to the largest label.
_MAX_DIRECT_LABEL = 2**20


@dataclass(frozen=True, eq=False)
class Regions:
    """The regions of a label image with any number of axes.

    Attributes:
        labels: Each region's label, (R,), in increasing order.
        keys: Each region's value in `key_image`, (R,).
        boxes: Each region's start and stop on each axis, (R, axes, 2).
    """

    labels: np.ndarray
    keys: np.ndarray
    key_image: Tensor
    boxes: np.ndarray

    @classmethod
    def from_label_image(cls, label_image: np.ndarray) -> Regions:
        labels = np.union1d(np.unique(label_image).astype(np.int64), [0])
        if labels[-1] <= _MAX_DIRECT_LABEL:
            keys, key_image = labels, label_image.astype(np.int32)
        else:
            keys, key_image = (
                np.arange(len(labels)),
                np.searchsorted(labels, label_image.astype(np.int64)).astype(np.int32),
            )
        boxes = [[(span.start, span.stop) for span in box] for box in ndimage.find_objects(key_image) if box]
        return cls(
            labels[1:], keys[1:], torch.from_numpy(key_image), np.reshape(boxes, (-1, label_image.ndim, 2))
        )

    def compute_masks(self, region_indices: Tensor, grids: Grids) -> Tensor:
        """Return (N, 1, *size), true where each grid lies in its region. One grid may serve all regions."""
        key_images = grids.gather_values(self.key_image[None])
        is_inside = grids.compute_box_mask(torch.tensor([[(0, length) for length in self.key_image.shape]]))
        return is_inside & (
            key_images == expand_for_broadcast(torch.from_numpy(self.keys)[region_indices], key_images)
        )


def validate_labels(labels: ArrayLike | Tensor, image_count: int, size: tuple[int, ...]) -> np.ndarray:
    """Return `labels` as (1 or `image_count`, *size), or raise `InputError`."""
    array = labels.detach().cpu().numpy() if isinstance(labels, Tensor) else np.asarray(labels)
    if array.dtype.kind not in "buif":
        raise InputError(
            f"The labels must be an array of integers, not {type(labels).__name__} of {array.dtype}."
        )
    # A NumPy image may have a channel axis of length 1.
    shape = array.shape[:-1] if array.shape[-len(size) - 1 :] == (*size, 1) else array.shape
    if shape[-len(size) :] != size or math.prod(shape[: -len(size)]) not in (1, image_count):
        raise InputError(_describe_shape_mismatch(array.shape, image_count, size))
    if array.dtype.kind == "f" and not (is_integer := np.isfinite(array) & (array == np.floor(array))).all():
        raise InputError(f"The labels must be integers, but they include {array[~is_integer][0]:g}.")
    if array.min() < 0 or array.max().item() >= 2**63:
        raise InputError(
            f"The labels must be from 0 to 2⁶³ − 1, but they span {array.min()} to {array.max()}."
        )
    if not array.any():
        raise InputError("Every label is 0, which marks the background, so there is no region to measure.")
    return array.reshape(-1, *size)


def _describe_shape_mismatch(shape: tuple[int, ...], image_count: int, size: tuple[int, ...]) -> str:
    message = f"The labels have shape {shape}, but must have the restored image's size, {size}"
    message += "." if image_count == 1 else f", or {(image_count, *size)} for one label image per image."
    if shape == size[::-1]:
        return f"{message} Their axes may be transposed."
    if shape in ((*size, 3), (*size, 4)):
        return f"{message} They have colour channels: use one integer per pixel."
    if (
        len(shape) == len(size)
        and 0 < shape[0] < size[0]
        and size == tuple(size[0] // shape[0] * n for n in shape)
    ):
        return f"{message} Enlarge them by a factor of {size[0] // shape[0]}, without interpolation."
    return message
