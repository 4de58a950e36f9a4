import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from firmflow.errors import InputError
from firmflow.files.images import ImageFile, WriteOptions, check_writable, read_image, write_image


def convert_row(tmp_path, values, depth, bit_depth=None):
    image = ImageFile.from_array(values[None], bit_depth=bit_depth)
    write_image(tmp_path / "out.tif", image.planes, image, options=WriteOptions(depth))
    return tifffile.imread(tmp_path / "out.tif")[0]


def dither(tmp_path, values, dtype=np.uint8):
    image = ImageFile.from_array(np.zeros(values.shape, dtype))
    planes = values.reshape(image.planes.shape)
    write_image(tmp_path / "out.npy", planes, image, options=WriteOptions(dither=True))
    return np.load(tmp_path / "out.npy")


@pytest.mark.parametrize(
    ("values", "bit_depth", "depth", "expected"),
    [
        (np.uint8([0, 1, 255]), 8, 16, np.uint16([0, 257, 65535])),
        (np.uint16([0, 257, 65535]), 16, 8, np.uint8([0, 1, 255])),
        (np.uint16([0, 4095]), 12, 16, np.uint16([0, 65535])),
        (np.uint8([0, 1, 255]), 8, "float", np.float32([0, 1, 255])),
        (np.uint32([3 * 10**9 + 1]), 32, "float", np.float64([3 * 10**9 + 1])),
        (np.float32([-0.01, 0.2, 1.01]), None, 8, np.uint8([0, 51, 255])),
        (np.float32([0.2, 900.7]), None, 16, np.uint16([0, 901])),
        (np.int32([-900, 900]), 32, 16, np.int16([-900, 900])),
    ],
)
def test_depth_converts_values(tmp_path, values, bit_depth, depth, expected):
    assert_array_equal(convert_row(tmp_path, values, depth, bit_depth), expected, strict=True)


@pytest.mark.parametrize(
    ("values", "depth"), [(np.float32([0, 900]), 8), (np.float32([-1, 1]), 8), (np.float32([-900, 900]), 16)]
)
def test_depth_that_would_clip_values_is_rejected(tmp_path, values, depth):
    with pytest.raises(InputError, match=f"depth {depth} cannot store values"):
        convert_row(tmp_path, values, depth)


@pytest.mark.parametrize(
    ("depth", "expected"), [(16, np.uint16([25764, 13107])), ("float", np.float32([100.25, 0.2]))]
)
def test_depth_preserves_fractions_and_opacity(tmp_path, depth, expected):
    Image.new("LA", (1, 1), (100, 51)).save(tmp_path / "in.png")
    image = read_image(tmp_path / "in.png")
    path = tmp_path / f"out{image.get_default_suffix(depth)}"
    write_image(path, image.planes + 0.25, image, options=WriteOptions(depth))
    result = read_image(path)
    assert_array_equal([result.planes.flat[0], result.alpha.flat[0]], expected, strict=True)


@pytest.mark.parametrize("suffix", [".jpg", ".webp", ".avif", ".jxl"])
def test_higher_quality_gives_lower_error(tmp_path, suffix):
    image = ImageFile.from_array(np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8))
    errors = []
    for quality in (30, 90):
        write_image(
            path := tmp_path / f"out{suffix}", image.planes, image, options=WriteOptions(quality=quality)
        )
        assert read_image(path).compressed
        errors.append(np.std(read_image(path).planes - image.planes.astype(float)))
    assert errors[0] > 2 * errors[1] > 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quality": 80}, "quality applies only to .jpg"),
        ({"quality": 0}, "quality must be"),
        ({"depth": 12}, "depth must be"),
        ({"depth": "float"}, "floating-point values. Use .tif"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, options, cause):
    image = ImageFile(np.zeros((1, 2, 2, 1), np.uint8), bit_depth=8, suffix=".png")
    with pytest.raises(InputError, match=cause):
        check_writable(tmp_path / "out.png", image, options=WriteOptions(**options))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".webp", ".avif", ".tif"])
def test_settings_replace_previous_ones_and_exclude_paths(tmp_path, suffix):
    image, path = ImageFile.from_array(np.zeros((8, 8), np.uint8)), tmp_path / f"out{suffix}"
    write_image(path, image.planes, image, options=WriteOptions(settings={"seed": 1}))
    settings = {"noise": 2.5, "blur": Path("private/psf.tif"), "sampler": "a<b", "steps": None}
    write_image(path, image.planes, read_image(path), options=WriteOptions(settings=settings))
    with Image.open(path) as result:
        (element,) = ElementTree.fromstring(result.info["xmp"]).iterfind(".//{*}Settings")
    assert json.loads(element.text) == {"noise": 2.5, "blur": "file", "sampler": "a<b"}
    assert b"private" not in path.read_bytes()


@pytest.mark.parametrize("value", [0.03, 0.5, 100.26, 254.9])
def test_dither_is_unbiased_deterministic_and_neutral(tmp_path, value):
    values = np.full((200, 300, 3), value, np.float32)
    result = dither(tmp_path, values)
    assert result.mean() == pytest.approx(value, abs=0.002)
    assert np.abs(result - values).max() < 1
    assert not np.ptp(result, axis=-1).any()
    assert_array_equal(dither(tmp_path, values), result)


def test_dither_removes_banding(tmp_path):
    gradient = np.tile(np.linspace(100, 104, 512), (256, 1))

    def compute_max_block_error(result):
        return np.abs((result - gradient).reshape(32, 8, 64, 8).mean((1, 3))).max()

    assert (
        compute_max_block_error(dither(tmp_path, gradient))
        < 0.1
        < 0.4
        < compute_max_block_error(gradient.round())
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_dither_leaves_integers_unchanged(tmp_path, dtype):
    values = np.random.default_rng(0).integers(
        np.iinfo(dtype).min, np.iinfo(dtype).max, (300, 300), dtype, True
    )
    assert_array_equal(dither(tmp_path, values.astype(float), dtype), values, strict=True)
