import io
import struct
import subprocess
import sys
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageCms, ImageOps
from PIL.PngImagePlugin import PngInfo

from firmflow.errors import InputError
from firmflow.files import reading
from firmflow.files.images import ImageFile, check_writable, list_images, read_image, write_image
from firmflow.files.npy import read_array, write_array

Tag = ExifTags.Base
DATE = "2024:05:17 09:30:00"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def make_random_array(shape, dtype=np.uint8, max_value=None):
    return np.random.default_rng(0).integers(0, max_value or np.iinfo(dtype).max, shape, dtype, endpoint=True)


def rewrite_image(source, name, scale=1):
    """Read `source` and write it to the sibling file `name`, as the CLI does."""
    image_file, target = read_image(source), source.with_name(name)
    write_image(
        target, image_file.planes.astype(np.float32).repeat(scale, 1).repeat(scale, 2), image_file, scale
    )
    return target


@pytest.mark.parametrize("suffix", [".png", ".TIF"])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("samples", [1, 2, 3, 4])
@pytest.mark.parametrize("size", [(17, 19), (1, 4), (1, 1)])
def test_round_trip_preserves_bit_depth_and_alpha(tmp_path, suffix, dtype, samples, size):
    pixels, source = make_random_array((*size, samples), dtype), tmp_path / "in.png"
    source.write_bytes(imagecodecs.png_encode(pixels))
    image_file = read_image(rewrite_image(source, "out" + suffix))
    assert_array_equal(image_file.planes, pixels[None, ..., : 3 if samples > 2 else 1], strict=True)
    assert_array_equal(image_file.alpha, None if samples % 2 else pixels[None, ..., -1])
    assert (image_file.bit_depth, image_file.compressed) == (8 * pixels.itemsize, False)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("colours", [2, 200])
def test_palette_is_converted_to_rgb(tmp_path, suffix, colours):
    image = Image.fromarray(make_random_array((16, 16, 3))).quantize(colours)
    image.save(source := tmp_path / f"in{suffix}", transparency=1)
    image_file = read_image(source)
    assert_array_equal(image_file.planes[0], image.convert("RGB"))
    if suffix == ".png":
        assert_array_equal(image_file.alpha[0], 255 * (np.array(image) != 1))


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_one_bit_becomes_0_and_255(tmp_path, suffix):
    white = make_random_array((5, 9)) > 127
    Image.fromarray(white).save(source := tmp_path / f"in{suffix}")
    assert_array_equal(read_image(source).planes[0, ..., 0], white * np.uint8(255), strict=True)


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_becomes_rgb(tmp_path, suffix):
    Image.new("CMYK", (8, 8), (255, 0, 100, 0)).save(source := tmp_path / f"in{suffix}")
    assert np.abs(read_image(source).planes - np.array([0, 255, 155])).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".avif", ".tif"])
def test_exif_orientation_is_applied_once(tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    Image.fromarray(make_random_array((6, 10, 3))).save(source := tmp_path / f"in{suffix}", exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(source.read_bytes())))
    assert_array_equal(read_image(source).planes[0], upright)
    assert_array_equal(read_image(rewrite_image(source, "out.png")).planes[0], upright)


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".tif"])
def test_round_trip_preserves_profile_date_and_density(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.IFD.Exif] = {Tag.DateTimeOriginal: DATE}
    source = tmp_path / "in.jpg"
    Image.new("RGB", (8, 8)).save(source, icc_profile=PROFILE, exif=exif, dpi=(300, 150), progressive=True)
    with Image.open(rewrite_image(rewrite_image(source, "middle" + suffix, scale=2), "out.png")) as image:
        assert image.info["icc_profile"] == PROFILE
        assert image.getexif().get_ifd(ExifTags.IFD.Exif)[Tag.DateTimeOriginal] == DATE
        assert suffix == ".webp" or image.info["dpi"] == pytest.approx((600, 300), abs=0.05)


def test_mistyped_exif_tag_is_tolerated(tmp_path):
    text_as_number = struct.pack("<HHI4s", Tag.YCbCrPositioning, 2, 4, b"odd\0")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 1) + text_as_number + bytes(4)
    Image.new("L", (8, 8), 9).save(source := tmp_path / "in.jpg", exif=exif)
    assert (read_image(rewrite_image(source, "out.png")).planes == 9).all()


