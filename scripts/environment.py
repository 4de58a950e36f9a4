"""Install firmflow into .venv with uv. Usage: python3 scripts/environment.py [EXTRA ...]

This module runs before a supported Python is available, so it must also run on Python 3.9.
"""

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
UV_VENV = ROOT / ".venv-uv"
STATE_FILE = VENV / "firmflow-state.json"
MINIMUM_PYTHON = (3, 14)
MINIMUM_UV = (0, 14)
# These need h5py or scikit-image, which have no wheels for a Python newer than .python-version.
PINNED_PYTHON_EXTRAS = {"benchmarks", "deepinv", "test"}


def get_executable(venv: Path, name: str) -> Path:
    return venv / "Scripts" / f"{name}.exe" if os.name == "nt" else venv / "bin" / name


def format_version(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def print_status(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run_step(command: list, error_message: str, cwd: Path = ROOT) -> None:
    """Run `command` with its output on stderr, and exit with `error_message` if it fails."""
    if subprocess.run(command, cwd=cwd, stdout=sys.stderr).returncode:
        sys.exit(f"Error: {error_message}")


def is_supported_uv(executable: Path) -> bool:
    try:
        version = subprocess.check_output([executable, "--version"], text=True).split()[1]
        return tuple(map(int, version.split(".")[:2])) >= MINIMUM_UV
    except (OSError, subprocess.CalledProcessError, IndexError, ValueError):
        return False


def ensure_uv() -> Path:
    """Return the uv on PATH or, if that is missing or outdated, a private copy from PyPI."""
    private_uv = get_executable(UV_VENV, "uv")
    for executable in (Path(shutil.which("uv") or private_uv), private_uv):
        if is_supported_uv(executable):
            return executable
    requirement = f"uv>={format_version(MINIMUM_UV)}"
    print_status(f"Installing {requirement} into {UV_VENV}.")
    error_message = f"could not install {requirement}. Rerun, or install it: https://docs.astral.sh/uv/"
    run_step([sys.executable, "-m", "venv", "--clear", UV_VENV], error_message)
    run_step([get_executable(UV_VENV, "python"), "-m", "pip", "install", requirement], error_message)
    return private_uv


def read_state() -> dict:
    """Return the record of the last complete installation, or {} if .venv is incomplete, broken or moved."""
    try:
        state = json.loads(STATE_FILE.read_text())
    except (OSError, ValueError):
        return {}
    has_executables = all(get_executable(VENV, name).exists() for name in ("python", "firmflow"))
    return state if has_executables and state.get("root") == str(ROOT) else {}


def create_venv(uv: Path, pinned_python: str) -> None:
    """Replace .venv, using `pinned_python` if it is not empty and any supported Python otherwise."""
    python = pinned_python or sys.executable
    if sys.version_info < MINIMUM_PYTHON:
        python = pinned_python or f">={format_version(MINIMUM_PYTHON)}"
        print_status(
            f"firmflow needs Python {format_version(MINIMUM_PYTHON)} or later, and {sys.executable} is "
            f"{format_version(sys.version_info[:2])}. uv will find or download Python {python}."
        )
    run_step(
        [uv, "venv", "--no-project", "--clear", "--force", "--seed", "--python", python, VENV],
        f"could not create {VENV} with Python {python}. Check the network, or install that Python and rerun.",
        cwd=ROOT.parent,  # Inside ROOT, .python-version makes pyenv hide its other versions.
    )


def select_torch_options(install_command: list) -> list[str]:
    """Return uv's option for the PyTorch build that matches the hardware, or [] for PyPI's build."""
    if "UV_TORCH_BACKEND" in os.environ:
        return ["--torch-backend", os.environ["UV_TORCH_BACKEND"]]
    options = ["--torch-backend", "auto" if shutil.which("nvidia-smi") else "cpu"]
    print_status("Selecting the PyTorch build.")
    variables = os.environ | {"UV_HTTP_RETRIES": "0", "UV_HTTP_CONNECT_TIMEOUT": "5", "UV_HTTP_TIMEOUT": "10"}
    dry_run = subprocess.run(
        [*install_command, *options, "--dry-run"], cwd=ROOT, env=variables, capture_output=True
    )
    if dry_run.returncode == 0:
        return options
    print_status("No build is available from PyTorch's index. Using PyPI's, which on Linux includes CUDA.")
    return []


def ensure_environment(*extras: str) -> None:
    """Install firmflow and `extras` into .venv, unless they were installed from this pyproject.toml."""
    state = read_state()
    all_extras = sorted({*extras, *state.get("extras", [])})
    needs_pin = not PINNED_PYTHON_EXTRAS.isdisjoint(all_extras)
    pinned_python = (ROOT / ".python-version").read_text().strip() if needs_pin else ""
    if pinned_python and state.get("python") != pinned_python:
        state = {}
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if state.get("digest") == digest and state.get("extras") == all_extras:
        return

    uv, python = ensure_uv(), get_executable(VENV, "python")
    project = f".[{','.join(all_extras)}]" if all_extras else "."
    install_command = [uv, "pip", "install", "--python", python, "--editable", project]
    if not state:
        create_venv(uv, pinned_python)
        version_query = "import sysconfig; print(sysconfig.get_python_version())"
        state["python"] = subprocess.check_output([python, "-c", version_query], text=True).strip()
        # Recorded because a later extra's torchvision must come from the same index as torch.
        state["torch_options"] = select_torch_options(install_command)
    print_status(f"Installing firmflow{project[1:]} into {VENV}.")
    run_step(
        install_command + state["torch_options"], f"the installation into {VENV} failed. Rerun to retry."
    )
    STATE_FILE.write_text(json.dumps(state | {"root": str(ROOT), "digest": digest, "extras": all_extras}))


def exec_program(name: str, *arguments: str) -> None:
    """Run the program `name` from .venv and exit with its status."""
    command = [str(get_executable(VENV, name)), *arguments]
    if os.name != "nt":
        os.execv(command[0], command)
    # On Windows, execv returns to the shell at once. The child process handles Ctrl+C.
    signal.signal(signal.SIGINT, lambda *_: None)
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    ensure_environment(*sys.argv[1:])
