"""Whether a compressed bitstream is lossy, from its header. Most codecs have both modes."""

import statistics
import struct
from collections.abc import Iterator
from typing import NamedTuple

import imagecodecs

_START_OF_SCAN = 0xDA
_QUANTISATION_TABLES = 0xDB
_JPEG_LS_FRAME = 0xF7
_LOSSLESS_FRAMES = {0xC3, 0xC7, 0xCB, 0xCF}
JPEG_FRAME_MARKERS = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}


class Compression(NamedTuple):
    """The values of `ImageFile.compressed` and `ImageFile.quantisation_step`."""

    is_lossy: bool
    quantisation_step: float | None = None


def inspect_bitstream(data: bytes, jpeg_tables: bytes | None = None) -> Compression:
    """Inspect a JPEG, JPEG-LS, JPEG 2000, JPEG XL, JPEG XR or WebP bitstream. Any other counts as lossless.

    `jpeg_tables` is the TIFF tag with the tables that the file's JPEG segments share.
    """
    if data.startswith(b"\xff\xd8"):
        return _inspect_jpeg(jpeg_tables[:-2] + data[2:] if jpeg_tables else data)
    if imagecodecs.jpeg2k_check(data):
        return Compression(not imagecodecs.jpeg2k_info(data)["reversible"])
    if imagecodecs.jpegxl_check(data):
        # A jbrd box marks a recompressed JPEG, which is lossy without being in the XYB colour space.
        return Compression(imagecodecs.jpegxl_info(data)["xyb"] or b"jbrd" in read_jpegxl_boxes(data))
    if data.startswith(b"II\xbc"):
        return Compression(_is_lossy_jpegxr(data))
    if imagecodecs.webp_check(data):
        return Compression(not imagecodecs.webp_info(data)["lossless"])
    return Compression(False)


def iterate_jpeg_segments(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    """Yield the (marker, payload offset, payload) of each segment, up to the first scan header."""
    offset, marker = 2, 0
    while marker != _START_OF_SCAN:
        offset = data.index(b"\xff", offset)
        marker, length = struct.unpack_from(">xBH", data, offset)
        if marker in (0x00, 0xFF):
            offset += 1
        else:
            yield marker, offset + 4, data[offset + 4 : offset + 2 + length]
            offset += 2 + length


def read_jpegxl_boxes(data: bytes) -> dict[bytes, memoryview]:
    """Return the payloads of a JPEG XL container's boxes, by type. A bare codestream has none."""
    boxes, offset = {}, 0
    while data[4:8] == b"JXL " and offset + 8 <= len(data):
        (size, box_type), header_size = struct.unpack_from(">I4s", data, offset), 8
        if size == 1:
            (size,), header_size = struct.unpack_from(">Q", data, offset + 8), 16
        end = offset + size if size else len(data)
        payload = memoryview(data)[offset + header_size : end]
        if box_type == b"brob":
            box_type, payload = bytes(payload[:4]), memoryview(imagecodecs.brotli_decode(payload[4:]))
        boxes[box_type], offset = payload, end
    return boxes


def _inspect_jpeg(data: bytes) -> Compression:
    tables, frame_marker, frame = {}, 0, b""
    for marker, _, payload in iterate_jpeg_segments(data):
        if marker in JPEG_FRAME_MARKERS or marker == _JPEG_LS_FRAME:
            frame_marker, frame = marker, payload
        while marker == _QUANTISATION_TABLES and payload:
            precision, table_index = divmod(payload[0], 16)
            table = struct.Struct(">x64H" if precision else ">x64B")
            tables[table_index], payload = table.unpack_from(payload), payload[table.size :]
    # The scan header ends with JPEG-LS's error bound, one other byte, and the point transform.
    error_bound, point_transform = payload[-3], payload[-1] & 15
    if frame_marker == _JPEG_LS_FRAME:
        return Compression(error_bound > 0)
    if frame_marker in _LOSSLESS_FRAMES:
        return Compression(point_transform > 0)
    # CMYK has no luminance. JPEG's DCT is orthonormal, so the table is in the units of the pixels.
    component_count, luminance_table = frame[5], tables.get(frame[8])
    if component_count > 3 or not luminance_table or not all(luminance_table):
        return Compression(True)
    return Compression(True, statistics.geometric_mean(luminance_table))


def _is_lossy_jpegxr(data: bytes) -> bool:
    """Return the plane header's SCALED_FLAG, which jxrlib sets exactly when it quantises 8 or 16-bit data."""
    offset = data.index(b"WMPHOTO\0") + 8
    has_tiles, has_window = data[offset + 1] & 0x80, data[offset + 2] & 0x20
    tile_field_size = 1 if data[offset + 2] & 0x80 else 2
    offset += 4 + 4 * tile_field_size
    if has_tiles:
        offset += 3 + tile_field_size * sum(divmod(int.from_bytes(data[offset : offset + 3]), 2**12))
    return bool(data[offset + (3 if has_window else 0)] & 0x10)