def test_16_bit_png_preserves_gamma(tmp_path):
    chunks = PngInfo()
    chunks.add(b"gAMA", struct.pack(">I", 55555))
    Image.fromarray(make_random_array((4, 4), np.uint16)).save(source := tmp_path / "in.png", pnginfo=chunks)
    with Image.open(rewrite_image(source, "out.png")) as image:
        assert (image.mode, image.info["gamma"]) == ("I;16", 0.55555)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_12_bit_depth_is_preserved(tmp_path, suffix):
    source = tmp_path / "in.jpg"
    source.write_bytes(imagecodecs.jpeg8_encode(np.full((8, 9, 3), 3000, np.uint16), 100, bitspersample=12))
    image_file = read_image(source)
    assert (image_file.bit_depth, image_file.compressed) == (12, True)
    write_image(target := tmp_path / f"out{suffix}", image_file.planes * np.array([-1, 1, 2.0]), image_file)
    assert read_image(target).bit_depth == 12
    assert (read_image(target).planes == [0, 3000, 4095]).all()
    if suffix == ".png":
        assert imagecodecs.png_decode(target.read_bytes()).max() == 65535


def test_incorrect_sbit_is_ignored(tmp_path):
    chunks, pixels = PngInfo(), make_random_array((4, 4), np.uint16, 4095)
    chunks.add(b"sBIT", b"\x0c")
    Image.fromarray(pixels).save(source := tmp_path / "in.png", pnginfo=chunks)
    assert_array_equal(read_image(source).planes[0, ..., 0], pixels)


@pytest.mark.parametrize("lossless", [False, True])
def test_webp_reports_lossiness_and_is_written_losslessly(tmp_path, lossless):
    Image.fromarray(make_random_array((8, 8, 4), max_value=20)).save(
        source := tmp_path / "in.webp", lossless=lossless
    )
    assert read_image(source).compressed != lossless
    assert_array_equal(read_image(rewrite_image(source, "out.webp")).planes, read_image(source).planes)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int16, np.int32, np.uint32])
def test_integers_are_rounded_and_clipped(tmp_path, dtype):
    values = np.float32([-1e12, 1.4, 1.6, 1e12]).reshape(1, 1, 4, 1)
    write_image(tmp_path / "out.tif", values, ImageFile.from_array(np.zeros((1, 4), dtype)))
    expected = np.array([[np.iinfo(dtype).min, 1, 2, np.iinfo(dtype).max]], dtype)
    assert_array_equal(tifffile.imread(tmp_path / "out.tif"), expected, strict=True)


@pytest.mark.parametrize("suffix", [".tif", ".npy"])
@pytest.mark.parametrize("source_image", [None, ImageFile.from_array(np.zeros((1, 5), np.float16))])
def test_floats_are_never_clipped(tmp_path, suffix, source_image):
    values = np.float32([-50, 1e-6, 200, 1e6, np.nan]).reshape(1, 1, 5, 1)
    write_image(target := tmp_path / f"out{suffix}", values, source_image)
    assert_array_equal(read_image(target).planes, values, strict=True)
    assert (read_image(target).bit_depth, read_image(target).suffix) == (None, suffix)


def test_rounding_makes_no_large_copy(tmp_path):
    source_image = ImageFile.from_array(np.zeros((1000, 1000, 3), np.uint8))
    planes = source_image.planes.astype(np.float32)
    tracemalloc.start()
    write_image(tmp_path / "out.npy", planes, source_image)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < planes.nbytes / 2


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_alpha_is_cropped_and_upscaled_with_image(tmp_path, dtype):
    pixels, white = np.zeros((8, 8, 2), dtype), np.iinfo(dtype).max
    pixels[:, 4:, 1] = white
    source_image = ImageFile.from_array(pixels).crop((slice(1, 3), slice(2, 8)))
    write_image(tmp_path / "out.png", np.zeros((1, 6, 18, 1)), source_image, scale=3)
    alpha = read_image(tmp_path / "out.png").alpha
    assert alpha.shape == (1, 6, 18)
    assert (alpha[..., :5] == 0).all() and (alpha[..., 7:] == white).all()


