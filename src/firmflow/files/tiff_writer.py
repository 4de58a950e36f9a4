"""TIFF output: plain, GeoTIFF, ImageJ and OME."""

import re
from typing import Any, BinaryIO, Literal

import numpy as np
import tifffile
from PIL.ExifTags import Base as Tag
from tifffile import RESUNIT

from firmflow.files import geotiff, imagej, ome
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.write_options import WriteOptions

# The axis along which a file's series are stacked.
POSITION_AXIS = "R"
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25


def write_image(file: BinaryIO, samples: np.ndarray, image: ImageFile, options: WriteOptions) -> None:
    (array, axes), metadata, sample_count = image.to_file_layout(samples), image.metadata, samples.shape[-1]
    variant: Literal["imagej", "ome", "shaped"] = metadata.tiff_variant or "shaped"
    if variant == "imagej" and not imagej.supports_samples(array.dtype.char, sample_count):
        variant = "shaped"
    if sample_count == 1 and "S" in axes:
        array, axes = array.squeeze(axes.index("S")), axes.replace("S", "")
    axes = axes.replace("YXC", "YXS") if array.shape[-1] > 1 else axes
    series = list(array) if variant == "ome" and axes[0] == POSITION_AXIS else [array]
    axes = axes[-series[0].ndim :]
    if variant == "imagej":
        axes = re.sub("[^TZCYXS]", "Z", axes)  # ImageJ treats an unnamed stack axis as Z.
    elif variant == "ome":
        axes = ome.name_axes(axes)

    fields: dict[str, Any] = {"axes": axes} if variant == "shaped" else {**metadata.description, "axes": axes}
    tags: dict[str, Any] = {
        "photometric": "rgb" if sample_count >= 3 else metadata.photometric or "minisblack",
        "iccprofile": metadata.icc_profile,
        "datetime": metadata.capture_date,
        "software": "firmflow",
        "extratags": _build_extra_tags(image, array.shape[axes.index("S")] if "S" in axes else 1),
    }
    if metadata.photometric == "rgb":
        tags["extrasamples"] = ["unspecified"] * (array.shape[-1] - 3)
    if image.alpha is not None:
        tags["extrasamples"] = ["unassalpha"]
    if "S" in axes:
        tags["planarconfig"] = "contig" if axes.endswith("S") else "separate"
    if variant == "imagej" and array.dtype.char != "h":
        tags["colormap"] = metadata.colour_map
    if variant == "ome" and image.bit_depth:
        fields["SignificantBits"] = image.bit_depth
    if metadata.density and "PhysicalSizeXUnit" in fields:
        fields |= {"PhysicalSizeX": 1 / metadata.density[0], "PhysicalSizeY": 1 / metadata.density[1]}
    elif metadata.density:
        tags["resolution"], tags["resolutionunit"] = _select_resolution(metadata, variant == "imagej")
    is_bigtiff = array.nbytes > _MAX_CLASSIC_TIFF_BYTES and variant != "imagej"
    with tifffile.TiffWriter(file, bigtiff=is_bigtiff, kind=variant) as writer:
        for series_array in series:
            writer.write(series_array, metadata=dict(fields), **tags)


def _select_resolution(metadata: Metadata, is_imagej: bool) -> tuple[tuple[float, float] | None, RESUNIT]:
    """Return the resolution in inches or centimetres, since few programs support other units."""
    unit = {"inch": RESUNIT.INCH, "cm": RESUNIT.CENTIMETER}.get(metadata.unit, RESUNIT.NONE)
    if unit == RESUNIT.NONE and metadata.dpi and not is_imagej:
        return metadata.dpi, RESUNIT.INCH
    return metadata.density, unit


def _build_extra_tags(image: ImageFile, sample_count: int) -> list[tuple[int, str, int, Any, bool]]:
    """Return tifffile's (code, type, count, value, first page only) for each tag that it has no option for."""
    metadata = image.metadata
    tags: list[tuple[int, str, Any]] = [
        (code, geotiff.TAG_TYPES[code], value if isinstance(value, bytes) else np.ravel(value).tolist())
        for code, value in metadata.geo_tags.items()
    ]
    nodata = None if metadata.nodata is None else str(metadata.nodata)
    texts = {Tag.Artist: metadata.author, Tag.Copyright: metadata.copyright, geotiff.GDAL_NODATA: nodata}
    tags += [(code, "s", text.encode()) for code, text in texts.items() if text]
    blocks = {Tag.XMLPacket: metadata.xmp, Tag.IPTCNAA: metadata.iptc}
    tags += [(code, "B", block) for code, block in blocks.items() if block]
    if image.dtype == np.uint16 and image.bit_depth != 16:
        # Few readers support packed samples, so they are stored as 16-bit words.
        tags.append((Tag.MaxSampleValue, "H", [image.max_value] * sample_count))
    return [(int(code), tag_type, len(value), value, True) for code, tag_type, value in tags]
