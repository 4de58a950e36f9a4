"""firmflow train."""

from pathlib import Path

import pytest
from PIL import Image

from firmflow import load


@pytest.mark.parametrize(
    "options", [(), ("--missing", "box:26"), ("--scale", "2", "--missing", "random:50%")]
)
def test_restore_accepts_trained_model(run_cli, clean_directory, options):
    Path("recipe.toml").write_text("pixels = 1000\ncrop = 24\ncheck_batches = 1\n[model]\nwidths = [8]\n")
    stdout, _ = run_cli(
        "train", clean_directory, "-o", "run", "--config", "recipe.toml", "--steps", "2", *options
    )
    assert stdout == "run/model.safetensors\n" and load(stdout.strip()).config.widths == (8,)
    run_cli("restore", "clean/a.png", "--model", stdout.strip(), "-o", "a.png")
    assert Image.open("a.png").size == (48, 48)


def test_fine_tuning_starts_from_default_model(run_cli, clean_directory):
    Path("recipe.toml").write_text("pixels = 1000\ncrop = 24\ncheck_batches = 1\n")
    run_cli(
        "train",
        clean_directory,
        "-o",
        "run",
        "--from",
        "default",
        "--config",
        "recipe.toml",
        "--steps",
        "1",
        "--noise",
        "9",
    )
    assert load("run/model.safetensors").record[:-1] == load().record


def test_train_rejects_invalid_device_and_empty_directory(run_cli, clean_directory):
    assert "device" in run_cli("train", clean_directory, "-o", "other", "--device", "invalid", status=2)[1]
    Path("empty").mkdir()
    assert "two images" in run_cli("train", "empty", "-o", "other", status=2)[1]
