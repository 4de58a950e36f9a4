"""The bundled weights, on typical problems and on edge cases."""

from functools import cache

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage import data

from firmflow import Blur, Downsample, Missing, restore
from firmflow.operators import kernels
from tests.scenes import add_noise, apply_blur, compute_psnr, load_cameraman_image, load_cat_image, to_uint8

MOTION_KERNEL = kernels.make_motion_kernel(11, 30)
GAUSSIAN_KERNEL = kernels.make_gaussian_kernel(1.5)
KNOWN_LIMIT = pytest.mark.xfail(
    reason="The bundled model's intervals miss this bound: see docs/error-bars.md.", strict=True
)


def make_graphic():
    image = np.full((64, 64, 3), 240.0)
    image[10:40, 12:30], image[30:55, 25:60], image[::9, 40:] = (200, 20, 30), (10, 60, 180), 15
    return image


def is_covered(result, x):
    return np.abs(result.mean - x) < 1.645 * result.std


@cache
def restore_cat_image(case):
    operator, measure, sigma = {
        "noise": (None, lambda x: x, 25),
        "motion": (Blur(MOTION_KERNEL, "periodic"), lambda x: apply_blur(x, MOTION_KERNEL, "wrap"), 2.5),
        "gaussian": (Blur(GAUSSIAN_KERNEL), lambda x: apply_blur(x, GAUSSIAN_KERNEL), 2.5),
        "scratch": (Missing(np.eye(96)), lambda x: x * (1 - np.eye(96))[..., None], 2.5),
    }[case]
    y = add_noise(measure(load_cat_image()), sigma)
    return y, restore(y, operator, noise=sigma, samples=1)


@pytest.mark.parametrize(("case", "gain"), [("noise", 8), ("motion", 5), ("gaussian", 2), ("scratch", 10)])
def test_restoration_improves_psnr_and_fits_data(case, gain):
    y, result = restore_cat_image(case)
    assert compute_psnr(result.mean, load_cat_image()) > compute_psnr(y, load_cat_image()) + gain
    assert result.misfit < 1.1 and 0.8 < result.sample_misfit[0] < 1.2


@pytest.mark.parametrize("case", ["noise", "motion", "gaussian", "scratch"])
def test_intervals_attain_coverage(case):
    assert 0.84 < is_covered(restore_cat_image(case)[1], load_cat_image()).mean() < 0.97


@pytest.mark.parametrize(
    ("row_step", "width"), [(1, 1), (1, 2), (0, 1)], ids=["checkerboard", "wide checkerboard", "stripes"]
)
def test_pattern_finer_than_initial_estimate_is_preserved(row_step, width):
    rows, columns = np.mgrid[:48, :48] // width
    x = 50.0 + 100 * ((row_step * rows + columns) % 2)
    # With the range of the smoothed image, the error is over twice the noise.
    assert (restore(add_noise(x, 10), noise=10).mean - x).std() < 13


def test_residual_above_noise_is_added_back_unless_compressed():
    # Three channels prevent the checkerboard from being restored as a colour mosaic.
    y = add_noise(50.0 + 100 * (np.indices((48, 48)).sum(0) % 2), 10)[..., None].repeat(3, 2)
    reference, lossy = (restore(y, noise=10, compressed=compressed) for compressed in (False, True))
    assert reference.misfit < 1.3 < lossy.misfit and reference.std.mean() > lossy.std.mean()


@pytest.mark.parametrize("max_coverage", [0.99, pytest.param(0.98, marks=KNOWN_LIMIT)])
def test_intervals_attain_coverage_inside_holes(max_coverage):
    x, missing_mask = load_cat_image(192), np.tile(np.pad(np.ones((24, 24), bool), 20), (3, 3))
    assert (
        0.8
        < is_covered(restore(add_noise(x, 2.5), Missing(missing_mask), noise=2.5), x)[missing_mask].mean()
        < max_coverage
    )


def test_unknown_borders_prevent_ringing():
    inner = np.s_[20:-20, 20:-20]
    x, y = (
        load_cameraman_image(136)[inner],
        add_noise(apply_blur(load_cameraman_image(136), MOTION_KERNEL), 2)[inner],
    )
    result = restore(y, Blur(MOTION_KERNEL), noise=2)
    border_mask = np.ones(x.shape, bool)
    border_mask[2:-2, 2:-2] = False
    assert compute_psnr(result.mean[border_mask], x[border_mask]) > compute_psnr(
        y[border_mask], x[border_mask]
    )
    assert (
        compute_psnr(result.mean, x)
        > compute_psnr(restore(y, Blur(MOTION_KERNEL, "periodic"), noise=2).mean, x) + 3
    )
    # The same pixels, with their surroundings measured, have a lower std.
    uncropped_std = restore(
        add_noise(apply_blur(load_cameraman_image(136), MOTION_KERNEL), 2), Blur(MOTION_KERNEL), noise=2
    ).std[inner]
    assert result.std[border_mask].mean() > 1.1 * uncropped_std[border_mask].mean()


