"""Code shared by all readers: the pixel limit and error reporting."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from firmflow.errors import InputError

MAX_PIXELS = 400_000_000
ANIMATION_ERROR = "it is animated; save its frames as separate files or as a TIFF stack"


def check_pixel_count(pixel_count: int) -> None:
    """Raise `InputError` if `pixel_count`, summed over all planes, is 0 or exceeds `MAX_PIXELS`."""
    if pixel_count > MAX_PIXELS:
        raise InputError(
            f"it has {pixel_count / 1e6:,.0f} megapixels, and the limit is {MAX_PIXELS / 1e6:.0f}"
        )
    if pixel_count == 0:
        raise InputError("it has no pixels")


def decode_text(value: object) -> str:
    """Decode a metadata string, which is UTF-8 or Latin-1 in practice. Other types give an empty string."""
    if not isinstance(value, bytes):
        return value.replace("\0", " ").strip() if isinstance(value, str) else ""
    try:
        return decode_text(value.decode())
    except UnicodeDecodeError:
        return decode_text(value.decode("latin-1"))


def import_optional_dependency(module_name: str, extra_name: str) -> ModuleType:
    """Import `module_name`, which the package extra `extra_name` installs."""
    try:
        return import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{extra_name.upper()} files need an extra: in a clone of firmflow, pip install '.[{extra_name}]'"
        ) from error


@contextmanager
def wrap_read_errors(path: str | Path) -> Iterator[Path]:
    """Convert any exception in the block to an `InputError` that names `path`.

    An `InputError` raised inside gives only the cause, as a clause: "it is animated".
    """
    path = Path(path)
    try:
        if path.is_dir():
            raise InputError("it is a directory")
        if path.stat().st_size == 0:
            raise InputError("it is empty")
        yield path
    except Exception as error:  # Decoders raise many exception types on corrupt input.
        raise InputError(f"Cannot read {path}: {_describe_error(error)}.") from error


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, FileNotFoundError):
        return "there is no such file"
    if isinstance(error, PermissionError):
        return "permission is denied"
    if isinstance(error, MemoryError):
        return "it does not fit in memory"
    return f"it is corrupt or truncated ({' '.join(str(error).split())})"
