"""JPEG. Pillow opens only 8 bits, so imagecodecs decodes other precisions."""

import struct
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np

from firmflow.errors import InputError
from firmflow.files import iptc, pillow
from firmflow.files.compression import JPEG_FRAME_MARKERS, inspect_bitstream, iterate_jpeg_segments
from firmflow.files.image_file import ImageFile
from firmflow.files.reading import check_pixel_count
from firmflow.files.write_options import WriteOptions

_DEFAULT_QUALITY = 95


def read_image(path: Path) -> ImageFile:
    data = path.read_bytes()
    offsets = [offset for marker, offset, _ in iterate_jpeg_segments(data) if marker in JPEG_FRAME_MARKERS]
    if not offsets:
        raise InputError("it has no JPEG frame header; JPEG-LS is supported only inside DICOM")
    offset = offsets[0]
    bit_depth, height, width = struct.unpack_from(">BHH", data, offset)
    check_pixel_count(width * height)
    is_lossy, quantisation_step = inspect_bitstream(data)
    pixels = None
    if bit_depth != 8:
        # This decoder would fill the missing part with grey.
        if data.rfind(b"\xff\xd9") < offset:
            raise InputError("it is truncated")
        pixels = imagecodecs.jpeg8_decode(data)
        # With the precision byte patched to 8, Pillow can read the metadata.
        data = data[:offset] + b"\x08" + data[offset + 1 :]
    return pillow.to_image_file(
        pillow.open_image(data, "JPEG"),
        pixels,
        bit_depth=bit_depth,
        compressed=is_lossy,
        quantisation_step=quantisation_step,
    )


def write_image(file: BinaryIO, samples: np.ndarray, image: ImageFile, options: WriteOptions) -> None:
    dpi = image.metadata.dpi
    pillow.save_image(
        file,
        samples,
        image.metadata,
        "JPEG",
        quality=options.quality or _DEFAULT_QUALITY,
        subsampling="4:4:4",
        dpi=dpi if dpi and max(dpi) < 2**16 - 1 else (0, 0),
        extra=iptc.build_jpeg_segment(image.metadata.iptc),
    )
