"""Periodic borders leave no seam where the image wraps around."""

import numpy as np
import pytest
import torch
from PIL import Image

from firmflow import Blur, Downsample, restore
from firmflow.measurement import tiling
from firmflow.numerics.wrapping import add_to_wrapped_region, read_wrapped_region
from firmflow.operators.kernels import make_gaussian_kernel, make_motion_kernel
from tests.scenes import add_noise, apply_blur, load_cameraman_image, sample_normal, to_uint8


def make_periodic_texture(height, width):
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.fftfreq(width))
    noise = np.random.default_rng(0).normal(size=frequency.shape)
    texture = np.fft.ifft2(np.fft.fft2(noise) / (frequency + 0.02) ** 2).real
    return 128 + 35 * (texture - texture.mean()) / texture.std()


def compute_seam_ratio(error):
    """The root mean square step of `error` across the borders, over that between other neighbours."""
    steps = np.concatenate([error[0] - error[-1], error[:, 0] - error[:, -1]])
    return np.sqrt(np.mean(steps**2) / np.mean(np.diff(error, axis=0) ** 2))


def test_upscaled_texture_has_no_seam():
    truth = make_periodic_texture(96, 96)
    tiled = Image.fromarray(to_uint8(np.tile(truth, (3, 3))))
    y = np.asarray(tiled.resize((144, 144), Image.Resampling.BICUBIC))[48:96, 48:96]
    result = restore(y, Downsample(2, border="periodic"), samples=1, steps=3)
    # The same pixels, restored in the middle of the image.
    rolled = restore(np.roll(y, 24, (0, 1)), Downsample(2), samples=1, steps=3)
    for image, expected in (result.mean, rolled.mean), (result.samples[0], rolled.samples[0]):
        expected_ratio = compute_seam_ratio(np.roll(expected, -48, (0, 1)) - truth)
        assert compute_seam_ratio(image - truth) < 1.08 * expected_ratio


def test_tiles_use_the_periodic_border():
    truth, kernel = make_periodic_texture(32, 320), make_motion_kernel(9, 60)
    y = add_noise(apply_blur(truth, kernel, "wrap"), 1)
    error = restore(y, Blur(kernel, "periodic"), noise=1, tile=64).mean - truth
    assert compute_seam_ratio(error) < 1.1
    assert error[[0, -1]].std() < 1.1 * error.std()


def test_only_a_tileable_texture_is_seamless():
    kernel = make_gaussian_kernel(1.5)
    images = make_periodic_texture(96, 96), load_cameraman_image(), np.pad(load_cameraman_image(48), 24)
    batches = [torch.from_numpy(add_noise(apply_blur(x, kernel, "wrap"), 2))[None, None] for x in images]
    assert [tiling.has_seamless_texture(y, None, len(kernel)) for y in batches] == [True, False, False]


@pytest.mark.parametrize("size", [(5, 700), (300, 301)])
def test_periodic_tiles_reassemble_the_image(size):
    image, total = sample_normal(*size), torch.zeros(size)
    for tile in tiling.split_into_tiles(size, 200, overlap=24, alignment=8, periodic=True):
        add_to_wrapped_region(
            total, tile.region, tile.compute_weights() * read_wrapped_region(image, tile.region)
        )
    torch.testing.assert_close(total, image)


def test_source_noise_repeats_with_the_period():
    field = tiling.sample_source_noise(0, 0, (0, 0), (1, 150, 40))
    wrapped = tiling.sample_source_noise(0, 0, (-150, -40), (1, 300, 120), period=(150, 40))
    assert wrapped.equal(field.tile(1, 2, 3))
