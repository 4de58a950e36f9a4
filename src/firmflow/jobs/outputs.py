"""Choose output paths."""

import os
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from firmflow.errors import InputError
from firmflow.files.images import DEFAULT_OUTPUT_SUFFIXES, list_images, split_suffix

OUTPUT_SUFFIX = ".restored"


@dataclass(frozen=True)
class OutputPaths:
    image: Path
    std: Path | None
    samples: list[Path]
    kernel: Path | None = None

    def list_all(self) -> list[Path]:
        return list(filter(None, [self.image, self.std, self.kernel, *self.samples]))


@dataclass(frozen=True)
class Destination:
    """The output paths for one input, before its format is known.

    Attributes:
        path: The restored image's path. It has no file extension unless `is_explicit_path`.
        is_explicit_path: Whether the user specified `path`.
        std: The standard deviation's path, or the suffix to append to `path` if `is_batch`.
        is_batch: Whether the job has several inputs or an input directory.
        kernel: The blur kernel's path, or a suffix as for `std`.
    """

    path: Path
    is_explicit_path: bool = True
    std: Path | None = None
    is_batch: bool = False
    kernel: Path | None = None

    def get_paths(self, default_suffix: str, sample_count: int) -> OutputPaths:
        stem, suffix = split_suffix(self.path) if self.is_explicit_path else (self.path.name, default_suffix)
        directory = self.path.parent
        std, kernel = (
            directory / f"{stem}.{path.name}" if path and self.is_batch else path
            for path in (self.std, self.kernel)
        )
        return OutputPaths(
            directory / (stem + suffix),
            std,
            [directory / f"{stem}.sample{index + 1}{suffix}" for index in range(sample_count)],
            kernel,
        )

    def list_candidate_paths(self, sample_count: int) -> list[Path]:
        """Return the outputs for every default format. An explicit image path comes first."""
        suffixes = [""] if self.is_explicit_path else DEFAULT_OUTPUT_SUFFIXES
        return [path for suffix in suffixes for path in self.get_paths(suffix, sample_count).list_all()]


def list_input_images(directory: Path) -> list[Path]:
    """Return the images in `directory`, excluding the outputs of earlier restorations."""
    return [path for path in list_images(directory) if OUTPUT_SUFFIX + "." not in path.name]


def plan_outputs(
    inputs: Sequence[Path], output: str | None, std: Path | None, kernel: Path | None = None
) -> list[tuple[Path, Destination]]:
    """Return each file to restore with its destination. `output` is a string, to keep a trailing slash."""
    sources: list[Path] = []
    input_directories = set(filter(Path.is_dir, inputs))
    for path in inputs:
        image_paths = list_input_images(path) if path in input_directories else [path]
        sources += image_paths
        if not image_paths and len(inputs) > 1:
            warnings.warn(f"There are no images to restore in {path}.", stacklevel=1)
    if not (sources := list({source.parent.resolve() / source.name: source for source in sources}.values())):
        raise InputError(f"There are no images to restore in {' or '.join(map(str, inputs))}.")
    is_batch = len(sources) > 1 or bool(input_directories)
    for option, suffix in ("--std", std), ("--kernel-out", kernel):
        if is_batch and suffix is not None and suffix.parent != Path():
            raise InputError(
                f"With multiple inputs, {option} must be a file name suffix such as {suffix.name}, got "
                f"{suffix}. Set the output directory with -o."
            )
    if output is not None and not (Path(output).is_dir() or output.endswith(("/", "\\"))):
        if not is_batch:
            return [(sources[0], Destination(Path(output), std=std, kernel=kernel))]
        if Path(output).suffix:
            raise InputError(
                f"With multiple inputs, -o must be a directory, but {output} has a file extension."
            )
    paths = _make_output_paths(sources, None if output is None else Path(output))
    return [
        (source, Destination(path, is_explicit_path=False, std=std, is_batch=is_batch, kernel=kernel))
        for source, path in zip(sources, paths, strict=True)
    ]


def _make_output_paths(sources: Sequence[Path], output_directory: Path | None) -> list[Path]:
    """Return a unique path without a file extension for each source, by default in its own directory."""
    directories = _choose_directories(sources, output_directory)
    # a.jpg and a.png keep their extensions in the name, so that their outputs do not collide.
    stems = [split_suffix(source)[0] for source in sources]
    keys = [(directory.resolve(), stem) for directory, stem in zip(directories, stems, strict=True)]
    key_counts = Counter(keys)
    return [
        directory / ((stem if key_counts[key] == 1 else source.name) + OUTPUT_SUFFIX)
        for source, directory, stem, key in zip(sources, directories, stems, keys, strict=True)
    ]


def _choose_directories(sources: Sequence[Path], output_directory: Path | None) -> list[Path]:
    """If two sources have the same name, mirror their directories below the common ancestor."""
    if output_directory is None:
        return [source.parent for source in sources]
    if len({source.name for source in sources}) == len(sources):
        return [output_directory] * len(sources)
    parents = [source.parent.resolve() for source in sources]
    if len({parent.anchor for parent in parents}) > 1:
        raise InputError("Inputs on different drives have the same name. Restore each drive's separately.")
    ancestor = os.path.commonpath(parents)
    return [output_directory / parent.relative_to(ancestor) for parent in parents]
