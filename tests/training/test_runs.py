import csv
import errno
import os
import shutil
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from firmflow import Blur, Case, InputError, Linear, load, train
from firmflow.files.images import list_images
from firmflow.inflation import Inflation
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models import checkpoint
from firmflow.models.config import ModelConfig
from firmflow.training import objective
from firmflow.training.recipe import PRESET_DIRECTORY, Recipe
from firmflow.training.tasks.batch import BatchContext
from firmflow.training.tasks.dataset import ImageDataset
from firmflow.training.tasks.fixed_operator import FixedOperatorTask
from firmflow.training.trainer import Trainer
from tests.training.runs import SMALL_RECIPE, TINY_RECIPE, TINY_RECIPE_TOML, read_state

FORMAT_1 = Path(__file__).parents[1] / "saved" / "format1"


def start_training_process(image_directory, run, steps, *launcher):
    (recipe := run.parent / "recipe.toml").write_text(TINY_RECIPE_TOML)
    arguments = ["-m", "firmflow", "train", image_directory, "-o", run, "--config", recipe, "--steps", steps]
    return subprocess.Popen([sys.executable, *launcher, *map(str, arguments)])


@pytest.mark.parametrize("estimator", ["fused", "published"])
def test_train_improves_model_and_writes_run_files(image_directory, tmp_path, estimator):
    recipe = TINY_RECIPE | {
        "check_every": 30,
        "check_batches": 3,
        "model": TINY_RECIPE["model"] | {"estimator": estimator},
    }
    model = train(image_directory, tmp_path, noise="10%", config=recipe, steps=60)
    with (tmp_path / "log.csv").open() as file:
        scores = [float(row["psnr"]) for row in csv.DictReader(file)]
    if estimator == "fused":
        assert scores[2] > scores[0] + 0.3
    else:
        # The published loss emphasises late times and varies with the sampled times, so compare it at fixed times.
        initial, trained = (checkpoint.Model.from_config(model.config).estimator for _ in range(2))
        trained.load_state_dict(
            {name: read_state(tmp_path)[0][f"averaged/{name}"] for name in trained.state_dict()}
        )
        context, task = (
            BatchContext(ImageDataset(list_images(image_directory), 0), 1, 0, 1, batch_size=64),
            FixedOperatorTask(None, NoiseLevel(25.5), 24),
        )
        assert objective.compute_loss(trained, task(context)) < 0.9 * objective.compute_loss(
            initial, task(context)
        )
    assert model.config.estimator == estimator and model.record[-1]["psnr"] == max(scores)
    files = {"model.safetensors", "state.safetensors", "log.csv", "curves.png", "examples.png"}
    assert {path.name for path in tmp_path.iterdir()} == files | {".firmflow.lock"}


def test_killed_run_resumes_to_identical_weights(image_directory, tmp_path):
    process, run = start_training_process(image_directory, tmp_path / "killed", 14), tmp_path / "killed"
    while not (run / "log.csv").exists() or read_state(run)[1]["step"] < 4:
        assert process.poll() is None
        time.sleep(0.02)
    process.kill()
    process.wait()
    assert read_state(run)[1]["step"] < 14 and load(run / "model.safetensors").record
    for name in ("killed", "uninterrupted"):
        train(image_directory, tmp_path / name, config=tmp_path / "recipe.toml", steps=14)
    torch.testing.assert_close(read_state(run)[0], read_state(tmp_path / "uninterrupted")[0], atol=0, rtol=0)
    best_weights = [
        load(tmp_path / name / "model.safetensors").estimator.state_dict()
        for name in ("killed", "uninterrupted")
    ]
    torch.testing.assert_close(*best_weights, atol=0, rtol=0)


