import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from firmflow.errors import InputError
from firmflow.files.heatmap import write_std
from firmflow.files.images import WriteOptions, read_image, split_suffix, write_image

STACK = np.random.default_rng(0).integers(0, 60000, (2, 3, 8, 10), np.uint16)
COLOUR = STACK.transpose(0, 2, 3, 1)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in.tif"


def write_upscaled(source, name="out.tif", depth=None):
    image, target = read_image(source), source.with_name(name)
    write_image(
        target,
        image.planes.repeat(2, 1).repeat(2, 2).astype(np.float32),
        image,
        scale=2,
        options=WriteOptions(depth),
    )
    return tifffile.TiffFile(target)


@pytest.mark.parametrize(
    ("array", "options", "planes"),
    [
        (STACK, {"photometric": "minisblack", "byteorder": ">"}, (6, 8, 10, 1)),
        (STACK, {"photometric": "rgb", "planarconfig": "separate"}, (2, 8, 10, 3)),
        (STACK[0], {"photometric": "minisblack", "planarconfig": "separate"}, (3, 8, 10, 1)),
        (STACK[0], {"photometric": "minisblack", "metadata": None, "compression": "lzw"}, (3, 8, 10, 1)),
        (STACK[0, 0, ..., None], {}, (1, 8, 10, 1)),
        (STACK[:1, :1], {}, (1, 8, 10, 1)),
        (COLOUR, {"photometric": "minisblack", "planarconfig": "contig"}, (6, 8, 10, 1)),
        (COLOUR, {"photometric": "rgb", "bigtiff": True}, (2, 8, 10, 3)),
        (COLOUR, {"photometric": "rgb", "ome": True}, (2, 8, 10, 3)),
        (COLOUR.astype(np.uint8), {"imagej": True}, (2, 8, 10, 3)),
    ],
)
def test_round_trip_preserves_stack_and_channel_layout(source, array, options, planes):
    tifffile.imwrite(source, array, **options)
    image = read_image(source)
    assert image.planes.shape == planes
    with write_upscaled(source) as file:
        subsampling = tuple(slice(None, None, 2 if length in (8, 10) else 1) for length in array.shape)
        assert_array_equal(file.asarray()[subsampling], array, strict=True)
    write_std(source.with_name("std.tif"), image.planes / 7, image)
    assert_array_equal(
        read_image(source.with_name("std.tif")).planes, np.float32(image.planes / 7), strict=True
    )


def test_imagej_calibration_is_kept(source):
    fields = {"axes": "ZCYX", "unit": "um", "spacing": 0.7, "Labels": list("abcdef")}
    tifffile.imwrite(source, STACK, imagej=True, resolution=(4, 5), metadata=fields)
    with write_upscaled(source) as file:
        assert (file.series[0].axes, file.pages[0].resolution) == ("ZCYX", (8, 10))
        assert all(file.imagej_metadata[name] == fields[name] for name in ("unit", "spacing", "Labels"))


def test_ome_calibration_is_kept(source):
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3.0}
    names, date = ["DAPI", "GFP", "561"], "2024-05-17T09:30:00"
    fields = {"axes": "ZCYX", "Channel": {"Name": names}, "AcquisitionDate": date, **sizes}
    tifffile.imwrite(source, STACK, ome=True, photometric="minisblack", metadata=fields)
    with write_upscaled(source) as file:
        image = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]
        assert (file.series[0].axes, image["AcquisitionDate"]) == ("ZCYX", date)
    assert [image["Pixels"][name] for name in sizes] == [0.25, 0.125, 3]
    assert [str(channel["Name"]) for channel in image["Pixels"]["Channel"]] == names


def test_appended_pages_are_a_stack_unless_they_differ(source):
    for plane in STACK[0]:
        tifffile.imwrite(source, plane, append=True)
    tifffile.imwrite(source, STACK[0, 0, :3, :3], append=True, subfiletype=1)
    assert_array_equal(read_image(source).planes[..., 0], STACK[0])
    tifffile.imwrite(source, STACK[0, 0, :5], append=True)
    with pytest.raises(InputError, match="different sizes"):
        read_image(source)


def test_stack_truncated_between_pages_is_rejected(source):
    first, *others = map(Image.fromarray, STACK[0])
    first.save(source, save_all=True, append_images=others)
    with tifffile.TiffFile(source) as file:
        end = file.pages[2].offset
    source.write_bytes(source.read_bytes()[:end])
    with pytest.raises(InputError, match="truncated"):
        read_image(source)


def test_miniswhite_is_inverted(source):
    tifffile.imwrite(source, STACK[0, 0], photometric="miniswhite")
    assert_array_equal(read_image(source).planes[0, ..., 0], 65535 - STACK[0, 0])


