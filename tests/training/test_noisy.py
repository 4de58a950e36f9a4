"""Fine-tuning on noisy images."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

import firmflow
from firmflow.flow.posterior import Estimate
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig
from firmflow.numerics.filters import box_filter
from firmflow.restoration.denoising_input import iterate_denoising_inputs
from firmflow.training import report, sure
from firmflow.training.tasks.batch import BatchContext
from firmflow.training.tasks.noisy import NoisyDataset, NoisyTask
from tests.training.runs import SMALL_RECIPE

RECIPE = SMALL_RECIPE | {"check_batches": 3, "check_every": 100}


@pytest.fixture(autouse=True)
def skip_log(monkeypatch):
    """Plotting the curves takes longer than training a tiny model."""
    monkeypatch.setattr(report, "write_log", lambda *_: None)


def make_scene(size=64):
    return 100 + 60 * np.sin(np.arange(size) / 6) * np.ones((size, 1))


def write_images(directory, add_noise, size=64):
    rng, directory = np.random.default_rng(0), directory / "noisy"
    directory.mkdir()
    for index in range(3):
        np.save(directory / f"{index}.npy", add_noise(make_scene(size), rng))
    return directory


def add_white_noise(image, rng):
    return rng.normal(image, 20)


def add_photon_noise(image, rng):
    return 4.0 * rng.poisson(image / 4)


def add_clipped_noise(image, rng):
    return rng.normal(image - 35, 20).round().clip(0, 255).astype(np.uint8)


def have_equal_weights(first, second):
    return all(map(torch.equal, first.estimator.parameters(), second.estimator.parameters(), strict=True))


class Smoother:
    """Blends y with its local mean."""

    def __init__(self, weight):
        self.weight = weight

    def given(self, measurement):
        mean = measurement.y.lerp(box_filter(measurement.y), self.weight)
        return lambda x_t, t: Estimate(mean, torch.full_like(mean, 0.2))


def make_batches(directory, noise, model, crop, count=8):
    dataset = NoisyDataset([directory / "0.npy"], 0, model, noise)
    task = NoisyTask(Smoother(0), crop)
    return [task(BatchContext(dataset, 0, step, 1)) for step in range(count)], next(
        iterate_denoising_inputs(
            torch.from_numpy(np.load(directory / "0.npy"))[None, None], noise, None, model
        )
    )


@pytest.mark.parametrize(
    ("add_noise", "noise", "tolerance"),
    [
        (add_white_noise, NoiseLevel.parse(20), 0.05),
        (add_white_noise, None, 0.07),
        (add_photon_noise, firmflow.Photons(4), 0.05),
        (add_photon_noise, None, 0.07),
    ],
)
def test_sure_difference_matches_the_true_error(tmp_path, tiny_model, add_noise, noise, tolerance):
    batches, region = make_batches(write_images(tmp_path, add_noise, 160), noise, tiny_model, 160)
    clean = torch.from_numpy((make_scene(160) - region.offset) / region.scale)
    estimates, errors = [], []
    for estimator in Smoother(0), Smoother(1):
        terms = [sure.compute_risk_terms(estimator, batch) for batch in batches]
        estimates.append(np.mean([(part.data_term + part.divergence_term).mean() for part in terms]))
        errors.append((terms[0].mean - clean).square().mean().item())
    assert estimates[0] - estimates[1] == pytest.approx(errors[0] - errors[1], rel=tolerance)


def test_clipping_does_not_bias_the_data_term(tmp_path, tiny_model):
    directory = write_images(tmp_path, lambda image, rng: add_clipped_noise(0 * image + 40, rng), 160)
    (batch,), region = make_batches(directory, NoiseLevel.parse(20), tiny_model, 160, 1)
    levels = np.arange(0, 15, 0.5)
    losses = [
        sure._compute_data_term(
            torch.full_like(batch.x_1, (level - region.offset) / region.scale), batch
        ).mean()
        for level in levels
    ]
    # The clipped values have a mean of 10.7.
    assert levels[np.argmin(losses)] == pytest.approx(5, abs=0.6)


def test_validation_requires_a_significant_gain(tmp_path, tiny_model):
    batches, _ = make_batches(write_images(tmp_path, add_white_noise), NoiseLevel.parse(20), tiny_model, 32)

    def compute_gain(weight, pixel_count=64**2):
        validate = sure.SureValidator(Smoother(0.5), pixel_count)
        return validate(Smoother(weight), batches)[0] - validate(Smoother(0.5), batches)[0]

    assert compute_gain(0.9) > 0 > compute_gain(0.1)
    assert compute_gain(0.9, pixel_count=4) < 0


def test_training_reduces_the_true_error_and_resumes_exactly(tmp_path, tiny_model):
    directory = write_images(tmp_path, add_white_noise)
    options = {
        "noisy": True,
        "start": tiny_model,
        "config": RECIPE | {"rate": 0.025, "check_every": 10},
        "steps": 20,
    }
    model = firmflow.train(directory, tmp_path / "run", **options)
    y = add_white_noise(make_scene(), np.random.default_rng(1))
    before, after = (
        np.mean((firmflow.restore(y, model=m).mean - make_scene()) ** 2) for m in (tiny_model, model)
    )
    assert after < 0.7 * before

    def interrupt(fraction, state):
        if state.step == 11:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        firmflow.train(directory, tmp_path / "resumed", **options, progress=interrupt)
    assert have_equal_weights(firmflow.train(directory, tmp_path / "resumed", **options), model)
    with pytest.raises(firmflow.InputError, match="Cannot resume"):
        firmflow.train(directory, tmp_path / "run", **options | {"noise": 20})


def test_worse_weights_are_discarded(tmp_path):
    directory = write_images(tmp_path, add_photon_noise)
    model = firmflow.train(directory, tmp_path / "run", noisy=True, config=RECIPE | {"rate": 0.1}, steps=3)
    y = np.load(directory / "0.npy")
    assert model.record[-1]["steps"] == 0
    for noise in None, 20:
        assert (
            firmflow.restore(y, noise=noise, model=model).mean == firmflow.restore(y, noise=noise).mean
        ).all()


@pytest.mark.parametrize("noise", [20, firmflow.Photons(4)])
@pytest.mark.parametrize("has_denoiser", [False, True])
def test_restore_uses_the_trained_weights(tmp_path, tiny_model, noise, has_denoiser):
    start = tiny_model
    if has_denoiser:
        main = Model.from_config(ModelConfig(widths=(8,), rounds=2, noise_maps=False))
        start = replace(main, denoiser=copy.deepcopy(tiny_model))
    directory = write_images(tmp_path, add_photon_noise)
    config = RECIPE | {"rate": 0.025}
    model = firmflow.train(
        directory, tmp_path / "run", noisy=True, noise=noise, start=start, config=config, steps=10
    )
    y = np.load(directory / "0.npy")
    before, after = (
        np.std(firmflow.restore(y, noise=noise, model=m).mean - make_scene()) for m in (start, model)
    )
    assert after < 0.95 * before
    if has_denoiser:
        assert have_equal_weights(model, start) != have_equal_weights(model.denoiser, start.denoiser)


def test_command_trains_on_mixed_images(run_cli, tiny_model, tmp_path):
    directory = write_images(tmp_path, add_clipped_noise)
    rng = np.random.default_rng(0)
    Image.fromarray(add_clipped_noise(np.dstack([make_scene(20)] * 3), rng)).save(directory / "small.png")
    Image.fromarray(add_clipped_noise(make_scene(), rng)).save(directory / "lossy.jpg")
    tiny_model.save("start.safetensors")
    (tmp_path / "recipe.toml").write_text("pixels = 1500\ncrop = 24\ncheck_batches = 1\n")
    arguments = (
        "train",
        directory,
        "-o",
        "run",
        "--noisy",
        "--from",
        "start.safetensors",
        "--config",
        "recipe.toml",
    )
    assert "only for denoising" in run_cli(*arguments, "--blur", "gaussian:1", status=2)[1]
    with pytest.warns(UserWarning, match="lossy.jpg has lossy compression"):
        firmflow.train(directory, "library-run", noisy=True, start=tiny_model, config=RECIPE, steps=8)
    assert run_cli(*arguments, "--noise", "auto", "--steps", "8")[0] == "run/model.safetensors\n"
