"""The windows of an image that `--region` restores, and the weights that blend them into it."""

import math
from dataclasses import dataclass

import numpy as np

from firmflow.operators.base import Region

# Windows are aligned to cells of this size, which keeps the phase of JPEG's blocks and of the network's stride.
_CELL_SIZE = 16
_MIN_MARGIN = 16
# The result fades in over this many pixels inside the region's boundary.
_FEATHER_WIDTH = 4.5


@dataclass(frozen=True, eq=False)
class Window:
    """A rectangle of the image, and a boolean mask of its size that is True at the pixels that it restores."""

    bounds: Region
    mask: np.ndarray

    def blend_result(self, restored: np.ndarray, target: np.ndarray, is_missing: np.ndarray) -> None:
        """Blend `restored`, (…, h, w, C), into the whole image `target`, (…, H, W, C), in place.

        `is_missing` broadcasts against `restored`. Those values are replaced even at the boundary.
        """
        from scipy import ndimage  # Whole images do not need SciPy.

        weight = self.mask[..., None].astype(restored.dtype)
        if not self.mask.all():
            distance = ndimage.distance_transform_edt(self.mask)[..., None] - 0.5
            ramp = np.minimum(distance.clip(0) / min(_FEATHER_WIDTH, distance.max()), 1)
            weight *= ramp**2 * (3 - 2 * ramp)
        original = target[..., *self.bounds, :]
        known = np.where(is_missing, restored, original)
        np.copyto(original, known + weight * (restored - known), where=self.mask[..., None])


def split_region(region: np.ndarray, kernel_size: int) -> list[Window]:
    """Return a window for each group of nearby parts of the boolean (H, W) `region`, with a margin.

    If the windows would cover most of their bounding box, that box is the only one.
    """
    from scipy import ndimage

    cells = region
    for axis, side in enumerate(region.shape):
        cells = np.logical_or.reduceat(cells, np.arange(0, side, _CELL_SIZE), axis)
    margin = math.ceil(max(_MIN_MARGIN, kernel_size) / _CELL_SIZE)
    cells = ndimage.maximum_filter(cells, 2 * margin + 1, mode="constant")
    labels, _ = ndimage.label(cells)
    boxes, (bounding_box,) = ndimage.find_objects(labels), ndimage.find_objects(cells.astype(int))
    if 2 * sum(cells[box].size for box in boxes) > cells[bounding_box].size:
        labels, boxes = cells, [bounding_box]
    windows = []
    for label, box in enumerate(boxes, 1):
        rows, columns = (slice(_CELL_SIZE * span.start, _CELL_SIZE * span.stop) for span in box)
        mask = region[rows, columns]
        is_labelled = (labels[box] == label).repeat(_CELL_SIZE, 0).repeat(_CELL_SIZE, 1)
        windows.append(Window((rows, columns), mask & is_labelled[: len(mask), : len(mask.T)]))
    return windows
