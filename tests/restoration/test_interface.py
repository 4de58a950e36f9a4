"""Layouts, units, seeds and input validation of `restore`. None of it depends on the weights' quality."""

import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import firmflow
from firmflow import Blur, Downsample, Fourier, InputError, Missing, restore
from firmflow.models.checkpoint import DEFAULT_MODEL_PATH, Model
from firmflow.models.config import ModelConfig
from firmflow.operators import kernels
from tests.scenes import add_noise, load_cameraman_image, load_cat_image, to_uint8

MOTION_KERNEL = kernels.make_motion_kernel(5, 30)


@pytest.mark.parametrize("size", [(17, 19), (45, 45), (301, 203), (1, 64), (1, 1)])
@pytest.mark.parametrize("channels", [(), (1,), (2,), (3,), (5,)])
def test_result_has_input_shape(tiny_model, size, channels):
    y = np.random.default_rng(0).random((*size, *channels))
    result = restore(y, samples=1, steps=2, model=tiny_model)
    assert result.mean.shape == result.std.shape == y.shape
    assert result.samples.shape == (1, *y.shape)
    assert np.isfinite(result.samples).all()


@pytest.mark.parametrize("shape", [(3, 9, 8), (1, 9, 8), (2, 3, 9, 8)])
def test_tensor_input_gives_tensor_result(tiny_model, shape):
    y = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    result = restore(y, Downsample(3), noise=0.1, samples=2, steps=2, model=tiny_model)
    assert result.mean.shape == result.std.shape == (*shape[:-2], 27, 24)
    assert result.samples.shape == (2, *result.mean.shape)
    assert np.shape(result.noise) == np.shape(result.misfit) == shape[:-3]


def test_arrays_and_tensors_agree(tiny_model):
    y = add_noise(load_cat_image(24), 5)
    from_array = restore(y[::-1][::-1].astype(">f8"), Blur(MOTION_KERNEL), noise=5, model=tiny_model).mean
    from_tensor = restore(
        torch.from_numpy(y).movedim(-1, 0), Blur(MOTION_KERNEL), noise=5, model=tiny_model
    ).mean
    np.testing.assert_allclose(from_array, from_tensor.movedim(0, -1), atol=1e-3)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(exponent=st.integers(-20, 20), offset=st.floats(-1e6, 1e6), blur=st.booleans())
def test_result_is_equivariant_to_scale_and_offset(tiny_model, exponent, offset, blur):
    y, operator, scale = (
        add_noise(load_cameraman_image(24), 5),
        Blur(MOTION_KERNEL) if blur else None,
        10.0**exponent,
    )
    reference = restore(y, operator, noise=5, model=tiny_model)
    transformed = restore((y + offset) * scale, operator, noise=5 * scale, model=tiny_model)
    np.testing.assert_allclose(transformed.mean / scale - offset, reference.mean, atol=0.02)
    np.testing.assert_allclose(transformed.std / scale, reference.std, rtol=1e-3)
    assert transformed.misfit == pytest.approx(reference.misfit, rel=1e-3)


@pytest.mark.parametrize("operator", [None, Blur(MOTION_KERNEL), Missing(np.eye(32))])
def test_batch_matches_individual_images(operator):
    colour, grey = (
        torch.from_numpy(add_noise(x, 5)).movedim(-1, 0)
        for x in (load_cat_image(32), load_cameraman_image(32)[..., None])
    )
    batch = torch.stack([colour, 1000 * colour.flip(1), grey.expand(3, -1, -1)])
    noise = [5, 5000, 5]
    for samples in (0, 1):
        batch_result = restore(batch, operator, noise=noise, samples=samples, steps=3)
        for i, sigma in enumerate(noise):
            single_result = restore(batch[i], operator, noise=sigma, samples=samples, steps=3)
            torch.testing.assert_close(batch_result.mean[i], single_result.mean, atol=0.02 * sigma, rtol=0)
            torch.testing.assert_close(
                batch_result.samples[:, i], single_result.samples, atol=0.02 * sigma, rtol=0
            )


def test_seed_is_reproducible_and_global_generators_are_unchanged():
    y = add_noise(load_cat_image(24), 9)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    model = firmflow.load(DEFAULT_MODEL_PATH)
    first, repeated, other = (
        restore(y, samples=2, steps=3, seed=seed, model=model).samples for seed in (1, 1, 2)
    )
    assert first.tobytes() == repeated.tobytes()
    assert np.abs(first - other).max() > 1 and np.abs(first[0] - first[1]).max() > 1
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


def test_steps_and_sampler_affect_only_samples(tiny_model):
    y = add_noise(load_cat_image(24), 9)
    geometric, equal = (
        restore(y, noise=9, samples=1, steps=n, sampler=s, model=tiny_model)
        for n, s in [(5, None), (2, "equal")]
    )
    assert (geometric.steps, equal.steps) == (5, 2)
    np.testing.assert_array_equal(geometric.mean, equal.mean)
    np.testing.assert_allclose(
        restore(y, noise=9, samples=1, steps=1, model=tiny_model).samples[0], geometric.mean, atol=1e-3
    )


def test_published_estimator_has_std_only_from_samples():
    model, y = (
        Model.from_config(ModelConfig("published", (8, 8), rounds=2)),
        add_noise(load_cameraman_image(16), 9),
    )
    assert restore(y, noise=9, model=model).std is None
    result = restore(y, noise=9, samples=3, steps=2, model=model)
    np.testing.assert_allclose(result.std, result.samples.std(0, ddof=1), atol=1e-3)


