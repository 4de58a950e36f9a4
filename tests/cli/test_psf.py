"""Kernel files with a pedestal, an offset, their own pixel size or several channels."""

import numpy as np
import pytest
import tifffile

from firmflow.files.kernels import read_kernel_file
from tests.calibration.test_psf import make_spot
from tests.scenes import add_noise, apply_blur, compute_psnr, load_cameraman_image, load_cat_image


def save_calibrated(name, image, pixel_size, unit="um", **metadata):
    resolution = 1 / pixel_size, 1 / pixel_size
    tifffile.imwrite(
        name, image.astype("f4"), imagej=True, resolution=resolution, metadata={"unit": unit, **metadata}
    )
    return name


def restore_with_kernel(run_cli, kernel_name, *arguments):
    _, err = run_cli("restore", "y.tif", "--blur", kernel_name, "-o", "x.tif", "--overwrite", *arguments)
    return tifffile.imread("x.tif"), err


def test_psf_file_is_calibrated_to_the_image(run_cli):
    truth = load_cameraman_image(64)
    save_calibrated("y.tif", add_noise(apply_blur(truth, make_spot(1.5, 13)), 1.5), 0.1)
    expected, err = restore_with_kernel(run_cli, save_calibrated("k.tif", make_spot(1.5, 15), 0.1))
    assert "PSF" not in err
    for kernel, pixel_size, unit, notice in [
        (make_spot(1.5, 31) + 0.002, 0.1, "um", "background"),
        (make_spot(1.5, 21, (3, -2)), 0.1, "um", "+3.0 rows and -2.0 columns"),
        (make_spot(3, 41), 50, "nm", "0.5 times"),
    ]:
        result, err = restore_with_kernel(run_cli, save_calibrated("k.tif", kernel, pixel_size, unit))
        assert err.count("PSF") == 1
        assert notice in err
        assert compute_psnr(result, truth) > compute_psnr(expected, truth) - 0.1


@pytest.mark.parametrize(("density", "unit"), [(72, "inch"), (1, "um"), (10, "pixel")])
def test_default_resolution_is_not_a_pixel_size(tmp_path, density, unit):
    path = save_calibrated(tmp_path / "k.tif", make_spot(1, 9), 1 / density, unit)
    assert read_kernel_file(path).pixel_size is None


def test_each_channel_of_a_stack_has_its_psf(run_cli):
    truth = np.stack([load_cameraman_image(48), load_cat_image(48)[..., 1]])
    kernels = np.stack([make_spot(1, 15), make_spot(2, 15)])
    blurred = np.stack(list(map(apply_blur, truth, kernels, strict=True)))
    y = add_noise(np.stack([blurred, blurred[..., ::-1]]), 1.5)
    save_calibrated("y.tif", y, 0.1, axes="TCYX")
    result, _ = restore_with_kernel(
        run_cli, save_calibrated("k.tif", kernels, 0.1, axes="CYX"), "--noise", 1.5
    )
    for channel, kernel in enumerate(kernels):
        save_calibrated("y.tif", y[1, channel], 0.1)
        expected, _ = restore_with_kernel(run_cli, save_calibrated("k.tif", kernel, 0.1), "--noise", 1.5)
        assert compute_psnr(result[1, channel], expected) > 60


def test_colour_psf_applies_to_a_colour_image(run_cli):
    truth, kernels = load_cat_image(48), np.dstack([make_spot(std, 15) for std in (0.8, 1.4, 2.2)])
    y = add_noise(np.dstack([apply_blur(truth[..., c], kernels[..., c]) for c in range(3)]), 1)
    tifffile.imwrite("y.tif", y.astype("f4"), photometric="rgb")
    tifffile.imwrite("k.tif", kernels.astype("f4"), photometric="rgb")
    tifffile.imwrite("mean.tif", kernels.mean(2).astype("f4"))
    result, shared = (restore_with_kernel(run_cli, name, "--noise", 1)[0] for name in ("k.tif", "mean.tif"))
    assert compute_psnr(result, truth) > compute_psnr(shared, truth) + 2


def test_wrong_channel_count_is_rejected(run_cli):
    save_calibrated("y.tif", load_cameraman_image(32), 0.1)
    save_calibrated("k.tif", np.stack([make_spot(1, 9), make_spot(2, 9)]), 0.1, axes="CYX")
    _, err = run_cli("restore", "y.tif", "--blur", "k.tif", status=2)
    assert "has 2 channels, but the image has 1" in err
