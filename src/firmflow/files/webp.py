"""WebP. It is written losslessly unless a quality is given."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from firmflow.files import pillow
from firmflow.files.compression import inspect_bitstream
from firmflow.files.image_file import ImageFile
from firmflow.files.write_options import WriteOptions


def read_image(path: Path) -> ImageFile:
    data = path.read_bytes()
    return pillow.to_image_file(pillow.open_image(data, "WEBP"), compressed=inspect_bitstream(data).is_lossy)


def write_image(file: BinaryIO, samples: np.ndarray, image: ImageFile, options: WriteOptions) -> None:
    # In lossless mode, `quality` is the encoder's effort.
    mode = {"quality": options.quality} if options.quality else {"lossless": True, "method": 1, "quality": 25}
    pillow.save_image(
        file, samples, image.metadata, "WEBP", converts_to_rgb=samples.shape[-1] < 3, exact=True, **mode
    )
