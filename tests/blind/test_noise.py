import io
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from scipy import ndimage
from skimage import data

from firmflow import InputError, estimate_noise
from tests.scenes import add_noise, to_uint8

COLOUR, GREY = data.astronaut()[:256, 100:356].astype(float), data.camera()[100:356, 100:356].astype(float)


def make_random_mask(shape, fraction):
    return np.random.default_rng(1).random(shape[:2]) < fraction


@pytest.mark.parametrize("sigma", [5, 50])
@pytest.mark.parametrize(
    "x", [COLOUR, GREY, ndimage.gaussian_filter(GREY, 2)], ids=["colour", "grey", "soft"]
)
def test_estimate_is_within_5_percent_on_photographs(x, sigma):
    assert estimate_noise(add_noise(x, sigma)) == pytest.approx(sigma, rel=0.05)
    assert estimate_noise(x) < 1


def test_texture_is_not_mistaken_for_compressed_noise():
    x = np.dstack([data.gravel()] * 3)
    assert estimate_noise(add_noise(x, 2.5)) == pytest.approx(2.5, rel=0.05)


@pytest.mark.parametrize("x", [COLOUR, GREY, GREY / 8], ids=["colour", "grey", "dark"])
def test_estimate_is_the_level_before_clipping(x):
    assert estimate_noise(to_uint8(add_noise(x, 50))) == pytest.approx(50, rel=0.05)


def test_constant_borders_are_ignored():
    y = to_uint8(add_noise(GREY, 10))
    y[:61], y[:, :45] = 255, 90
    assert estimate_noise(y) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize("lines", [4, 28])
def test_text_is_not_noise(lines):
    page = Image.new("L", (256, 256), 255)
    for line in range(lines):
        ImageDraw.Draw(page).text((-line, 9 * line), "Sphinx of black quartz, judge my vow. " * 3, 0)
    assert estimate_noise(np.asarray(page)) < 0.5


def test_hot_pixels_are_not_noise():
    y = add_noise(GREY, 10)
    y[make_random_mask(y.shape, 0.01)] = 1e8
    assert estimate_noise(y) == pytest.approx(10, rel=0.05)


@pytest.mark.parametrize(
    "missing_mask",
    [make_random_mask(GREY.shape, 0.7), make_random_mask(GREY.shape, 0.9), np.tri(256, k=60) > 0],
)
def test_values_at_missing_pixels_are_ignored(missing_mask):
    y = add_noise(COLOUR, 8)
    sigma = estimate_noise(np.where(missing_mask[..., None], 1e4, y), missing_mask)
    assert sigma == estimate_noise(np.where(missing_mask[..., None], np.nan, y)) == pytest.approx(8, rel=0.08)


@pytest.mark.parametrize("sigma", [5, 12, 25])
@pytest.mark.parametrize("x", [COLOUR, GREY], ids=["colour", "grey"])
def test_estimate_survives_jpeg_compression(x, sigma):
    file = io.BytesIO()
    Image.fromarray(to_uint8(add_noise(x, sigma))).save(file, "JPEG", quality=90)
    assert estimate_noise(np.asarray(Image.open(file))) == pytest.approx(sigma, rel=0.15)


def test_copied_and_constant_channels_change_nothing():
    y = add_noise(GREY, 10)
    assert estimate_noise(np.dstack([y, y, y, np.full_like(y, 255)])) == estimate_noise(y)


def test_layouts_and_units():
    y = to_uint8(add_noise(COLOUR, 10))
    sigma = estimate_noise(y)
    tensor = torch.from_numpy(y).permute(2, 0, 1)
    assert estimate_noise(tensor.bfloat16().requires_grad_()) == sigma
    assert estimate_noise((y.astype(np.uint16) * 16).astype(">u2")) == pytest.approx(16 * sigma)
    assert estimate_noise(y * 1e-6 - 3) == pytest.approx(1e-6 * sigma)
    assert estimate_noise(torch.stack([tensor * 1.0, tensor * 1e3])) == pytest.approx([sigma, 1e3 * sigma])


@pytest.mark.parametrize("shape", [(1, 64), (64, 1, 3), (17, 19), (3, 500)])
def test_small_images(shape):
    assert estimate_noise(add_noise(np.full(shape, 7), 2)) == pytest.approx(2, rel=0.25)


@pytest.mark.parametrize("y", [np.ones((1, 1)), np.full((40, 40, 3), 0.1), np.eye(40, dtype=bool)])
def test_estimate_is_zero_without_noise(y):
    assert estimate_noise(y) == 0


def test_a_huge_image_is_not_copied():
    line = to_uint8(add_noise(np.full(20_000 * 38, 128), 10))
    y = np.lib.stride_tricks.as_strided(line, (20_000, 20_000), (37, 1), writeable=False)
    tracemalloc.start()
    sigma, peak = estimate_noise(y), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sigma == pytest.approx(10, rel=0.03)
    assert peak < y.size / 10


def test_torch_and_scipy_are_not_imported():
    code = (
        "import sys, firmflow.blind.noise, firmflow.blind.blur; print({'torch', 'scipy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("y", "missing_mask", "cause"),
    [
        (np.ones(9), None, "shape"),
        (np.ones((0, 9)), None, "shape"),
        (np.ones((9, 9), complex), None, "real numbers"),
        (np.ones((9, 9)), np.ones((9, 8)), "mask"),
        (np.full((9, 9), np.nan), None, "missing"),
    ],
)
def test_invalid_input_is_rejected(y, missing_mask, cause):
    with pytest.raises(InputError, match=cause):
        estimate_noise(y, missing_mask)
