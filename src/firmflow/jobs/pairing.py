"""Directories of masks, kernels or noise maps, whose files are paired with the inputs by name."""

from collections import defaultdict
from pathlib import Path

from firmflow.errors import InputError
from firmflow.files.images import split_suffix


class PairedDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._paths_by_stem: defaultdict[str, list[Path]] = defaultdict(list)
        for file_path in sorted(filter(Path.is_file, path.glob("*"))):
            self._paths_by_stem[split_suffix(file_path)[0]].append(file_path)

    def list_matches(self, source: Path) -> list[Path]:
        """Return the file with the name of `source`, or else all with its stem. `source` never matches itself."""
        matches = [
            path
            for path in self._paths_by_stem[split_suffix(source)[0]]
            if path.resolve() != source.resolve()
        ]
        return [path for path in matches if path.name == source.name] or matches

    def find_match(self, source: Path) -> Path:
        match self.list_matches(source):
            case [path]:
                return path
            case []:
                raise InputError(f"{source}: {self.path} has no file named {split_suffix(source)[0]}.*.")
            case paths:
                raise InputError(f"{source}: {' and '.join(map(str, paths))} match its name. Keep only one.")
