"""Restore a whole uploaded file with the CLI's job, and build the equivalent command."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import MeasurementOptions, RestoreOptions
from firmflow.jobs.outputs import Destination
from firmflow.jobs.restore_file import restore_file
from firmflow.jobs.volume_psf import MeasuredPsf
from firmflow.models.checkpoint import Model
from firmflow.web import findings
from firmflow.web.downloads import DownloadList, escape_file_name, format_command, make_portable_stem
from firmflow.web.kernels import EnlargedKernel
from firmflow.web.output import Output
from firmflow.web.scheduler import Task
from firmflow.web.settings import Settings
from firmflow.web.uploads import Upload, UploadedImage


@dataclass(frozen=True, eq=False)
class Restorer:
    """`model_name` is the value of `--model` in the equivalent command."""

    model: Model
    model_name: str | None = None
    device: str | None = None

    def restore_image(
        self, image: UploadedImage, kernel: Upload | None, settings: Settings, directory: Path, task: Task
    ) -> Output:
        """The downloads are written to `directory`."""
        options = settings.to_measurement_options(image.image_file, kernel)
        std_path = directory / "std.tif" if self.model.config.has_std(settings.sample_count) else None
        report = restore_file(
            image.path,
            Destination(directory / "restored", is_explicit_path=False, std=std_path),
            options,
            RestoreOptions(self.model, settings.sample_count, device=self.device),
            settings.to_write_options(),
            progress=task.set_progress,
        )
        downloads = DownloadList(directory, make_portable_stem(image.name))
        downloads.add_file("restored image", report.paths.image)
        for number, path in enumerate(report.paths.samples, 1):
            downloads.add_file(f"sample {number}", path)
        command_options = {
            "--std": std_path and downloads.add_file("error values", std_path),
            **_format_operator_options(options, downloads),
            "--noise": settings.noise,
            "--samples": settings.sample_count,
            "--depth": settings.depth,
            "--keep-location": settings.keep_location,
            "--model": self.model_name,
            "--device": self.device,
        }
        notes = [*findings.describe_warnings(task.warning_messages), *findings.describe_output(report)]
        output = Output.from_result(report.result, image.renderer, settings, notes)
        return replace(output, downloads=downloads.items, command=format_command(image.name, command_options))


def _format_operator_options(options: MeasurementOptions, downloads: DownloadList) -> dict[str, object]:
    """Return the command's options for the operator, and add the files that they name to `downloads`."""
    values: dict[str, object] = {"--blur": options.blur}
    if isinstance(options.blur, EnlargedKernel):
        values["--blur"] = downloads.add_kernel("enlarged kernel", options.blur.kernel)
    elif isinstance(options.blur, MeasuredKernel | MeasuredPsf):
        values["--blur"] = escape_file_name(options.blur.name)
    if options.scale != 1:
        values["--scale"] = options.scale
    if isinstance(options.missing, np.ndarray):
        values["--missing"] = downloads.add_mask("fill mask", "mask", options.missing)
    if options.region is not None:
        values["--region"] = downloads.add_mask("region mask", "region", options.region)
    return values
