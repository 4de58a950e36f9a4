import io

import numpy as np
import pytest
from PIL import Image, ImageCms

from firmflow.files.image_file import ImageFile
from firmflow.files.metadata import Metadata
from firmflow.web.layers import TILE_SIZE, LayerRenderer


def render_file(array, **keywords):
    image_file = ImageFile.from_array(array, **keywords)
    return LayerRenderer.from_image(image_file).render_image(image_file.planes)


def decode_png(content):
    return np.asarray(Image.open(io.BytesIO(content)))


@pytest.mark.parametrize(("scale", "level"), [(1, 0), (2, -1), (3, -1), (4, -2)])
def test_finest_tiles_reassemble_the_image(scale, level):
    renderer = LayerRenderer.from_image(ImageFile.from_array(np.zeros((10, 600, 3), np.uint8)))
    pixels = np.random.default_rng(0).integers(0, 256, (1, 10 * scale, 600 * scale, 3), np.uint8)
    layer = renderer.render_image(pixels)
    columns = [column for column in range(9) if layer.has_tile(level, column, 0)]
    mosaic = np.hstack([decode_png(layer.encode_tile(0, level, column, 0)) for column in columns])
    assert np.array_equal(mosaic[mosaic[..., 3] > 0, :3], pixels.reshape(-1, 3))


def test_coarse_tile_averages_pixels_and_keeps_icc_profile():
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    stripes = np.tile(np.uint8([[[0] * 3, [200] * 3]]), (2 * TILE_SIZE, TILE_SIZE, 1))
    content = render_file(stripes, metadata=Metadata(icc_profile=profile)).encode_tile(0, 1, 0, 0)
    assert np.array_equal(decode_png(content), np.full((TILE_SIZE, TILE_SIZE, 3), 100))
    assert Image.open(io.BytesIO(content)).info["icc_profile"] == profile


def test_16_bit_photograph_keeps_its_contrast_and_12_bit_data_is_stretched():
    ramp = np.linspace(50, 150, 101).repeat(3).reshape(1, -1, 3)
    assert np.array_equal(render_file((257 * ramp).astype(np.uint16)).pixels[0], ramp)
    assert np.ptp(render_file((16 * ramp).astype(np.uint16)).pixels) == 255


def test_stack_has_one_display_range_for_each_channel():
    gains = np.float32([[1, 1000], [0.5, 500]])
    pixels = render_file(gains[..., None, None] * np.eye(16, dtype=np.float32), axes="ZCYX").pixels
    assert pixels.max((1, 2, 3)).tolist() == [255, 255, 128, 128]


def test_filled_pixels_are_opaque_and_other_no_data_is_transparent():
    image_file = ImageFile.from_array(np.int16([[-9, -9, 5]]), metadata=Metadata(nodata=-9))
    layer = LayerRenderer.from_image(image_file).render_image(
        np.ones((1, 1, 3, 1)), np.array([[1, 0, 0]], bool)
    )
    assert layer.pixels[0, 0, :, 1].tolist() == [255, 0, 255]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_error_map_has_a_fixed_scale(dtype):
    level = np.iinfo(dtype).max / 255
    renderer = LayerRenderer.from_image(ImageFile.from_array(np.full((4, 4, 3), 100 * level, dtype)))

    def get_brightness(std_levels):
        error_levels = renderer.compute_error_levels(np.full((1, 4, 4, 3), std_levels * level, np.float32))
        return decode_png(renderer.render_error_map(error_levels).encode_plane(0)).mean()

    assert get_brightness(1) < 15 < 60 < get_brightness(8) < 200 < get_brightness(40)
