"""--region, transparent pixels and masks with faint pixels."""

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

from firmflow.jobs import restore as restore_job
from firmflow.jobs.region import split_region
from firmflow.operators.kernels import make_gaussian_kernel
from tests.cli.files import read_first_plane, save_image
from tests.scenes import add_noise, apply_blur, compute_psnr, load_cameraman_image, load_cat_image

DISC = np.hypot(*(np.indices((96, 96)) - 48)) < 34
KERNEL = make_gaussian_kernel(1.5)


@pytest.mark.parametrize("blur", ["gaussian:1.5", "auto"])
def test_region_is_deblurred_without_a_seam(run_cli, blur):
    truth = load_cameraman_image()
    weight = ndimage.gaussian_filter(DISC * 1.0, 2)
    y = read_first_plane(
        save_image("y.png", add_noise(truth + weight * (apply_blur(truth, KERNEL) - truth), 1.5))
    )
    run_cli("restore", "y.png", "--blur", blur, "--region", save_image("m.png", 255 * DISC), "--std", "s.npy")
    result, std = read_first_plane("y.restored.png"), np.load("s.npy")
    assert np.array_equal(result[~DISC], y[~DISC])
    assert np.array_equal(std > 0, DISC)
    distance = ndimage.distance_transform_edt(DISC)
    for pixels, min_gain in (DISC, 3), (DISC & (distance < 4), 0.5):
        assert compute_psnr(result[pixels], truth[pixels]) > compute_psnr(y[pixels], truth[pixels]) + min_gain
    assert compute_psnr(result[distance == 1], y[distance == 1].astype(float)) > 40


def test_only_the_windows_of_the_region_are_computed(run_cli, monkeypatch):
    truth = np.full((400, 600), 100.0)
    y, region = add_noise(truth, 5).astype("f4"), np.zeros(truth.shape, bool)
    region[:30, 20:50] = region[340:370, 540:] = True
    y[200, 200] = y[29, 20] = np.nan
    np.save("y.npy", y), np.save("region.npy", region), np.save("noise.npy", np.full(y.shape, 5.0))
    sizes, restore = [], restore_job.restore
    monkeypatch.setattr(
        restore_job, "restore", lambda y, *a, **k: sizes.append(y.numel()) or restore(y, *a, **k)
    )
    run_cli(
        "restore", "y.npy", "--region", "region.npy", "--noise", "noise.npy", "--samples", 1, "--steps", 2
    )
    assert len(sizes) == 2
    assert sum(sizes) < 0.05 * y.size
    for name in "y.restored.npy", "y.restored.sample1.npy":
        result = np.load(name)
        assert np.array_equal(result[~region], y[~region], equal_nan=True)
        assert (result - truth)[region].std() < 3


def test_windows_partition_the_region():
    region = np.zeros((900, 1000), bool)
    region[:8, :200] = region[:200, :8] = region[150:155, 150:155] = region[-1, -1] = True
    counts, windows = np.zeros(region.shape, int), split_region(region, 9)
    for window in windows:
        counts[window.bounds] += window.mask
    assert len(windows) == 3
    assert np.array_equal(counts, region)


@pytest.mark.parametrize(
    ("region", "arguments", "cause"),
    [(DISC, ["--scale", 2], "--scale"), (DISC[1:], [], "--region mask is 95×96"), (DISC * 0, [], "all zero")],
)
def test_invalid_region_is_rejected(run_cli, region, arguments, cause):
    save_image("y.png", load_cameraman_image()), save_image("m.png", 255 * region)
    assert cause in run_cli("restore", "y.png", "--region", "m.png", *arguments, status=2)[1]


def test_hidden_colour_is_not_data(run_cli):
    truth = load_cat_image()
    blurred = add_noise(apply_blur(truth, KERNEL), 1)
    results = []
    for hidden_value in 0, 200:
        save_image("y.png", np.dstack([np.where(DISC[..., None], blurred, hidden_value), 255 * DISC]))
        run_cli("restore", "y.png", "--blur", "gaussian:1.5", "--overwrite")
        results.append(result := np.asarray(Image.open("y.restored.png")))
        assert (result[~DISC] == [hidden_value] * 3 + [0]).all()
    assert np.array_equal(results[0][DISC], results[1][DISC])
    assert compute_psnr(results[0][DISC, :3], truth[DISC]) > compute_psnr(blurred[DISC], truth[DISC]) + 2


def test_upscaled_sprite_has_no_fringe(run_cli):
    colour, is_opaque = np.array([220, 180, 60]), DISC[::4, ::4]
    save_image("y.png", is_opaque[..., None] * np.append(colour, 255))
    run_cli("restore", "y.png", "--scale", 4)
    result = np.asarray(Image.open("y.restored.png"))
    assert np.abs(result[result[..., 3] > 0, :3] - colour).max() <= 2


def test_fully_transparent_image_is_restored(run_cli):
    truth = load_cameraman_image(48)
    y = read_first_plane(save_image("y.png", np.dstack([add_noise(truth, 15), 0 * truth])))
    run_cli("restore", "y.png")
    assert compute_psnr(read_first_plane("y.restored.png"), truth) > compute_psnr(y, truth) + 3


def test_faint_strokes_and_low_labels_are_inpainted(run_cli):
    truth, labels = load_cat_image(48), np.zeros((48, 48), np.uint16)
    labels[8:11, 8:11], labels[30:33, 20:23] = 1, 6000
    save_image("y.png", np.where(labels[..., None], [255, 0, 0], truth))
    tifffile.imwrite("labels.tif", labels)
    run_cli("restore", "y.png", "--missing", "labels.tif")
    assert np.abs(read_first_plane("y.restored.png") - truth).max() < 40
