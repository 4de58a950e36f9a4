"""An image file as volumes: its depth axis, its channels and its voxel size."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from firmflow.files.image_file import ImageFile
from firmflow.files.kernels import get_pixel_size
from firmflow.files.metadata import METRES_PER_UNIT, Metadata

# tifffile's names for the axis of a stack that declares none.
UNNAMED_AXES = "QI"


@dataclass(frozen=True)
class VolumeLayout:
    """The mapping from a file's planes, (P, H, W, S), to volumes, (C, S, …, Z, Y, X).

    Attributes:
        depth_name: The name of the file's axis that serves as Z.
        shape: The stack's axes with a channel axis, then (H, W, S).
        order: The index in `shape` of each axis of the volumes.
    """

    depth_name: str
    shape: tuple[int, ...]
    order: tuple[int, ...]

    @classmethod
    def from_image(cls, image: ImageFile, depth_names: str = "Z" + UNNAMED_AXES) -> Self | None:
        """Use the first of `depth_names` that the image has as Z. Return None if it has none of them."""
        names = [name for name in image.axes if name not in "YXS"]
        shape = [*image.stack_shape, *image.planes.shape[1:]]
        if "C" not in names:
            names, shape = ["C", *names], [1, *shape]
        candidates = (
            index
            for depth_name in depth_names
            for index in reversed(range(len(names)))
            if names[index] == depth_name and shape[index] > 1
        )
        if (depth := next(candidates, None)) is None:
            return None
        channel, count = names.index("C"), len(names)
        others = (index for index in range(count) if index not in (channel, depth))
        return cls(names[depth], tuple(shape), (channel, count + 2, *others, depth, count, count + 1))

    @property
    def channel_shape(self) -> tuple[int, int]:
        """(C, S)."""
        return self.shape[self.order[0]], self.shape[-1]

    def to_volumes(self, planes: np.ndarray) -> np.ndarray:
        """Return a view of `planes`, whose H and W may differ from the file's."""
        return planes.reshape(*self.shape[:-3], *planes.shape[1:]).transpose(self.order)

    def to_planes(self, volumes: np.ndarray) -> np.ndarray:
        array = volumes.transpose(np.argsort(self.order).tolist())
        return array.reshape(-1, *array.shape[-3:])


def get_plane_spacing(metadata: Metadata) -> float | None:
    """Return the distance between planes in metres, if an ImageJ or OME file has it."""
    fields = metadata.description
    if "PhysicalSizeZ" in fields:
        spacing, unit = fields["PhysicalSizeZ"], fields.get("PhysicalSizeZUnit", "µm")
    else:
        spacing, unit = fields.get("spacing"), fields.get("zunit", metadata.unit)
    is_valid = isinstance(spacing, int | float) and 0 < abs(spacing) < np.inf and unit in METRES_PER_UNIT
    return abs(spacing) * METRES_PER_UNIT[unit] if is_valid else None


def get_voxel_size(metadata: Metadata) -> np.ndarray:
    """Return the size along Z, Y and X in nanometres, with NaN where the file has none."""
    pixel_size = get_pixel_size(metadata)
    spacing = get_plane_spacing(metadata) if pixel_size else None
    return 1e9 * np.array([spacing, *(pixel_size or (None, None))], float)


def format_voxel_size(voxel_size: np.ndarray) -> str:
    return " × ".join("unknown" if np.isnan(side) else f"{side:.4g}" for side in voxel_size) + " nm (Z, Y, X)"
