"""PNG. Pillow reads 16-bit colour as 8 bits and cannot write it, so libpng does both."""

import logging
import struct
import zlib
from pathlib import Path
from typing import BinaryIO

import numpy as np
from imagecodecs import PNG, png_decode, png_encode
from PIL.PngImagePlugin import putchunk

from firmflow.files import exif, pillow
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import METRES_PER_UNIT, Metadata
from firmflow.files.reading import check_pixel_count
from firmflow.files.write_options import WriteOptions

_COLOUR_CHUNKS = (b"cICP", b"gAMA", b"cHRM", b"sRGB")
_HEADER_END = 33
# libpng logs warnings for valid files, including every interlaced one. Suppress them.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


def read_image(path: Path) -> ImageFile:
    data = path.read_bytes()
    header = _read_header_chunks(data)
    width, height, stored_bits = struct.unpack_from(">IIB", header[b"IHDR"])
    check_pixel_count(width * height)
    image = pillow.open_image(data, "PNG")
    chunks = {name: header[name] for name in _COLOUR_CHUNKS if name in header}
    if stored_bits == 8:
        return pillow.to_image_file(image, chunks=chunks)
    # Below 8 bits, Pillow misses a grey image's transparent level.
    pixels, significant_bits = png_decode(data), max(header.get(b"sBIT", [16]))
    if stored_bits == 16 and 8 < significant_bits < 16:
        unscaled = pixels >> (16 - significant_bits)
        # sBIT can be wrong, so it is used only if the low bits carry no information.
        if np.array_equal(_expand_bit_depth(unscaled, significant_bits), pixels):
            return pillow.to_image_file(image, unscaled, chunks=chunks, bit_depth=significant_bits)
    return pillow.to_image_file(image, pixels, chunks=chunks)


def write_image(file: BinaryIO, samples: np.ndarray, image: ImageFile, options: WriteOptions) -> None:
    pixels, metadata, chunks = samples[0], image.metadata, dict(image.metadata.chunks)
    if image.bit_depth and image.bit_depth < 8 * pixels.itemsize:
        pixels, chunks[b"sBIT"] = (
            _expand_bit_depth(pixels, image.bit_depth),
            bytes([image.bit_depth] * pixels.shape[-1]),
        )
    if metadata.icc_profile:
        chunks.pop(b"sRGB", None)
        chunks[b"iCCP"] = b"ICC profile\0\0" + zlib.compress(metadata.icc_profile)
    if metadata.dpi and max(metadata.dpi) / METRES_PER_UNIT["inch"] < 2**31:
        chunks[b"pHYs"] = struct.pack(
            ">IIB", *(round(dpi / METRES_PER_UNIT["inch"]) for dpi in metadata.dpi), 1
        )
    if exif_block := exif.build_block(metadata):
        chunks[b"eXIf"] = exif_block.removeprefix(b"Exif\0\0")
    # On a photograph this takes under half the time of deflate's level 3, for a file a quarter larger.
    encoded = memoryview(png_encode(pixels, 1, strategy=PNG.STRATEGY.RLE, filter=PNG.FILTER.PAETH))
    file.write(encoded[:_HEADER_END])
    for name, content in [*chunks.items(), *_build_text_chunks(metadata)]:
        putchunk(file, name, content)
    file.write(encoded[_HEADER_END:])


def make_cicp_chunk(primaries: int, transfer: int) -> dict[bytes, bytes]:
    """Return the cICP chunk for these H.273 codes, unless they are sRGB's, (1, 13), or unspecified, 2."""
    if 2 in (primaries, transfer) or (primaries, transfer) == (1, 13):
        return {}
    return {b"cICP": bytes([primaries, transfer, 0, 1])}


def _build_text_chunks(metadata: Metadata) -> list[tuple[bytes, bytes]]:
    """Return tEXt chunks for ASCII text, and uncompressed iTXt chunks for other text and XMP."""
    fields = {"Author": metadata.author, "Copyright": metadata.copyright, **metadata.text}
    chunks = [
        (b"tEXt", f"{keyword}\0{text}".encode())
        if text.isascii()
        else (b"iTXt", keyword.encode() + bytes(5) + text.encode())
        for keyword, text in fields.items()
        if text
    ]
    if metadata.xmp:
        chunks.append((b"iTXt", b"XML:com.adobe.xmp" + bytes(5) + metadata.xmp))
    return chunks


def _read_header_chunks(data: bytes) -> dict[bytes, bytes]:
    """Return the chunks before IDAT, by name. Pillow does not expose all of them."""
    chunks: dict[bytes, bytes] = {}
    offset = 8
    while True:
        length, name = struct.unpack_from(">I4s", data, offset)
        if name == b"IDAT":
            return chunks
        chunks[name] = data[offset + 8 : offset + 8 + length]
        offset += length + 12


def _expand_bit_depth(pixels: np.ndarray, significant_bits: int) -> np.ndarray:
    """Scale `significant_bits` values to the dtype's full range by bit replication, as PNG specifies."""
    shift = 8 * pixels.itemsize - significant_bits
    expanded = pixels << shift
    expanded |= expanded >> significant_bits
    return expanded
