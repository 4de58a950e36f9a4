"""Checks that prevent an output from replacing an input, another output or an existing file."""

import os
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

from firmflow.errors import InputError
from firmflow.jobs.options import MeasurementOptions
from firmflow.jobs.outputs import Destination


class ProtectedInputs:
    """Files that no output may replace, under any name or through any link."""

    def __init__(self, paths: Iterable[str | Path | None]) -> None:
        self._path_by_identity = {
            _get_identity(path): path for path in paths if path and Path(path).is_file()
        }

    def check_output(self, path: Path) -> None:
        if (input_path := self._path_by_identity.get(_get_identity(path))) is not None:
            raise InputError(f"The output {path} would replace the input {input_path}. Choose another path.")


def check_job(
    plan: Sequence[tuple[Path, Destination]],
    measurement_options: MeasurementOptions,
    model: str | None,
    sample_count: int,
) -> None:
    """Check every output of `plan` against every input, and against the outputs of the other sources.

    Only an explicit image path may be its own source.
    """
    sources = [source for source, _ in plan]
    option_paths = [model, *measurement_options.list_input_paths(sources)]
    option_files, all_inputs = ProtectedInputs(option_paths), ProtectedInputs([*sources, *option_paths])
    source_by_output: dict[Hashable, Path] = {}
    for source, destination in plan:
        for index, path in enumerate(destination.list_candidate_paths(sample_count)):
            (option_files if destination.is_explicit_path and index == 0 else all_inputs).check_output(path)
            if (other_source := source_by_output.setdefault(os.path.realpath(path), source)) != source:
                raise InputError(f"{other_source} and {source} would both be written to {path}.")


def check_outputs_distinct(paths: Sequence[Path]) -> None:
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise InputError(f"Two outputs have the same path, {paths[-1]}. Give them different names.")


def check_output_absent(path: Path, overwrite: bool) -> None:
    if not overwrite and os.path.lexists(path):
        raise InputError(f"{path} exists. Choose another path with -o, or add --overwrite.")


def _get_identity(path: str | Path) -> tuple[int, int] | str:
    """Return the device and inode, which also identify a file on a case-insensitive file system."""
    try:
        status = Path(path).stat()
    except OSError:
        return os.path.realpath(path)
    # Some file systems on Windows have no inode numbers.
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)