@pytest.mark.parametrize(
    ("shape", "planes"),
    [
        ((9, 12), (1, 9, 12, 1)),
        ((9, 12, 1), (1, 9, 12, 1)),
        ((9, 12, 2), (2, 9, 12, 1)),
        ((9, 12, 3), (1, 9, 12, 3)),
        ((20, 24, 7), (7, 20, 24, 1)),
        ((3, 9, 12), (3, 9, 12, 1)),
        ((2, 9, 12, 3), (2, 9, 12, 3)),
        ((2, 9, 12, 4), (8, 9, 12, 1)),
        ((2, 5, 9, 12), (10, 9, 12, 1)),
    ],
)
def test_array_layout_is_preserved(tmp_path, shape, planes):
    array = make_random_array(shape).astype(">f8")
    np.save(source := tmp_path / "in.npy", array)
    assert read_image(source).planes.shape == planes
    assert_array_equal(np.load(rewrite_image(source, "out.NPY")), array.astype(float), strict=True)
    assert_array_equal(
        read_image(rewrite_image(source, "out.tif")).planes, read_image(source).planes, strict=True
    )


def test_raw_arrays_may_be_complex(tmp_path):
    kspace = np.complex64(make_random_array((2, 4, 4)) * (1 + 2j))
    write_array(path := tmp_path / "k.npy", kspace)
    assert_array_equal(read_array(path), kspace, strict=True)
    with pytest.raises(InputError, match="complex64"):
        read_image(path)
    with pytest.raises(InputError, match=r"needs a \.npy"):
        write_array(tmp_path / "k.png", kspace)


@pytest.mark.parametrize("reader", [read_image, read_array])
def test_pickles_are_rejected(tmp_path, reader):
    np.save(path := tmp_path / "in.npy", np.array([[{}]]))
    with pytest.raises(InputError, match="pickled"):
        reader(path)


@pytest.mark.parametrize(
    ("name", "pixels", "cause"),
    [
        ("out.jpg", np.zeros((2, 2), np.uint16), "16-bit"),
        ("out.webp", np.zeros((2, 2), np.uint16), "16-bit"),
        ("out.png", np.zeros((2, 2), np.uint32), "32-bit"),
        ("out.jpg", np.zeros((2, 2, 4), np.uint8), "transparency"),
        ("out.png", np.zeros((2, 2), np.float32), "floating-point"),
        ("out.png", np.zeros((2, 2), np.int16), "signed"),
        ("out.png", np.zeros((5, 2, 2, 1), np.uint8), "5 planes"),
        ("out.webp", np.zeros((1, 20000), np.uint8), "16383 pixels"),
        ("out.heic", np.zeros((2, 2), np.uint8), "must end in"),
    ],
)
def test_format_that_cannot_store_image_is_rejected(tmp_path, name, pixels, cause):
    source_image = ImageFile.from_array(pixels, "QYXS" if pixels.ndim == 4 else None)
    with pytest.raises(InputError, match=cause):
        check_writable(tmp_path / name, source_image)
    with pytest.raises(InputError, match=cause):
        write_image(tmp_path / name, source_image.planes.astype(np.float32), source_image)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("fraction", [0.01, 0.5, 0.9])
@pytest.mark.parametrize(
    "name", ["8.png", "16.png", "8.jpg", "12.jpg", "8.webp", "8.avif", "8.jxl", "8.tif", "8.npy"]
)
def test_truncated_file_is_rejected(tmp_path, name, fraction):
    path = tmp_path / name
    if name == "12.jpg":
        path.write_bytes(
            imagecodecs.jpeg8_encode(make_random_array((64, 64), np.uint16, 4095), bitspersample=12)
        )
    else:
        image_file = ImageFile.from_array(
            make_random_array((64, 64), np.uint16 if name == "16.png" else np.uint8)
        )
        write_image(path, image_file.planes, image_file)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(InputError, match=f"{name}: .*truncated"):
        read_image(path)


@pytest.mark.parametrize(("content", "cause"), [(None, "no such"), (b"", "empty"), (b"<html>", "not a PNG")])
def test_non_image_is_rejected(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "in.png").write_bytes(content)
    with pytest.raises(InputError, match=rf"in\.png.*{cause}"):
        read_image(tmp_path / "in.png")


@pytest.mark.parametrize("format_name", ["PNG", "WEBP", "AVIF", "MPO"])
def test_animations_are_rejected_and_mpo_is_accepted(tmp_path, format_name):
    frames = [Image.new("RGB", (8, 8), colour) for colour in ("white", "black")]
    frames[0].save(path := tmp_path / "misnamed.tif", format_name, save_all=True, append_images=frames[1:])
    if format_name == "MPO":
        assert (read_image(path).planes == 255).all()
    else:
        with pytest.raises(InputError, match="animated"):
            read_image(path)


