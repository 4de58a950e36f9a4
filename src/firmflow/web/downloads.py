"""The files that the page offers for download, and the command that reproduces them."""

import io
import re
import shlex
import unicodedata
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
from PIL import Image

from firmflow.files.images import split_suffix

# Leaves room for the longest suffix within a file system's limit of 255 bytes.
_MAX_STEM_BYTES = 200


class Download(NamedTuple):
    label: str
    name: str
    path: Path


@dataclass(frozen=True)
class DownloadList:
    """Files in `directory`. On the client, each name starts with `stem`."""

    directory: Path
    stem: str
    items: list[Download] = field(default_factory=list)

    def add_file(self, label: str, path: Path) -> str:
        """Return the client's name for `path`, which is `stem` and the server's name."""
        self.items.append(Download(label, name := f"{self.stem}.{path.name}", path))
        return name

    def add_mask(self, label: str, kind: str, mask: np.ndarray) -> str:
        Image.fromarray(mask).save(file := io.BytesIO(), "PNG")
        return self._add_command_input(label, kind, ".png", file.getvalue())

    def add_kernel(self, label: str, kernel: np.ndarray) -> str:
        """`kernel` is (h, w) or (C, h, w)."""
        metadata = {"axes": "CYX"[-kernel.ndim :]}
        tifffile.imwrite(file := io.BytesIO(), kernel, photometric="minisblack", metadata=metadata)
        return self._add_command_input(label, "kernel", ".tif", file.getvalue())

    def _add_command_input(self, label: str, kind: str, suffix: str, content: bytes) -> str:
        # A browser renames a second download of the same name, so without the checksum the command would
        # read the earlier file.
        path = self.directory / f"{kind}-{zlib.crc32(content):08x}{suffix}"
        path.write_bytes(content)
        return self.add_file(label, path)


def make_portable_stem(name: str) -> str:
    """Return a stem for `name` that browsers save unchanged, so that the command can refer to a download."""
    characters = (
        character if unicodedata.category(character)[0] in "LMN" or character in " .,()+-" else "_"
        for character in unicodedata.normalize("NFC", split_suffix(name)[0])
    )
    stem = "".join(characters).encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
    return stem.strip(" .-") or "image"


def format_command(source_name: str, options: Mapping[str, object]) -> str:
    """Return `firmflow restore` for a POSIX shell. A false value omits its option, and True is a flag."""
    arguments = ["firmflow", "restore", escape_file_name(source_name)]
    for flag, value in options.items():
        if value:
            arguments += [flag] if value is True else [flag, str(value)]
    return shlex.join(arguments)


def escape_file_name(name: str) -> str:
    """Prefix "./" if the CLI could parse `name` as an option, or as a value such as "auto"."""
    return name if re.fullmatch(r"\w[^:]*\.[a-zA-Z]\w*", name) else f"./{name}"
