"""The default model with no `noise`, on noise that is not white or not uniform."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

from firmflow import Photons, restore
from tests.scenes import add_noise, load_cameraman_image, load_cat_image, to_uint8

FACE = np.asarray(Image.fromarray(data.astronaut()).resize((256, 256), Image.Resampling.LANCZOS))[
    10:138, 50:178
]


def compute_rms(error):
    return np.sqrt(np.mean(np.square(error, dtype=float)))


def compress_jpeg(image, quality):
    """Return the decoded image, and the keyword arguments that describe its compression."""
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    decoded = Image.open(buffer)
    step = np.exp(np.log(decoded.quantization[0]).mean())
    return np.asarray(decoded), {"compressed": True, "quantisation_step": step}


@pytest.mark.parametrize("quality", [50, 75, 90])
def test_noise_under_jpeg_is_removed_as_well_as_with_the_true_level(quality):
    y, options = compress_jpeg(to_uint8(add_noise(FACE, 15)), quality)
    estimated, specified = (restore(y, noise=noise, **options).mean for noise in (None, 15))
    assert compute_rms(estimated - FACE) < 1.1 * compute_rms(specified - FACE)


def test_jpeg_blocks_are_reduced():
    x = to_uint8(load_cameraman_image(128))
    y, options = compress_jpeg(x, 10)
    assert compute_rms(restore(y, **options).mean - x) < 0.93 * compute_rms(y - 1.0 * x)


def test_letterboxed_picture_is_denoised_as_without_the_bars():
    y = to_uint8(add_noise(np.full((208, 128, 3), 16.0), 0.7))
    y[40:-40] = to_uint8(add_noise(FACE, 12))
    assert compute_rms(restore(y).mean[40:-40] - FACE) < 1.08 * compute_rms(restore(y[40:-40]).mean - FACE)


def test_noise_that_spans_two_pixels_is_reduced():
    x, noise = load_cat_image(128), ndimage.zoom(add_noise(np.zeros((64, 64, 3)), 12), (2, 2, 1))
    assert compute_rms(restore(x + noise).mean - x) < 0.75 * compute_rms(noise)


@pytest.mark.parametrize("noise", [None, Photons(1)])
def test_few_photons_keep_their_flux(noise):
    x = np.clip(data.cell()[250:506:2, 280:536:2] - 60.0, 0, None)
    x = 2 * x / x.max() + 0.004
    y = np.random.default_rng(0).poisson(x).astype(np.uint16)
    mean = restore(y, noise=noise).mean
    assert mean.sum() == pytest.approx(y.sum(), rel=0.02) and compute_rms(mean - x) < 0.25 * compute_rms(
        y - x
    )


def test_specified_map_beats_its_root_mean_square():
    x, std = load_cat_image(128), np.geomspace(3, 40, 128)[:, None].repeat(128, 1)
    y = add_noise(x, std[..., None])
    mapped, constant = (restore(y, noise=noise) for noise in (std, compute_rms(std)))
    assert compute_rms(mapped.mean - x) < 0.85 * compute_rms(constant.mean - x)
    assert mapped.std[-16:].mean() > 2 * mapped.std[:16].mean()


def test_estimated_white_noise_is_as_good_as_specified():
    y = add_noise(x := load_cat_image(128), 25)
    estimated, specified = (restore(y, noise=noise) for noise in (None, 25))
    assert compute_rms(estimated.mean - x) < 1.012 * compute_rms(specified.mean - x)


def test_coloured_bar_between_saturated_areas_is_kept():
    x = np.full((64, 64, 3), 300.0)
    x[:, 30:33] = 200, 60, 60
    error = restore(to_uint8(add_noise(x, 5))).mean - x
    assert np.abs(error[:, 30:33]).max() < 20


def test_one_missing_pixel_does_not_change_the_denoising():
    y = load_cat_image() + ndimage.zoom(add_noise(np.zeros((48, 48, 3)), 12), (2, 2, 1))
    expected = restore(y).mean
    y[5, 5] = np.nan
    assert compute_rms(restore(y).mean - expected) < 0.5


def test_16_bit_noise_clipped_at_black_leaves_no_grey_cast():
    x = load_cameraman_image() * (np.arange(96) >= 48)
    assert restore(to_uint8(add_noise(x, 25)) * np.uint16(257)).mean[:, :40].mean() < 3 * 257


def test_map_with_unequal_channels_harms_none_of_them():
    std = np.array([2.0, 2, 30])
    y = add_noise(x := load_cat_image(), std)
    result = restore(y, noise=np.broadcast_to(std, y.shape))
    np.testing.assert_allclose(result.channel_noise, std)
    assert ((result.mean - x).std((0, 1)) < (y - x).std((0, 1))).all()
