import numpy as np
import pytest
import torch

from firmflow import Blur, Case, Fourier, Radon
from firmflow.files.images import list_images
from firmflow.measurement import scaling
from firmflow.measurement.scaling import NoiseLevel
from firmflow.operators.chain import combine_operators
from firmflow.training import objective
from firmflow.training.tasks import blurs, dataset
from firmflow.training.tasks.batch import BatchContext
from firmflow.training.tasks.dataset import ImageDataset
from firmflow.training.tasks.fixed_operator import FixedOperatorTask
from firmflow.training.tasks.general import TASK_WEIGHTS, TASKS


@pytest.fixture(scope="module")
def image_dataset(image_directory):
    return ImageDataset(list_images(image_directory, recursive=True), seed=0)


@pytest.mark.parametrize("name", [name for name in TASKS if name != "real_noise"])
def test_task_data_match_operator_and_noise(image_dataset, tiny_model, name):
    exact_count = 0
    for step in range(8):
        batch = TASKS[name](BatchContext(image_dataset, 0, step, 1))
        measurement = batch.measurement
        if measurement.clip_limits is None and not (measurement.compressed or measurement.operator_error):
            misfit = (
                measurement.compute_residual(batch.x_1).square().sum()
                / measurement.operator.apply_mask(torch.ones_like(measurement.y)).sum()
            )
            assert misfit == pytest.approx(1, abs=0.25)
            exact_count += 1
    assert exact_count >= 3 and objective.compute_loss(tiny_model.estimator, batch).isfinite()


@pytest.mark.parametrize("name", TASKS)
def test_examples_are_independent_of_process_count(image_dataset, name):
    for step in range(3):
        full_batch = TASKS[name](BatchContext(image_dataset, 0, step, 1, batch_size=4))
        rank_1_batch = TASKS[name](
            BatchContext(image_dataset, 0, step, 1, batch_size=4, rank=1, process_count=2)
        )
        assert torch.equal(rank_1_batch.x_1, full_batch.x_1[1::2])
        assert rank_1_batch.measurement.operator.is_aliased == full_batch.measurement.operator.is_aliased
        torch.testing.assert_close(rank_1_batch.measurement.sigma, full_batch.measurement.sigma[1::2])
        torch.testing.assert_close(
            rank_1_batch.measurement.y, full_batch.measurement.y[1::2], atol=0.05, rtol=0
        )


def test_photographic_tasks_have_two_thirds_of_the_weight():
    assert sum(TASK_WEIGHTS.values()) == pytest.approx(1) and TASK_WEIGHTS.keys() == TASKS.keys()
    assert sum(
        TASK_WEIGHTS[name] for name in ("noise", "real_noise", "blur", "enlarge", "scattered")
    ) == pytest.approx(2 / 3, abs=0.05)


@pytest.mark.parametrize("size", [7, 13, 41])
def test_sample_kernel_has_requested_size_and_unit_sum(size):
    for seed in range(60):
        kernel = blurs.sample_kernel(size, np.random.default_rng(seed))
        assert kernel.shape == (size, size) and kernel.min() >= 0 and kernel.sum() == pytest.approx(1)


@pytest.mark.parametrize("operator", [Blur(np.ones((3, 5))), Fourier(np.eye(40)), Radon([0, 50, 100], 40)])
def test_specified_noise_is_in_file_units(image_directory, operator):
    single_image = ImageDataset([image_directory / "cat0.jpg"], 0, (0, 255), use_full_images=True)
    if isinstance(operator, Fourier):
        single_image.has_colour = False
    scale = single_image.first_region.scale + isinstance(operator, Fourier) * abs(
        single_image.first_region.offset
    )
    for noise, sigma in [(NoiseLevel(20), 20), (NoiseLevel(0.1, is_relative=True), 25.5)]:
        batch = FixedOperatorTask(operator, noise, None)(BatchContext(single_image, 0, 0, 1))
        assert batch.measurement.sigma[0] * scale == pytest.approx(sigma, rel=1e-4)


def test_case_overrides_noise_and_crop(image_directory):
    context = BatchContext(single_image := ImageDataset([image_directory / "cat0.jpg"], 0, (0, 255)), 0, 0, 1)
    for case, size, sigma in [(Case(None, "10%", 20), 20, 25.5), (Case(None), 32, 3)]:
        batch = FixedOperatorTask(lambda rng, case=case: case, NoiseLevel(3), 32)(context)
        assert batch.x_1.shape[2:] == (size, size)
        assert batch.measurement.sigma[0] * single_image.first_region.scale == pytest.approx(sigma)


def test_normalisation_matches_restore(tmp_path):
    np.save(tmp_path / "a.npy", image := np.pad(np.full((80, 80), 100.0), 40))
    y = torch.from_numpy(np.random.default_rng(0).normal(image, 25))[None, None]
    offset, scale = scaling.compute_offset_and_scale(
        scaling.subsample_values(combine_operators(None).for_data(y).compute_initial_estimate(y)[0])
    )
    batch = FixedOperatorTask(None, NoiseLevel(25), None)(
        BatchContext(ImageDataset([tmp_path / "a.npy"], 0, use_full_images=True), 0, 0, 1)
    )
    assert batch.x_1.min() == pytest.approx(-offset / scale, abs=0.04) and -offset / scale > -0.85
    assert batch.measurement.sigma[0] == pytest.approx(25 / scale, rel=0.05)


def test_sample_crop_covers_borders_uniformly():
    region = dataset.ImageRegion(np.arange(60.0)[:, None, None].repeat(12, 1), 0, 1, 1)
    rows = [region.sample_crop((12, 12), 1, np.random.default_rng(seed))[0, :, 0] for seed in range(600)]
    row_counts = torch.cat(rows).long().bincount().view(5, 12).sum(1)
    assert row_counts.min() > 0.8 * row_counts.max()


def test_dataset_cache_is_bounded(image_directory, monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_POOL_SIZE", 3)
    advanced_dataset, new_dataset = (
        ImageDataset(list_images(image_directory) * 50, seed=0) for _ in range(2)
    )
    for step in range(200):
        region = advanced_dataset.sample_region(step, np.random.default_rng(step))
        assert len(advanced_dataset._regions) <= 3
    np.testing.assert_array_equal(
        new_dataset.sample_region(199, np.random.default_rng(199)).pixels, region.pixels
    )


@pytest.mark.parametrize(("file_count", "is_consumed"), [(64, False), (65, True)])
def test_pool_advances_at_consumption_rate_unless_it_contains_every_file(
    tmp_path, monkeypatch, file_count, is_consumed
):
    monkeypatch.setattr(dataset, "_MAX_POOL_SIZE", 64)
    for index in range(file_count):
        np.save(tmp_path / f"{index}.npy", np.arange(256.0).reshape(16, 16))
    advanced_dataset = ImageDataset(list_images(tmp_path), seed=0, batch_pixels=128)
    advanced_dataset.sample_region(800, np.random.default_rng(0))
    (slot,) = advanced_dataset._regions.keys() - {0}
    assert 0 <= slot - (800 * 128 // 256 if is_consumed else 100) < 64
