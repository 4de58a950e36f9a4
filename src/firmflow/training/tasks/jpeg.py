"""JPEG compression of a training image."""

import io

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image
from torch import Tensor

from firmflow.files.compression import inspect_bitstream


def compress_jpeg(
    y: Tensor, quality: float, rng: Generator, shift_probability: float = 0.3
) -> tuple[Tensor, float]:
    """Encode and decode y, (C, h, w) in [0, 1], sometimes with a shifted block grid.

    Returns the decoded image and its quantisation step, both in y's units.
    """
    pixel_values = (255 * y).round().byte().movedim(0, -1).cpu().numpy()
    top, left = (rng.integers(16, size=2) * (rng.random() < shift_probability)).tolist()
    image = Image.fromarray(np.pad(pixel_values, [(top, 0), (left, 0), (0, 0)], "edge").squeeze())
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=int(quality), subsampling=2 if rng.random() < 0.75 else 0)
    values = torch.from_numpy(np.atleast_3d(np.array(Image.open(buffer)))[top:, left:])
    quantisation_step = inspect_bitstream(buffer.getvalue()).quantisation_step
    assert quantisation_step is not None
    return values.movedim(-1, 0).to(y) / 255, quantisation_step / 255
