"""Atomic file replacement."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from firmflow.errors import InputError
from firmflow.files.locks import get_sidecar_path, lock_output


def check_destination(path: str | Path) -> None:
    """Raise `InputError` if `open_atomically` cannot create or replace `path`."""
    path = Path(path)
    try:
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        if path.exists() and not path.is_file():
            raise InputError(
                f"Cannot write {path}: it is {'a directory' if path.is_dir() else 'not a regular file'}."
            )
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


class _CheckedWriter(io.BufferedWriter):
    """A file object that hides its descriptor, so that every write goes through Python's error checks.

    Given a descriptor, Pillow's encoders ignore a short write, and NumPy's `tofile`, which tifffile also
    uses, ignores a failed flush. Both fall back to `write` without one.
    """

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextmanager
def open_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` on success. A write that fails at any byte raises.

    Creates missing directories, preserves a replaced file's permissions and follows symbolic links.
    """
    check_destination(path)
    target_path = Path(path).resolve()
    # The name is fixed, so that the next write removes the temporary file of a killed process.
    temporary_path = get_sidecar_path(target_path, ".tmp")
    with lock_output(path):
        try:
            temporary_path.unlink(missing_ok=True)
            try:
                with _CheckedWriter(io.FileIO(temporary_path, "x")) as file:
                    yield file
                with temporary_path.open("r+b") as written_file:
                    os.fsync(written_file.fileno())
                if target_path.exists():
                    temporary_path.chmod(target_path.stat().st_mode)
                temporary_path.replace(target_path)
            finally:
                temporary_path.unlink(missing_ok=True)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
