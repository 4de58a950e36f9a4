"""Run restorations in background threads, with cancellation, and with priority for previews.

Each kind of task has one thread and one queue. `restore` reports progress only once per tile, so
a hook before every network layer serves as the cancellation and preemption point.
"""

import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Literal, get_args

from torch.nn.modules.module import register_module_forward_pre_hook

from firmflow.errors import ConvergenceWarning

TaskKind = Literal["image", "preview", "blur_check"]
# A page requests its next preview within this time, so a full restoration does not compete with it.
_RESUME_DELAY_SECONDS = 0.2


class Cancelled(Exception):
    """Raised inside a task's thread after the task is cancelled."""


@dataclass(eq=False)
class Task:
    """The state that a running function shares with the request handlers.

    Attributes:
        progress: The completed fraction, or None while the task is queued.
        warning_messages: The library warnings that the function has issued.
    """

    kind: TaskKind
    is_cancelled: bool = False
    progress: float | None = None
    warning_messages: list[str] = field(default_factory=list)

    def set_progress(self, fraction: float) -> None:
        self.progress = fraction


_current_task: ContextVar[Task | None] = ContextVar("current_task", default=None)


class Scheduler:
    def __init__(self) -> None:
        self._executors = {kind: ThreadPoolExecutor(1) for kind in get_args(TaskKind)}
        self._preview_lock = threading.Lock()
        self._resume_time = 0.0
        self._is_closed = False

    def submit_task[Output](self, task: Task, function: Callable[[], Output]) -> Future[Output]:
        def run_task() -> Output:
            _current_task.set(task)
            with self._suspend_restorations() if task.kind == "preview" else nullcontext():
                task.set_progress(0)
                self.check_current_task()
                return function()

        return self._executors[task.kind].submit(copy_context().run, run_task)

    def check_current_task(self, *_: object) -> None:
        """Block a full restoration while a preview runs, and raise `Cancelled` if the task is cancelled."""
        if (task := _current_task.get()) is None:
            return
        if task.kind != "preview":
            while True:
                with self._preview_lock:
                    if (delay := self._resume_time - time.monotonic()) <= 0:
                        break
                time.sleep(delay)
        if task.is_cancelled or self._is_closed:
            raise Cancelled

    def close(self) -> None:
        """Cancel all tasks, and wait for the threads to exit."""
        self._is_closed = True
        for executor in self._executors.values():
            executor.shutdown()

    @contextmanager
    def _suspend_restorations(self) -> Iterator[None]:
        with self._preview_lock:
            try:
                yield
            finally:
                self._resume_time = time.monotonic() + _RESUME_DELAY_SECONDS


@contextmanager
def open_scheduler() -> Iterator[Scheduler]:
    """Install the process-wide layer hook and warning handler for the duration of the block."""
    scheduler, show_warning = Scheduler(), warnings.showwarning

    def record_warning(message: Warning | str, *arguments: object) -> None:
        if (task := _current_task.get()) is None:
            show_warning(message, *arguments)  # type: ignore[arg-type]
        else:
            task.warning_messages.append(str(message))

    with register_module_forward_pre_hook(scheduler.check_current_task), warnings.catch_warnings():
        # By default a repeated warning is suppressed, so only the first restoration would report it.
        for category in UserWarning, ConvergenceWarning:
            warnings.simplefilter("always", category)
        warnings.showwarning = record_warning  # type: ignore[assignment]
        try:
            yield scheduler
        finally:
            scheduler.close()
