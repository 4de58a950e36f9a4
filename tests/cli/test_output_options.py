"""The type, metadata and encoding of what the CLI writes and prints."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from scipy import ndimage

from tests.cli.files import list_files, read_first_plane, save_image
from tests.scenes import add_noise, compute_psnr, load_cameraman_image, load_cat_image


def test_depth_selects_type_and_format(run_cli):
    save_image("y.png", add_noise(load_cameraman_image(32), 9))
    assert run_cli("restore", "y.png", "--depth", "float")[0] == "y.restored.tif\n"
    run_cli("restore", "y.png", "--depth", "16")
    floats, words = tifffile.imread("y.restored.tif"), np.asarray(Image.open("y.restored.png"))
    assert (floats.dtype, words.dtype) == (np.float32, np.uint16) and (floats != floats.round()).mean() > 0.9
    np.testing.assert_allclose(words, floats * 257, atol=1.01)
    run_cli("restore", "y.restored.png", "--depth", "8", "-o", "bytes.png")
    assert Image.open("bytes.png").mode == "L"


def test_quality_sets_compression_and_requires_lossy_format(run_cli):
    save_image("y.png", load_cat_image(64))
    for quality in (30, 90):
        run_cli("restore", "y.png", "--quality", quality, "-o", f"{quality}.jpg")
    assert Path("30.jpg").stat().st_size < Path("90.jpg").stat().st_size
    assert "quality applies only to" in run_cli("restore", "y.png", "--quality", "30", status=2)[1]


def test_scan_rejects_integer_depth(run_cli):
    np.save("s.npy", np.ones((16, 4)))
    assert "floating-point" in run_cli("restore", "s.npy", "--angles", "4", "--depth", "16", status=2)[1]


def test_shallow_gradient_has_no_bands(run_cli):
    gradient = np.linspace(70, 74, 128)[:, None] + np.zeros((128, 96))
    run_cli("restore", save_image("y.png", add_noise(gradient, 3)), "--noise", "3")
    run_cli("restore", "y.png", "--noise", "3", "--depth", "float")
    exact = read_first_plane("y.restored.tif")
    output_error, rounding_error = (
        ndimage.gaussian_filter(integers - exact, 2).std()
        for integers in (read_first_plane("y.restored.png"), exact.round())
    )
    assert output_error < rounding_error / 2.5


def test_dithering_costs_photograph_little(run_cli):
    x = load_cat_image()
    run_cli("restore", save_image("y.png", add_noise(x, 2)), "--noise", "2")
    run_cli("restore", "y.png", "--noise", "2", "--depth", "float")
    rounded_psnr = compute_psnr(read_first_plane("y.restored.tif").round(), x)
    assert compute_psnr(read_first_plane("y.restored.png"), x) > rounded_psnr - 0.05


@pytest.mark.parametrize(("name", "dtype"), [("y.tif", "uint16"), ("y.png", "uint8")])
def test_low_counts_give_float_output_or_are_dithered(run_cli, name, dtype):
    Path("in").mkdir()
    counts = np.random.default_rng(0).poisson(load_cameraman_image() / 400)
    Image.fromarray(counts.astype(dtype)).save(f"in/{name}")
    stdout, stderr = run_cli("restore", "in")
    floats = tifffile.imread("in/y.restored.tif")
    assert stdout == "in/y.restored.tif\n" and floats.dtype == np.float32 and "floating-point" in stderr
    assert "already restored" in run_cli("restore", "in")[1]
    assert "--depth float" in run_cli("restore", f"in/{name}", "-o", name)[1]
    assert read_first_plane(name).dtype == dtype
    assert read_first_plane(name).sum() == pytest.approx(floats.sum(), rel=0.02)


def test_inpainted_transparent_pixels_become_opaque(run_cli):
    alpha = np.full((24, 24), 255)
    alpha[:2], alpha[10:14, 10:14] = 0, 0
    save_image("mask.png", np.pad(np.full((4, 4), 255), 10))
    run_cli("restore", save_image("y.png", np.dstack([load_cat_image(24), alpha])), "--missing", "mask.png")
    restored_alpha = np.asarray(Image.open("y.restored.png"))[..., 3]
    assert (restored_alpha[:2] == 0).all() and (restored_alpha[2:] == 255).all()


@pytest.mark.parametrize("keep_location", [False, True])
def test_location_is_removed_with_notice_unless_kept(run_cli, keep_location):
    exif = Image.Exif()
    exif[ExifTags.IFD.GPSInfo] = {1: "N", 2: (48.0, 51.0, 30.0), 3: "E", 4: (2.0, 17.0, 40.0)}
    save_image("y.jpg", load_cat_image(16), exif=exif)
    options = ["--keep-location"] if keep_location else []
    stdout, stderr = run_cli("restore", "y.jpg", "--samples", "1", "--steps", "1", *options)
    assert ("y.jpg: The GPS position" in stderr) != keep_location
    for name in stdout.split():
        assert bool(Image.open(name).getexif().get_ifd(ExifTags.IFD.GPSInfo)) == keep_location
    assert "GPS position" in run_cli("degrade", "y.jpg", "-o", "degraded.png")[1]


def test_settings_are_recorded_without_paths(run_cli, tiny_model):
    save_image("private/y.png", load_cat_image(24))
    np.savetxt("private/kernel.txt", np.ones((3, 3)))
    tiny_model.save("private/model.safetensors")
    options = "--blur", "private/kernel.txt", "--model", "private/model.safetensors", "--noise", "2%"
    run_cli("restore", "private/y.png", *options, "--scale", "2", "-o", "x.png")
    packet = Image.open("x.png").info["xmp"]
    settings = json.loads(ElementTree.fromstring(packet).find(".//{*}Settings").text)
    assert (settings["noise"], settings["scale"]) == ("2%", 2) and {
        "blur",
        "model",
        "version",
    } <= settings.keys()
    assert b"private" not in Path("x.png").read_bytes() + packet and b"kernel.txt" not in packet


def test_ome_suffix_stays_last(run_cli):
    Path("in").mkdir()
    tifffile.imwrite("in/a.ome.tif", load_cameraman_image(16).astype("float32"))
    run_cli("restore", "in", "--samples", "1", "--steps", "1")
    assert list_files() == {"in/a.ome.tif", "in/a.restored.ome.tif", "in/a.restored.sample1.ome.tif"}
    with tifffile.TiffFile("in/a.restored.ome.tif") as file:
        assert file.is_ome


def test_version_is_that_of_installed_distribution(run_cli, tmp_path, monkeypatch):
    (directory := tmp_path / "firmflow-7.8.9.dist-info").mkdir()
    (directory / "METADATA").write_text("Name: firmflow\nVersion: 7.8.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert run_cli("--version")[0] == "firmflow 7.8.9\n"


def test_output_is_escaped_for_legacy_encoding(tmp_path):
    save_image(tmp_path / "写真.png", load_cat_image(16))
    program = (
        "import contextlib, dataclasses; from firmflow import cli, verification\n"
        "check = dataclasses.replace(verification.velocity.check_stacked_mean(), claim='σ ≥ 0')\n"
        "verification.verify = lambda: [check]\n"
        "for arguments in ['verify'], ['restore', '写真.png'], ['restore', '--help']:\n"
        "    with contextlib.suppress(SystemExit): cli.main(arguments)"
    )
    environment = os.environ | {"PYTHONIOENCODING": "cp1252"}
    process = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr
    assert rb"\u03c3" in process.stdout and rb"\u5199\u771f.restored.png" in process.stdout
    assert (tmp_path / "写真.restored.png").exists()
