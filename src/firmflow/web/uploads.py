"""The files that a tab has uploaded."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from firmflow.files import images
from firmflow.files.image_file import ImageFile
from firmflow.web.layers import Layer, LayerRenderer

_AXIS_LABELS = {"Z": "Slice", "T": "Time", "C": "Channel"}


@dataclass(frozen=True, eq=False)
class Upload:
    """A file in its own directory on the server, and its name on the client."""

    path: Path
    name: str

    @classmethod
    def from_name(cls, directory: Path, name: str) -> Self:
        """Only the suffix of `name` reaches the file system, because readers and writers depend on it."""
        suffix = images.split_suffix(name)[1]
        return cls(directory / ("upload" + suffix * bool(re.fullmatch(r"[.a-zA-Z0-9]{1,16}", suffix))), name)

    def replace_path(self, message: str) -> str:
        return message.replace(str(self.path), self.name)

    def close(self) -> None:
        shutil.rmtree(self.path.parent, ignore_errors=True)


@dataclass(frozen=True, eq=False)
class UploadedImage(Upload):
    renderer: LayerRenderer
    layers: dict[str, Layer]

    @classmethod
    def from_upload(cls, upload: Upload) -> Self:
        image_file = images.read_image(upload.path)
        renderer = LayerRenderer.from_image(image_file)
        return cls(upload.path, upload.name, renderer, {"original": renderer.render_image(image_file.planes)})

    @property
    def image_file(self) -> ImageFile:
        return self.renderer.image_file

    @property
    def size(self) -> tuple[int, int]:
        """(H, W)."""
        _, height, width, _ = self.image_file.planes.shape
        return height, width

    def to_json(self) -> dict[str, Any]:
        image_file = self.image_file
        stack_axes = [name for name in image_file.axes if name not in "YXS"]
        return {
            "height": self.size[0],
            "width": self.size[1],
            "bit_depth": image_file.bit_depth,
            "has_location": image_file.metadata.has_location,
            "is_stretched": self.renderer.is_stretched,
            "stack_axes": [
                {"label": _AXIS_LABELS.get(name, "Plane"), "length": length}
                for name, length in zip(stack_axes, image_file.stack_shape, strict=True)
                if length > 1
            ],
        }