def test_4_bit_values_are_scaled_to_8_bits(source):
    tifffile.imwrite(source, np.uint8([[0, 1, 15, 15]]), bitspersample=4)
    assert (read_image(source).planes.ravel().tolist(), read_image(source).bit_depth) == (
        [0, 17, 255, 255],
        8,
    )


def test_premultiplied_alpha_is_undone(source):
    pixels = np.uint8([[[10, 20, 40, 51], [0, 0, 0, 0]]])
    tifffile.imwrite(source, pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert read_image(source).planes.tolist() == [[[[50, 100, 200], [0, 0, 0]]]]


def test_jpeg_compression_is_lossy_rgb(source):
    tifffile.imwrite(source, np.full((16, 16, 3), (200, 50, 10), np.uint8), compression="jpeg")
    assert read_image(source).compressed
    assert np.abs(read_image(source).planes - np.array([200, 50, 10])).max() <= 2


def test_unsupported_colour_space_is_rejected(source):
    Image.new("LAB", (4, 4)).save(source)
    with pytest.raises(InputError, match="CIELAB"):
        read_image(source)


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_imagej_stack_with_unescaped_unit_and_unnamed_axis(source, encoding):
    description = "ImageJ=1.53\nimages=3\nunit=µm\n".encode(encoding)
    options = {"metadata": None, "resolution": (4, 4), "photometric": "minisblack"}
    tifffile.imwrite(source, STACK[0], description=description, **options)
    with write_upscaled(source) as file:
        assert (file.series[0].axes, file.imagej_metadata["unit"]) == ("ZYX", "µm")
        assert "unit=\\u00B5m" in file.pages[0].description.splitlines()


def test_ome_positions_are_separate_series_with_equal_pixel_size(source):
    def write_positions(sizes):
        with tifffile.TiffWriter(source, ome=True) as file:
            for i, size in enumerate(sizes):
                fields = {"axes": "TZCYX", "PhysicalSizeX": size, "PhysicalSizeY": size}
                file.write(np.stack([STACK, STACK]) + i, photometric="minisblack", metadata=fields)

    write_positions([0.5, 0.5])
    with write_upscaled(source) as file:
        assert [each.axes for each in file.series] == ["TZCYX"] * 2
        assert_array_equal(file.series[1].asarray()[0, ..., ::2, ::2], STACK + 1)
        assert file.ome_metadata.count('PhysicalSizeX="0.25"') == 2
    write_positions([0.5, 0.6])
    with pytest.raises(InputError, match="different pixel sizes"):
        read_image(source)


def test_resolution_in_micrometres_is_preserved(source):
    tifffile.imwrite(source, STACK[0, 0], resolution=(2, 2), resolutionunit="micrometer")
    with write_upscaled(source) as file:
        assert file.pages[0].get_resolution("micrometer") == pytest.approx((4, 4))


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (STACK[0, 0].astype(np.float32), {"photometric": "miniswhite"}),
        (COLOUR[0][..., [0, 1, 2, 0]], {"photometric": "rgb", "extrasamples": ["unspecified"]}),
    ],
)
def test_photometric_interpretation_is_preserved(source, array, options):
    tifffile.imwrite(source, array, **options)
    with write_upscaled(source) as file, tifffile.TiffFile(source) as original:
        new, old = ((each.pages[0].photometric, each.pages[0].extrasamples) for each in (file, original))
        assert new == old
        assert_array_equal(file.asarray()[::2, ::2], array)


INVERTED_TABLE = np.tile(np.arange(255, -1, -1, dtype=np.uint16) * 256, (3, 1))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("options", [{"photometric": "miniswhite"}, {"colormap": INVERTED_TABLE}])
def test_imagej_lookup_table_changes_no_value_and_is_preserved(source, dtype, options):
    tifffile.imwrite(source, np.full((4, 6), 81, dtype), kind="imagej", **options)
    assert (read_image(source).planes == 81).all()
    with write_upscaled(source) as file, tifffile.TiffFile(source) as original:
        assert (file.asarray() == 81).all()
        assert file.pages[0].photometric == original.pages[0].photometric
        assert_array_equal(file.pages[0].colormap, options.get("colormap"))