def test_two_processes_match_single_process(image_directory, tmp_path):
    torchrun = (
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--local-addr=127.0.0.1",
    )
    assert (
        start_training_process(
            image_directory, tmp_path / "two", 5, *torchrun, "--rdzv-endpoint=127.0.0.1:0"
        ).wait(240)
        == 0
    )
    train(image_directory, tmp_path / "one", config=tmp_path / "recipe.toml", steps=5)
    initial = checkpoint.Model.from_config(
        load(tmp_path / "one" / "model.safetensors").config
    ).estimator.state_dict()
    single_process_update, two_process_update = (
        torch.cat(
            [(read_state(tmp_path / run)[0][f"weights/{name}"] - initial[name]).flatten() for name in initial]
        )
        for run in ("one", "two")
    )
    assert (single_process_update - two_process_update).norm() < 0.01 * single_process_update.norm()
    assert load(tmp_path / "two" / "model.safetensors").record[-1]["processes"] == 2


def test_all_reduce_averages_gradient_present_in_one_process(tiny_model):
    reduced_tensors = []

    def reduce_mean(flat, reduction):
        reduced_tensors.append(flat)
        return torch.stack(reduced_tensors).mean(0)

    process_group = SimpleNamespace(device=torch.device("cpu"), num_processes=2, reduce=reduce_mean)
    rank_0, rank_1 = (Trainer(tiny_model, Recipe(), process_group) for _ in range(2))
    mask_weight = rank_0.weights["refiner.mask_conv.weight"]
    mask_weight.grad = torch.rand_like(mask_weight)
    rank_0._all_reduce_gradients(torch.tensor(1.0))
    assert rank_1._all_reduce_gradients(torch.tensor(3.0)) == 2
    assert [name for name, w in rank_1.weights.items() if w.grad is not None] == ["refiner.mask_conv.weight"]
    assert torch.equal(rank_1.weights["refiner.mask_conv.weight"].grad, mask_weight.grad / 2)


def test_fine_tuning_extends_training_history(image_directory, tmp_path):
    first_model = train(image_directory, tmp_path / "a", noise="10%", config=TINY_RECIPE, steps=12)
    second_model = train(
        image_directory,
        tmp_path / "b",
        noise="10%",
        start=tmp_path / "a/model.safetensors",
        config=SMALL_RECIPE,
        minutes=0.01,
    )
    assert second_model.record[0] == first_model.record[0] and second_model.config == first_model.config
    assert second_model.minutes == first_model.minutes + second_model.record[1]["minutes"]
    assert read_state(tmp_path / "b")[1]["validation_history"][0]["psnr"] == pytest.approx(
        first_model.record[0]["psnr"]
    )
    assert read_state(tmp_path / "b")[1]["seconds"] >= 0.6


@pytest.mark.parametrize("version", [1, 2, 3])
def test_train_resumes_each_saved_format(tmp_path, version):
    shutil.copytree(saved := FORMAT_1.with_name(f"format{version}"), run := tmp_path / "run")
    with pytest.warns(UserWarning, match=r"saved settings \(tasks\)"):
        train(FORMAT_1 / "images", run, noise=20, config=FORMAT_1 / "recipe.toml", steps=10)
    tensors, training_state = read_state(run)
    assert [record["step"] for record in training_state["validation_history"]] == [0, 4, 8, 10]
    saved_state = checkpoint.read_tensors(saved / "state.safetensors", "training state")[1]["standing"]
    assert training_state["validation_history"][2] == saved_state["checks"][2]
    saved_settings = saved_state["settings"]
    assert training_state["settings"] == saved_settings | {
        "model": {"aliased_rounds": None, "stages": None, "noise_maps": True, "corrections": True}
        | saved_settings["model"]
    }
    assert tensors["step/embed.0.weight"] == 10 and tensors["weights/refiner.post_filter.gates.weight"].any()


def test_cli_resumes_run_saved_with_other_defaults(run_cli, tmp_path):
    shutil.copytree(FORMAT_1, run := tmp_path / "run")
    with warnings.catch_warnings(action="default"):
        run_cli(
            "train", run / "images", "-o", run, "--noise", 20, "--config", run / "recipe.toml", "--steps", 9
        )
    assert read_state(run)[1]["step"] == 9


