"""firmflow restore."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin
from skimage import data, transform

from firmflow.models import checkpoint
from firmflow.operators import kernels
from tests.cli.files import list_files, read_all_files, read_first_plane, save_image
from tests.scenes import add_noise, apply_blur, compute_psnr, load_cameraman_image, load_cat_image, to_uint8

MOTION_KERNEL = kernels.make_motion_kernel(9, 30)


def test_default_output_is_in_input_directory_and_its_path_is_printed(run_cli):
    stdout, stderr = run_cli("restore", save_image("photo.jpg", add_noise(load_cat_image(), 15), quality=92))
    assert stdout == "photo.restored.png\n" and "Warning" not in stderr
    assert (
        compute_psnr(read_first_plane("photo.restored.png"), load_cat_image())
        > compute_psnr(read_first_plane("photo.jpg"), load_cat_image()) + 3
    )


def test_example_is_deblurred_with_calibrated_std(run_cli):
    example = checkpoint.DEFAULT_MODEL_PATH.with_name("example.png")
    stdout, stderr = run_cli(
        "restore", example, "--blur", "auto", "-o", "sharp.png", "--std", "std.tif", "--json"
    )
    report, truth = json.loads(stdout), data.chelsea()[5:-5, 8:-8].astype(float)
    assert report["blur"].startswith("motion:17") or report["blur"].startswith("motion:16.")
    assert report["output"] == "sharp.png" and report["misfit"] < 1.2 and report["seconds"] > 0 and not stderr
    assert (
        compute_psnr(read_first_plane("sharp.png"), truth)
        > compute_psnr(read_first_plane(example), truth) + 3
    )
    assert (
        0.85
        < (np.abs(read_first_plane("sharp.png") - truth) < 1.645 * read_first_plane("std.tif")).mean()
        < 0.97
    )


def test_blurred_input_warns_and_auto_blur_preserves_sharp_input(run_cli):
    save_image(
        "blurred.png", add_noise(apply_blur(load_cameraman_image(160), kernels.make_gaussian_kernel(2)), 2)
    )
    assert "--blur auto" in run_cli("restore", "blurred.png")[1]
    assert "Warning" not in run_cli("restore", "blurred.png", "--blur", "none", "--overwrite")[1]
    stdout, _ = run_cli(
        "restore", save_image("sharp.png", data.astronaut()[:160, 150:310]), "--blur", "auto", "--json"
    )
    assert (
        json.loads(stdout)["blur"] == "none"
        and compute_psnr(read_first_plane("sharp.restored.png"), read_first_plane("sharp.png").astype(float))
        > 40
    )


@pytest.mark.parametrize(
    "options",
    [
        ("--blur", "motion:9,30"),
        ("--blur", "disk:2", "--border", "periodic"),
        ("--blur", "gaussian:1", "--scale", "2", "--missing", "random:30%"),
        ("--missing", "box:6"),
    ],
)
def test_restore_inverts_degrade(run_cli, options):
    run_cli("degrade", save_image("clean.png", load_cat_image(64)), "-o", "y.png", "--noise", "1%", *options)
    stdout, stderr = run_cli("restore", "y.png", "--noise", "1%", "--samples", "2", "--steps", "3", *options)
    assert stdout.split() == ["y.restored.png", "y.restored.sample1.png", "y.restored.sample2.png"]
    result = read_first_plane("y.restored.png")
    top, left = ((64 - side) // 2 for side in result.shape[:2])
    assert (
        compute_psnr(result, load_cat_image(64)[top : top + len(result), left : left + result.shape[1]])
        > 27.5
        and "Warning" not in stderr
    )


def test_kernel_file_formats_give_same_result(run_cli):
    kernel = (MOTION_KERNEL / MOTION_KERNEL.max() * 255).round()
    np.savetxt("k.txt", kernel / 7)
    np.save("k.npy", kernel)
    tifffile.imwrite("k.tif", (kernel * 257).astype("uint16"))
    Path("k.csv").write_text(
        "My kernel\n" + "\n".join(";".join(f"{v:.1f}" for v in row) for row in kernel).replace(".", ",")
    )
    save_image("k.png", kernel)
    save_image("y.png", apply_blur(load_cat_image(40), MOTION_KERNEL))
    for suffix in ("txt", "npy", "tif", "csv", "png"):
        run_cli("restore", "y.png", "--blur", f"k.{suffix}", "--noise", "2", "-o", f"{suffix}.png")
        assert np.abs(read_first_plane(f"{suffix}.png").astype(int) - read_first_plane("txt.png")).max() <= 1


def test_mask_aligns_with_exif_rotated_jpeg(run_cli):
    upright, mask = load_cat_image(64)[:48].copy(), np.zeros((48, 64))
    upright[4:9, 10:30], mask[2:11, 8:32] = (0, 255, 0), 255
    exif = Image.Exif()
    exif[0x0112] = 6
    save_image("rotated.jpg", np.rot90(upright), exif=exif, quality=95, subsampling=0)
    _, stderr = run_cli("restore", "rotated.jpg", "--missing", save_image("mask.png", mask))
    assert (
        compute_psnr(read_first_plane("rotated.restored.png"), load_cat_image(64)[:48]) > 25
        and "7.0% of pixels inpainted" in stderr
    )


def test_upscaling_preserves_alpha_profile_and_pixel_size(run_cli):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    alpha = np.repeat([[0, 255]], 20, 0).repeat(10, 1)
    run_cli(
        "restore",
        save_image("a.png", np.dstack([load_cat_image(20), alpha]), icc_profile=profile, dpi=(100, 100)),
        "--scale",
        "2",
    )
    with Image.open("a.restored.png") as result:
        assert (result.mode, result.size, result.info["icc_profile"]) == ("RGBA", (40, 40), profile)
        assert result.info["dpi"][0] == pytest.approx(200, abs=0.1)
        assert (np.asarray(result)[:, :18, 3] == 0).all() and (np.asarray(result)[:, 22:, 3] == 255).all()


def test_stack_is_restored_per_plane_and_keeps_dtype(run_cli):
    clean = np.stack([load_cameraman_image(48) * 4 + 500, load_cameraman_image(48).T * 100 + 9000])
    stack = np.stack([add_noise(clean[0], 40), add_noise(clean[1], 1000)]).astype("uint16")
    tifffile.imwrite("stack.tif", stack, photometric="minisblack")
    run_cli("restore", "stack.tif", "--std", "std.npy")
    result = tifffile.imread("stack.restored.tif")
    assert result.dtype == stack.dtype and np.load("std.npy").shape == stack.shape
    assert all(
        compute_psnr(restored, x) > compute_psnr(y, x) + 2
        for restored, y, x in zip(result, stack, clean, strict=True)
    )


def test_directory_continues_after_invalid_file_and_skips_outputs(run_cli):
    Path("in").mkdir()
    save_image("in/a.png", load_cat_image(16))
    save_image("in/a.jpg", load_cat_image(20))
    save_image("in/c.png", load_cameraman_image(16))
    Path("in/b.png").write_text("text")
    before = list_files()
    _, stderr = run_cli("restore", "in", "--std", "std.tif", status=2)
    names = ["in/a.png.restored", "in/a.jpg.restored", "in/c.restored"]
    assert (
        list_files() - before == {name + suffix for name in names for suffix in (".png", ".std.tif")}
        and "b.png" in stderr
    )
    Path("in/b.png").unlink()
    assert len(run_cli("restore", "in", "-o", "output")[0].split()) == 3


@pytest.mark.parametrize("circle", [False, True])
def test_tomogram_size_is_inferred_for_square_and_circular_support(run_cli, circle):
    # 64 detectors are also consistent with a square of 45 pixels.
    x = transform.resize(data.shepp_logan_phantom(), (64, 64))
    np.save("s.npy", add_noise(transform.radon(x, np.arange(0, 180, 6), circle=circle), 0.05))
    run_cli("restore", "s.npy", "--angles", "30")
    assert compute_psnr(np.load("s.restored.npy"), x, 1) > 28


def test_relative_noise_matches_between_degrade_and_restore(run_cli):
    _, stderr = run_cli(
        "degrade",
        save_image("x.png", 100 + load_cameraman_image(32) / 8),
        "--angles",
        "20",
        "--noise",
        "1%",
        "-o",
        "s.npy",
    )
    stdout, _ = run_cli("restore", "s.npy", "--angles", "20", "--noise", "1%", "--json")
    assert json.loads(stdout)["noise"] == pytest.approx(float(stderr.split()[-1]), rel=0.1)


def test_kspace_round_trip(run_cli):
    rows = (np.abs(np.arange(48) - 24) < 6) | (np.random.default_rng(0).random(48) < 0.4)
    save_image("mask.png", 255 * rows[:, None].repeat(48, 1))
    run_cli(
        "degrade",
        save_image("x.png", load_cameraman_image(48)),
        "--kspace",
        "mask.png",
        "--noise",
        "2",
        "-o",
        "k.npy",
    )
    run_cli("restore", "k.npy", "--kspace", "mask.png", "--noise", "2")
    run_cli("restore", "k.npy", "--kspace", "auto", "--noise", "2", "-o", "magnitude.tif")
    zero_filled = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(np.load("k.npy")), norm="ortho"))
    assert (
        compute_psnr(np.load("k.restored.npy"), load_cameraman_image(48))
        > compute_psnr(zero_filled, load_cameraman_image(48)) + 1
    )
    np.testing.assert_allclose(
        read_first_plane("magnitude.tif"), np.abs(np.load("k.restored.npy")), atol=1e-3
    )


@pytest.mark.parametrize(
    ("true_blur", "options", "expected_text"),
    [
        (1.5, ("--blur", "gaussian:1.5", "--noise", "1"), "The misfit is"),
        (1.5, ("--blur", "gaussian:3", "--noise", "5"), "blur"),
        (0.01, ("--noise", "1"), "understated"),
        (0.01, ("--noise", "1", "--missing", "box:2"), "understated"),
        (1.5, ("--blur", "motion:21,0", "--noise", "5"), "--blur gaussian:1."),
    ],
)
def test_incorrect_measurement_options_warn(run_cli, true_blur, options, expected_text):
    save_image(
        "y.png", add_noise(apply_blur(load_cameraman_image(192), kernels.make_gaussian_kernel(true_blur)), 5)
    )
    assert expected_text in run_cli("restore", "y.png", *options)[1].partition("Warning")[2]


def test_stack_gets_one_misfit_warning_with_largest_misfit(run_cli):
    blurred = apply_blur(load_cameraman_image(48), kernels.make_gaussian_kernel(1.5))
    stack = np.stack([add_noise(blurred, sigma) for sigma in (4, 8, 5)]).astype("float32")
    tifffile.imwrite("stack.tif", stack, photometric="minisblack")
    report = json.loads(
        run_cli("restore", "stack.tif", "--blur", "gaussian:1.5", "--noise", "1", "--json")[0]
    )
    [warning] = [warning for warning in report["warnings"] if "misfit" in warning]
    assert f"The misfit is {report['misfit']:.1f}," in warning


@pytest.mark.parametrize("name", ["y.png", "y.jpg"])
def test_correct_measurement_options_do_not_warn(run_cli, name):
    save_image(name, add_noise(apply_blur(load_cat_image(160), MOTION_KERNEL), 1), quality=80)
    assert "Warning" not in run_cli("restore", name, "--blur", "motion:9,30", "--noise", "1")[1]


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        (("--noise", "0.05"), "Did you mean 5%?"),
        (("--noise", "invalid"), "noise must be"),
        (("--noise", "1e60"), "can only range from"),
        (("--blur", "gaussian:-1"), "STD must be"),
        (("--blur", "gaussian:9"), "larger than the image"),
        (("--blur", "absent.txt"), "absent.txt"),
        (("--blur", "zero.npy"), "all zero"),
        (("--blur", "corners.npy"), "unshifted FFT"),
        (("--missing", "zero.npy"), "mask is 5×5"),
        (("--missing", "random:200%"), "random:70%"),
        (("--scale", "0"), "scale factor"),
        (("--scale", "2", "--angles", "4"), "cannot be combined"),
        (("--angles", "4"), "sinogram"),
        (("--model", "y.png"), "not a safetensors file"),
        (("-o", "y.png"), "--overwrite"),
        (("-o", "output.gif"), "must end in"),
        (("--std", "zero.npy"), "--overwrite"),
        (("--std", "std.jpg"), "error bars go to"),
        (("-o", "same.png", "--std", "same.png"), "different names"),
    ],
)
def test_invalid_option_prints_one_error_and_writes_nothing(run_cli, options, expected_text):
    np.save("zero.npy", np.zeros((5, 5)))
    np.save("corners.npy", np.fft.ifftshift(kernels.make_gaussian_kernel(1.5)))
    save_image("y.png", load_cat_image(24))
    before = read_all_files()
    stdout, stderr = run_cli("restore", "y.png", *options, status=2)
    assert expected_text in stderr and stderr.count("\n") == 1 and not stdout
    assert read_all_files() == before


def test_overwrite_replaces_output_and_seed_determines_sample(run_cli):
    save_image("y.png", add_noise(load_cat_image(24), 9))
    run_cli("restore", "y.png", "--samples", "1", "--seed", "3")
    first_sample = Path("y.restored.sample1.png").read_bytes()
    for seed, is_same_seed in [(3, True), (4, False)]:
        run_cli("restore", "y.png", "--samples", "1", "--seed", seed, "--overwrite")
        assert (Path("y.restored.sample1.png").read_bytes() == first_sample) == is_same_seed


def test_file_name_is_printed_without_markup_or_control_characters(run_cli):
    stdout, stderr = run_cli("restore", save_image("[red]é\x1b[2J.png", load_cat_image(16)))
    assert stdout == "[red]é\\x1b[2J.restored.png\n" and "\x1b" not in stderr


@pytest.mark.parametrize("quality", [60, 90])
def test_clean_jpeg_does_not_warn(run_cli, quality):
    assert (
        "Warning"
        not in run_cli("restore", save_image("y.jpg", data.astronaut()[20:84, 180:244], quality=quality))[1]
    )


def test_nan_region_is_inpainted_without_mask(run_cli):
    np.save("y.npy", np.where(np.arange(64) < 12, np.nan, add_noise(load_cameraman_image(64), 5)))
    run_cli("restore", "y.npy")
    assert compute_psnr(np.load("y.restored.npy")[:, 12:], load_cameraman_image(64)[:, 12:]) > 34


def test_failing_inputs_do_not_abort_batch(run_cli):
    Path("empty").mkdir()
    np.save("long.npy", load_cameraman_image(8).astype(np.longdouble))
    tifffile.imwrite("dense.tif", to_uint8(load_cameraman_image(8)), resolution=(4e9, 4e9))
    inputs = (
        "empty",
        "long.npy",
        "dense.tif",
        save_image("n" * 245 + ".png", load_cameraman_image(8)),
        save_image("good.png", load_cameraman_image(8)),
    )
    stdout, stderr = run_cli("restore", *inputs, "--scale", "2", status=2)
    assert stdout.split()[-1] == "good.restored.png" and all(
        name in stderr for name in ("empty", "dense", "nnn")
    )
    assert (
        "Set the output directory with -o"
        in run_cli("restore", *inputs, "--std", "bars/std.tif", status=2)[1]
    )


def test_png_creation_time_is_preserved(run_cli):
    (text := PngImagePlugin.PngInfo()).add_text("Creation Time", "17 May 2024")
    run_cli("restore", save_image("y.png", load_cat_image(8), pnginfo=text))
    assert Image.open("y.restored.png").info["Creation Time"] == "17 May 2024"
