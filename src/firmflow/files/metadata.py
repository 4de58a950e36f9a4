"""The metadata that is copied from an input to its outputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
from PIL.ExifTags import GPS

from firmflow.files import geotiff, xmp

METRES_PER_UNIT = {"m": 1, "inch": 0.0254, "cm": 1e-2, "mm": 1e-3, "nm": 1e-9} | dict.fromkeys(
    ["µm", "μm", "um", "micron", "microns"], 1e-6
)


@dataclass(frozen=True)
class Metadata:
    """Everything in an image file besides the pixels, in a format-independent form.

    Attributes:
        icc_profile: The ICC colour profile.
        chunks: PNG's colour chunks (gamma, primaries, sRGB, cICP), by name.
        text: PNG's standard text fields, by keyword.
        exif: The EXIF block, without the GPS tags and those that describe the stored pixels.
        gps_tags: The EXIF GPS tags, by number.
        xmp: The XMP packet.
        iptc: The IPTC IIM block.
        author, copyright: From EXIF, TIFF tags, XMP, IPTC or PNG text.
        capture_date: In EXIF format: "2024:05:17 09:30:00".
        density: Pixels per `unit`, (horizontal, vertical).
        unit: The file's length unit, or "" if it has none.
        tiff_variant: The TIFF convention that `description` follows.
        description: The variant's other fields, such as the slice spacing.
        photometric: The TIFF photometric interpretation, if the planes do not imply it.
        colour_map: An ImageJ file's (3, 256) display look-up table.
        geo_tags: The GeoTIFF and GDAL tags, by number.
        nodata: The stored value of a pixel that has no data.
    """

    icc_profile: bytes | None = None
    chunks: Mapping[bytes, bytes] = field(default_factory=dict)
    text: Mapping[str, str] = field(default_factory=dict)
    exif: bytes | None = None
    gps_tags: Mapping[int, Any] = field(default_factory=dict)
    xmp: bytes | None = None
    iptc: bytes | None = None
    author: str | None = None
    copyright: str | None = None
    capture_date: str | None = None
    density: tuple[float, float] | None = None
    unit: str = "inch"
    tiff_variant: Literal["imagej", "ome"] | None = None
    description: Mapping[str, Any] = field(default_factory=dict)
    photometric: Literal["miniswhite", "rgb"] | None = None
    colour_map: np.ndarray | None = None
    geo_tags: Mapping[int, Any] = field(default_factory=dict)
    nodata: float | None = None

    @property
    def dpi(self) -> tuple[float, float] | None:
        if self.density is None or self.unit not in METRES_PER_UNIT:
            return None
        units_per_inch = METRES_PER_UNIT["inch"] / METRES_PER_UNIT[self.unit]
        return self.density[0] * units_per_inch, self.density[1] * units_per_inch

    @property
    def has_location(self) -> bool:
        """Whether EXIF or XMP has a GPS position. Phones write GPS tags without one when they have no fix."""
        return GPS.GPSLatitude in self.gps_tags or xmp.has_position(self.xmp)

    @property
    def is_calibrated(self) -> bool:
        """Whether the stored values have a physical meaning, which rescaling them would change."""
        return bool(self.geo_tags) or self.nodata is not None or "cf" in self.description

    def resample(self, scale: float = 1, left: int = 0, top: int = 0) -> Self:
        """Return the metadata for the image cropped at (`left`, `top`), then upscaled by `scale`."""
        origins = {
            name: (self.description[name] - offset) * scale
            for name, offset in (("xorigin", left), ("yorigin", top))
            if name in self.description
        }
        return replace(
            self,
            density=self.density and (self.density[0] * scale, self.density[1] * scale),
            description={**self.description, **origins},
            geo_tags=geotiff.resample_tags(self.geo_tags, scale, left, top),
        )

    def scale_display_range(self, gain: float) -> Self:
        """Return the metadata for values that are multiplied by `gain`."""
        ranges = {
            name: np.multiply(self.description[name], gain).tolist()
            for name in ("min", "max", "Ranges")
            if name in self.description
        }
        return replace(self, description={**self.description, **ranges})

    def drop_value_metadata(self) -> Self:
        """Return the metadata without the colour, calibration and display fields, for derived quantities."""
        value_field = re.compile(r"cf|c\d|vunit|zeroclip|min|max|Ranges")
        return replace(
            self,
            icc_profile=None,
            photometric=None,
            colour_map=None,
            description={
                key: value for key, value in self.description.items() if not value_field.fullmatch(key)
            },
            geo_tags={code: value for code, value in self.geo_tags.items() if code != geotiff.GDAL_METADATA},
            nodata=None if self.nodata is None else float("nan"),
        )