def test_resume_rejects_preset_with_different_model(tmp_path):
    shutil.copytree(FORMAT_1.with_name("format3"), run := tmp_path / "run")
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(InputError, match=r"Cannot resume .*: model is"),
    ):
        train(FORMAT_1 / "images", run, noise=20, config="paper", steps=9)


@pytest.mark.parametrize(("explicit_keys", "expected_iterations"), [({}, 3), ({"aliased_rounds": 5}, 5)])
def test_aliased_rounds_default_to_initial_model(
    image_directory, tmp_path, tiny_model, explicit_keys, expected_iterations
):
    start = tiny_model.with_config(replace(tiny_model.config, aliased_rounds=3))
    config = SMALL_RECIPE | {"model": TINY_RECIPE["model"] | explicit_keys}
    assert (
        train(image_directory, tmp_path, noise=20, start=start, config=config, steps=1).config.aliased_rounds
        == expected_iterations
    )


def test_model_digest_matches_format_1(tmp_path):
    start = FORMAT_1 / "model.safetensors"
    train(FORMAT_1 / "images", tmp_path, noise=20, start=start, config=SMALL_RECIPE, steps=1)
    assert read_state(tmp_path)[1]["settings"]["start"] == "f533051d1e91619e"


def test_resume_ignores_changed_default_model_and_preset(image_directory, tmp_path, monkeypatch):
    noise_estimator = checkpoint.load().noise_estimator

    def set_default_model_and_preset(seed, rate):
        model = checkpoint.Model.from_config(ModelConfig(**TINY_RECIPE["model"] | {"widths": (8, 8)}), seed)
        model = replace(
            model, record=[{"minutes": seed}], inflation=Inflation(seed, 1), noise_estimator=noise_estimator
        )
        monkeypatch.setattr(checkpoint, "_load_default_model", lambda: model)
        (tmp_path / "preset.toml").write_text(f"rate = {rate}\n{TINY_RECIPE_TOML}")

    def train_from_default(run, steps):
        return train(image_directory, tmp_path / run, noise="10%", start="default", config="cpu", steps=steps)

    monkeypatch.setattr(Recipe, "list_presets", staticmethod(lambda: {"cpu": tmp_path / "preset.toml"}))
    set_default_model_and_preset(1, 0.01)
    (
        train_from_default("old", 4),
        train_from_default("uninterrupted", 4),
        train_from_default("uninterrupted", 8),
    )
    set_default_model_and_preset(2, 0.02)
    with pytest.warns(UserWarning, match=r"saved settings \(rate\)"):
        model = train_from_default("old", 8)
    torch.testing.assert_close(
        read_state(tmp_path / "old")[0], read_state(tmp_path / "uninterrupted")[0], atol=0, rtol=0
    )
    assert (model.record[0], len(model.record), model.inflation) == ({"minutes": 1}, 2, (1, 1))


def test_train_accepts_linear_operator_and_factory(image_directory, tmp_path):
    (grey_directory := tmp_path / "grey").mkdir()
    for seed in range(3):
        np.save(grey_directory / f"{seed}.npy", np.random.default_rng(seed).random((12, 12)).cumsum(0))
    for name, images, operator in [
        ("linear", grey_directory, Linear(lambda x: x.diff(dim=-1), (12, 12))),
        ("factory", image_directory, lambda rng: Blur(rng.random((3, 3)))),
    ]:
        train(
            images,
            tmp_path / name,
            operator,
            noise=0.5,
            config=TINY_RECIPE | {"bfloat16": name == "factory"},
            steps=3,
        )
        assert np.isfinite(read_state(tmp_path / name)[1]["validation_history"][-1]["loss"])


def test_train_skips_unreadable_images(image_directory, tmp_path):
    shutil.copytree(image_directory, tmp_path / "images")
    for name in "abcd":
        (tmp_path / "images" / f"{name}.png").write_bytes(b"not an image")
    with pytest.warns(UserWarning, match="Skipping an image"):
        train(tmp_path / "images", tmp_path / "run", config=TINY_RECIPE, steps=4)
    assert read_state(tmp_path / "run")[1]["step"] == 4


