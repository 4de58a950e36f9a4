import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from firmflow.files.compression import inspect_bitstream
from firmflow.files.images import read_image

PIXELS = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)


@pytest.mark.parametrize("is_lossy", [False, True])
@pytest.mark.parametrize(
    ("compression", "lossless_options", "lossy_options"),
    [
        ("jpeg", {"lossless": True, "outcolorspace": "rgb"}, {"level": 80}),
        ("jpeg2000", {}, {"level": 30}),
        ("jpegxl", {}, {"level": 80}),
        ("jpegxr", {}, {"level": 0.8}),
        ("webp", {"lossless": True}, {"lossless": False, "level": 80}),
        ("lerc", {}, {"level": 4}),
    ],
)
def test_tiff_lossiness_matches_decoded_pixels(
    tmp_path, compression, lossless_options, lossy_options, is_lossy
):
    options = lossy_options if is_lossy else lossless_options
    tifffile.imwrite(tmp_path / "in.tif", PIXELS, compression=compression, compressionargs=dict(options))
    image = read_image(tmp_path / "in.tif")
    assert image.compressed == is_lossy != np.array_equal(image.planes[0], PIXELS)


@pytest.mark.parametrize("is_lossy", [False, True])
@pytest.mark.parametrize(
    ("encode", "lossless_options"),
    [
        (imagecodecs.jpeg8_encode, {"lossless": True}),
        (imagecodecs.jpegxl_encode, {}),
        (imagecodecs.avif_encode, {}),
    ],
)
def test_file_lossiness_matches_decoded_pixels(tmp_path, encode, lossless_options, is_lossy):
    (tmp_path / "in").write_bytes(encode(PIXELS, **({"level": 80} if is_lossy else lossless_options)))
    image = read_image(tmp_path / "in")
    assert image.compressed == is_lossy != np.array_equal(image.planes[0], PIXELS)
    assert is_lossy or image.quantisation_step is None


def test_recompressed_jpeg_and_near_lossless_jpeg_ls_are_lossy():
    assert inspect_bitstream(imagecodecs.jpegxl_encode_jpeg(imagecodecs.jpeg8_encode(PIXELS))).is_lossy
    assert inspect_bitstream(imagecodecs.jpegls_encode(PIXELS, level=2)).is_lossy
    assert not inspect_bitstream(imagecodecs.jpegls_encode(PIXELS)).is_lossy


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize(("mode", "step"), [("L", 4), ("RGB", 4), ("RGB", 200)])
def test_quantisation_step_is_geometric_mean_of_luminance_table(tmp_path, mode, step, progressive):
    # Entries above 255 need a 16-bit table.
    tables = [[step // 2, step * 2] * 32, [50] * 64]
    Image.fromarray(PIXELS).convert(mode).save(tmp_path / "in.jpg", qtables=tables, progressive=progressive)
    assert read_image(tmp_path / "in.jpg").quantisation_step == pytest.approx(step)


def test_quantisation_step_is_read_from_tiff_jpeg_tables(tmp_path):
    Image.fromarray(PIXELS).save(tmp_path / "in.jpg", quality=60)
    Image.fromarray(PIXELS).save(tmp_path / "in.tif", compression="jpeg", quality=60)
    with Image.open(tmp_path / "in.jpg") as image:
        expected = np.exp(np.log(image.quantization[0]).mean())
    assert read_image(tmp_path / "in.tif").quantisation_step == pytest.approx(expected)
