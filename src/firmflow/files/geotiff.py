"""The GeoTIFF and GDAL tags, which map pixel indices to map coordinates."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

PIXEL_SCALE = 33550
TIE_POINTS = 33922
TRANSFORMATION = 34264
KEY_DIRECTORY = 34735
DOUBLE_PARAMETERS = 34736
ASCII_PARAMETERS = 34737
GDAL_METADATA = 42112
GDAL_NODATA = 42113
RPC_COEFFICIENTS = 50844
TAG_TYPES = {
    PIXEL_SCALE: "d",
    TIE_POINTS: "d",
    TRANSFORMATION: "d",
    KEY_DIRECTORY: "H",
    DOUBLE_PARAMETERS: "d",
    ASCII_PARAMETERS: "s",
    GDAL_METADATA: "s",
    RPC_COEFFICIENTS: "d",
}
# (GTRasterTypeGeoKey, stored inline, count, RasterPixelIsPoint)
_PIXEL_IS_POINT_KEY = [1025, 0, 1, 2]
_STATISTICS_ITEM = re.compile(rb'\s*<Item name="STATISTICS_[^>]*>[^<]*</Item>')


def resample_tags(tags: Mapping[int, Any], scale: float, left: int, top: int) -> dict[int, Any]:
    """Return `tags` for the raster cropped at (`left`, `top`), then upscaled by `scale`.

    Raster coordinates become scale·old + shift. GDAL's cached statistics are removed.
    """
    tags = dict(tags)
    corner_shift = -scale * np.array([left, top])
    centre_shift = corner_shift + (scale - 1) / 2
    is_point = _PIXEL_IS_POINT_KEY in np.reshape(tags.get(KEY_DIRECTORY, ()), (-1, 4)).tolist()
    shift = centre_shift if is_point else corner_shift
    if TIE_POINTS in tags:
        tags[TIE_POINTS] = tie_points = np.array(tags[TIE_POINTS], float).reshape(-1, 6)
        tie_points[:, :2] = scale * tie_points[:, :2] + shift
    if PIXEL_SCALE in tags:
        tags[PIXEL_SCALE] = pixel_scale = np.array(tags[PIXEL_SCALE], float)
        pixel_scale[:2] /= scale
    if TRANSFORMATION in tags:
        tags[TRANSFORMATION] = matrix = np.array(tags[TRANSFORMATION], float).reshape(4, 4)
        matrix[:, :2] /= scale
        matrix[:, 3] -= matrix[:, :2] @ shift
    if RPC_COEFFICIENTS in tags:
        # Indices 2 and 3 are the (line, sample) offsets, at pixel centres. 7 and 8 are their scales.
        tags[RPC_COEFFICIENTS] = coefficients = np.array(tags[RPC_COEFFICIENTS], float)
        coefficients[2:4] = scale * coefficients[2:4] + centre_shift[::-1]
        coefficients[7:9] *= scale
    if GDAL_METADATA in tags:
        tags[GDAL_METADATA] = _STATISTICS_ITEM.sub(b"", tags[GDAL_METADATA])
    return tags
