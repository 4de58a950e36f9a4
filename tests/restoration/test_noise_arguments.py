"""How `restore` reads `noise`, and divides an image into parts with their own noise."""

import threading

import numpy as np
import pytest
import torch
from skimage import data

from firmflow import Blur, Downsample, Fourier, InputError, Missing, Photons, Radon, load, restore
from firmflow.blind.channels import are_channels_unrelated, is_colour_mosaic
from firmflow.models.checkpoint import DEFAULT_MODEL_PATH
from tests.scenes import add_noise, load_cameraman_image, load_cat_image, to_uint8


def make_unrelated_channels(size=128):
    scene = load_cameraman_image(size)
    return np.dstack([80 * scene, 6 * data.coins()[:size, :size].astype(float), 0.4 * scene.T[::-1]])


@pytest.mark.parametrize("operator", [None, Blur(np.eye(5)), Downsample(3), Missing(np.eye(45))])
@pytest.mark.parametrize("map_shape", [(45, 45), (45, 45, 3)])
def test_constant_map_equals_scalar(operator, map_shape):
    y = add_noise(load_cat_image(45), 5)
    expected, actual = (restore(y, operator, noise=noise) for noise in (5, np.full(map_shape, 5)))
    np.testing.assert_allclose([actual.mean, actual.std], [expected.mean, expected.std], atol=0.02)
    assert actual.noise == pytest.approx(5)


def test_noise_of_result_is_the_root_mean_square(tiny_model):
    y = np.repeat([[100.0, 300.0]], 16, 0).repeat(8, 1)
    assert restore(y, noise=y / 100, model=tiny_model).noise == pytest.approx(5**0.5)
    assert restore(y, noise=Photons(2, 10, 50), model=tiny_model).noise == pytest.approx(20)


def test_data_that_are_not_an_image_use_the_root_mean_square_of_a_map(tiny_model):
    std = np.tile([1.0, 7.0], (16, 8))
    k_space = restore(np.ones((16, 16), complex), Fourier(np.ones((16, 16))), noise=std, model=tiny_model)
    sinogram = restore(np.ones((16, 16)), Radon(np.arange(16), 16), noise=std, model=tiny_model)
    assert [k_space.noise, sinogram.noise] == pytest.approx([5, 5])


@pytest.mark.parametrize(
    ("noise", "cause"),
    [
        (np.ones((8, 9)), "y's shape"),
        (np.ones((8, 8, 2)), "y's shape"),
        (np.ones(8), "laid out as y"),
        ([["a", "b"]], "map of numbers"),
        (1 - 2 * np.eye(8), "holds -1"),
        (np.full((8, 8), np.nan), "finite"),
        (3000, "only range from 0 to 255"),
    ],
)
def test_invalid_noise_is_rejected(tiny_model, noise, cause):
    with pytest.raises(InputError, match=cause):
        restore(np.zeros((8, 8, 3), np.uint8), noise=noise, model=tiny_model)


@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_zero_noise_leaves_measured_values_exact(dtype):
    y, missing_mask = add_noise(load_cat_image(32), 5).astype(dtype), np.eye(32, dtype=bool)
    result = restore(
        np.where(missing_mask[..., None], 0, y), Missing(missing_mask), noise=0, samples=1, steps=2
    )
    assert (result.mean == y)[~missing_mask].all() and (result.samples[0] == y)[~missing_mask].all()
    assert np.abs(result.mean - y)[missing_mask].mean() < 15
    assert result.misfit == 0 and not result.diagnostics


@pytest.mark.parametrize("operator", [None, Blur(np.eye(3), error=1)])
def test_unrelated_channels_each_equal_their_result_alone(operator):
    y = add_noise(make_unrelated_channels(), np.array([300, 60, 8]))
    result = restore(y, operator)
    for channel in range(3):
        expected = restore(y[..., channel], operator)
        np.testing.assert_allclose(result.mean[..., channel], expected.mean, rtol=1e-6)
        assert result.channel_noise[channel] == pytest.approx(expected.noise)
    assert result.noise == pytest.approx(np.sqrt(np.mean(result.channel_noise**2)))


