"""The fields of an ImageJ TIFF's description."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from firmflow.files.metadata import Metadata

# Geometry, value calibration, display and annotation. tifffile derives the other fields from the array.
_COPIED_FIELD = re.compile(
    r"[yzt]?unit|spacing|finterval|fps|[xyz]origin|inverty"
    r"|cf|c\d|vunit|zeroclip"
    r"|mode|loop|min|max|Ranges|LUTs"
    r"|Labels|Info|Properties"
)


def read_metadata(fields: Mapping[str, Any], metadata: Metadata) -> Metadata:
    """Return `metadata` with the description `fields`, as tifffile parses them."""
    description = {name: value for name, value in fields.items() if _COPIED_FIELD.fullmatch(name)}
    unit = str(description.get("unit", metadata.unit))
    return replace(metadata, tiff_variant="imagej", description=description, unit=unit)


def supports_samples(dtype_code: str, sample_count: int) -> bool:
    """Return whether tifffile can write an ImageJ file with `sample_count` samples per pixel."""
    return dtype_code in ("B" if sample_count > 1 else "BHhf")
