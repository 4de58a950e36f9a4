"""Rasterise brush strokes at the image's resolution."""

from collections.abc import Iterable
from typing import Annotated, Literal

import numpy as np
from PIL import Image, ImageDraw
from pydantic import BaseModel, Field

type MaskName = Literal["missing", "region"]
type Coordinate = Annotated[float, Field(ge=-1e7, le=1e7)]


class Stroke(BaseModel, frozen=True):
    """`points`, each (x, y), and `radius` are in the input's pixels. The first pixel's centre is (0.5, 0.5)."""

    tool: MaskName | Literal["erase"]
    points: tuple[tuple[Coordinate, Coordinate], ...]
    radius: float = Field(ge=0, le=1e5)


def rasterise_strokes(strokes: Iterable[Stroke], name: MaskName, size: tuple[int, int]) -> np.ndarray | None:
    """Return the boolean mask `name`, of `size` (H, W), or None if it is empty. Erasing applies to every mask."""
    if not (strokes := [stroke for stroke in strokes if stroke.tool in (name, "erase")]):
        return None
    mask = Image.new("L", size[::-1])
    draw = ImageDraw.Draw(mask)
    for stroke in strokes:
        # Pillow truncates coordinates, which would shift every stroke up and to the left.
        points = [(round(x - 0.5), round(y - 0.5)) for x, y in stroke.points]
        radius, fill = round(stroke.radius), int(stroke.tool == name)
        draw.line(points, fill, 2 * radius + 1)
        draw.point(points, fill)
        for point in points:
            draw.circle(point, radius, fill, fill)
    return np.asarray(mask, bool) if mask.getbbox() else None
