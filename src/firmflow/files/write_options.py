"""The options of `write_image`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Literal

from firmflow.errors import InputError

type Depth = Literal[8, 16, "float"]
type Dither = bool | Literal["smooth"]
type Setting = str | int | float | bool | None


@dataclass(frozen=True)
class WriteOptions:
    """How an image is encoded.

    Attributes:
        depth: The output's sample type. None keeps the source's.
        quality: From 1 to 100, for JPEG, AVIF, WebP and JPEG XL. The last two are lossless without it.
        keep_location: Whether to copy the GPS position.
        dither: Whether to dither the conversion to integers instead of rounding to nearest. "smooth"
            dithers only the shallow gradients in which rounding leaves bands.
        settings: Recorded in the output's XMP as JSON. A path is recorded as "file".
    """

    depth: Depth | None = None
    quality: int | None = None
    keep_location: bool = False
    dither: Dither = False
    settings: Mapping[str, Setting | PurePath] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.depth not in (None, 8, 16, "float"):
            raise InputError(f"depth must be 8, 16 or 'float', got {self.depth!r}.")
        if self.quality is not None and not 1 <= self.quality <= 100:
            raise InputError(f"quality must be from 1 to 100, got {self.quality}.")

    @property
    def recorded_settings(self) -> dict[str, Setting]:
        """The settings without None values, and without paths, which can identify a person."""
        return {
            name: "file" if isinstance(value, PurePath) else value
            for name, value in self.settings.items()
            if value is not None
        }
