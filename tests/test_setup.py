"""The set-up scripts, run in a temporary project with a mock uv that logs its arguments."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the mock uv is a shell script")

MOCK_UV = r"""#!/bin/sh
PATH=/usr/bin:/bin
[ "$1" = --version ] && { echo "uv 99.0.0"; exit; }
echo "$*" >> "$UV_LOG"
case "$*" in *"${FAILING_ARGUMENT:-no failure}"*) exit 1 ;; *--dry-run*) exit ;; esac
if [ "$1" = venv ]; then
    for venv; do :; done
    case "$*" in *"--python 3.14 "*) version=3.14 ;; *) version=3.15 ;; esac
    rm -rf "$venv" && mkdir -p "$venv/bin"
    printf '#!/bin/sh\necho %s\n' $version > "$venv/bin/python"
    chmod +x "$venv/bin/python"
else
    printf '#!/bin/sh\nprintf "%%s\\n" "$@"\nexit ${EXIT_STATUS:-0}\n' > .venv/bin/firmflow
    chmod +x .venv/bin/firmflow
fi
"""


def write_executable(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project with spaces"
    shutil.copytree(Path(__file__).parents[1] / "scripts", root / "scripts")
    (root / "pyproject.toml").write_text("")
    (root / ".python-version").write_text("3.14\n")
    write_executable(tmp_path / "uv", MOCK_UV)
    return root


def run_script(project, name, *arguments, expected_status=0, **variables):
    """Return the completed process and the uv commands that it ran."""
    log_file = project.parent / "uv.log"
    log_file.write_text("")
    process = subprocess.run(
        [sys.executable, project / "scripts" / name, *arguments],
        env={"PATH": str(project.parent), "UV_LOG": str(log_file), **variables},
        capture_output=True,
        text=True,
    )
    assert process.returncode == expected_status, process.stderr
    return process, log_file.read_text().splitlines()


def test_first_run_uses_the_current_python_and_cpu_torch(project):
    process, uv_commands = run_script(project, "firmflow", "restore", "a b.png")
    assert f"--python {sys.executable} " in uv_commands[0]
    assert uv_commands[-1].endswith("--editable . --torch-backend cpu")
    assert process.stdout == "restore\na b.png\n"
    assert "Installing firmflow" in process.stderr


def test_ready_environment_skips_uv_and_forwards_the_exit_status(project):
    run_script(project, "firmflow")
    process, uv_commands = run_script(project, "firmflow", expected_status=3, EXIT_STATUS="3")
    assert (process.stderr, uv_commands) == ("", [])


def test_torch_backend_follows_the_gpu_driver(project):
    write_executable(project.parent / "nvidia-smi", "")
    _, uv_commands = run_script(project, "firmflow")
    assert uv_commands[-1].endswith("--torch-backend auto")


def test_unavailable_torch_index_falls_back_to_pypi(project):
    process, uv_commands = run_script(project, "firmflow", FAILING_ARGUMENT="--torch-backend")
    assert uv_commands[-1].endswith("--editable .")
    assert "Using PyPI's" in process.stderr


def test_new_extra_is_installed_in_place_with_the_same_torch_backend(project):
    run_script(project, "firmflow", UV_TORCH_BACKEND="cu130")
    _, [uv_command] = run_script(project, "firmflow", "serve")
    assert uv_command.endswith(".[web] --torch-backend cu130")


def test_changed_pyproject_is_installed_in_place(project):
    run_script(project, "firmflow", "serve")
    (project / "pyproject.toml").write_text("[project]")
    _, [uv_command] = run_script(project, "firmflow")
    assert ".[web]" in uv_command


def test_test_extra_recreates_the_environment_on_the_pinned_python_once(project):
    run_script(project, "firmflow", "serve")
    _, uv_commands = run_script(project, "test")
    assert "--python 3.14 " in uv_commands[0]
    assert ".[test,web]" in uv_commands[-1]
    assert run_script(project, "firmflow")[1] == run_script(project, "test")[1] == []


def test_missing_pinned_python_is_reported_and_keeps_the_environment(project):
    run_script(project, "firmflow")
    process, _ = run_script(project, "test", expected_status=1, FAILING_ARGUMENT="--python 3.14")
    assert "with Python 3.14" in process.stderr
    assert run_script(project, "firmflow")[1] == []


def test_failed_installation_is_repeated(project):
    process, _ = run_script(project, "firmflow", expected_status=1, FAILING_ARGUMENT="pip install")
    assert "Rerun to retry" in process.stderr
    assert run_script(project, "firmflow")[1][0].startswith("venv")


@pytest.mark.parametrize("deleted_file", ["bin/python", "bin/firmflow", "firmflow-state.json"])
def test_broken_environment_is_recreated(project, deleted_file):
    run_script(project, "firmflow")
    (project / ".venv" / deleted_file).unlink()
    assert run_script(project, "firmflow")[1][0].startswith("venv")


def test_moved_environment_is_recreated(project):
    run_script(project, "firmflow")
    moved_project = project.rename(project.with_name("moved"))
    assert run_script(moved_project, "firmflow")[1][0].startswith("venv")
