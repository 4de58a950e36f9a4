"""IPTC IIM blocks, which JPEG and TIFF files carry."""

import struct

from firmflow.files.reading import decode_text

PHOTOSHOP_RESOURCE_ID = 0x0404
_BY_LINE = (2, 80)
_COPYRIGHT_NOTICE = (2, 116)
_DATASET_HEADER = struct.Struct(">BBBH")
_DATASET_MARKER = 0x1C


def read_credits(block: bytes | None) -> tuple[str | None, str | None]:
    """Return the author and the copyright notice."""
    values: dict[tuple[int, int], list[str]] = {_BY_LINE: [], _COPYRIGHT_NOTICE: []}
    block, offset = block or b"", 0
    while offset + _DATASET_HEADER.size <= len(block) and block[offset] == _DATASET_MARKER:
        _, record, dataset, length = _DATASET_HEADER.unpack_from(block, offset)
        offset += _DATASET_HEADER.size + length
        if (record, dataset) in values:
            values[record, dataset].append(decode_text(block[offset - length : offset]))
    return "; ".join(values[_BY_LINE]) or None, "; ".join(values[_COPYRIGHT_NOTICE]) or None


def build_jpeg_segment(block: bytes | None) -> bytes:
    """Return the APP13 segment for `block`, or no bytes if `block` is absent or exceeds a segment's size."""
    if not block or len(block) > 65500:
        return b""
    payload = b"Photoshop 3.0\x008BIM" + struct.pack(">HHI", PHOTOSHOP_RESOURCE_ID, 0, len(block))
    payload += block + bytes(len(block) % 2)
    return b"\xff\xed" + struct.pack(">H", len(payload) + 2) + payload
