"""Code shared by the formats that Pillow opens: headers, metadata and colour modes."""

import io
import warnings
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from firmflow.errors import InputError
from firmflow.files import exif, iptc
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.reading import ANIMATION_ERROR, MAX_PIXELS, check_pixel_count

# Pillow's default limits reject large photographs, and PNG profiles or XMP over 1 MB. These settings are
# process-wide.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# The keywords that the PNG specification defines, except Software. Others can hide a copy of the GPS tags.
_TEXT_KEYWORDS = (
    "Title",
    "Author",
    "Description",
    "Copyright",
    "Creation Time",
    "Disclaimer",
    "Warning",
    "Source",
    "Comment",
)


def open_image(data: bytes, format_name: str) -> Image.Image:
    """Open a still image in `format_name` and validate its header, without decoding it."""
    try:
        with warnings.catch_warnings(action="error", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=[format_name])
    except Image.DecompressionBombWarning, Image.DecompressionBombError:
        raise InputError(f"it exceeds the limit of {MAX_PIXELS / 1e6:.0f} megapixels") from None
    except Image.UnidentifiedImageError:
        raise InputError(f"its {format_name} header is corrupt or truncated") from None
    check_pixel_count(image.width * image.height)
    # A JPEG's further frames are previews and depth maps.
    if format_name != "JPEG" and getattr(image, "is_animated", False):
        raise InputError(ANIMATION_ERROR)
    return image


def to_image_file(image: Image.Image, pixels: np.ndarray | None = None, **options: Any) -> ImageFile:
    """Convert `image`, using `pixels` if another library decoded it. `options` go to `from_array`."""
    profile = image.info.get("icc_profile")
    if image.mode == "CMYK":
        pixels, profile = convert_cmyk(np.asarray(image), profile), None
    elif pixels is None:
        mode = ("L" if image.mode in ("L", "LA") else "RGB") + "A" * image.has_transparency_data
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    # A PNG's text can follow its pixels, so reading it may load the image and extend `image.info`.
    text = {keyword: str(value) for keyword, value in getattr(image, "text", {}).items()}
    tags = image.getexif()
    x_density, y_density = image.info.get("dpi", (0, 0))
    metadata = Metadata(
        icc_profile=profile,
        chunks=options.pop("chunks", {}),
        text={keyword: text[keyword] for keyword in _TEXT_KEYWORDS if keyword in text},
        xmp=image.info.get("xmp") or _decode_raw_profile(text, "xmp"),
        iptc=image.info.get("photoshop", {}).get(iptc.PHOTOSHOP_RESOURCE_ID)
        or _decode_raw_profile(text, "iptc"),
        author=text.get("Author"),
        copyright=text.get("Copyright"),
        density=(float(x_density), float(y_density)) if x_density > 0 and y_density > 0 else None,
    )
    orientation = tags.get(ExifTags.Base.Orientation, 1)
    return ImageFile.from_array(
        pixels, orientation=orientation, metadata=exif.merge_metadata(tags, metadata), **options
    )


def convert_cmyk(cmyk: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Convert 8-bit (…, W, 4) `cmyk` values to sRGB, using the ICC `profile` if there is one."""
    from PIL import ImageCms

    image = Image.frombytes("CMYK", (cmyk.shape[-2], cmyk[..., 0, 0].size), cmyk.tobytes())
    if profile:
        srgb = ImageCms.createProfile("sRGB")
        rgb = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB")
    else:
        rgb = image.convert("RGB")
    return np.array(rgb).reshape(*cmyk.shape[:-1], 3)


def save_image(
    file: BinaryIO,
    samples: np.ndarray,
    metadata: Metadata,
    format_name: str,
    converts_to_rgb: bool = False,
    **options: Any,
) -> None:
    """Write 8-bit (1, H, W, S) `samples`. If the encoder `converts_to_rgb`, a grey ICC profile is dropped."""
    image = Image.fromarray(samples[0, ..., 0] if samples.shape[-1] == 1 else samples[0])
    profile = None if converts_to_rgb else metadata.icc_profile
    image.save(
        file,
        format_name,
        icc_profile=profile,
        exif=exif.build_block(metadata),
        xmp=metadata.xmp or b"",
        **options,
    )


def _decode_raw_profile(text: dict[str, str], name: str) -> bytes | None:
    """Decode the PNG text in which ImageMagick and GIMP store a block: its name, its length, then hex."""
    try:
        return bytes.fromhex("".join(text.get(f"Raw profile type {name}", "").split()[2:])) or None
    except ValueError:
        return None
