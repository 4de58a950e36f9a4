"""TIFF input: plain, GeoTIFF, ImageJ and OME."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL.ExifTags import IFD
from PIL.Image import Exif
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, RESUNIT, TIFF, TiffFile, TiffFrame, TiffPage

from firmflow.errors import InputError
from firmflow.files import exif, geotiff, imagej, ome
from firmflow.files.compression import Compression, inspect_bitstream
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.pillow import convert_cmyk
from firmflow.files.reading import check_pixel_count, decode_text
from firmflow.files.tiff_writer import POSITION_AXIS

# tifffile decodes these from YCbCr to RGB.
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.JPEG_LOSSY, COMPRESSION.ALT_JPEG)
_UNITS: dict[int, str] = {
    RESUNIT.INCH: "inch",
    RESUNIT.CENTIMETER: "cm",
    RESUNIT.MILLIMETER: "mm",
    RESUNIT.MICROMETER: "µm",
}


def read_image(path: Path) -> ImageFile:
    with _raise_logged_errors(), TiffFile(path) as file:
        all_series = [series for series in file.series if not series.keyframe.is_reduced]
        if len({(series.shape, series.dtype) for series in all_series}) > 1:
            raise InputError("it contains images of different sizes or types; save them as separate files")
        if not all_series or not all(_is_complete(page) for series in all_series for page in series):
            raise InputError("it is truncated, or some of its planes are in files that are missing")
        first, *others = all_series
        page, axes = first.keyframe, first.axes
        check_pixel_count(len(all_series) * first.size // page.samplesperpixel)
        array = first.asarray()
        if others:
            array, axes = np.stack([array, *(series.asarray() for series in others)]), POSITION_AXIS + axes
        return _to_image_file(array, axes, page, _read_metadata(file, page))


@contextmanager
def _raise_logged_errors() -> Iterator[None]:
    """Raise the first error that tifffile logs. It would return the pages before a broken IFD link."""
    errors: list[str] = []
    logger, thread_id = logging.getLogger("tifffile"), threading.get_ident()

    def filter_record(record: logging.LogRecord) -> bool:
        if record.thread == thread_id and record.levelno >= logging.ERROR:
            errors.append(record.getMessage().rpartition("> ")[2])
        return record.thread != thread_id

    logger.addFilter(filter_record)
    try:
        yield
    finally:
        logger.removeFilter(filter_record)
    if errors:
        raise tifffile.TiffFileError(errors[0])


def _is_complete(page: TiffPage | TiffFrame | None) -> bool:
    """Return whether `page` exists and its segments are in the file. Image codecs pad a partial segment."""
    if page is None or page.keyframe is None:
        return False
    return page.keyframe.compression not in TIFF.IMAGE_COMPRESSIONS or all(
        offset + byte_count <= page.parent.filehandle.size
        for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=False)
    )


def _to_image_file(array: np.ndarray, axes: str, page: TiffPage, metadata: Metadata) -> ImageFile:
    """Convert the stored samples to greyscale, RGB or separate planes."""
    photometric, extra_samples, bit_depth = page.photometric, page.extrasamples, _read_bit_depth(page, array)
    is_rgb = photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
    # In these files, a palette or an inverted grey scale affects only the display of measured values.
    keeps_values = metadata.tiff_variant is not None or (
        metadata.is_calibrated and photometric != PHOTOMETRIC.PALETTE
    )
    if (
        photometric == PHOTOMETRIC.PALETTE
        and page.colormap is not None
        and not (keeps_values or extra_samples)
    ):
        # Some programs put 8-bit colours in the 16-bit table.
        table = (page.colormap >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
        colours = table.T.take(array, axis=0)
        if metadata.nodata is not None:
            colours = np.concatenate([colours, np.uint8(255) * (array != metadata.nodata)[..., None]], -1)
        array, axes, bit_depth, metadata = colours, axes + "S", 8, replace(metadata, nodata=None)
    elif photometric == PHOTOMETRIC.SEPARATED and page.samplesperpixel == 4 and bit_depth == 8:
        array = np.moveaxis(array, axes.index("S"), -1)
        array, axes = convert_cmyk(array, metadata.icc_profile), axes.replace("S", "") + "S"
        metadata = replace(metadata, icc_profile=None)
    elif (
        photometric == PHOTOMETRIC.MINISWHITE
        and array.dtype.kind in "bu"
        and not (keeps_values or extra_samples)
    ):
        array = ~array if array.dtype == bool else 2**page.bitspersample - 1 - array
    elif photometric > PHOTOMETRIC.PALETTE and not (is_rgb and page.compression in _JPEG_COMPRESSIONS):
        raise InputError(
            f"its colour space is {PHOTOMETRIC(photometric).name}; convert it to RGB or greyscale"
        )
    elif extra_samples not in ((), (EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,)) or (
        not is_rgb and page.samplesperpixel > 1 + len(extra_samples)
    ):
        axes = axes.replace("S", "C")
        if photometric == PHOTOMETRIC.RGB and axes.endswith("YXC"):
            metadata = replace(metadata, photometric="rgb")
    elif photometric == PHOTOMETRIC.MINISWHITE:
        metadata = replace(metadata, photometric="miniswhite")
    is_lossy, quantisation_step = _inspect_compression(page)
    return ImageFile.from_array(
        array,
        axes,
        bit_depth=bit_depth,
        compressed=is_lossy,
        quantisation_step=quantisation_step,
        # Georeferencing refers to the stored raster.
        orientation=1 if metadata.geo_tags else page.tags.valueof("Orientation", 1),
        premultiplied=extra_samples == (EXTRASAMPLE.ASSOCALPHA,),
        metadata=metadata,
    )


def _read_bit_depth(page: TiffPage, array: np.ndarray) -> int | None:
    """Return the significant bits. MaxSampleValue gives those of 9 to 15-bit data in 16-bit words."""
    max_value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    bit_depth = max_value.bit_length()
    is_full_scale = 8 < bit_depth < 16 and max_value == 2**bit_depth - 1
    is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE
    if array.dtype == np.uint16 and is_full_scale and not is_inverted and array.max() <= max_value:
        return bit_depth
    return page.bitspersample if isinstance(page.bitspersample, int) else None


def _inspect_compression(page: TiffPage) -> Compression:
    """Inspect the largest segment of `page`. Sparse files have empty ones."""
    if page.compression == COMPRESSION.OJPEG:
        return Compression(True)
    if page.compression not in TIFF.IMAGE_COMPRESSIONS and page.compression != COMPRESSION.LERC:
        return Compression(False)
    byte_count, offset = max(zip(page.databytecounts, page.dataoffsets, strict=False))
    segment = _read_bytes(page, offset, byte_count)
    if page.compression == COMPRESSION.LERC:
        # An error bound of 0.5 is lossless for integers.
        header = imagecodecs.lerc_info(segment)
        return Compression(header["level"] > (0 if header["dtype"].kind == "f" else 0.5))
    return inspect_bitstream((page.jpegheader or b"") + segment, page.jpegtables)


def _read_metadata(file: TiffFile, page: TiffPage) -> Metadata:
    tags = page.tags
    metadata = Metadata(
        icc_profile=page.iccprofile,
        xmp=_read_raw_tag(page, "XMP"),
        iptc=_read_raw_tag(page, "IPTCNAA"),
        author=decode_text(_read_raw_tag(page, "Artist")),
        copyright=decode_text(_read_raw_tag(page, "Copyright")),
        capture_date=exif.find_date(
            tags.valueof("ExifTag", {}).get("DateTimeOriginal"), tags.valueof("DateTime")
        ),
        density=page.resolution if "XResolution" in tags and min(page.resolution) > 0 else None,
        unit=_UNITS.get(page.resolutionunit, ""),
        geo_tags={
            # tifffile strips strings, which would shift the offsets that the key directory holds.
            code: _read_raw_tag(page, code) if tag_type == "s" else tags.valueof(code)
            for code, tag_type in geotiff.TAG_TYPES.items()
            if code in tags
        },
        nodata=_read_nodata(page),
    )
    metadata = exif.merge_metadata(_read_gps_tags(file, page), metadata)
    if file.series[0].kind == "ome":
        return ome.read_metadata(file.ome_metadata or "", metadata)
    if file.series[0].kind == "imagej":
        has_colour_map = page.colormap is not None and page.colormap.shape == (3, 256)
        metadata = replace(metadata, colour_map=page.colormap if has_colour_map else None)
        return imagej.read_metadata(file.imagej_metadata or {}, metadata)
    return metadata


def _read_nodata(page: TiffPage) -> float | None:
    """Return GDAL_NODATA if the dtype can represent it. `page.nodata` is 0 for an absent or invalid tag."""
    try:
        value = float(page.tags.valueof(geotiff.GDAL_NODATA, "").replace(",", "."))
    except ValueError:
        return None
    if page.dtype is None or page.dtype.kind not in "ui":
        return value
    limits = np.iinfo(page.dtype)
    return int(value) if value.is_integer() and limits.min <= value <= limits.max else None


def _read_gps_tags(file: TiffFile, page: TiffPage) -> Exif:
    """Return an EXIF block with only the GPS tags of `page`, in Pillow's types."""
    gps_only = Exif()
    if "GPSTag" in page.tags and not file.is_bigtiff:
        with Path(file.filehandle.path).open("rb") as stream:
            all_tags = Exif()
            all_tags.load_from_fp(stream)
            gps_only[IFD.GPSInfo] = all_tags.get_ifd(IFD.GPSInfo)
    return exif.parse_block(gps_only.tobytes())


def _read_raw_tag(page: TiffPage, key: int | str) -> bytes | None:
    tag = page.tags.get(key)
    return None if tag is None else _read_bytes(page, tag.valueoffset, tag.valuebytecount)


def _read_bytes(page: TiffPage, offset: int, byte_count: int) -> bytes:
    page.parent.filehandle.seek(offset)
    return page.parent.filehandle.read(byte_count)
