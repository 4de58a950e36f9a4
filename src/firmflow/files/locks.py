"""Exclusive access to an output path, across processes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from firmflow.errors import InputError


def get_sidecar_path(target_path: Path, suffix: str) -> Path:
    """Return a hidden path in the directory of `target_path`. A digest keeps it within the name length limit."""
    digest = hashlib.sha256(os.fsencode(target_path.name.casefold())).hexdigest()[:16]
    return target_path.with_name(f".firmflow-{digest}{suffix}")


@contextmanager
def lock_output(path: str | Path) -> Iterator[None]:
    """Raise `InputError` if another process or thread has locked `path`. The lock is reentrant.

    Missing directories are created, and removed again if they stay empty. The lock file of a killed process
    does not block, and the next holder removes it.
    """
    target_path = Path(path).resolve()
    new_directories = list(takewhile(lambda parent: not os.path.lexists(parent), target_path.parents))
    lock_path = get_sidecar_path(target_path, ".lock")
    lock = FileLock(lock_path, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except Timeout as error:
        raise InputError(f"Another run is writing {path}. Wait for it, or choose another output.") from error
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from error
    try:
        yield
    finally:
        # On Unix, unlinking before the release is safe, because filelock rejects an unlinked inode.
        # On Windows it fails, and the release removes the file.
        if lock.lock_counter == 1:
            with suppress(OSError):
                lock_path.unlink()
        lock.release()
        with suppress(OSError):
            for directory in new_directories:
                directory.rmdir()
