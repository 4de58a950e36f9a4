"""No command replaces an input, loses a concurrent run's output, or exhausts memory."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from firmflow.jobs import restore_file
from tests.cli.files import list_files, read_all_files, read_first_plane, save_image
from tests.scenes import add_noise, load_cameraman_image, load_cat_image


@pytest.mark.parametrize(
    "command",
    [
        "restore a.png --std a.png",
        "restore a.png a.restored.png",
        "restore b.png a.restored.png a.png",
        "restore a.png --missing mask.png -o mask.png",
        "restore a.png --missing a.png -o a.png",
        "restore a.png --blur kernel.npy --std kernel.npy",
        "restore a.png --noise kernel.npy -o kernel.npy",
        "restore a.png --model model.npy --std model.npy",
        "restore a.png --missing masks -o masks/a.png",
        "restore a.png --missing x.sample1.png -o x.png --samples 1",
        "restore a.png --std symbolic.png",
        "restore a.png --std hard.png",
        "restore a.png --std masks/../a.png",
        "restore b.png a.png -o links",
        "degrade a.png --missing mask.png -o mask.png",
        "evaluate masks --plot masks/a.png",
    ],
)
def test_output_that_is_an_input_is_rejected_before_any_write(run_cli, tiny_model, command):
    for name in ("a.png", "b.png", "a.restored.png", "mask.png", "masks/a.png", "x.sample1.png"):
        save_image(name, load_cameraman_image(16))
    np.save("kernel.npy", np.ones((3, 3)))
    tiny_model.save("model.npy")
    Path("symbolic.png").symlink_to("a.png")
    Path("hard.png").hardlink_to("a.png")
    Path("links").mkdir()
    Path("links/a.restored.png").symlink_to("../a.png")
    before = read_all_files()
    assert "would replace the input" in run_cli(*command.split(), "--overwrite", status=2)[1]
    assert read_all_files() == before


def test_outputs_linked_to_one_file_are_rejected(run_cli):
    Path("a.restored.png").symlink_to("b.restored.png")
    inputs = [save_image(name, load_cat_image(16)) for name in ("a.png", "b.png")]
    assert "would both be written" in run_cli("restore", *inputs, "--overwrite", status=2)[1]


def test_explicit_output_may_replace_its_source(run_cli):
    before = read_first_plane(save_image("a.png", add_noise(load_cat_image(24), 15)))
    run_cli("restore", "a.png", "-o", "a.png", "--overwrite")
    assert list_files() == {"a.png"} and (read_first_plane("a.png") != before).any()


def test_full_disk_preserves_source_that_is_also_output(run_cli):
    resource = pytest.importorskip("resource")
    save_image("a.jpg", add_noise(load_cat_image(), 15))
    before, previous_limits = read_all_files(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, previous_limits[1]))
    try:
        _, stderr = run_cli("restore", "a.jpg", "-o", "a.jpg", "--overwrite", status=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
    assert "Cannot write a.jpg" in stderr and read_all_files() == before


@pytest.mark.parametrize("options", [("-o", "out/x.png"), ("-o", "other.png", "--std", "out/std.tif")])
def test_second_process_is_rejected_while_first_restores(run_cli, monkeypatch, options):
    restore_data, second_runs = restore_file.restore_data, []

    def start_second_run(*arguments):
        command = [sys.executable, "-m", "firmflow", "restore", "a.png", "--overwrite", *options]
        second_runs.append(subprocess.run(command, capture_output=True, text=True))
        return restore_data(*arguments)

    monkeypatch.setattr(restore_file, "restore_data", start_second_run)
    run_cli("restore", save_image("a.png", load_cat_image(16)), "-o", "out/x.png", "--std", "out/std.tif")
    assert second_runs[0].returncode == 2 and "Another run is writing out/" in second_runs[0].stderr
    assert list_files() == {"a.png", "out/x.png", "out/std.tif"}


def test_failed_restoration_creates_no_directory(run_cli):
    run_cli("restore", save_image("a.png", load_cat_image(16)), "--blur", "disk:30", "-o", "x/y/", status=2)
    assert not Path("x").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA limits anonymous mappings only on Linux")
@pytest.mark.parametrize(
    ("shape", "options", "expected_text"),
    [
        ((1000, 1000), "--samples 500 --steps 1", "limit is"),
        ((2, 1000, 1000), "--scale 16", "limit is"),
        ((1200, 1200, 3), "--scale 16", "memory"),
    ],
)
def test_oversized_result_does_not_stop_batch_in_3_gb(tmp_path, tiny_model, shape, options, expected_text):
    np.save(tmp_path / "a.npy", np.zeros(shape, np.uint8))
    np.save(tmp_path / "b.npy", load_cameraman_image(8))
    tiny_model.save(tmp_path / "model.safetensors")
    program = (
        "import resource; resource.setrlimit(resource.RLIMIT_DATA, (3 * 10**9,) * 2)\n"
        "from firmflow import cli; cli.main()"
    )
    command = [
        sys.executable,
        "-c",
        program,
        "restore",
        ".",
        "--model",
        "model.safetensors",
        *options.split(),
    ]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 2 and process.stdout.startswith("b.restored.npy"), process.stderr
    assert "Error: a.npy" in process.stderr and expected_text in process.stderr


@pytest.mark.parametrize("allocate", [lambda: np.empty(2**60, np.uint8), lambda: torch.empty(2**58)])
def test_failed_allocation_names_input(run_cli, monkeypatch, allocate):
    monkeypatch.setattr(restore_file, "restore_data", lambda *_: allocate())
    _, stderr = run_cli("restore", save_image("a.png", load_cat_image(8)), status=2)
    assert "a.png: The result does not fit in memory" in stderr
