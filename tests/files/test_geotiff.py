import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from firmflow.errors import InputError
from firmflow.files.heatmap import write_std
from firmflow.files.images import WriteOptions, read_image, write_image
from firmflow.files.masks import read_mask

HEIGHTS = np.arange(1, 49).reshape(6, 8)
IS_NODATA = np.add(*np.indices(HEIGHTS.shape)) < 3
NORTH_UP = [(33550, "d", 3, (10, 20, 0)), (33922, "d", 6, (1, 2, 0, 5e5, 46e5, 0))]
ROTATED = [(34264, "d", 16, (8, 6, 0, 5e5, 6, -8, 0, 46e5, 0, 0, 0, 0, 0, 0, 0, 1))]


def write_source(tmp_path, pixels, tags):
    tifffile.imwrite(tmp_path / "in.tif", pixels, extratags=[(*tag, True) for tag in tags])
    return read_image(tmp_path / "in.tif")


def get_map_coordinates(path, column, row):
    """Return the map position of a point whose raster position counts from the image's corner."""
    with tifffile.TiffFile(path) as file:
        tags = file.geotiff_metadata
    if tags["GTRasterTypeGeoKey"] == 2:
        column, row = column - 0.5, row - 0.5
    if "ModelTransformation" in tags:
        return (np.array(tags["ModelTransformation"]) @ [column, row, 0, 1])[:2]
    tie_column, tie_row, _, x, y, _ = tags["ModelTiepoint"]
    return x + (column - tie_column) * tags["ModelPixelScale"][0], y - (row - tie_row) * tags[
        "ModelPixelScale"
    ][1]


@pytest.mark.parametrize("placement", [NORTH_UP, ROTATED], ids=["tie point", "matrix"])
@pytest.mark.parametrize("raster_type", [1, 2], ids=["area", "point"])
@pytest.mark.parametrize(("scale", "left", "top"), [(1, 0, 0), (3, 0, 0), (2, 3, 1)])
def test_map_coordinates_are_preserved(tmp_path, placement, raster_type, scale, left, top):
    keys = (1, 1, 0, 3, 1025, 0, 1, raster_type, 1026, 34737, 4, 0, 3072, 0, 1, 32632)
    tags = [*placement, (34735, "H", 16, keys), (34737, "s", 0, "UTM|")]
    image = write_source(tmp_path, np.float32(HEIGHTS), tags).crop((slice(top, None), slice(left, None)))
    write_image(tmp_path / "out.tif", image.planes.repeat(scale, 1).repeat(scale, 2), image, scale)
    for column, row in [(0, 0), (4, 0), (0, 5)]:
        expected = get_map_coordinates(tmp_path / "in.tif", left + column, top + row)
        actual = get_map_coordinates(tmp_path / "out.tif", scale * column, scale * row)
        assert_allclose(actual, expected, rtol=0, atol=1e-6)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert (file.pages[0].tags.valueof(34735), file.pages[0].tags.valueof(34737)) == (keys, "UTM|")


def test_rpc_offsets_are_scaled_and_statistics_are_dropped(tmp_path):
    items = '<GDALMetadata><Item name="UNITTYPE">m</Item>{}</GDALMetadata>'
    statistics = '<Item name="STATISTICS_MEAN" sample="0">3</Item>'
    tags = [(50844, "d", 92, tuple(range(92))), (42112, "s", 0, items.format(statistics))]
    image = write_source(tmp_path, np.float32(HEIGHTS), tags)
    write_image(tmp_path / "out.tif", image.planes.repeat(2, 1).repeat(2, 2), image, 2)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert file.pages[0].tags.valueof(50844)[:10] == (0, 1, 4.5, 6.5, 4, 5, 6, 14, 16, 9)
        assert file.pages[0].tags.valueof(42112) == items.format("")


@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("f4", "-9999"), ("f4", "-3.4028235e+38"), ("f8", "nan"), ("i2", "-32768"), ("u1", "0")],
)
def test_nodata_is_read_as_nan_and_written_back(tmp_path, dtype, nodata):
    pixels = np.where(IS_NODATA, float(nodata), HEIGHTS).astype(dtype)
    image = write_source(tmp_path, pixels, [(42113, "s", 0, nodata)])
    assert_array_equal(image.planes[0, ..., 0], np.where(IS_NODATA, np.nan, HEIGHTS))
    restored = np.kron(HEIGHTS, np.ones((2, 2)))[None, ..., None]
    write_image(tmp_path / "out.tif", restored, image, 2)
    with tifffile.TiffFile(tmp_path / "out.tif") as file:
        assert_array_equal(file.asarray(), pixels.repeat(2, 0).repeat(2, 1), strict=True)
        assert_array_equal(float(file.pages[0].tags.valueof(42113)), float(nodata))
    write_std(tmp_path / "std.tif", restored, image, 2)
    assert_array_equal(np.isnan(tifffile.imread(tmp_path / "std.tif"))[::2, ::2], IS_NODATA)


@pytest.mark.parametrize(("nodata", "value", "expected"), [(0, -2, 1), (255, 300, 254), (99, 98.8, 98)])
def test_valid_pixel_is_not_rounded_to_nodata(tmp_path, nodata, value, expected):
    image = write_source(tmp_path, np.uint8(HEIGHTS), [(42113, "s", 0, str(nodata))])
    write_image(tmp_path / "out.tif", np.full(image.planes.shape, value), image)
    assert (tifffile.imread(tmp_path / "out.tif") == expected).all()


def test_filled_nodata_is_not_written_back(tmp_path):
    image = write_source(tmp_path, np.uint8(HEIGHTS * ~IS_NODATA), [(42113, "s", 0, "0")])
    write_image(tmp_path / "out.tif", HEIGHTS[None, ..., None], image.mark_filled(HEIGHTS == 1))
    assert_array_equal(tifffile.imread(tmp_path / "out.tif") == 0, IS_NODATA & (HEIGHTS != 1))


def test_nodata_in_mask_is_unmarked(tmp_path):
    write_source(tmp_path, np.uint8(~IS_NODATA), [(42113, "s", 0, "0")])
    assert_array_equal(read_mask(tmp_path / "in.tif"), ~IS_NODATA)


def test_depth_that_cannot_store_nodata_is_rejected(tmp_path):
    image = write_source(tmp_path, np.float32(HEIGHTS), [(42113, "s", 0, "-9999")])
    with pytest.raises(InputError, match="no-data value -9999"):
        write_image(tmp_path / "out.tif", image.planes, image, options=WriteOptions(depth=8))
