"""Terminal output. Results go to standard output, and everything else to standard error."""

import io
import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def escape_unencodable_output() -> None:
    """Print a character that the stream's encoding lacks as a backslash escape, as stderr does by default."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def escape_control_characters(text: str) -> str:
    """Escape control characters, so that a file name cannot inject terminal escape sequences."""
    return "".join(
        char if char.isprintable() or (char.isspace() and char > "\x9f") else ascii(char)[1:-1]
        for char in text
    )


def print_result(text: str) -> None:
    print(escape_control_characters(text), flush=True)


def print_status(text: str) -> None:
    print(escape_control_characters(text), file=sys.stderr, flush=True)


def print_warning(text: str) -> None:
    print_status(f"Warning: {text}")


def print_error(text: str) -> None:
    print_status(f"Error: {text}")


def print_json(value: dict[str, Any]) -> None:
    """Print `value` on one line. JSON has no NaN or infinity, so they become null."""

    def replace_non_finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: replace_non_finite(child) for key, child in item.items()}
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(replace_non_finite(value)), flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(escape_control_characters, row))
    Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 160).print(
        table
    )


@contextmanager
def show_progress(label: str) -> Iterator[Callable[..., None]]:
    """Yield a callback that takes the completed fraction and an optional label. Draws only in a terminal."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(escape_control_characters(label), total=1)
        yield lambda fraction, text=label: progress.update(
            task, completed=fraction, description=escape_control_characters(text)
        )
