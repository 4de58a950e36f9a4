"""Data that the specified operator does not explain: defects, overlays, wrong kernels and bright sources."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage import data

from firmflow import Blur, Downsample, InputError, Missing, restore
from firmflow.cli.diagnostics import format_diagnostic
from firmflow.operators.kernels import make_disk_kernel, make_gaussian_kernel, make_motion_kernel
from firmflow.restoration.diagnostics import HighMisfit
from tests.scenes import add_noise, apply_blur, compute_psnr, load_cameraman_image, load_cat_image, to_uint8

KERNEL = make_gaussian_kernel(1.5)
SCENE = load_cameraman_image()
BLURRED = to_uint8(add_noise(apply_blur(SCENE, KERNEL), 2))


@pytest.fixture(scope="module")
def reference():
    result = restore(BLURRED, Blur(KERNEL))
    assert result.notices == ()
    return result.mean


def test_stuck_pixels_are_removed_better_than_by_median_filter():
    x = load_cat_image()
    variate = np.random.default_rng(0).random((96, 96, 1))
    y = to_uint8(np.where(variate < 0.01, 255.0 * (variate < 0.005), add_noise(x, 3)))
    result = restore(y)
    assert compute_psnr(result.mean, x) > compute_psnr(ndimage.median_filter(y, (3, 3, 1)), x) + 3
    assert "stuck or dead" in result.notices[0]


@pytest.mark.parametrize("name", ["astronaut", "camera", "coffee", "hubble_deep_field", "page", "grass"])
@pytest.mark.parametrize("sigma", [0, 25])
def test_photograph_without_defects_has_no_notice(name, sigma):
    assert restore(to_uint8(add_noise(getattr(data, name)()[:128, :128], sigma))).notices == ()


@pytest.mark.parametrize(("value", "dtype"), [(0, np.uint8), (255, np.uint8), (0, np.float32)])
def test_defects_under_blur_are_filled(reference, value, dtype):
    is_defect = np.random.default_rng(0).random(SCENE.shape) < 0.003
    mean = restore(np.where(is_defect, value, BLURRED).astype(dtype), Blur(KERNEL)).mean
    assert compute_psnr(mean, SCENE) > compute_psnr(reference, SCENE) - 0.3


def test_hot_pixels_of_any_value_are_filled(reference):
    rng = np.random.default_rng(0)
    y = add_noise(apply_blur(SCENE, KERNEL), 2) + (rng.random(SCENE.shape) < 0.003) * rng.uniform(
        60, 150, SCENE.shape
    )
    result = restore(y, Blur(KERNEL))
    assert compute_psnr(result.mean, SCENE) > compute_psnr(reference, SCENE) - 0.5
    assert any("treated as missing" in notice for notice in result.notices)


@pytest.mark.parametrize("value", [0, 255])
def test_margin_is_kept_and_does_not_ring(reference, value):
    y = np.where(np.arange(96) < 70, BLURRED, value).astype(np.uint8)
    result = restore(y, Blur(KERNEL), samples=1, steps=2)
    assert (result.mean[:, 70:] == value).all() and (result.samples[0, :, 70:] == value).all()
    assert (
        compute_psnr(result.mean[:, :70], SCENE[:, :70])
        > compute_psnr(reference[:, :70], SCENE[:, :70]) - 0.5
    )


def test_margin_is_upscaled():
    y = np.where(np.arange(96) < 70, to_uint8(add_noise(SCENE / 2 + 100, 2)), 0).astype(np.uint8)
    mean = restore(y, Downsample(2)).mean
    assert (mean[:, 140:] == 0).all() and mean[:, :140].min() > 80


@pytest.mark.parametrize(("font_mode", "value"), [("1", 255), ("L", 255), ("L", 235)])
def test_caption_is_kept_and_does_not_ring(reference, font_mode, value):
    draw = ImageDraw.Draw(image := Image.fromarray(BLURRED.copy()))
    draw.fontmode = font_mode
    draw.text((4, 40), "12:47 CAM", value, ImageFont.load_default(15))
    y = np.asarray(image)
    is_scene = ~ndimage.binary_dilation(y != BLURRED)
    mean = restore(y, Blur(KERNEL)).mean
    assert (
        compute_psnr(mean[is_scene], SCENE[is_scene]) > compute_psnr(reference[is_scene], SCENE[is_scene]) - 2
    )
    assert np.abs(mean - y)[y == value].mean() < 15


@pytest.mark.parametrize(
    ("true_kernel", "specified_kernel"),
    [(make_motion_kernel(11, 30), make_motion_kernel(11, 45)), (make_disk_kernel(3), make_disk_kernel(4))],
)
def test_contradicted_kernel_is_replaced_unless_user_vouches_for_it(true_kernel, specified_kernel):
    x = load_cameraman_image(128)
    y = add_noise(apply_blur(x, true_kernel), 1)
    result = restore(y, Blur(specified_kernel))
    assert compute_psnr(result.mean, x) > compute_psnr(restore(y, Blur(true_kernel)).mean, x) - 1
    assert "spectrum contradicts" in result.notices[0]
    for unchanged in restore(y, Blur(specified_kernel), noise=1), restore(y, Blur(specified_kernel, error=1)):
        assert not any("spectrum contradicts" in notice for notice in unchanged.notices)


def test_noise_rises_until_data_are_explained():
    y = add_noise(data.grass()[:96, :96].astype(float), 1)
    blur = Blur(make_gaussian_kernel(2), error=1)
    result = restore(y, blur)
    assert result.misfit < 1.5 and result.diagnostics == ()
    assert result.noise > 8 and "noise level was raised" in result.notices[-1]
    assert restore(y, blur, noise=1).misfit > 5


@pytest.mark.parametrize("error", [-1, 3.5, float("nan"), "1"])
def test_invalid_kernel_error_is_rejected(error):
    with pytest.raises(InputError, match="`error` must be"):
        Blur(KERNEL, error=error)


def test_stars_do_not_ring_below_sky():
    stars = np.zeros((96, 96))
    stars[14:90:22, 14:90:22] = np.random.default_rng(0).permutation(np.logspace(2.5, 5.5, 16)).reshape(4, 4)
    kernel = make_gaussian_kernel(1.6)
    y = add_noise(500 + apply_blur(stars, kernel), 10)
    result = restore(y, Blur(kernel), samples=1, steps=3)
    assert min(result.mean.min(), result.samples.min()) > 500 - 5 * 10
    assert (result.mean - 500).sum() == pytest.approx(stars.sum(), rel=0.03)
    assert np.abs(result.mean - 500)[ndimage.distance_transform_edt(stars == 0) > 8].max() < 5 * 10


def test_bright_star_has_no_frame():
    sky = 500 + 20 * np.sin(np.arange(128) / 20) * np.ones((128, 1))
    star = np.pad([[1e5]], (64, 63))
    kernel = np.pad(make_gaussian_kernel(1.3), 4)
    mean = restore(add_noise(apply_blur(sky + star, kernel), 10), Blur(kernel), noise=10).mean
    distance = ndimage.distance_transform_edt(star == 0)
    assert np.abs(mean - sky)[(distance > 6) & (distance < 20)].max() < 10


@pytest.mark.parametrize("exponent", [2.2, 1])
def test_camera_image_is_deblurred_in_linear_light_only_if_it_was_blurred_there(exponent):
    kernel = make_motion_kernel(9, 30)
    y = to_uint8(add_noise(255 * apply_blur((SCENE / 255) ** exponent, kernel) ** (1 / exponent), 1))
    plain, result = (restore(y, Blur(kernel), from_camera=from_camera) for from_camera in (False, True))
    if exponent == 1:
        assert np.array_equal(result.mean, plain.mean)
    else:
        assert compute_psnr(result.mean, SCENE) > compute_psnr(plain.mean, SCENE) + 3
        assert result.notices == ("The blur was removed in linear light.",)


def test_clean_image_with_most_pixels_missing_has_no_diagnostics():
    is_missing = np.random.default_rng(0).random(SCENE.shape) < 0.9
    assert restore(to_uint8(SCENE * ~is_missing), Missing(is_missing)).diagnostics == ()


@pytest.mark.parametrize(
    ("kind", "is_noise_specified", "expected_options"),
    [
        ("sinogram", False, ["--angles"]),
        ("k-space", True, ["--noise", "--kspace"]),
        ("identity", True, ["--noise"]),
    ],
)
def test_misfit_warning_names_only_options_in_use(kind, is_noise_specified, expected_options):
    message = format_diagnostic(HighMisfit(0, 3, 1.6, kind, is_noise_specified))
    assert [word for word in message.split() if word.startswith("--")] == expected_options


@pytest.mark.parametrize("axis", [0, 1])
def test_stripes_are_subtracted(axis):
    x = load_cameraman_image(128) * 0.7 + 40
    offsets = np.expand_dims(np.random.default_rng(1).normal(0, 8, 128), 1 - axis)
    result = restore(to_uint8(add_noise(x, 5) + offsets))
    assert (result.mean - x).mean(1 - axis).std() < offsets.std() / 2
    assert result.notices[0].startswith(f"Each {['row', 'column'][axis]}'s offset was subtracted.")


@pytest.mark.parametrize("profile", [np.arange(96) % 8 < 4, np.random.default_rng(0).random(96) < 0.5])
def test_lines_of_scene_are_not_stripes(profile):
    assert restore(to_uint8(add_noise(60 + 100.0 * profile[:, None] * np.ones(96), 5))).notices == ()


def make_point_sources(count, low, high, seed=0):
    rng, sources = np.random.default_rng(seed), np.zeros((128, 128))
    sources[tuple(rng.integers(4, 124, (2, count)))] = np.exp(rng.uniform(np.log(low), np.log(high), count))
    return sources


def test_faint_stars_survive_denoising_beside_bright_ones():
    faint = make_point_sources(30, 400, 600)
    x = 500 + ndimage.gaussian_filter(make_point_sources(30, 3e3, 3e5, seed=1) + faint, 1)
    result = restore(add_noise(x, 10).round().astype(np.uint16))
    assert np.median((result.mean - 500)[faint > 0] / (x - 500)[faint > 0]) > 0.7
    assert result.noise == pytest.approx(10, rel=0.2)


@pytest.mark.parametrize("noise", [None, 0])
def test_saturated_stars_are_not_defects(noise):
    stars = make_point_sources(30, 450, 1500)
    result = restore(to_uint8(add_noise(20 + ndimage.gaussian_filter(stars, 0.5), 3)), noise=noise)
    assert result.notices == () and np.median(result.mean[stars > 0]) > 200


def test_detail_below_flat_background_is_kept():
    x = np.full((128, 128), 100.0)
    x[10:30, 10:30] = 200
    x[70:110] += 30 * np.sin(np.arange(128) * 2 * np.pi / 5)
    assert restore(add_noise(apply_blur(x, KERNEL), 3), Blur(KERNEL), noise=3).mean[75:105].std() > 15


def test_shape_of_beads_is_not_taken_for_blur():
    x = 10 + ndimage.convolve(make_point_sources(25, 60, 180), make_disk_kernel(3) * 28)
    assert restore(to_uint8(add_noise(apply_blur(x, KERNEL), 2)), Blur(KERNEL)).notices == ()


@pytest.mark.parametrize(
    "y",
    [
        np.kron(np.random.default_rng(0).choice([0, 60, 120, 255], (12, 12)), np.ones((8, 8))),
        255 * np.asarray(Image.fromarray(to_uint8(SCENE)).convert("1"), int),
    ],
    ids=["pixel art", "dithered"],
)
def test_graphics_with_black_are_preserved(y):
    assert np.abs(restore(to_uint8(y)).mean - y).max() < 2
