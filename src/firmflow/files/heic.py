"""HEIC input, through the optional pillow-heif."""

from pathlib import Path

import numpy as np

from firmflow.files import exif, png
from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.files.reading import check_pixel_count, import_optional_dependency


def read_image(path: Path) -> ImageFile:
    image = import_optional_dependency("pillow_heif", "heic").open_heif(
        path, convert_hdr_to_8bit=False, hdr_to_16bit=False
    )
    check_pixel_count(image.size[0] * image.size[1])
    info, nclx = image.info, image.info.get("nclx_profile")
    metadata = Metadata(
        icc_profile=info.get("icc_profile"),
        chunks=png.make_cicp_chunk(nclx["color_primaries"], nclx["transfer_characteristics"]) if nclx else {},
        xmp=info.get("xmp"),
    )
    # libheif has already applied the orientation, so the EXIF tag is ignored.
    return ImageFile.from_array(
        np.asarray(image),
        bit_depth=info["bit_depth"],
        compressed=True,
        premultiplied=image.premultiplied_alpha,
        metadata=exif.merge_metadata(exif.parse_block(info["exif"]), metadata),
    )