@pytest.mark.parametrize("operator", [None, Blur(GAUSSIAN_KERNEL)])
def test_result_is_independent_of_dtype(operator):
    x = 30 + 0.7 * load_cat_image(64)
    y = add_noise(x if operator is None else apply_blur(x, GAUSSIAN_KERNEL), 5.1)
    scores = []
    for unit, dtype in [(1, np.uint8), (257, np.uint16), (16, np.uint16), (1e-6, np.float32), (2000, float)]:
        stored = (y * unit).round() if np.issubdtype(dtype, np.integer) else y * unit
        scores.append(compute_psnr(restore(stored.astype(dtype), operator, noise=5.1 * unit).mean / unit, x))
    assert np.ptp(scores) < 0.05


def test_star_is_preserved_and_faint_scene_denoised():
    x = load_cameraman_image() - 50
    reference = restore(add_noise(x, 10), noise=10).mean
    x[40, 50] = 1e6
    for noise in (10, None):
        mean = restore(add_noise(x, 10).astype(np.float32), noise=noise).mean
        assert mean[40, 50] == pytest.approx(1e6, rel=1e-3)
        assert compute_psnr(mean[x < 1e6], x[x < 1e6]) > compute_psnr(reference[x < 1e6], x[x < 1e6]) - 0.3


@pytest.mark.parametrize("kernel", [GAUSSIAN_KERNEL, MOTION_KERNEL])
def test_blurred_star_does_not_affect_distant_pixels(kernel):
    x = load_cameraman_image() - 50
    x[40, 50] = 1e6
    y = add_noise(apply_blur(x, kernel), 2)
    mean = restore(y, Blur(kernel), noise=2).mean
    is_distant = ndimage.distance_transform_edt(x < 1e6) > 14
    assert compute_psnr(mean[is_distant], x[is_distant]) > compute_psnr(y[is_distant], x[is_distant]) + 1
    assert mean[40, 50] > y[40, 50] and mean[~is_distant].sum() == pytest.approx(1e6, rel=0.25)


@pytest.mark.parametrize(("radius", "slope"), [(22, 0), (22, 1), (8, 1)])
def test_hole_in_bright_region_is_filled_from_that_region(radius, slope):
    rows, columns = np.mgrid[-48:48, -48:48]
    x, hole = 100 + slope * rows + 20_000 * (np.hypot(rows, columns) < radius), np.hypot(rows, columns) < 3
    result = restore(add_noise(x, 5).round().astype(np.uint16), Missing(hole), noise=5)
    assert np.abs(result.mean - x)[hole].mean() < 2000


