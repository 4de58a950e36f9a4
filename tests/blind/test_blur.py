import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import signal
from skimage import data

from firmflow import InputError
from firmflow.blind.blur import estimate_parametric_blur, find_better_kernel
from firmflow.blind.blur_spec import parse_blur_spec
from firmflow.operators import kernels

CAMERA = data.camera()
STRIPES = np.indices((128, 128)).sum(0) // 16 % 2
_TIME = np.linspace(-1, 1, 200)
CURVED_MOTION_KERNEL = kernels.rasterise_trajectory(np.stack([5 * np.sin(4 * _TIME), 8 * _TIME**3], 1))


def simulate_blur(kernel, x=CAMERA):
    y = signal.fftconvolve(np.atleast_3d(x).astype(float), kernel[..., None], "valid", axes=(0, 1))
    return y + 2.5 * np.random.default_rng(0).standard_normal(y.shape)


def compress_jpeg(y):
    file = io.BytesIO()
    Image.fromarray(y.squeeze().round().clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=80)
    return np.asarray(Image.open(file))


def assert_close(estimate, text, rel=0.05):
    expected = parse_blur_spec(text)
    assert estimate.shape == expected.shape
    assert estimate.parameters[0] == pytest.approx(expected.parameters[0], rel=rel)
    assert estimate.parameters[1:] == pytest.approx(expected.parameters[1:], abs=2)


@pytest.mark.parametrize(
    "text",
    ["gaussian:1.6", "gaussian:3", "disk:3.2", "disk:9", "motion:12,30", "motion:25,90", "motion:6,160"],
)
def test_estimate_parametric_blur_recovers_each_shape(text):
    estimate = estimate_parametric_blur(simulate_blur(parse_blur_spec(text).kernel))
    assert_close(estimate, text, rel=0.1 if estimate.shape == "gaussian" else 0.04)
    assert np.array_equal(parse_blur_spec(str(estimate)).kernel, estimate.kernel)


@pytest.mark.parametrize(
    "y",
    [CAMERA, data.astronaut(), data.coffee(), compress_jpeg(CAMERA), np.ones((99, 99)), CAMERA[:1], STRIPES],
)
def test_estimate_parametric_blur_returns_none_for_unblurred_images(y):
    estimate = estimate_parametric_blur(y)
    assert str(estimate) == "none"
    assert estimate.kernel.tolist() == [[1]]


def test_estimate_parametric_blur_tolerates_jpeg_outliers_and_missing_pixels():
    y = compress_jpeg(simulate_blur(kernels.make_disk_kernel(4), data.astronaut())).astype(float)
    y[100, 200], y[::50, ::50], y[300:340, 300:340] = 1e8, np.nan, np.nan
    assert_close(estimate_parametric_blur(y), "disk:4")


def test_estimate_parametric_blur_accepts_batch_in_any_units():
    y = torch.from_numpy(simulate_blur(kernels.make_disk_kernel(4))).permute(2, 0, 1) * 1e-6 + 1
    assert_close(estimate_parametric_blur(torch.stack([y, y.flip(1)]), noise=2.5e-6), "disk:4")


@pytest.mark.parametrize(
    "kernel", [kernels.make_gaussian_kernel(2), 255 * kernels.make_disk_kernel(4), CURVED_MOTION_KERNEL]
)
def test_find_better_kernel_accepts_true_kernel(kernel):
    y = simulate_blur(kernel / kernel.sum())
    assert find_better_kernel(y, kernel) is None
    assert find_better_kernel(compress_jpeg(y), kernel) is None


@pytest.mark.parametrize(
    "wrong_kernel",
    [kernels.make_motion_kernel(12, 60), np.pad(kernels.make_gaussian_kernel(2), 150), CURVED_MOTION_KERNEL],
)
def test_find_better_kernel_rejects_wrong_kernel(wrong_kernel):
    assert_close(
        find_better_kernel(simulate_blur(kernels.make_motion_kernel(12, 30)), wrong_kernel), "motion:12,30"
    )


def test_find_better_kernel_rejects_blur_of_sharp_image_given_enough_pixels():
    assert str(find_better_kernel(CAMERA, kernels.make_disk_kernel(4))) == "none"
    assert (
        find_better_kernel(
            np.where(np.indices(CAMERA.shape).sum(0) % 2, CAMERA, np.nan), kernels.make_disk_kernel(4)
        )
        is None
    )


def test_blur_estimation_rejects_invalid_input():
    with pytest.raises(InputError, match="noise"):
        estimate_parametric_blur(CAMERA, noise=-1)
    with pytest.raises(InputError, match="missing"):
        estimate_parametric_blur(np.full((64, 64), np.nan))
    with pytest.raises(InputError, match="sum to zero"):
        find_better_kernel(CAMERA, np.zeros((3, 3)))
