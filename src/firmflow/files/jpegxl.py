"""JPEG XL, through imagecodecs. It is written losslessly unless a quality is given."""

import struct
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np
from imagecodecs import JPEGXL

from firmflow.errors import InputError
from firmflow.files import exif
from firmflow.files.compression import inspect_bitstream, read_jpegxl_boxes
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.reading import ANIMATION_ERROR, check_pixel_count
from firmflow.files.write_options import WriteOptions


def read_image(path: Path) -> ImageFile:
    data = path.read_bytes()
    header = imagecodecs.jpegxl_info(data, planar=False)
    if header["frames"] > 1:
        raise InputError(ANIMATION_ERROR)
    if header["extrachannels"] not in ((), (JPEGXL.CHANNEL.ALPHA,)):
        raise InputError("it has extra channels other than alpha; convert it to TIFF")
    check_pixel_count(header["shape"][0] * header["shape"][1])
    boxes = read_jpegxl_boxes(data)
    # An Exif box starts with the offset of its TIFF header.
    exif_box = bytes(boxes.get(b"Exif", b""))
    tags = exif.parse_block(exif_box[4 + int.from_bytes(exif_box[:4]) :])
    metadata = Metadata(icc_profile=header["iccprofile"], xmp=bytes(boxes.get(b"xml ", b"")) or None)
    # The decoder applies the codestream's orientation, which takes precedence over the EXIF tag.
    image = ImageFile.from_array(
        imagecodecs.jpegxl_decode(data, planar=False),
        bit_depth=header["bitspersample"],
        compressed=inspect_bitstream(data).is_lossy,
        metadata=exif.merge_metadata(tags, metadata),
    )
    return replace(image, suffix=".png" if image.bit_depth else ".tif")


def write_image(file: BinaryIO, samples: np.ndarray, image: ImageFile, options: WriteOptions) -> None:
    sample_count, metadata = samples.shape[-1], image.metadata
    file.write(
        imagecodecs.jpegxl_encode(
            samples[0, ..., 0] if sample_count == 1 else samples[0],
            options.quality,
            effort=3,
            photometric="rgb" if sample_count >= 3 else "gray",
            hasalpha=image.alpha is not None,
            bitspersample=image.bit_depth,
            frames=False,
            iccprofile=metadata.icc_profile,
            usecontainer=True,
        )
    )
    exif_block = exif.build_block(metadata).removeprefix(b"Exif\0\0")
    for box_type, payload in ((b"Exif", exif_block and bytes(4) + exif_block), (b"xml ", metadata.xmp)):
        if payload:
            file.write(struct.pack(">I4s", len(payload) + 8, box_type) + payload)
