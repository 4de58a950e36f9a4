"""The package's version."""

from importlib import metadata


def get_version() -> str:
    """Return the installed version, or "unknown" for a source tree that is only on the import path."""
    try:
        return metadata.version("firmflow")
    except metadata.PackageNotFoundError:
        return "unknown"