def test_rgb_argument_overrides_the_detection(tiny_model):
    y = add_noise(make_unrelated_channels(), np.array([300, 60, 8]))
    assert np.ptp(restore(y, rgb=True, model=tiny_model).channel_noise) == 0
    assert (
        np.ptp(restore(to_uint8(add_noise(load_cat_image(), 9)), rgb=False, model=tiny_model).channel_noise)
        > 0
    )


def test_separate_channels_get_independent_samples(tiny_model):
    y = add_noise(load_cameraman_image(16), 5)[..., None].repeat(2, 2)
    result = restore(y, noise=5, samples=1, steps=3, model=tiny_model)
    assert not np.ptp(result.mean, axis=-1).any() and np.ptp(result.samples[0], axis=-1).mean() > 0.5


@pytest.mark.parametrize("sigma", [0, 15, 80])
@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "rocket", "immunohistochemistry"])
def test_photographs_are_rgb_and_not_mosaics(name, sigma):
    image = torch.from_numpy(add_noise(getattr(data, name)(), sigma)).movedim(-1, 0)
    assert not are_channels_unrelated(image) and not is_colour_mosaic(image[1])


def test_tinted_photograph_is_rgb():
    assert not are_channels_unrelated(
        torch.from_numpy(add_noise(data.chelsea() * [1, 0.5, 0.1], 3)).movedim(-1, 0)
    )


def test_stripes_of_random_colours_are_rgb():
    stripes = np.random.default_rng(0).uniform(0, 255, (3, 1, 16)).repeat(128, 1).repeat(16, 2)
    assert not are_channels_unrelated(torch.from_numpy(add_noise(stripes, 5)))


def test_colour_mosaic_equals_its_four_planes_restored_alone():
    photograph = load_cat_image(65) * [5, 10, 6] + 256
    y = add_noise(np.take_along_axis(photograph, (np.indices((65, 65)) % 2).sum(0)[..., None], 2)[..., 0], 60)
    result = restore(y)
    assert sum("colour mosaic" in notice for notice in result.notices) == 1
    for top, left in np.ndindex(2, 2):
        np.testing.assert_allclose(result.mean[top::2, left::2], restore(y[top::2, left::2]).mean, rtol=1e-6)


def test_tiles_share_one_estimated_map():
    y = add_noise(data.chelsea()[90:186, :432].astype(float), np.linspace(4, 25, 432)[:, None])
    untiled, tiled = restore(y), restore(y, tile=64)
    assert tiled.noise == pytest.approx(untiled.noise, rel=0.01)
    assert np.abs(tiled.mean - untiled.mean).mean((0, 2)).max() < 0.5


@pytest.mark.parametrize("operator", [None, Blur(np.eye(5)), Radon(np.arange(24), 24)])
def test_callers_autocast_does_not_change_the_result(operator):
    y = add_noise(load_cameraman_image(24), 5)
    with torch.autocast("cpu", torch.bfloat16):
        mean = restore(y, operator).mean
        assert torch.is_autocast_enabled("cpu")
    np.testing.assert_array_equal(mean, restore(y, operator).mean)


def test_concurrent_loads_leave_the_global_generator_unchanged():
    state = torch.get_rng_state()
    threads = [threading.Thread(target=load, args=[DEFAULT_MODEL_PATH]) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert torch.equal(torch.get_rng_state(), state)


def test_unusable_default_gpu_falls_back_to_the_cpu(tiny_model, monkeypatch):
    def allocate(*args, device=None, **keywords):
        if torch.device(device or "cpu").type == "cuda":
            raise RuntimeError("no kernel image is available for execution on the device")
        return original(*args, device=device, **keywords)

    original = torch.zeros
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", allocate)
    with pytest.warns(UserWarning, match="runs on the CPU"):
        assert np.isfinite(restore(np.eye(8), noise=1, model=tiny_model).mean).all()


@pytest.mark.parametrize(
    ("shape", "options"),
    [((1, 1, 1000, 1000), {"samples": 1000}), ((2, 1, 1000, 1000), {"operator": Downsample(16)})],
)
def test_limit_applies_to_the_whole_result(shape, options):
    with pytest.raises(InputError, match="pixels in total"):
        restore(torch.zeros(1, dtype=torch.uint8).expand(shape), **options)
