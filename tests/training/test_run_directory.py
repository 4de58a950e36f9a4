"""A run never loses another run's or the user's files, and a blocked report does not end it."""

import csv
import errno
import subprocess
import sys
from pathlib import Path

import pytest

from firmflow import InputError, train
from tests.training.runs import TINY_RECIPE, TINY_RECIPE_TOML, read_state


@pytest.fixture
def train_tiny_model(image_directory):
    return lambda output, **options: train(image_directory, output, noise=9, config=TINY_RECIPE, **options)


def read_logged_steps(run_directory):
    with (run_directory / "log.csv").open() as file:
        return [int(row["step"]) for row in csv.DictReader(file)]


def test_concurrent_run_is_rejected(train_tiny_model, image_directory, tmp_path):
    run_directory, recipe_path = tmp_path / "run", tmp_path / "recipe.toml"
    recipe_path.write_text(TINY_RECIPE_TOML)
    arguments = ["train", image_directory, "-o", run_directory, "--config", recipe_path, "--noise", "9"]
    results = []

    def start_second_runs(fraction, training_state):
        with pytest.raises(InputError, match="Another training run"):
            train_tiny_model(run_directory, steps=2)
        command = [sys.executable, "-m", "firmflow", *arguments, "--steps", "2"]
        results.append(subprocess.run(command, capture_output=True, text=True))

    train_tiny_model(run_directory, steps=1, progress=start_second_runs)
    (result,) = results
    assert result.returncode == 2 and "Another training run" in result.stderr
    assert read_logged_steps(run_directory) == [0, 1]


def test_lock_is_released_after_interrupt(train_tiny_model, tmp_path):
    def interrupt(fraction, training_state):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_tiny_model(tmp_path, steps=2, progress=interrupt)
    train_tiny_model(tmp_path, steps=2)
    assert read_logged_steps(tmp_path) == [0, 2]


@pytest.mark.parametrize(
    "name", ["log.csv", "curves.png", "examples.png", "model.safetensors", "state.safetensors"]
)
def test_train_rejects_directory_with_foreign_output_file(train_tiny_model, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match=name):
        train_tiny_model(tmp_path, steps=1)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {name: "user data"}


def test_train_rejects_file_as_output(train_tiny_model, tmp_path):
    (tmp_path / "run").write_text("user data")
    with pytest.raises(InputError, match="Cannot write"):
        train_tiny_model(tmp_path / "run", steps=1)
    assert (tmp_path / "run").read_text() == "user data"


def test_invalid_arguments_create_no_directory(train_tiny_model, tmp_path):
    with pytest.raises(InputError, match="steps"):
        train_tiny_model(tmp_path / "run", steps=-1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["log.csv", "curves.png", "examples.png"])
def test_report_held_open_does_not_end_run(train_tiny_model, tmp_path, monkeypatch, name):
    replace_file = Path.replace

    def replace_unless_open(source, target):
        # Windows' ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION both map to EACCES.
        if Path(target).name == name:
            raise PermissionError(errno.EACCES, "Access is denied")
        return replace_file(source, target)

    with monkeypatch.context() as patch, pytest.warns(UserWarning, match=f"{name}.*Training continues"):
        patch.setattr(Path, "replace", replace_unless_open)
        train_tiny_model(tmp_path, steps=5)
    assert read_state(tmp_path)[1]["step"] == 5 and not (tmp_path / name).exists()
    train_tiny_model(tmp_path, steps=5)
    assert read_logged_steps(tmp_path) == [0, 4, 5]