def test_noise_includes_quantisation_and_percentage_scales_with_range(tiny_model):
    y = to_uint8(add_noise(load_cameraman_image(32), 3))
    assert restore(y, noise=0, model=tiny_model).noise == pytest.approx(12**-0.5)
    assert restore(y, noise="2%", model=tiny_model).noise == pytest.approx(np.hypot(5.1, 12**-0.5))
    halves = np.repeat([[10.0, 30.0]], 32, 0).repeat(16, 1)
    assert restore(halves, noise="5%", model=tiny_model).noise == pytest.approx(1)


def test_nan_and_masked_values_are_ignored(tiny_model):
    y, missing_mask = add_noise(load_cat_image(32), 4), np.zeros((32, 32), bool)
    missing_mask[5, 7] = missing_mask[20:23, 11] = True
    expected = restore(y, [Blur(MOTION_KERNEL), Missing(missing_mask)], noise=4, model=tiny_model).mean
    for fill_value in (np.nan, np.inf, -1e30):
        corrupted = np.where(missing_mask[..., None], fill_value, y)
        np.testing.assert_array_equal(
            restore(corrupted, [Blur(MOTION_KERNEL), Missing(missing_mask)], noise=4, model=tiny_model).mean,
            expected,
        )
    y[missing_mask, 1] = np.nan
    np.testing.assert_array_equal(restore(y, Blur(MOTION_KERNEL), noise=4, model=tiny_model).mean, expected)


def test_input_is_not_modified(tiny_model):
    y = add_noise(load_cat_image(24), 4)
    y[3, 3], y[9, 9] = np.nan, 1e6
    original = y.copy()
    restore(y, samples=1, steps=2, model=tiny_model)
    np.testing.assert_array_equal(y, original)


def test_k_space_gives_complex_mean_and_real_std(tiny_model):
    k = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(load_cameraman_image(16) * 1j), norm="ortho"))
    result = restore(k, Fourier(np.ones((16, 16))), noise=1e-3, samples=1, steps=2, model=tiny_model)
    np.testing.assert_allclose(result.mean, load_cameraman_image(16) * 1j, atol=0.05)
    assert result.std.dtype.kind == "f" and result.samples.shape == (1, 16, 16)


def test_progress_increases_to_one(tiny_model):
    fractions = []
    restore(
        np.zeros((1200, 40)),
        noise=1,
        samples=2,
        steps=2,
        model=tiny_model,
        tile=64,
        progress=fractions.append,
    )
    assert fractions == sorted(fractions) and fractions[-1] == 1 and len(fractions) > 3


def test_notebook_preview_shows_mean_std_and_samples(tiny_model):
    preview = Image.open(
        io.BytesIO(
            restore(add_noise(load_cat_image(24), 4), samples=2, steps=2, model=tiny_model)._repr_png_()
        )
    )
    assert round(preview.width / 392) == 4


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.zeros(9), {}, "shape"),
        (np.zeros((0, 4)), {}, "shape"),
        (np.zeros((3, 8, 8)), {}, "swapped"),
        (torch.zeros(8, 8, 3), {}, "swapped"),
        ("photo.png", {}, "array of numbers"),
        (np.zeros((8, 8), complex), {}, "Fourier"),
        (np.full((8, 8), np.nan), {}, "Every pixel of an image is missing"),
        (np.zeros((8, 8)), {"operator": np.ones((3, 3))}, "Blur"),
        (np.zeros((8, 8)), {"operator": Blur(np.ones((9, 9)))}, "larger than the image"),
        (np.zeros((8, 8)), {"noise": -1}, "noise"),
        (np.zeros((8, 8)), {"noise": [1, 2]}, "one for each"),
        (np.zeros((8, 8)), {"samples": -1}, "samples"),
        (np.zeros((8, 8)), {"steps": 0}, "steps"),
        (np.zeros((8, 8)), {"sampler": "euler"}, "sampler"),
        (np.zeros((8, 8)), {"device": "abacus"}, "device"),
        (np.broadcast_to(np.uint8(0), (3000, 3000)), {"operator": Downsample(8)}, "limit"),
    ],
)
def test_restore_rejects_invalid_arguments(y, options, message):
    with pytest.raises(InputError, match=message):
        restore(y, **options)


def test_restore_does_not_import_unused_packages():
    script = (
        "import sys, firmflow.cli; assert 'torch' not in sys.modules\n"
        "firmflow.restore([[1.0, 2.0], [3.0, 4.0]])\n"
        "heavy = {'accelerate', 'uvicorn', 'deepinv', 'matplotlib', 'pydantic', 'scipy', 'firmflow.training'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_fixed_range_model_reports_image_in_other_units(recwarn):
    model, y = (
        Model.from_config(ModelConfig(widths=(8,), rounds=1, range=(0, 255))),
        to_uint8(load_cameraman_image(32)),
    )
    for in_range_image in (y, y.astype(float), y // 200):
        restore(in_range_image, noise=2, model=model)
    assert not recwarn
    with pytest.raises(InputError, match="for values from 0 to 255"):
        restore(y * np.uint16(257), noise=500, model=model)
    with pytest.warns(UserWarning, match="for values from 0 to 255"):
        restore(y / 255, noise=0.01, model=model)
