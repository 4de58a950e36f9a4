"""EXIF blocks, and their merging with XMP, IPTC and PNG text into `Metadata`."""

import re
import struct
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as Tag
from PIL.Image import Exif

from firmflow.files import iptc, xmp
from firmflow.files.metadata import Metadata
from firmflow.files.reading import decode_text

# These tags are invalid for the output. MakerNote contains offsets into the source file. It, and XMP that is
# nested in EXIF, can also contain the position.
_STALE_TAGS = (
    *(Tag.Orientation, Tag.XResolution, Tag.YResolution, Tag.ResolutionUnit, Tag.MakerNote, Tag.XMLPacket),
    *(Tag.ImageWidth, Tag.ImageLength, Tag.ExifImageWidth, Tag.ExifImageHeight),
)


def parse_block(block: bytes | None) -> Exif:
    exif = Exif()
    exif.load(block or b"")
    return exif


def merge_metadata(exif: Exif, metadata: Metadata) -> Metadata:
    """Return `metadata` with the contents of `exif`, and with the credits from whichever source has them."""
    camera_tags = dict(exif.get_ifd(IFD.Exif))
    if IFD.Interop in camera_tags:
        camera_tags[IFD.Interop] = exif.get_ifd(IFD.Interop)
    image_tags = _select_tags(
        {tag: value for tag, value in exif.items() if tag not in (IFD.Exif, IFD.GPSInfo)}
    )
    if camera_tags := _select_tags(camera_tags):
        image_tags[IFD.Exif] = camera_tags
    authors, notices = zip(
        xmp.read_credits(metadata.xmp),
        (metadata.author, metadata.copyright),
        (decode_text(image_tags.get(Tag.Artist)), decode_text(image_tags.get(Tag.Copyright))),
        iptc.read_credits(metadata.iptc),
        strict=True,
    )
    return replace(
        metadata,
        exif=_serialise_tags(image_tags),
        gps_tags=dict(exif.get_ifd(IFD.GPSInfo)),
        author=next(filter(None, authors), None),
        copyright=next(filter(None, notices), None),
        capture_date=metadata.capture_date
        or find_date(exif.get_ifd(IFD.Exif).get(Tag.DateTimeOriginal), exif.get(Tag.DateTime)),
    )


def build_block(metadata: Metadata) -> bytes:
    """Return the output's EXIF block: the input's, or else its capture date, and any GPS tags."""
    block = metadata.exif
    if not block and metadata.capture_date:
        block = _serialise_tags({IFD.Exif: {Tag.DateTimeOriginal: metadata.capture_date}})
    if metadata.gps_tags:
        exif = parse_block(block)
        exif[IFD.GPSInfo] = dict(metadata.gps_tags)
        return exif.tobytes()
    return block or b""


def has_exposure_time(block: bytes | None) -> bool:
    """Return whether a camera wrote the block. Scanners and editors give a make or a date, but no exposure."""
    return Tag.ExposureTime in parse_block(block).get_ifd(IFD.Exif)


def find_date(*candidates: object) -> str | None:
    """Return the first candidate in EXIF date format. Cameras also write blanks and free text."""
    matches = (re.match(r"\d{4}:\d\d:\d\d \d\d:\d\d:\d\d", str(candidate)) for candidate in candidates)
    return next((match[0] for match in matches if match), None)


def format_position(gps_tags: Mapping[int, Any]) -> dict[str, str]:
    """Return the latitude and longitude as XMP properties, in the form "51,28.633333N"."""
    properties = {}
    for tag, reference_tag in (
        (GPS.GPSLatitude, GPS.GPSLatitudeRef),
        (GPS.GPSLongitude, GPS.GPSLongitudeRef),
    ):
        match gps_tags.get(tag), gps_tags.get(reference_tag):
            case (degrees, minutes, seconds), "N" | "S" | "E" | "W" as hemisphere:
                degrees, minutes = divmod(60 * float(degrees) + float(minutes) + float(seconds) / 60, 60)
                properties[tag.name] = f"{degrees:.0f},{minutes:.6f}{hemisphere}"
    return properties


def _select_tags(tags: Mapping[int, Any]) -> dict[int, Any]:
    """Remove the stale tags, and restore the bytes of strings. Pillow would write "©" back as "?"."""
    return {
        tag: value.encode("latin-1", "replace") if isinstance(value, str) and not value.isascii() else value
        for tag, value in tags.items()
        if tag not in _STALE_TAGS
    }


def _serialise_tags(tags: Mapping[int, Any]) -> bytes | None:
    exif = Exif()
    exif.update(tags)
    try:
        return exif.tobytes() if tags else None
    except struct.error, TypeError, ValueError, AttributeError:
        # Some cameras give a tag the wrong type, which Pillow reads but cannot write. The pixels are valid.
        return None
