"""Settings, previews, findings and commands, without a server."""

import shlex
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch

from firmflow.blind.blur_spec import BlurEstimate
from firmflow.errors import InputError
from firmflow.jobs.options import RestoreOptions
from firmflow.models.checkpoint import Model, load
from firmflow.models.config import ModelConfig
from firmflow.operators.imaging import Blur, Downsample
from firmflow.restoration.diagnostics import HighMisfit, KernelMismatch, UnderstatedNoise, UnspecifiedBlur
from firmflow.web import findings
from firmflow.web.app import EXAMPLE_PATH
from firmflow.web.downloads import format_command, make_portable_stem
from firmflow.web.kernels import dilate_kernel
from firmflow.web.previewer import PreviewArea, Previewer
from firmflow.web.restorer import Restorer
from firmflow.web.scheduler import Task
from firmflow.web.settings import Settings
from firmflow.web.strokes import Stroke, rasterise_strokes
from firmflow.web.uploads import Upload, UploadedImage
from tests.web.driver import make_scene, save_scene

AREA = PreviewArea(plane_index=0, left=100, top=20, right=140, bottom=50)


@pytest.fixture
def image(tmp_path):
    return UploadedImage.from_upload(Upload(save_scene(tmp_path / "upload.png", 64, 320), "a.png"))


def restore_preview(model, image, area=AREA, **settings):
    return Previewer(RestoreOptions(model)).restore_area(
        image, None, Settings(**settings), area, Task("preview")
    )


def test_stroke_has_expected_centre_and_area():
    stroke = Stroke(tool="missing", points=[(4500.5, 1000.5)], radius=60)
    rows, columns = np.nonzero(rasterise_strokes([stroke], "missing", (2000, 6000)))
    assert (columns.mean(), rows.mean()) == (4500, 1000)
    assert len(rows) == pytest.approx(np.pi * 60**2, rel=0.02)
    assert rasterise_strokes([stroke, stroke.model_copy(update={"tool": "erase"})], "missing", (9, 9)) is None


@pytest.mark.parametrize("shape", [(3, 5), (4, 2)])
def test_dilated_kernel_commutes_with_downsampling(shape):
    rng = np.random.default_rng(0)
    kernel, x = rng.random(shape), torch.from_numpy(rng.random((1, 1, 48, 48)))
    downsampling = Downsample(3, border="periodic")

    def apply_operators(*operators):
        y = x
        for operator in operators:
            y = operator.for_image(y).forward(y)
        return y

    expected = apply_operators(downsampling, Blur(kernel, "periodic"))
    torch.testing.assert_close(
        apply_operators(Blur(dilate_kernel(kernel, 3), "periodic"), downsampling), expected
    )


@pytest.mark.parametrize(("tool", "column"), [("missing", 110.5), ("region", 10.5)])
def test_preview_changes_exactly_the_painted_pixels(tiny_model, image, tool, column):
    stroke = Stroke(tool=tool, points=[(column, 30.5)], radius=3)
    preview = restore_preview(tiny_model, image, strokes=[stroke]).layers["restored"].pixels[0]
    is_changed = (preview != image.layers["original"].pixels[0, 20:50, 100:140]).any(-1)
    assert np.array_equal(is_changed, rasterise_strokes([stroke], tool, image.size)[20:50, 100:140])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise": "0.05"}, "Did you mean 5%"),
        ({"noise": __file__}, "noise must be"),
        ({"blur": "gaussian", "blur_parameters": [20], "scale": 4}, "to 16 pixels, got 20"),
        ({"strokes": [Stroke(tool="missing", points=[(120, 30)], radius=150)]}, "edge of the paint"),
        ({"strokes": [Stroke(tool="region", points=[(9, 9)], radius=5)], "scale": 2}, "Set Enlarge to No"),
        ({"area": AREA.model_copy(update={"right": 321})}, "outside the image"),
    ],
)
def test_invalid_preview_names_the_cause_and_no_cli_option(tiny_model, image, settings, message):
    with pytest.raises(InputError, match=message) as error:
        restore_preview(tiny_model, image, **settings)
    assert " --" not in str(error.value)


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"blur": "file"}, "the 3-D kernel in psf.tif"),
        ({}, "select Separate planes under More"),
        ({"separate_planes": True}, "Found and removed noise"),
    ],
)
def test_command_reproduces_a_volume(run_cli, tmp_path, settings, expected_text):
    volume = np.random.default_rng(0).normal(make_scene(24, 24)[..., 0], 0.03, (8, 24, 24))
    psf = np.exp(-np.square(np.indices((5, 5, 5)) - 2).sum(0))
    for name, array in ("stack.tif", volume), ("psf.tif", psf):
        tifffile.imwrite(name, array.astype(np.float32), imagej=True, metadata={"axes": "ZYX"})
    image = UploadedImage.from_upload(Upload(tmp_path / "stack.tif", "stack.tif"))
    kernel, directory = Upload(tmp_path / "psf.tif", "psf.tif"), tmp_path / "job"
    directory.mkdir()
    output = Restorer(load()).restore_image(image, kernel, Settings(**settings), directory, Task("image"))
    assert any(expected_text in finding.text for finding in output.findings)
    assert ("--blur none" in output.command) == ("separate_planes" in settings)
    run_cli(*shlex.split(output.command)[1:])
    for download in output.downloads:
        assert download.path.read_bytes() == (tmp_path / download.name).read_bytes()


