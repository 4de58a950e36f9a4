"""Validate and write the output files of one input."""

import filecmp
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from firmflow.errors import InputError
from firmflow.files import heatmap, images, npy, preview
from firmflow.files.atomic import check_destination
from firmflow.files.image_file import ImageFile
from firmflow.files.kernel_writer import check_kernel_writable, write_kernel
from firmflow.files.locks import lock_output
from firmflow.files.write_options import WriteOptions
from firmflow.jobs.conflicts import check_output_absent, check_outputs_distinct
from firmflow.jobs.outputs import OutputPaths
from firmflow.jobs.settings import has_settings


@dataclass(frozen=True, eq=False)
class OutputWriter:
    """Writes restored planes with the dtype, layout and metadata of `source_image`, which is None for a scan."""

    paths: OutputPaths
    source_image: ImageFile | None
    scale: int
    options: WriteOptions

    def validate(self) -> None:
        check_outputs_distinct(self.paths.list_all())
        if self._is_scan_preview:
            check_destination(self.paths.image)
            if self.options.depth not in (None, 8) or self.options.quality is not None:
                raise InputError(
                    f"Cannot write {self.paths.image}: a scan's PNG is an 8-bit preview, so --depth and "
                    "--quality do not apply. Use .tif or .npy."
                )
        elif self.source_image is None and self.options.depth not in (None, "float"):
            raise InputError(
                f"Cannot write {self.paths.image}: a scan's result is floating-point, got --depth "
                f"{self.options.depth}. For an 8-bit preview, use .png."
            )
        else:
            images.check_writable(self.paths.image, self.source_image, self.scale, self.options)
        if self.paths.std is not None:
            heatmap.check_std_writable(self.paths.std, self.source_image)
        if self.paths.kernel is not None:
            check_kernel_writable(self.paths.kernel)

    def list_pending_paths(self, overwrite: bool, resume: bool) -> list[Path]:
        """Return the paths to write. With `resume`, a file that has the same settings is already complete.

        A .npy file or a kernel records no settings, so it stays pending, and `write_outputs` compares it with
        the new result.
        """
        pending_paths = []
        for path in self.paths.list_all():
            if not resume or overwrite or not os.path.lexists(path):
                check_output_absent(path, overwrite)
            elif path.suffix.lower() != ".npy" and path != self.paths.kernel:
                with lock_output(path):
                    if has_settings(path, self.options.settings):
                        continue
                raise _make_mismatch_error(path)
            pending_paths.append(path)
        return pending_paths

    def write_outputs(
        self,
        pending_paths: list[Path],
        overwrite: bool,
        mean: np.ndarray,
        std: np.ndarray | None,
        samples: np.ndarray,
        kernel: np.ndarray | None = None,
    ) -> None:
        """Write the image last, so that an input that it replaces stays intact if another write fails."""
        writers: dict[Path, Callable[[Path], None]] = {}
        if self.paths.std is not None and std is not None:
            writers[self.paths.std] = lambda path: heatmap.write_std(
                path, std, self.source_image, self.scale, self.options
            )
        if self.paths.kernel is not None and kernel is not None:
            writers[self.paths.kernel] = partial(write_kernel, kernel=kernel)
        for path, planes in zip([*self.paths.samples, self.paths.image], [*samples, mean], strict=True):
            writers[path] = partial(self._write_planes, planes=planes)
        existing_paths = [] if overwrite else list(filter(os.path.lexists, pending_paths))
        for path in existing_paths:
            with tempfile.TemporaryDirectory() as directory:
                writers[path](expected_path := Path(directory, path.name))
                if not (path.is_file() and filecmp.cmp(path, expected_path, shallow=False)):
                    raise _make_mismatch_error(path)
        for path, write in writers.items():
            if path in pending_paths and path not in existing_paths:
                write(path)

    @property
    def _is_scan_preview(self) -> bool:
        return self.source_image is None and self.paths.image.suffix.lower() == ".png"

    def _write_planes(self, path: Path, planes: np.ndarray) -> None:
        """For a scan, .npy stores the values, TIFF their magnitude, and PNG a preview."""
        if self._is_scan_preview:
            stacked = planes.reshape(-1, *planes.shape[2:])
            rendering = preview.render_preview(stacked, preview.compute_display_range(stacked), 2**16)
            images.write_rendering(path, np.asarray(rendering), self.options)
        elif np.iscomplexobj(planes) and path.suffix.lower() == ".npy":
            npy.write_array(path, planes[0, ..., 0] if len(planes) == 1 else planes[..., 0])
        else:
            values = np.abs(planes) if np.iscomplexobj(planes) else planes
            images.write_image(path, values, self.source_image, self.scale, self.options)


def _make_mismatch_error(path: Path) -> InputError:
    return InputError(
        f"{path} exists, and is not from this input with these options. Choose another path with -o, or add "
        "--overwrite."
    )