def test_imagej_value_calibration_units_and_ranges_are_preserved(source):
    calibration = {"cf": 0, "c0": -32768.0, "c1": 1.0, "vunit": "HU", "min": 5.0, "max": 900.0}
    fields = {"unit": "nm", "zunit": "µm", "spacing": 0.5, "Ranges": (0, 9, 1, 8, 2, 7), **calibration}
    tifffile.imwrite(source, STACK, kind="imagej", metadata={"axes": "ZCYX", "xorigin": 3, **fields})
    with write_upscaled(source) as file:
        assert {name: file.imagej_metadata[name] for name in fields} == fields
        assert file.imagej_metadata["xorigin"] == 6
    image = read_image(source)
    write_std(source.with_name("std.tif"), image.planes / 7, image)
    with tifffile.TiffFile(source.with_name("std.tif")) as file:
        assert file.imagej_metadata.keys() & fields.keys() == {"unit", "zunit", "spacing"}


@pytest.mark.parametrize(("fields", "gain"), [({}, 257), ({"cf": 0, "c0": 1.0, "c1": 2.0}, 1)])
def test_depth_rescales_display_range_but_not_calibrated_values(source, fields, gain):
    tifffile.imwrite(source, np.full((4, 6), 81, np.uint8), kind="imagej", metadata={"max": 100, **fields})
    with write_upscaled(source, depth=16) as file:
        assert (file.asarray().max(), file.imagej_metadata["max"]) == (81 * gain, 100 * gain)


def test_ome_suffix_converts_imagej_calibration(source):
    fields = {"axes": "TZYX", "unit": "nm", "zunit": "um", "spacing": 0.5, "finterval": 3, "cf": 0}
    tifffile.imwrite(source, STACK, kind="imagej", resolution=(0.01, 0.02), metadata=fields)
    with write_upscaled(source, "out.ome.tif") as file:
        assert (file.series[0].kind, file.series[0].axes) == ("ome", "TZYX")
        assert_array_equal(file.asarray()[..., ::2, ::2], STACK)
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
        assert '<M K="cf">0</M>' in file.ome_metadata
    names = ["PhysicalSizeX", "PhysicalSizeY", "PhysicalSizeZ", "TimeIncrement"]
    assert [(pixels[name], pixels[name + "Unit"]) for name in names] == [
        (50, "nm"),
        (25, "nm"),
        (0.5, "µm"),
        (3, "s"),
    ]
    assert read_image(source.with_name("out.ome.tif")).suffix == ".ome.tif"


@pytest.mark.parametrize("array", [STACK, COLOUR, COLOUR[0, ..., :2], STACK[0, 0]])
def test_array_is_written_as_ome(tmp_path, array):
    np.save(source := tmp_path / "in.npy", array)
    with write_upscaled(source, "out.OME.TIFF") as file:
        assert file.is_ome
    assert_array_equal(read_image(tmp_path / "out.OME.TIFF").planes[:, ::2, ::2], read_image(source).planes)


@pytest.mark.parametrize(
    ("stem", "suffix"), [("a.b", ".ome.tif"), ("a", ".OME.TIFF"), ("a.ome", ".png"), ("a", "")]
)
def test_split_suffix(stem, suffix):
    assert split_suffix(f"directory/{stem}{suffix}") == (stem, suffix)


@pytest.mark.parametrize("bit_depth", [10, 12, 14])
def test_packed_samples_are_written_as_16_bit_words(source, bit_depth):
    pixels = STACK[0, 0] >> (16 - bit_depth)
    tifffile.imwrite(source, pixels, bitspersample=bit_depth)
    with write_upscaled(source) as file, Image.open(file.filehandle.path) as image:
        assert file.pages[0].bitspersample == 16
        assert_array_equal(np.asarray(image)[::2, ::2], pixels, strict=True)
        assert read_image(file.filehandle.path).bit_depth == bit_depth


@pytest.mark.parametrize("unit", [0, 9])
def test_invalid_resolution_unit_is_read_as_none(source, unit):
    tifffile.imwrite(source, STACK[0, 0], resolution=(3, 3))
    with tifffile.TiffFile(source, mode="r+") as file:
        file.pages[0].tags["ResolutionUnit"].overwrite(unit)
    assert_array_equal(read_image(source).planes[0, ..., 0], STACK[0, 0])
    assert read_image(source).metadata.dpi is None


@pytest.mark.parametrize("fraction", [0.5, 0.99])
@pytest.mark.parametrize("layout", [{"rowsperstrip": 200}, {"rowsperstrip": 16}, {"tile": (64, 64)}])
def test_truncated_jpeg_compressed_file_is_rejected(source, layout, fraction):
    pixels = np.random.default_rng(0).integers(0, 256, (200, 64, 3), np.uint8)
    tifffile.imwrite(source, pixels, compression="jpeg", **layout)
    source.write_bytes(source.read_bytes()[: int(source.stat().st_size * fraction)])
    with pytest.raises(InputError, match="truncated"):
        read_image(source)
