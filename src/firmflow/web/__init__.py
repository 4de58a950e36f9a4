"""The web UI. It calls the same jobs as the CLI."""

import errno
import signal
import socket
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from firmflow.errors import InputError

__all__ = ["serve"]


def serve(port: int, model: str | None, device: str | None = None) -> None:
    """Serve the web UI on the loopback interface until interrupted, then delete all uploads and results."""
    with (
        suppress(KeyboardInterrupt),
        _open_listener(port) as listener,
        TemporaryDirectory(prefix="firmflow-", ignore_cleanup_errors=True) as temporary_directory,
    ):
        _interrupt_on_termination()
        from firmflow.web.server import run_server

        run_server(listener, Path(temporary_directory).resolve(), model, device)


def _open_listener(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except OSError as error:
        cause = "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        raise InputError(f"Port {port} {cause}. Choose another with --port.") from error


def _interrupt_on_termination() -> None:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP, which by default skip cleanup. Windows has no SIGHUP."""
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        if signal.getsignal(getattr(signal, name)) == signal.SIG_DFL:
            signal.signal(getattr(signal, name), signal.default_int_handler)