def test_oversized_file_is_rejected_from_header(tmp_path):
    data = imagecodecs.png_encode(make_random_array((2, 2)))
    header = b"IHDR" + struct.pack(">II", 30000, 20000) + data[24:29]
    (tmp_path / "in.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match="600 megapixels, and the limit is 400"):
        read_image(tmp_path / "in.png")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".avif", ".jxl", ".tif", ".npy"])
def test_pixel_limit_applies_to_every_format(tmp_path, monkeypatch, suffix):
    image_file = ImageFile.from_array(make_random_array((10, 10, 3)))
    write_image(path := tmp_path / f"in{suffix}", image_file.planes, image_file)
    monkeypatch.setattr(reading, "MAX_PIXELS", 100)
    read_image(path)
    monkeypatch.setattr(reading, "MAX_PIXELS", 99)
    with pytest.raises(InputError, match="limit"):
        read_image(path)


def test_list_images_skips_hidden_and_non_image_files(tmp_path):
    for name in ["b.PNG", "a.jpeg", "._a.jpeg", "notes.txt", "c.png/d.tif", ".cache/e.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [path.name for path in list_images(tmp_path)] == ["a.jpeg", "b.PNG"]
    assert [path.name for path in list_images(tmp_path, recursive=True)] == ["a.jpeg", "b.PNG", "d.tif"]
    with pytest.raises(InputError, match="not a directory"):
        list_images(tmp_path / "absent")


def test_jpeg_to_png_imports_no_slow_library(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "in.jpg")
    script = (
        "import sys; from firmflow.files import heatmap, images, kernels, masks;"
        "p = images.read_image('in.jpg'); images.write_image('out.png', p.planes, p);"
        "heatmap.write_std('std.png', p.planes + 1.0, p);"
        "assert not {'torch', 'scipy', 'matplotlib', 'tifffile', 'pydicom'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_four_channel_uint8_array_has_no_alpha(tmp_path):
    np.save(source := tmp_path / "in.npy", array := make_random_array((9, 12, 4)))
    image_file = read_image(source)
    assert image_file.alpha is None
    assert_array_equal(image_file.planes[..., 0], array.transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("dtype", "offset"), [(np.uint32, 3 * 10**9), (np.int32, -(2 * 10**9)), (np.uint64, 2**50)]
)
def test_large_integers_are_read_as_float64_and_written_back_exactly(tmp_path, dtype, offset):
    np.save(source := tmp_path / "in.npy", array := np.arange(240, dtype=dtype).reshape(12, 20) + offset)
    image_file = read_image(source)
    assert image_file.planes.dtype == np.float64
    write_image(tmp_path / "out.npy", image_file.planes + 0.3, image_file)
    assert_array_equal(np.load(tmp_path / "out.npy"), array, strict=True)


def test_is_rgb_reports_what_the_file_declares(tmp_path):
    pixels = make_random_array((9, 12, 3))
    for name in ("rgb.png", "rgb.jpg", "rgb.tif"):
        Image.fromarray(pixels).save(tmp_path / name)
    tifffile.imwrite(tmp_path / "separate.tif", pixels, photometric="minisblack", planarconfig="contig")
    np.save(tmp_path / "undeclared.npy", pixels)
    for path in tmp_path.iterdir():
        assert read_image(path).is_rgb is {"rgb": True, "separate": False, "undeclared": None}[path.stem]


@pytest.mark.parametrize(
    ("suffix", "encode"), [(".avif", imagecodecs.avif_encode), (".jxl", imagecodecs.jpegxl_encode)]
)
def test_10_bit_avif_and_jpegxl_are_read_at_full_depth(tmp_path, suffix, encode):
    pixels = make_random_array((9, 12, 3), np.uint16, 1023)
    (source := tmp_path / f"in{suffix}").write_bytes(encode(pixels, bitspersample=10))
    image_file = read_image(source)
    assert_array_equal(image_file.planes[0], pixels, strict=True)
    assert (image_file.bit_depth, image_file.suffix) == (10, ".png")


def test_filled_pixels_become_opaque(tmp_path):
    source_image = ImageFile.from_array(np.zeros((2, 2, 4), np.uint8)).mark_filled(np.eye(2, dtype=bool))
    write_image(tmp_path / "out.png", source_image.planes, source_image)
    with Image.open(tmp_path / "out.png") as image:
        assert_array_equal(image.getchannel("A"), 255 * np.eye(2))
