"""Format-independent image reading and writing."""

import re
import struct
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path

import numpy as np

from firmflow.errors import InputError
from firmflow.files import exif, xmp
from firmflow.files.atomic import check_destination, open_atomically
from firmflow.files.conversion import build_samples, convert_depth
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.reading import wrap_read_errors
from firmflow.files.write_options import WriteOptions

__all__ = [
    "DEFAULT_OUTPUT_SUFFIXES",
    "READABLE_SUFFIXES",
    "ImageFile",
    "WriteOptions",
    "check_writable",
    "list_images",
    "read_image",
    "split_suffix",
    "write_image",
    "write_rendering",
]


@dataclass(frozen=True)
class _Format:
    """A file format and its limits. The module `reader` has `read_image`, and `writer` has `write_image`."""

    name: str
    suffixes: tuple[str, ...]
    signature: bytes
    reader: str
    writer: str | None = None
    default_suffix: str | None = ".png"  # None if the reader sets it
    max_bit_depth: int | None = None  # None if every dtype and plane count is supported
    max_size: int = 2**31
    max_xmp_bytes: int = 2**31
    supports_alpha: bool = True
    supports_quality: bool = False


_FORMATS = (
    # Before TIFF, because a DICOM file may begin with a TIFF header.
    _Format("DICOM", (".dcm", ".dicom"), rb".{128}DICM", "dicom", default_suffix=".tif"),
    _Format("PNG", (".png",), rb"\x89PNG", "png", "png", max_bit_depth=16, max_size=1_000_000),
    _Format(
        "JPEG",
        (".jpg", ".jpeg", ".jfif"),
        rb"\xff\xd8\xff",
        "jpeg",
        "jpeg",
        max_bit_depth=8,
        max_size=65500,
        max_xmp_bytes=65504,
        supports_alpha=False,
        supports_quality=True,
    ),
    _Format(
        "WebP",
        (".webp",),
        rb"RIFF....WEBP",
        "webp",
        "webp",
        max_bit_depth=8,
        max_size=16383,
        supports_quality=True,
    ),
    _Format("TIFF", (".tif", ".tiff"), rb"II[*+]\0|MM\0[*+]", "tiff", "tiff_writer", ".tif"),
    _Format(".npy", (".npy",), rb"\x93NUMPY", "npy", "npy", ".npy"),
    _Format(
        "JPEG XL",
        (".jxl",),
        rb"\xff\x0a|\0\0\0\x0cJXL ",
        "jpegxl",
        "jpegxl",
        None,
        max_bit_depth=16,
        supports_quality=True,
    ),
    # Before HEIC, because an AVIF file may have the generic brand mif1.
    _Format(
        "AVIF",
        (".avif",),
        rb"....ftyp(....){0,8}?avi[fs]",
        "avif",
        "avif",
        max_bit_depth=8,
        max_size=16384,
        supports_quality=True,
    ),
    _Format("HEIC", (".heic", ".heif", ".hif"), rb"....ftyp(he[ivms][cxms]|m[is]f1)", "heic"),
)
_OUTPUT_FORMATS = tuple(file_format for file_format in _FORMATS if file_format.writer)
_OME_SUFFIXES = (".ome.tif", ".ome.tiff")
_DEFAULT_OPTIONS = WriteOptions()
DEFAULT_OUTPUT_SUFFIXES = (".png", ".tif", ".ome.tif", ".npy")
READABLE_SUFFIXES = frozenset(suffix for file_format in _FORMATS for suffix in file_format.suffixes)


def read_image(path: str | Path) -> ImageFile:
    """Read the image at `path`. The signature selects the format, since a suffix can be wrong."""
    with wrap_read_errors(path) as path:
        with path.open("rb") as file:
            header = file.read(132)
        for file_format in _FORMATS:
            if re.match(file_format.signature, header, re.DOTALL):
                image = import_module(f"firmflow.files.{file_format.reader}").read_image(path)
                suffix = file_format.default_suffix or image.suffix
                return replace(image, suffix=".ome.tif" if suffix == ".tif" and _is_ome(path) else suffix)
        raise InputError("it is not a PNG, JPEG, WebP, AVIF, JPEG XL, TIFF, .npy, HEIC or DICOM file")


def write_image(
    path: str | Path,
    planes: np.ndarray,
    source_image: ImageFile | None = None,
    scale: float = 1,
    options: WriteOptions = _DEFAULT_OPTIONS,
) -> None:
    """Write `planes` atomically, in the format that the suffix of `path` selects.

    Args:
        planes: (P, H', W', C), in the units of `source_image`.
        source_image: Provides the dtype, the layout, alpha and the metadata. Without it, the file is float32.
        scale: The upscaling factor relative to `source_image`; below 1 for downsampling.
    """
    if source_image is None:
        axes = "Q" * (len(planes) > 1) + "YX"
        stack_shape = planes.shape[: len(axes) - 2]
        source_image = ImageFile(planes.astype(np.float32, copy=False), axes=axes, stack_shape=stack_shape)
    file_format, output_image, gain = _plan_output(path, source_image, max(planes.shape[1:3]), options)
    samples = build_samples(planes, source_image, output_image, gain, options.dither)
    metadata = output_image.metadata.resample(scale).scale_display_range(gain)
    if _is_ome(path):
        from firmflow.files import ome

        metadata = ome.convert_metadata(metadata)
    output_image = replace(output_image, metadata=_finalise_metadata(metadata, file_format, options))
    with open_atomically(path) as file:
        try:
            import_module(f"firmflow.files.{file_format.writer}").write_image(
                file, samples, output_image, options
            )
        except (ValueError, OverflowError, RuntimeError, struct.error) as error:
            raise InputError(
                f"Cannot write {path}: the {file_format.name} encoder rejected the image or its metadata "
                f"({error}). Try another format."
            ) from error


