import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from skimage import data

from firmflow import Blur, Downsample, Missing, restore
from firmflow.measurement import tiling
from firmflow.operators import kernels
from tests.scenes import add_noise, apply_blur, compute_psnr

MOTION_KERNEL = kernels.make_motion_kernel(13, 20)
SCENE = data.chelsea()[90:186, :432].astype(float)
MISSING_MASK = np.random.default_rng(0).random(SCENE.shape[:2]) < 0.7


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    size=st.tuples(st.integers(1, 900), st.integers(1, 900)),
    max_tile_size=st.integers(16, 400),
    overlap=st.integers(1, 50),
)
def test_weights_sum_to_one_and_tiles_are_aligned(size, max_tile_size, overlap):
    total = torch.zeros(size)
    for tile in tiling.split_into_tiles(size, max_tile_size, overlap, 16):
        assert (
            tile.region[0].start % 16 == tile.region[1].start % 16 == 0 and tile.compute_weights().min() >= 0
        )
        total[tile.region] += tile.compute_weights()
    torch.testing.assert_close(total, torch.ones(size))


def test_source_noise_depends_only_on_position():
    untiled = tiling.sample_source_noise(1, 0, (-20, -150), (3, 300, 400))
    assert torch.equal(tiling.sample_source_noise(1, 0, (100, 7), (3, 50, 60)), untiled[:, 120:170, 157:217])
    assert untiled.mean().abs() < 0.01 and untiled.std() == pytest.approx(1, abs=0.01)
    others = [tiling.sample_source_noise(*key, (-20, -150), (3, 300, 400)) for key in [(1, 1), (2, 0)]]
    assert all((untiled * other).mean().abs() < 0.01 for other in [*others, untiled.roll(128, 2)])


@pytest.mark.parametrize(
    ("operator", "y"),
    [
        (None, add_noise(SCENE, 15)),
        (Blur(MOTION_KERNEL), add_noise(apply_blur(SCENE, MOTION_KERNEL), 2.5)),
        (
            Downsample(3, kernels.make_gaussian_kernel(1.2)),
            add_noise(apply_blur(SCENE, kernels.make_gaussian_kernel(1.2))[::3, ::3], 2.5),
        ),
        (Missing(MISSING_MASK), add_noise(SCENE, 2.5)),
    ],
)
def test_tiled_result_matches_untiled_without_seams(operator, y):
    fractions = []
    options = {"noise": 2.5 if operator else 15, "samples": 1, "steps": 4}
    untiled, tiled = (
        restore(y, operator, **options),
        restore(y, operator, tile=64, progress=fractions.append, **options),
    )
    assert len(fractions) >= 4
    assert tiled.misfit == pytest.approx(untiled.misfit, rel=0.02)
    for actual, expected in [(tiled.mean, untiled.mean), (tiled.samples[0], untiled.samples[0])]:
        assert compute_psnr(actual, SCENE) == pytest.approx(compute_psnr(expected, SCENE), abs=0.05)
        column_error_ratio = np.square(actual - SCENE).mean((0, 2)) / np.square(expected - SCENE).mean((0, 2))
        assert column_error_ratio.max() < 1.15
    # At the image's borders, where there is no join, std depends on how far each grid extends past the border.
    difference = np.abs(tiled.std.mean((0, 2)) / untiled.std.mean((0, 2)) - 1)
    assert difference[32:-32].max() < 0.04 and difference.max() < 0.25


def test_fully_missing_tile_is_filled(tiny_model):
    missing_mask = np.zeros((40, 1200), bool)
    missing_mask[:, 100:1100] = True
    result = restore(
        add_noise(np.full(missing_mask.shape, 7.0), 0.1),
        Missing(missing_mask),
        noise=0.1,
        model=tiny_model,
        tile=64,
    )
    assert np.abs(result.mean - 7).max() < 0.5 and 0 < result.misfit < 2


def test_working_memory_does_not_grow_with_image_size(tiny_model):
    rng = np.random.default_rng(0)
    y, missing_mask = rng.integers(256, size=(1024, 768), dtype=np.uint8), rng.random((1024, 768)) < 0.9
    with torch.profiler.profile(profile_memory=True) as profile:
        restore(y, Missing(missing_mask), noise=5, model=tiny_model, tile=256)
    mean, std, working, *_ = sorted((event.self_cpu_memory_usage for event in profile.events()), reverse=True)
    assert mean == std == 4 * y.size and working < 0.75 * mean
