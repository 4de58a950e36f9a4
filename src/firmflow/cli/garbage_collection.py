"""Reduce the start-up time of subcommands whose run time can be dominated by imports."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def pause_gc() -> Iterator[None]:
    """Exclude objects created in the block from garbage collection. Scanning PyTorch's takes half a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