def test_preview_of_a_corner_works_with_a_large_kernel(tiny_model, tmp_path):
    image = UploadedImage.from_upload(Upload(save_scene(tmp_path / "a.png", 96, 96), "a.png"))
    area = PreviewArea(plane_index=0, left=0, top=0, right=1, bottom=1)
    output = restore_preview(tiny_model, image, area, blur="disk", blur_parameters=[30], noise="3")
    assert output.layers["restored"].pixels.shape == (1, 1, 1, 3)


def test_model_without_std_restores_on_the_specified_device(image, tmp_path):
    restorer = Restorer(Model.from_config(ModelConfig("published", widths=(8,), rounds=1)), device="cpu")
    task = Task("image")
    output = restorer.restore_image(image, None, Settings(), tmp_path, task)
    assert list(output.layers) == ["restored"]
    assert output.command == "firmflow restore a.png --device cpu"
    (tmp_path / "other").mkdir()
    with pytest.raises(InputError, match="device 'invalid'"):
        replace(restorer, device="invalid").restore_image(image, None, Settings(), tmp_path / "other", task)


@pytest.mark.parametrize(
    ("diagnostic", "expected_text", "expected_settings"),
    [
        (HighMisfit(0, 3.2, 1.6, "blur", True), "Noise is too low, or Blur is too large", {"noise": "auto"}),
        (UnderstatedNoise(0, 1, 5.5), "set to 1, but the image has about 5.5", {"noise": "auto"}),
        (KernelMismatch(0, BlurEstimate("disk", (2.5,))), "Defocus, 2.5 pixels", {"blur": "auto"}),
        (KernelMismatch(0, BlurEstimate()), "does not appear to be blurred", {"blur": "none"}),
        (UnspecifiedBlur(0, BlurEstimate("motion", (17, 30))), "Motion, 17 pixels at 30°", {"blur": "auto"}),
    ],
)
def test_warning_uses_plain_words_and_offers_a_setting(diagnostic, expected_text, expected_settings):
    finding = findings.describe_diagnostic(diagnostic)
    assert expected_text in finding.text and "--" not in finding.text and "misfit" not in finding.text
    assert finding.is_warning and finding.action.settings == expected_settings


def test_preview_uses_the_blur_that_the_whole_image_gets(tiny_model):
    """The area is too small to show that the example's motion blur contradicts the specified one."""
    image = UploadedImage.from_upload(Upload(EXAMPLE_PATH, "example.png"))
    area = PreviewArea(plane_index=0, left=0, top=0, right=8, bottom=8)
    output = restore_preview(tiny_model, image, area, blur="disk", blur_parameters=[9])
    assert any("so “Motion, " in finding.text for finding in output.findings)


def test_error_description_does_not_reassure_beside_a_warning():
    error_levels = np.full((1, 8, 8), 0.8)
    assert "0.8 levels" in (text := findings.describe_error_map(error_levels, False)) and "too small" in text
    assert "too small" not in (text := findings.describe_error_map(error_levels, True)) and "larger" in text


def test_command_escapes_file_names_that_resemble_options():
    command = format_command("--json", {"--keep-location": True, "--samples": 0})
    assert shlex.split(command) == ["firmflow", "restore", "./--json", "--keep-location"]


@pytest.mark.parametrize(
    ("name", "expected_stem"),
    [
        ("写真 (1).ome.tif", "写真 (1)"),
        ("-a:b?.png", "a_b_"),
        ("...png", "png"),
        ("é" * 125 + ".png", "é" * 100),
    ],
)
def test_download_stem_is_portable(name, expected_stem):
    assert make_portable_stem(name) == expected_stem


def test_library_message_is_translated_to_the_controls():
    message = findings.translate_message("Set --noise, so 'motion:17,30.5' was used, not '--blur'.")
    assert message == "Set Noise, so “Motion, 17 pixels at 30.5°” was used, not '--blur'."
