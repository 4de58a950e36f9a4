"""firmflow restore with several inputs."""

import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from firmflow.errors import ConvergenceWarning
from firmflow.jobs import restore_file
from tests.cli.files import list_files, read_all_files, read_first_plane, save_image
from tests.scenes import add_noise, load_cameraman_image, load_cat_image

COMMAND = "restore", "in", "-o", "out", "--std", "std.png", "--samples", "1", "--steps", "1", "--blur", "auto"


@pytest.fixture
def write_inputs(run_cli):
    for seed, name in enumerate("abc"):
        save_image(f"in/{name}.png", add_noise(load_cameraman_image(32), 9, seed))


@pytest.mark.usefixtures("write_inputs")
@pytest.mark.parametrize(
    ("interruption", "path_name"),
    [("raise KeyboardInterrupt", "b.restored.png"), ("os._exit(9)", "b.restored.sample1.png")],
)
def test_interrupted_job_finishes_when_repeated(run_cli, interruption, path_name):
    run_cli(*COMMAND)
    expected_files = read_all_files()
    shutil.rmtree("out")
    program = (
        "import os, pathlib; from firmflow import cli\n"
        "replace_file = pathlib.Path.replace\n"
        "def interrupt_replace(path, target):\n"
        f"    if target.name == {path_name!r}: {interruption}\n"
        "    replace_file(path, target)\n"
        "pathlib.Path.replace = interrupt_replace; cli.main()"
    )
    assert subprocess.run([sys.executable, "-c", program, *COMMAND], capture_output=True).returncode in (
        9,
        130,
    )
    assert Path("out/b.restored.std.png").exists() and not Path("out/b.restored.png").exists()
    stdout, stderr = run_cli(*COMMAND)
    assert "a.png: already restored" in stderr and "a.restored" not in stdout
    assert read_all_files() == expected_files


@pytest.mark.usefixtures("write_inputs")
def test_repeated_job_adds_requested_std(run_cli):
    run_cli("restore", "in")
    inode = Path("in/a.restored.png").stat().st_ino
    run_cli("restore", "in", "--std", "std.tif")
    assert Path("in/a.restored.std.tif").exists() and Path("in/a.restored.png").stat().st_ino == inode


@pytest.mark.usefixtures("write_inputs")
@pytest.mark.parametrize("changed_name", [None, "in/b.png", "mask.png", "in/b.restored.png"])
def test_output_of_other_settings_or_files_is_not_accepted(run_cli, changed_name):
    command = "restore", "in", "--missing", save_image("mask.png", 255 * np.eye(32))
    run_cli(*command)
    if changed_name:
        save_image(changed_name, 255 * np.eye(32)[::-1])
    before = read_all_files()
    _, stderr = run_cli(*command, *(() if changed_name else ("--noise", "9")), status=2)
    assert "b.restored.png exists" in stderr and read_all_files() == before


@pytest.mark.usefixtures("write_inputs")
def test_option_directories_are_paired_by_name(run_cli):
    Path("kernels").mkdir()
    for index, name in enumerate("ab"):
        save_image(f"masks/{name}.png", 255 * np.eye(32, k=5 * index))
        np.savetxt(f"kernels/{name}.txt", np.ones((1, 3 + 2 * index)))
    _, stderr = run_cli("restore", "in", "--missing", "masks", "--blur", "kernels", status=2)
    assert "in/c.png: kernels has no file named c.*" in stderr
    for name in "ab":
        options = "--missing", f"masks/{name}.png", "--blur", f"kernels/{name}.txt"
        run_cli("restore", f"in/{name}.png", *options, "-o", f"{name}.png")
        assert np.array_equal(read_first_plane(f"{name}.png"), read_first_plane(f"in/{name}.restored.png"))


@pytest.mark.usefixtures("write_inputs")
def test_ambiguous_pair_is_rejected(run_cli):
    for name in ("masks/a.tif", "masks/a.jpg"):
        save_image(name, 255 * np.eye(32))
    assert "Keep only one" in run_cli("restore", "in/a.png", "--missing", "masks", status=2)[1]


def test_directories_are_mirrored_only_if_names_collide(run_cli):
    for name in ("data/x/a.png", "data/y/z/a.png", "data/y/z/b.png", "other/c.png"):
        save_image(name, load_cat_image(8))
    before = list_files()
    run_cli("restore", "data/x", "data/y/z", "-o", "mirror")
    run_cli("restore", "data/x", "data/x/../x", "other", "-o", "flat")
    expected_stems = "mirror/x/a", "mirror/y/z/a", "mirror/y/z/b", "flat/a", "flat/c"
    assert list_files() - before == {f"{stem}.restored.png" for stem in expected_stems}


@pytest.mark.usefixtures("write_inputs")
@pytest.mark.filterwarnings("default")
def test_warnings_name_their_input(run_cli, monkeypatch):
    restore_data = restore_file.restore_data

    def restore_with_warning(*arguments):
        warnings.warn("The solve did not converge.", ConvergenceWarning, stacklevel=1)
        return restore_data(*arguments)

    monkeypatch.setattr(restore_file, "restore_data", restore_with_warning)
    stdout, stderr = run_cli("restore", "in", "--noise", "1", "--json")
    for name, line in zip("abc", stdout.splitlines(), strict=True):
        assert len(messages := json.loads(line)["warnings"]) == 2
        assert all(f"Warning: in/{name}.png: {message}\n" in stderr for message in messages)


def test_existing_npy_is_accepted_only_if_it_equals_the_new_result(run_cli):
    Path("arrays").mkdir()
    np.save("arrays/a.npy", np.eye(16))
    run_cli("restore", "arrays", "--noise", "0.1")
    original = Path("arrays/a.restored.npy").read_bytes()
    run_cli("restore", "arrays", "--noise", "0.1")
    _, errors = run_cli("restore", "arrays", "--noise", "0.3", "--std", "std.tif", status=2)
    assert "is not from this input" in " ".join(errors.split())
    assert Path("arrays/a.restored.npy").read_bytes() == original and not list(Path("arrays").glob("*.tif"))
