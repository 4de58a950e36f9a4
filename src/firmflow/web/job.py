"""A restoration that a tab has requested, from its submission to its deletion."""

import os
import shutil
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from firmflow.errors import InputError
from firmflow.web.findings import translate_message
from firmflow.web.output import Output
from firmflow.web.scheduler import Cancelled, Scheduler, Task
from firmflow.web.uploads import Upload


class Job:
    """Runs `function`, which reads `uploads` and may write to `directory`."""

    def __init__(
        self,
        scheduler: Scheduler,
        task: Task,
        function: Callable[[], Output],
        directory: Path,
        uploads: Sequence[Upload],
    ) -> None:
        self.output: Output | None = None
        self._error_message: str | None = None
        self._task, self._directory, self._uploads = task, directory, uploads
        self._future = scheduler.submit_task(task, lambda: self._run_function(function))

    def to_json(self) -> dict[str, Any]:
        if self.output is not None:
            return {"status": "done", **self.output.to_json()}
        if self._error_message is not None:
            return {"status": "failed", "error": self._error_message}
        return {
            "status": "queued" if self._task.progress is None else "running",
            "progress": self._task.progress,
        }

    def close(self) -> None:
        """Cancel the job, and delete its files once it has stopped."""
        self._task.is_cancelled = True
        self._future.cancel()
        self._future.add_done_callback(lambda _: shutil.rmtree(self._directory, ignore_errors=True))

    def _run_function(self, function: Callable[[], Output]) -> None:
        try:
            self.output = function()
        except Cancelled:
            pass
        except InputError as error:
            message = translate_message(str(error)).replace(f"{self._directory}{os.sep}", "")
            for upload in self._uploads:
                message = upload.replace_path(message)
            self._error_message = message
        except Exception as error:
            traceback.print_exception(error)
            self._error_message = f"Unexpected error: {error!r}. The server's terminal has the traceback."
