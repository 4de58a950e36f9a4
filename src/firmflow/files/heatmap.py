"""Standard deviation output: floats in the data's units, or a heat map with a colour bar."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from firmflow.errors import InputError
from firmflow.files import images
from firmflow.files.atomic import check_destination
from firmflow.files.image_file import ImageFile
from firmflow.files.write_options import WriteOptions

# Black through violet and orange to cream. Lightness is monotonic, so the map is legible in greyscale.
_COLOUR_STOPS = np.array(
    [(0, 0, 8), (60, 16, 110), (150, 40, 115), (230, 85, 70), (252, 170, 50), (252, 250, 190)]
)
PALETTE = np.rint(
    np.stack([np.interp(np.linspace(0, 5, 256), range(6), stops) for stops in _COLOUR_STOPS.T], 1)
).astype(np.uint8)
_MIN_SIZE = 384
_MAX_SIZE = 2048
_TEXT_COLOUR = (40, 40, 40)


def render_heatmap(std: np.ndarray) -> Image.Image:
    """Render the (H, W) standard deviations `std` above a colour bar.

    The range is 0 to the 99.5th percentile, so outliers do not compress it. The map is resized by an
    integer factor to between `_MIN_SIZE` and `_MAX_SIZE` pixels.
    """
    step = max(1, math.isqrt(std.size // 2**18))
    sample = std[::step, ::step]
    sample = sample[np.isfinite(sample) & (sample > 0)]
    max_std = float(np.percentile(sample, 99.5)) if sample.size else 1.0
    palette_indices = np.empty(std.shape, np.uint8)
    for row, target in zip(std, palette_indices, strict=True):
        target[:] = np.fmin(row / max_std, 1).clip(0) * 255 + 0.5
    image = Image.fromarray(palette_indices).reduce(math.ceil(max(std.shape) / _MAX_SIZE))
    zoom = math.ceil(_MIN_SIZE / max(image.size))
    image = image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)

    font_size = max(14, round(max(image.width, image.height * 0.75) / 50))
    width = max(image.width, 26 * font_size)
    canvas = Image.new("RGB", (width, image.height + 6 * font_size), "white")
    canvas.paste(_apply_palette(image), ((width - image.width) // 2, 0))
    _draw_colour_bar(
        canvas,
        image.height + font_size,
        font_size,
        max_std,
        is_saturated=bool(np.fmax.reduce(std, None) > max_std * 1.001),
    )
    return canvas


def compute_channel_rms(std: np.ndarray) -> np.ndarray:
    """Return the (H, W) root mean square over the channels of the (H, W, C) array `std`."""
    plane = np.einsum("hwc,hwc->hw", std, std) / std.shape[-1]
    return np.sqrt(plane, out=plane)


def write_std(
    path: str | Path,
    std: np.ndarray,
    source_image: ImageFile | None = None,
    scale: float = 1,
    options: WriteOptions | None = None,
) -> None:
    """Write (P, H, W, C) standard deviations. A PNG is a heat map of their RMS over the channels.

    Of `options`, only `keep_location` and `settings` apply.
    """
    options = replace(options or WriteOptions(), depth=None, quality=None)
    if _is_heatmap(path, len(std)):
        images.write_rendering(path, np.asarray(render_heatmap(compute_channel_rms(std[0]))), options)
    else:
        images.write_image(path, std, source_image and _make_std_template(source_image), scale, options)


def check_std_writable(path: str | Path, source_image: ImageFile | None = None) -> None:
    """Validate the arguments of `write_std` before the restoration runs."""
    _is_heatmap(path, len(source_image.planes) if source_image else 1)
    check_destination(path)


def _is_heatmap(path: str | Path, plane_count: int) -> bool:
    suffix = Path(path).suffix.lower()
    if suffix not in (".png", ".tif", ".tiff", ".npy"):
        raise InputError(f"Cannot write {path}: error bars go to .tif or .npy, or to .png as a heat map.")
    if suffix == ".png" and plane_count > 1:
        raise InputError(
            f"Cannot write {path}: a heat map cannot show {plane_count} planes. Use .tif or .npy."
        )
    return suffix == ".png"


def _make_std_template(source_image: ImageFile) -> ImageFile:
    """Return a float32 image with the layout and pixel size of `source_image`, and no colour metadata."""
    axes = (
        source_image.axes
        if source_image.alpha is None or source_image.planes.shape[-1] == 3
        else source_image.axes.replace("S", "")
    )
    metadata = source_image.metadata.drop_value_metadata()
    # Only the NaN in the planes matter: they mark no-data.
    planes = np.broadcast_to(np.float32(0), source_image.planes.shape)
    if metadata.nodata is not None:
        planes = np.where(np.isnan(source_image.planes), np.float32("nan"), planes)
    return replace(
        source_image,
        planes=planes,
        alpha=None,
        bit_depth=None,
        stored_dtype=None,
        axes=axes,
        metadata=metadata,
    )


def _apply_palette(palette_indices: Image.Image) -> Image.Image:
    palette_indices.putpalette(PALETTE.tobytes())
    return palette_indices.convert("RGB")


def _draw_colour_bar(canvas: Image.Image, y: int, font_size: int, max_std: float, is_saturated: bool) -> None:
    """Draw a colour bar from 0 to `max_std` with its top edge at row `y`. `font_size` is in pixels."""
    bar_length = min(canvas.width - 5 * font_size, 36 * font_size)
    left = (canvas.width - bar_length) // 2
    canvas.paste(
        _apply_palette(Image.fromarray(np.arange(256, dtype=np.uint8)[None]).resize((bar_length, font_size))),
        (left, y),
    )
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(font_size)
    if is_saturated:
        right = left + bar_length
        draw.polygon(
            [(right, y), (right + font_size, y + font_size // 2), (right, y + font_size - 1)],
            "#fcfabe",
            "#b0b0b0",
        )
    decade = 10 ** math.floor(math.log10(max_std / 5))
    step = next(decade * mantissa for mantissa in (1, 2, 5, 10, 20) if max_std / (decade * mantissa) <= 5)
    for index in range(int(max_std / step + 1e-6) + 1):
        x = left + round(index * step / max_std * (bar_length - 1))
        draw.line([(x, y + font_size), (x, y + 1.3 * font_size)], _TEXT_COLOUR, max(1, font_size // 14))
        draw.text((x, y + 1.4 * font_size), f"{index * step:g}", _TEXT_COLOUR, font, anchor="ma")
    draw.text(
        (canvas.width / 2, y + 3 * font_size),
        "Standard deviation, in the image's units",
        _TEXT_COLOUR,
        font,
        anchor="ma",
    )
