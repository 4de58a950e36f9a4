"""8-bit previews of images with any value range."""

import io
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from firmflow.files import heatmap

# Bounds the size of the float64 temporaries.
_BLOCK_ROW_COUNT = 16


def compute_display_range(image: np.ndarray) -> tuple[float, float]:
    """Return the black and white levels of an (H, W, C) image: its 0.1 and 99.9 percentiles."""
    stride = max(1, math.isqrt(image.size // 2**18))
    sample = _to_real(image[::stride, ::stride])
    sample = sample[np.isfinite(sample)]
    low, high = np.percentile(sample, [0.1, 99.9]).tolist() if sample.size else (0, 0)
    return low, high if high > low else low + 1


def quantise_for_display(image: np.ndarray, display_range: tuple[float, float]) -> np.ndarray:
    """Map the (black, white) `display_range` of an (H, W, C) image to 0 and 255. NaN is treated as 0."""
    black, white = display_range
    if image.dtype == np.uint8 and display_range == (0, 255):
        return image
    pixels = np.empty(image.shape, np.uint8)
    for start in range(0, len(image), _BLOCK_ROW_COUNT):
        rows = slice(start, start + _BLOCK_ROW_COUNT)
        values = _to_real(image[rows]).astype(np.float64)
        values[np.isnan(values)] = 0
        pixels[rows] = ((values - black) / (white - black)).clip(0, 1) * 255 + 0.5
    return pixels


def render_preview(
    image: np.ndarray, display_range: tuple[float, float], max_size: int = 2048
) -> Image.Image:
    """Render an (H, W, C) image, downsampled by an integer factor to at most `max_size` per side."""
    pixels = quantise_for_display(image if image.shape[2] == 3 else image[..., :1], display_range)
    preview = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
    return preview.reduce(math.ceil(max(preview.size) / max_size))


def render_overview(images: Sequence[np.ndarray], std: np.ndarray | None) -> bytes:
    """Return a PNG of (H, W, C) `images` in the first one's display range, and the heat map of `std`."""
    display_range = compute_display_range(images[0])
    panels = [render_preview(image, display_range) for image in images]
    if std is not None:
        panels.insert(1, heatmap.render_heatmap(heatmap.compute_channel_rms(std)))
    width = 384
    panels = [
        panel.resize((width, max(1, min(2048, round(panel.height * width / panel.width)))))
        for panel in panels
    ]
    canvas = Image.new("RGB", ((width + 8) * len(panels) - 8, max(panel.height for panel in panels)), "white")
    for i, panel in enumerate(panels):
        canvas.paste(panel, ((width + 8) * i, 0))
    file = io.BytesIO()
    canvas.save(file, "PNG")
    return file.getvalue()


def _to_real(values: np.ndarray) -> np.ndarray:
    return np.abs(values) if np.iscomplexobj(values) else values
