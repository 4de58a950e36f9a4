"""A run directory: the best model, and the state file from which training resumes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from firmflow.errors import InputError
from firmflow.files.atomic import check_destination
from firmflow.models import checkpoint, migrations
from firmflow.training import report


@dataclass
class TrainingState:
    """The progress of a run.

    Attributes:
        settings: The values that must be unchanged for the run to resume.
        validation_history: For each validation: step, minutes, mean loss since the previous one, and PSNR.
    """

    settings: dict[str, Any]
    step: int = 0
    seconds: float = 0.0
    validation_history: list[dict[str, float]] = field(default_factory=list)


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path, self.state_path = path / "model.safetensors", path / "state.safetensors"

    def check_no_foreign_files(self) -> None:
        """Raise `InputError` if the run cannot write its files, or would overwrite one that it did not create."""
        check_destination(self.state_path)
        output_paths = [
            self.model_path,
            *(self.path / name for name in (report.LOG_NAME, *report.FIGURE_NAMES)),
        ]
        existing_paths = [path for path in output_paths if path.exists(follow_symlinks=False)]
        # A run writes its state before any other file, so testing it last cannot misreport a concurrent run.
        if existing_paths and not self.state_path.exists():
            raise InputError(
                f"Training would overwrite {', '.join(map(str, existing_paths))}, and {self.path} has no "
                f"{self.state_path.name} to resume from. Choose another output directory."
            )

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Exclude other runs from the directory. The operating system releases the lock if the process is killed."""
        lock = FileLock(self.path / ".firmflow.lock", blocking=False)
        try:
            lock.acquire()
        except Timeout as error:
            raise InputError(
                f"Another training run is using {self.path}. Wait for it, or choose another output directory."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot lock {lock.lock_file}: {error.strerror or error}.") from error
        try:
            yield
        finally:
            lock.release()

    def load_saved_settings(self) -> dict[str, Any]:
        """Return the settings in `state.safetensors`, or an empty dict if that file does not exist."""
        return self._read_state()[0].settings if self.state_path.exists() else {}

    def load_state(self, settings: dict[str, Any]) -> tuple[TrainingState, dict[str, Tensor]]:
        """Return the saved state and tensors, or an initial state and no tensors for a new run."""
        if not self.state_path.exists():
            return TrainingState(settings), {}
        training_state, tensors = self._read_state()
        if changed_keys := [
            key for key, value in training_state.settings.items() if settings.get(key) != value
        ]:
            differences = "; ".join(
                f"{key} is {training_state.settings[key]!r} in {self.state_path.name}, "
                f"but {settings.get(key)!r} was requested"
                for key in changed_keys
            )
            raise InputError(
                f"Cannot resume the run in {self.path}: {differences}. "
                "Use the saved settings, or choose another output directory."
            )
        return training_state, tensors

    def save_state(self, training_state: TrainingState, tensors: dict[str, Tensor]) -> None:
        checkpoint.write_tensors(
            self.state_path, "training state", tensors, {"training_state": asdict(training_state)}
        )

    def _read_state(self) -> tuple[TrainingState, dict[str, Tensor]]:
        tensors, header = migrations.migrate_run(*checkpoint.read_tensors(self.state_path, "training state"))
        return TrainingState(**header["training_state"]), tensors
