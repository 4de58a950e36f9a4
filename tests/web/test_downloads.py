"""The copied command reproduces the downloads, byte for byte."""

import os
import shlex
import shutil
import subprocess
import sysconfig
import unicodedata

import numpy as np
import pytest
import tifffile
from playwright.sync_api import expect

from firmflow.files import images
from firmflow.files.image_file import ImageFile
from firmflow.files.masks import read_mask
from tests.web.driver import HEIGHT, WIDTH, find_path, make_scene, save_scene

# Contains HTML, shell syntax, two template syntaxes and a leading hyphen.
SPECIAL_NAME = "-it's <i>a & ${1+1} {{b}} #5%.png"


@pytest.fixture
def restore_and_compare(tab, tmp_path, tmp_path_factory, run_cli):
    """Restore, assert that the command reproduces every download, and return the downloads."""

    def compare_downloads(run_command=lambda command: run_cli(*shlex.split(command)[1:])):
        tab.restore_image()
        downloads = tab.save_downloads(tmp_path_factory.mktemp("downloads"))
        outputs = [path for path in downloads if ".restored." in path.name or ".std." in path.name]
        for path in set(downloads) - set(outputs):
            shutil.copy(path, tmp_path)
        inputs = set(tmp_path.iterdir())
        run_command(tab.get_command())
        written = set(tmp_path.iterdir()) - inputs
        assert sorted(path.read_bytes() for path in written) == sorted(path.read_bytes() for path in outputs)
        return downloads

    return compare_downloads


def test_copied_command_runs_in_shell_with_paint_and_samples(tab, tmp_path, restore_and_compare):
    source = ImageFile.from_array((65535 * make_scene()).astype(np.uint16))
    images.write_image(tmp_path / SPECIAL_NAME, source.planes, source)
    tab.open_image(tmp_path / SPECIAL_NAME)
    tab.select_option("Blur", "Gaussian")
    tab.find_element("brush-size").fill(str(round(4 * tab.get_zoom())))
    tab.draw_stroke("Fill", (10, 12), (50, 12))
    tab.draw_stroke("Erase", (30, 4), (30, 20))
    tab.draw_stroke("Fill", (60, 40), (60, 30))
    tab.page.keyboard.press("Control+z")
    tab.page.get_by_text("More", exact=True).click()
    tab.select_option("Samples", "2 plausible versions (slow)")

    def run_clipboard_in_shell(_):
        tab.page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        tab.press_button("Copy")
        expect(tab.find_element("status")).to_contain_text("Copied")
        command = tab.page.evaluate("navigator.clipboard.readText()")
        search_path = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
        subprocess.run(command, shell=True, check=True, cwd=tmp_path, env=os.environ | {"PATH": search_path})

    downloads = restore_and_compare(run_clipboard_in_shell)
    assert len(downloads) == 5
    mask = read_mask(find_path(downloads, r"mask-\w+\.png"))
    assert mask[10:15, 10:28].all() and mask[10:15, 33:51].all()
    assert not mask[:, 28:33].any() and not mask[15:].any() and not mask[:10].any()
    assert images.read_image(find_path(downloads, r"restored\.png")).dtype == np.uint16
    tab.select_radio("Sample 2")
    expect(tab.page.locator("img.leaflet-tile-loaded[src*=sample2]").first).to_be_visible()


@pytest.mark.parametrize("name", [".hidden.png", unicodedata.normalize("NFD", "été 한글.png")])
def test_command_finds_mask_whatever_the_image_name(tab, tmp_path, restore_and_compare, name):
    tab.open_image(save_scene(tmp_path / name))
    tab.draw_stroke("Fill")
    downloads = restore_and_compare()
    mask = read_mask(find_path(downloads, r"mask-\w+\.png"))
    [before], [after] = (images.read_image(path).planes for path in (tmp_path / name, downloads[0]))
    assert np.array_equal(before[~mask], after[~mask]) and not np.array_equal(before, after)


@pytest.mark.parametrize("scale", [1, 2])
def test_command_includes_kernel_noise_scale_and_depth(tab, image_path, restore_and_compare, scale):
    tab.open_image(image_path)
    tab.select_option("Blur", "Kernel file")
    expect(tab.find_element("error")).to_contain_text("Choose the kernel file")
    (kernel_path := image_path.with_name("a & <b>.txt")).write_text("1 2 1\n0 1 0\n0 0 1")
    tab.find_element("kernel-file").set_input_files(kernel_path)
    tab.find_element("noise").fill(" 2% ")
    tab.find_element("scale").select_option(str(scale))
    tab.page.get_by_text("More", exact=True).click()
    tab.select_option("Output depth", "16 bits")
    restored = images.read_image(restore_and_compare()[0])
    assert (restored.planes.shape, restored.dtype) == ((1, scale * HEIGHT, scale * WIDTH, 3), np.uint16)
    expect(tab.find_element("result")).to_contain_text("the kernel in a & <b>.txt")


def test_region_restricts_the_restoration(tab, image_path, restore_and_compare):
    tab.open_image(image_path)
    tab.select_option("Blur", "Defocus")
    tab.find_element("brush-size").fill("160")
    tab.draw_stroke("Region", (20, 24), (40, 24))
    downloads = restore_and_compare()
    region = read_mask(find_path(downloads, r"region-\w+\.png"))
    [before], [after] = (images.read_image(path).planes for path in (image_path, downloads[0]))
    assert np.array_equal(before[~region], after[~region]) and not np.array_equal(before, after)


def test_blur_is_in_the_pixels_of_the_displayed_image(tab, image_path, restore_and_compare):
    tab.open_image(image_path)
    tab.select_option("Blur", "Gaussian")
    tab.select_option("Enlarge", "3×")
    restore_and_compare()
    assert "--blur gaussian:4.5 --scale 3" in tab.get_command()
    expect(tab.find_element("result")).to_contain_text("Gaussian, 1.5 pixels")


def test_stack_steps_through_planes_and_downloads_all(tab, tmp_path, restore_and_compare):
    levels = np.array([[20, 60], [100, 140], [180, 220]], np.uint8)
    planes = np.broadcast_to(levels[..., None, None], (3, 2, HEIGHT, WIDTH))
    tifffile.imwrite(tmp_path / "stack.tif", planes, imagej=True, metadata={"axes": "ZCYX"})
    tab.open_image(tmp_path / "stack.tif")

    def wait_for_level(expected):
        tab.wait_until(lambda: np.abs(tab.capture_viewer(-20, 0, 40, 1)[0, [0, -1]] - expected).max() <= 2)

    wait_for_level(140)
    assert tifffile.imread(restore_and_compare()[0]).shape == planes.shape
    tab.page.get_by_role("slider", name="Slice").press("ArrowRight")
    tab.page.get_by_role("slider", name="Channel").press("ArrowLeft")
    wait_for_level(180)
