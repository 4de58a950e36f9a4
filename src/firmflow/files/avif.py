"""AVIF. Pillow handles 8 bits and the metadata, and imagecodecs decodes deeper files."""

from pathlib import Path
from typing import BinaryIO

import imagecodecs
import numpy as np

from firmflow.files import pillow, png
from firmflow.files.image_file import ImageFile
from firmflow.files.write_options import WriteOptions

_DEFAULT_QUALITY = 90


def read_image(path: Path) -> ImageFile:
    data = path.read_bytes()
    image, header = pillow.open_image(data, "AVIF"), imagecodecs.avif_info(data)
    return pillow.to_image_file(
        image,
        imagecodecs.avif_decode(data) if header["bitspersample"] > 8 else None,
        chunks=png.make_cicp_chunk(header["primaries"], header["transfer"]),
        bit_depth=header["bitspersample"],
        # The header has no lossless flag, but lossless colour requires the identity matrix.
        compressed=header["matrix"] != imagecodecs.AVIF.MATRIX_COEFFICIENTS.IDENTITY,
    )


def write_image(file: BinaryIO, samples: np.ndarray, image: ImageFile, options: WriteOptions) -> None:
    pillow.save_image(
        file,
        samples,
        image.metadata,
        "AVIF",
        converts_to_rgb=samples.shape[-1] == 2,
        quality=options.quality or _DEFAULT_QUALITY,
        subsampling="4:0:0" if samples.shape[-1] == 1 else "4:4:4",
    )
