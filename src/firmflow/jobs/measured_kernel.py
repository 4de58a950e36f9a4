"""A blur kernel from a file, and its adaptation to an image file's pixel size and channels."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from firmflow.calibration.psf import calibrate_psf
from firmflow.errors import InputError
from firmflow.files.image_file import ImageFile
from firmflow.files.kernels import get_pixel_size, read_kernel_file
from firmflow.operators.imaging import Blur, Border


@dataclass(frozen=True, eq=False)
class MeasuredKernel:
    """A blur kernel as its file stores it, and the name that identifies it in reports.

    Attributes:
        kernel: (h, w), or (C, h, w) if `per_channel`.
        pixel_size: The height and width of its pixels, in metres; None if unknown.
        pixel_size_ratio: The same in the restored image's pixels.
        plane_channels: The channel of each plane, if the image's channels are planes of a stack.
    """

    kernel: np.ndarray
    name: str
    pixel_size: tuple[float, float] | None = None
    per_channel: bool = False
    pixel_size_ratio: tuple[float, float] = 1, 1
    plane_channels: np.ndarray | None = None

    @classmethod
    def from_file(cls, path: str | Path, name: str) -> Self:
        kernel, pixel_size, per_channel = read_kernel_file(path)
        return cls(kernel, name, pixel_size, per_channel)

    def __str__(self) -> str:
        return self.name

    @property
    def notices(self) -> tuple[str, ...]:
        """One sentence for each correction that `build_blur` applies."""
        return self._calibration[1]

    def adapt_to_image(self, image_file: ImageFile, scale: int = 1) -> Self:
        """Return the kernel for an image `scale` times as large as `image_file`, with its channels."""
        ratio = 1.0, 1.0
        if self.pixel_size and (size := get_pixel_size(image_file.metadata)):
            ratio = scale * self.pixel_size[0] / size[0], scale * self.pixel_size[1] / size[1]
        plane_channels = self._find_plane_channels(image_file) if self.per_channel else None
        return replace(self, pixel_size_ratio=ratio, plane_channels=plane_channels)

    def build_blur(self, border: Border) -> Blur:
        kernels, _ = self._calibration
        if self.plane_channels is not None:
            kernels = kernels[self.plane_channels, None]
        return Blur(kernels if self.per_channel else kernels[0], border, per_channel=self.per_channel)

    @cached_property
    def _calibration(self) -> tuple[np.ndarray, tuple[str, ...]]:
        kernels = self.kernel if self.per_channel else self.kernel[None]
        # `Blur` rejects non-finite values.
        return calibrate_psf(kernels, self.pixel_size_ratio) if np.isfinite(kernels).all() else (kernels, ())

    def _find_plane_channels(self, image_file: ImageFile) -> np.ndarray | None:
        """A stack with one unnamed axis, such as a (C, H, W) array, counts as channels."""
        stack_axes = "".join(name for name in image_file.axes if name not in "YXS")
        axis = 0 if stack_axes in ("Q", "I") else stack_axes.find("C")
        has_plane_channels = image_file.planes.shape[-1] == 1 and axis >= 0
        channel_count = image_file.stack_shape[axis] if has_plane_channels else image_file.planes.shape[-1]
        if channel_count != len(self.kernel):
            raise InputError(
                f"The kernel {self.name} has {len(self.kernel)} channels, but the image has {channel_count}."
            )
        return np.indices(image_file.stack_shape)[axis].ravel() if has_plane_channels else None