def write_rendering(path: str | Path, pixels: np.ndarray, options: WriteOptions) -> None:
    """Write the 8-bit `pixels`, (H, W) or (H, W, 3), of a preview or heat map. Only `options.settings` applies."""
    image = ImageFile.from_array(pixels)
    write_image(path, image.planes, image, options=WriteOptions(settings=options.settings))


def check_writable(
    path: str | Path,
    source_image: ImageFile | None = None,
    scale: float = 1,
    options: WriteOptions = _DEFAULT_OPTIONS,
) -> None:
    """Validate the arguments of `write_image` before the restoration runs."""
    source_image = source_image or ImageFile(np.empty((1, 0, 0, 1), np.float32))
    _plan_output(path, source_image, round(max(source_image.planes.shape[1:3]) * scale), options)
    check_destination(path)


def list_images(directory: str | Path, recursive: bool = False) -> list[Path]:
    """Return the sorted image paths in `directory`, skipping hidden files and directories."""
    directory = Path(directory)
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory.")
    return sorted(
        path
        for path in directory.glob("**/*" if recursive else "*")
        if path.suffix.lower() in READABLE_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(directory).parts)
        and path.is_file()
    )


def split_suffix(path: str | Path) -> tuple[str, str]:
    """Return the stem and the suffix of `path`, with ".ome.tif" as one suffix."""
    path = Path(path)
    stem = Path(path.stem).stem if _is_ome(path) else path.stem
    return stem, path.name.removeprefix(stem)


def _is_ome(path: str | Path) -> bool:
    return Path(path).name.lower().endswith(_OME_SUFFIXES)


def _plan_output(
    path: str | Path, source_image: ImageFile, size: int, options: WriteOptions
) -> tuple[_Format, ImageFile, float]:
    """Return the output's format and the results of `convert_depth`. `size` is the output's longer side."""
    suffix = Path(path).suffix.lower()
    file_format = next((candidate for candidate in _OUTPUT_FORMATS if suffix in candidate.suffixes), None)
    if file_format is None:
        suffixes = ", ".join(candidate.suffixes[0] for candidate in _OUTPUT_FORMATS)
        raise InputError(f"Cannot write {path}: the name must end in one of {suffixes}.")
    if options.quality is not None and not file_format.supports_quality:
        suffixes = ", ".join(
            candidate.suffixes[0] for candidate in _OUTPUT_FORMATS if candidate.supports_quality
        )
        raise InputError(f"Cannot write {path}: quality applies only to {suffixes}.")
    try:
        output_image, gain = convert_depth(source_image, options.depth)
    except InputError as error:
        raise InputError(f"Cannot write {path}: {error}.") from error
    if feature := _find_unsupported_feature(file_format, output_image, size):
        alternative = source_image.get_default_suffix(options.depth)
        raise InputError(
            f"Cannot write {path}: {file_format.name} cannot store {feature}. Use {alternative}."
        )
    return file_format, output_image, gain


def _find_unsupported_feature(file_format: _Format, image: ImageFile, size: int) -> str | None:
    """Describe the property of `image` that `file_format` cannot store, if any."""
    if file_format.max_bit_depth is None:
        return None
    if len(image.planes) > 1:
        return f"{len(image.planes)} planes"
    if image.bit_depth is None:
        return "floating-point values"
    if image.dtype.kind == "i":
        return "signed values"
    if image.bit_depth > file_format.max_bit_depth:
        return f"{image.bit_depth}-bit values"
    if image.alpha is not None and not file_format.supports_alpha:
        return "transparency"
    return f"more than {file_format.max_size} pixels per side" if size > file_format.max_size else None


def _finalise_metadata(metadata: Metadata, file_format: _Format, options: WriteOptions) -> Metadata:
    """Apply `keep_location`, and add the credits, position and settings to XMP, which every format shares."""
    gps_tags = metadata.gps_tags if options.keep_location else {}
    # If the source's packet is too large for the format, only the added properties are written.
    for source_packet in (metadata.xmp, None):
        packet = xmp.build_packet(
            source_packet,
            author=metadata.author,
            copyright_notice=metadata.copyright,
            keep_location=options.keep_location,
            gps_properties=exif.format_position(gps_tags),
            settings=options.recorded_settings,
        )
        if len(packet or b"") <= file_format.max_xmp_bytes:
            break
    return replace(metadata, gps_tags=gps_tags, xmp=packet)
