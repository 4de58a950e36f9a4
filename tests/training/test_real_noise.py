"""Simulated device noise, and the noise estimator's loss."""

import math

import numpy as np
import pytest
import torch

from firmflow import Photons, load, train
from firmflow.files.images import list_images
from firmflow.models.colour import to_opponent
from firmflow.models.noise_estimator import compute_band_energy, split_bands
from firmflow.operators.convolution import ConvolutionMap
from firmflow.training import objective
from firmflow.training.noise_estimator import compute_noise_loss, train_noise_estimator
from firmflow.training.tasks import device_noise, photographic
from firmflow.training.tasks.batch import BatchContext
from firmflow.training.tasks.dataset import ImageDataset
from firmflow.training.tasks.fixed_operator import FixedOperatorTask
from firmflow.training.tasks.real_noise import sample_noisy_examples
from tests.scenes import sample_normal


@pytest.fixture(scope="module")
def context(image_directory):
    return BatchContext(
        ImageDataset(list_images(image_directory, recursive=True), seed=0), 0, 0, 1, batch_size=120
    )


@pytest.mark.parametrize("channels", [1, 3])
def test_recorded_noise_is_y_minus_x_without_clipping(context, channels):
    operator = ConvolutionMap(photographic.make_identity(context), (channels, 32, 32))
    examples = sample_noisy_examples(context, context.make_example_rngs(1), operator)
    low, high = (limit.view(-1, 1, 1, 1) for limit in examples.clip_limits.unbind(1))
    assert ((low <= examples.y) & (examples.y <= high)).all()
    is_unclipped = low.flatten() < -100
    assert is_unclipped.sum() >= 3
    torch.testing.assert_close((examples.y - examples.x)[is_unclipped], examples.noise[is_unclipped])
    assert not examples.quantisation_step[examples.compressed == 0].any()


def test_camera_noise_has_unit_rms_and_is_strongest_in_coarse_octaves():
    scene = torch.full((3, 64, 64), 0.4)
    noise = torch.stack(
        [device_noise.sample_camera_noise(scene, np.random.default_rng(i)) for i in range(20)]
    )
    torch.testing.assert_close(noise.square().mean((1, 2, 3)), torch.ones(20))
    luminance_std = compute_band_energy(split_bands(to_opponent(noise))).mean((0, 2, 3)).sqrt()[::2]
    assert luminance_std[2] > 2 * luminance_std[0]


def test_noise_loss_is_least_near_the_true_level():
    noise = 0.1 * sample_normal(1, 3, 256, 256)
    losses = [
        compute_noise_loss(torch.full((1, 8, 32, 32), math.log(std)), noise) for std in (0.085, 0.1, 0.115)
    ]
    assert losses[1] < min(losses[0], losses[2])


def test_real_noise_batch_trains_the_noise_map_layer(context, tiny_model):
    batch = photographic.make_real_noise_batch(BatchContext(context.dataset, 0, 0, 1))
    loss = objective.compute_loss(tiny_model.estimator, batch)
    (gradient,) = torch.autograd.grad(loss, tiny_model.estimator.refiner.noise_conv.weight)
    assert gradient.isfinite().all() and gradient.any()


def test_fixed_photon_task_has_the_specified_variance(context):
    batch = FixedOperatorTask(None, Photons(2, read=3), 32)(context)
    misfit = batch.measurement.compute_residual(batch.x_1).square().mean()
    assert misfit == pytest.approx(1, abs=0.05) and batch.measurement.log_noise_ratio.shape[2:] == (4, 4)


def test_trained_model_embeds_the_noise_estimator_unchanged(image_directory, tiny_model, tmp_path):
    model = train(
        image_directory, tmp_path, start=tiny_model, config={"check_batches": 1, "pixels": 1}, steps=1
    )
    torch.testing.assert_close(
        model.noise_estimator.state_dict(), load().noise_estimator.state_dict(), atol=0, rtol=0
    )


def test_noise_estimator_training_changes_only_a_copy(image_directory):
    original = load().noise_estimator.output_conv.weight.clone()
    model = train_noise_estimator(image_directory, load(), minutes=0.01)
    assert not torch.equal(model.noise_estimator.output_conv.weight, original)
    assert (
        torch.equal(load().noise_estimator.output_conv.weight, original)
        and model.estimator is load().estimator
    )


def test_model_fine_tuned_for_photons_uses_its_own_weights_and_the_map(image_directory, tmp_path):
    config = {"check_batches": 1, "pixels": 1, "crop": 16}
    model = train(image_directory, tmp_path, noise=Photons(2), start="default", config=config, steps=1)
    assert model.denoiser is None and model.config.noise_maps