def test_clean_colour_graphic_is_preserved():
    y = np.array([(238, 255, 34), (34, 102, 255)], np.uint8)[(np.mgrid[:64, :64] // 4).sum(0) % 2]
    assert np.abs(restore(y).mean - y).max() < 1


def test_spot_intensity_ratio_is_preserved_across_images():
    spot = np.exp(-np.square(np.mgrid[-24:24, -24:24]).sum(0) / 8)
    dim, bright = (restore(add_noise(height * spot, 5), noise=5).mean[18:31, 18:31] for height in (200, 1000))
    assert bright.sum() / dim.sum() == pytest.approx(5, rel=0.03)
    # A posterior mean lowers a peak by about the noise, whatever its height.
    assert [dim.max(), bright.max()] == pytest.approx([200, 1000], abs=7.5)


def test_grey_stored_as_colour_stays_grey():
    result = restore(to_uint8(add_noise(load_cameraman_image(48), 10))[..., None].repeat(3, 2), samples=2)
    assert not np.ptp(result.mean, axis=-1).any() and not np.ptp(result.samples, axis=-1).any()
    assert result.noise == pytest.approx(10, rel=0.15)


def test_clipped_noise_causes_no_bias():
    x = np.zeros((64, 96, 3))
    x[:, 32:], x[:, 64:] = 128, 255
    y = to_uint8(add_noise(x, 25))
    mean = restore(y, noise=25).mean
    assert y[:, :28].mean() > 9 and mean[:, :28].mean() < 3 and mean[:, 68:].mean() > 252


def test_saturated_highlights_under_blur_do_not_ring():
    x = 0.4 * load_cameraman_image()
    x[30:36, 40:46] = x[70:73, 20:23] = 1500
    y = to_uint8(add_noise(apply_blur(x, MOTION_KERNEL), 2))
    is_near = (ndimage.distance_transform_edt(x < 1500) - 10) ** 2 < 64
    with_clip_limits, without_clip_limits = (
        restore(data, Blur(MOTION_KERNEL), noise=2).mean.clip(0, 255) for data in (y, y.astype(float))
    )
    assert compute_psnr(with_clip_limits[is_near], x[is_near]) > max(
        compute_psnr(without_clip_limits[is_near], x[is_near]) + 2, compute_psnr(y[is_near], x[is_near])
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("level", [0, 90])
def test_constant_image_and_impulse_are_preserved(dtype, level):
    y = np.full((40, 40), level, dtype)
    for operator in (None, Blur(GAUSSIAN_KERNEL), Downsample(2)):
        result = restore(y, operator, samples=1)
        assert np.abs(result.mean - level).max() < 0.5 and np.isfinite([result.std, result.samples[0]]).all()
    y[20, 20] = 255
    assert np.abs(restore(y).mean - y).max() < 2


@pytest.mark.parametrize("sigma", [0, 0.03, 0.3, 1, 2.55])
@pytest.mark.parametrize(
    "x",
    [load_cat_image(64), load_cameraman_image(64), make_graphic(), data.text()[:64, 150:214].astype(float)],
)
def test_denoising_nearly_clean_image_adds_no_error(x, sigma):
    y = add_noise(x, sigma)
    before, after = (np.square(image - x).mean().item() for image in (y, restore(y, noise=sigma).mean))
    assert after <= before + 1e-6


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_ramp_downsampled_by_pillow_is_restored_without_shift(factor):
    x = np.add.outer(np.arange(96), np.arange(96)).astype(np.float32)
    y = np.asarray(Image.fromarray(x).resize((96 // factor,) * 2, Image.Resampling.BICUBIC))
    error = (restore(y, Downsample(factor), noise=0.1).mean - x)[12:-12, 12:-12]
    assert abs(error.mean() / 2) < 0.05


def test_misfit_detects_understated_noise_and_wide_kernel():
    y = add_noise(apply_blur(load_cameraman_image(), GAUSSIAN_KERNEL), 2)
    assert restore(y, Blur(GAUSSIAN_KERNEL), noise=2).misfit < 1.1
    assert restore(y, Blur(GAUSSIAN_KERNEL), noise=0.4).misfit > 5
    assert restore(y, Blur(kernels.make_gaussian_kernel(3)), noise=2).misfit > 1.6


@pytest.mark.parametrize("masked_value", [0, 4095])
def test_isolated_full_scale_peak_is_not_clipped(masked_value):
    bead, missing_mask = np.zeros((40, 40)), np.zeros((40, 40), bool)
    bead[19:22, 19:22], missing_mask[:3, :3] = 1, True
    y = apply_blur(bead, kernel := kernels.make_gaussian_kernel(1.5))
    y = np.where(missing_mask, masked_value, 20 + y * (1003 / y.max())).round().astype(np.uint16)
    assert y[~missing_mask].max() == 1023
    assert restore(y, [Blur(kernel), Missing(missing_mask)], noise=1).mean.max() > 1500


@pytest.mark.parametrize(("value", "blur"), [(1e12, True), (1e20, False), (9.97e36, False)])
def test_extreme_pixel_does_not_affect_distant_pixels(value, blur):
    kernel = kernels.make_gaussian_kernel(1.5) if blur else np.ones((1, 1))
    y = add_noise(apply_blur(load_cameraman_image(64), kernel), 5).astype(np.float32)
    y[8, 8], distant_region = value, np.s_[32:, 32:]
    result = restore(y, Blur(kernel) if blur else None)
    assert (
        4 < result.noise < 7
        and compute_psnr(result.mean[distant_region], load_cameraman_image(64)[distant_region])
        > compute_psnr(y[distant_region], load_cameraman_image(64)[distant_region]) + 1
    )


def test_tiny_image_is_preserved():
    y = np.random.default_rng(0).integers(0, 256, (3, 3, 3), np.uint8)
    np.testing.assert_allclose(restore(y).mean, y, atol=1)