@pytest.mark.filterwarnings("ignore:Skipping an image")
@pytest.mark.parametrize("corrupt_index", range(3))
def test_train_accepts_sparse_images_with_one_corrupt_file(tmp_path, corrupt_index):
    for i in range(3):
        np.save(tmp_path / f"{i}.npy", np.pad(np.ones((2, 2)), 60 + i))
    (tmp_path / f"{corrupt_index}.npy").write_bytes(b"truncated")
    assert train(tmp_path, tmp_path, noise=0.1, config=TINY_RECIPE, steps=1).record


def test_nan_loss_does_not_update_weights(image_directory, tmp_path, monkeypatch):
    train(image_directory, tmp_path, noise=9, config=TINY_RECIPE, steps=4)
    expected, loss = read_state(tmp_path)[0], objective.compute_loss
    monkeypatch.setattr(
        objective, "compute_loss", lambda *args, **options: loss(*args, **options) * torch.nan
    )
    with pytest.raises(InputError, match="NaN for 20 consecutive steps"):
        train(image_directory, tmp_path, noise=9, config=TINY_RECIPE | {"check_every": 16}, steps=40)
    torch.testing.assert_close(read_state(tmp_path)[0], expected, atol=0, rtol=0)


def test_full_disk_preserves_last_save(image_directory, tmp_path, monkeypatch):
    train(image_directory, tmp_path, noise=9, config=TINY_RECIPE, steps=4)
    expected = {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_disk_full)
        with pytest.raises(InputError, match="No space left"):
            train(image_directory, tmp_path, noise=9, config=TINY_RECIPE, steps=8)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == expected
    train(image_directory, tmp_path, noise=9, config=TINY_RECIPE, steps=8)
    assert read_state(tmp_path)[1]["step"] == 8


def test_resume_rejects_changed_settings(image_directory, tmp_path):
    train(image_directory, tmp_path, noise=9, config=TINY_RECIPE, steps=1)
    for changed_arguments in (
        {"noise": 8},
        {"operator": Blur(np.ones((3, 3)))},
        {"config": TINY_RECIPE | {"rate": 0.1}},
    ):
        with pytest.raises(InputError, match="Cannot resume"):
            train(
                image_directory, tmp_path, steps=1, **{"noise": 9, "config": TINY_RECIPE} | changed_arguments
            )
    train(image_directory, tmp_path / "factory", lambda rng: Case(None, 9), config=TINY_RECIPE, steps=1)
    with pytest.raises(InputError, match="Cannot resume"):
        train(image_directory, tmp_path / "factory", lambda rng: Case(None, 8), config=TINY_RECIPE, steps=1)
    shutil.rmtree(tmp_path / "factory")
    for i in range(6):
        np.save(tmp_path / f"other{i}.npy", np.eye(30))
    with pytest.raises(InputError, match="held-out image"):
        train(tmp_path, tmp_path, noise=9, config=TINY_RECIPE, steps=1)
    (tmp_path / "state.safetensors").unlink()
    with pytest.raises(InputError, match="would overwrite"):
        train(image_directory, tmp_path, noise=9, config=TINY_RECIPE, steps=1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("minuts = 3", "'minuts'.*Did you mean 'minutes'"),
        ("[model]\nround = 3", "'model.round'.*Did you mean 'model.rounds'"),
        ("rate = -1", "'rate'.*greater than 0"),
        ("[model]\nrounds = 0", "rounds"),
        ("[tasks]\nblurr = 1", "no task 'blurr'"),
        ("rate = = 1", "not valid TOML"),
    ],
)
def test_recipe_error_names_invalid_key(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        Recipe.from_file(tmp_path / "r.toml")


def test_presets_load():
    recipes = {path.stem: Recipe.from_file(path.stem) for path in PRESET_DIRECTORY.iterdir()}
    paper = recipes["paper"]
    assert recipes.keys() == {"cpu", "gpu", "paper"}
    assert (paper.model.estimator, paper.model.rounds, paper.rate, paper.batch) == ("published", 5, 1e-4, 32)
