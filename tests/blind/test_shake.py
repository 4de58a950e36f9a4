import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import signal
from skimage import data

import firmflow
from firmflow.blind.shake import cells
from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.blind.shake.kernel_step import update_kernel
from firmflow.blind.shake.pyramid import Pyramid, compute_luminance
from firmflow.blind.shake.region import ImageRegion
from firmflow.blind.shake.resampling import resize_kernel
from firmflow.blind.shake.support import centre_kernel, pad_corners, prune_kernel
from firmflow.blind.shake.window import Window
from firmflow.operators import kernels
from tests.scenes import add_noise, apply_blur, to_uint8
from tests.shake import SHAKE_KERNEL, compute_similarity

ASTRONAUT = data.astronaut().astype(float)


def test_estimate_blur_recovers_shake_despite_jpeg_saturation_and_missing_pixels():
    scene = 0.8 * ASTRONAUT[:300, 150:450]
    scene[60::70, 50::60] = 30_000
    file = io.BytesIO()
    Image.fromarray(to_uint8(add_noise(apply_blur(scene, SHAKE_KERNEL), 2))).save(file, "JPEG", quality=90)
    y = np.array(Image.open(file), np.float32)
    y[::31, ::31], y[100:120, 100:120] = np.nan, np.nan
    estimate = firmflow.estimate_blur(torch.from_numpy(y).movedim(-1, 0) * 1e-4)
    assert str(estimate).startswith("shake of ")
    assert estimate.kernel.sum() == pytest.approx(1)
    assert compute_similarity(estimate.kernel, SHAKE_KERNEL) > 0.9
    assert compute_similarity(estimate.kernel, np.flip(SHAKE_KERNEL)) < 0.8


def test_estimate_blur_prefers_parametric_blur_that_fits():
    y = add_noise(apply_blur(ASTRONAUT[250:450, 100:300], kernels.make_disk_kernel(4)), 2)
    estimate = firmflow.estimate_blur(y)
    assert (estimate.shape, estimate.parameters) == ("disk", pytest.approx((4,), rel=0.04))


def make_shallow_focus_image():
    scene = ASTRONAUT[:240, 100:340]
    is_subject = np.hypot(*(np.indices(scene.shape[:2]) - 120)) < 60
    return np.where(is_subject[..., None], scene, apply_blur(scene, kernels.make_disk_kernel(5)))


@pytest.mark.parametrize(
    "y",
    [
        add_noise(data.coffee()[:200, 200:400], 15),
        add_noise(make_shallow_focus_image(), 1),
        np.full((140, 140), 3),
        np.pad(np.ones((1, 1)), 70),
        add_noise(np.zeros((140, 140)), 1),
    ],
    ids=["noisy", "shallow focus", "constant", "one pixel", "only noise"],
)
def test_estimate_blur_finds_none_in_sharp_image(y):
    assert str(firmflow.estimate_blur(y)) == "none"


def test_update_kernel_converges_to_true_kernel_given_true_image():
    scene = torch.from_numpy(np.random.default_rng(0).random((64, 64), np.float32))
    y = torch.from_numpy(apply_blur(scene.numpy(), SHAKE_KERNEL, "wrap"))
    y[10:20, 30:40] = torch.nan
    window = Window(y, (0, 0))
    kernel = np.full(SHAKE_KERNEL.shape, 1 / SHAKE_KERNEL.size, np.float32)
    for _ in range(4):
        kernel = update_kernel(window, scene / window.unit, kernel, edge_threshold=0)
    np.testing.assert_allclose(kernel, SHAKE_KERNEL, atol=0.02 * SHAKE_KERNEL.max())


def test_prune_kernel_keeps_faint_trajectory_and_drops_isolated_noise():
    expected = np.zeros((21, 21))
    expected[10, 3:18], expected[10, 3] = 1, 15
    noisy = expected.copy()
    noisy[2, 2] = noisy[18, 15] = 0.6
    np.testing.assert_allclose(prune_kernel(noisy, 0.06), expected / expected.sum())


def test_centre_kernel_moves_centroid_to_central_pixel():
    kernel = np.zeros((15, 15))
    kernel[1, 2:7] = 0.2
    np.testing.assert_allclose(centre_kernel(kernel, 7, margin=1), np.pad(np.full((1, 5), 0.2), 1))


def test_pad_corners_makes_diagonal_shake_with_pauses_acceptable():
    kernel = np.diag([20.0, *[1] * 19, 20]) / 59
    with pytest.raises(firmflow.InputError, match="corners"):
        firmflow.Blur(kernel)
    firmflow.Blur(padded := pad_corners(kernel))
    np.testing.assert_array_equal(kernels.crop_zero_margins(padded[None])[0], kernel)


@pytest.mark.parametrize("factor", [0.5, 2, 3])
def test_resize_kernel_scales_offsets(factor):
    kernel = np.zeros((9, 13))
    kernel[6, 2] = 1
    resized = resize_kernel(kernel, factor)
    offset = kernels.compute_centroid(resized) - np.array(resized.shape) // 2
    np.testing.assert_allclose(offset, [2 * factor, -4 * factor], atol=1e-12)


def test_find_window_prefers_edges_of_all_directions_to_stronger_stripes():
    image = np.zeros((200, 600), np.float32)
    image[:, :200] = np.arange(200) // 20 % 2
    image[:, 400:] = 0.3 * ((np.indices((200, 200)) // 20).sum(0) % 2)
    _, columns = Pyramid(torch.from_numpy(image)).find_window(0, 200)
    assert columns.stop - columns.start == 200
    assert columns.start >= 380


def test_compute_luminance_masks_clipped_highlight_but_not_white_background():
    image = np.random.default_rng(0).random((3, 64, 64)) / 2
    assert compute_luminance(image).isfinite().all()
    image[0, 20:24, 20:24] = 1
    expected = np.zeros((64, 64), bool)
    expected[17:27, 17:27] = True
    np.testing.assert_array_equal(compute_luminance(image).isnan(), expected)
    image[:, 32:] = 1
    np.testing.assert_array_equal(compute_luminance(image).isnan(), expected)


@pytest.mark.parametrize("is_uniform", [True, False])
def test_cell_grid_gives_own_kernel_only_where_blur_differs(monkeypatch, is_uniform):
    monkeypatch.setattr(cells, "_MIN_CELL_SIZE", 240)
    scene, right_kernel = ASTRONAUT[260:500, :480, 1], SHAKE_KERNEL if is_uniform else SHAKE_KERNEL.T
    halves = apply_blur(scene, SHAKE_KERNEL)[:, :240], apply_blur(scene, right_kernel)[:, 240:]
    y = add_noise(np.hstack(halves), 1)[None]
    common = ShakeEstimate(SHAKE_KERNEL, 1)
    estimate = cells.CellGrid(ImageRegion(compute_luminance(y)), SHAKE_KERNEL).add_cells(common)
    if is_uniform:
        assert estimate is common
    else:
        ((left, right),) = estimate.cell_kernels
        assert (left is SHAKE_KERNEL, estimate.column_edges) == (True, (240,))
        assert compute_similarity(right, right_kernel) > 0.9


def test_align_kernel_undoes_translation():
    shifted = np.pad(SHAKE_KERNEL, ((6, 0), (0, 4)))
    aligned = cells._align_kernel(shifted, SHAKE_KERNEL)
    correlation = signal.correlate(aligned, SHAKE_KERNEL)
    assert correlation.argmax() == correlation.size // 2
