"""The values of the page's controls, and their conversion to the options of a job."""

from typing import Literal

from pydantic import BaseModel, Field, FiniteFloat

from firmflow.blind.blur_spec import KERNEL_FAMILIES, MIN_BLUR_SIZE, BlurEstimate
from firmflow.errors import InputError
from firmflow.files.image_file import ImageFile
from firmflow.files.write_options import Depth, WriteOptions
from firmflow.jobs.options import Auto, BlurOption, MeasurementOptions
from firmflow.jobs.parsing import parse_noise
from firmflow.web.kernels import load_kernel
from firmflow.web.strokes import Stroke, rasterise_strokes
from firmflow.web.uploads import Upload


class Settings(BaseModel, frozen=True):
    """Lengths are in the input's pixels, which the user sees. A job's blur is in the result's pixels.

    Attributes:
        blur_parameters: The parameters of a parametric `blur`.
        noise: The text of the Noise field.
        separate_planes: Whether to specify that there is no blur, which stops a stack being denoised as a volume.
    """

    blur: Literal["none", "auto", "gaussian", "disk", "motion", "file"] = "none"
    blur_parameters: tuple[FiniteFloat, ...] = ()
    noise: str = ""
    scale: int = Field(default=1, ge=1, le=4)
    separate_planes: bool = False
    strokes: tuple[Stroke, ...] = ()
    sample_count: int = Field(default=0, ge=0, le=4)
    depth: Depth | None = None
    keep_location: bool = False

    def to_measurement_options(self, image_file: ImageFile, kernel: Upload | None) -> MeasurementOptions:
        size = image_file.planes.shape[1:3]
        region = rasterise_strokes(self.strokes, "region", size)
        if region is not None and self.scale != 1:
            raise InputError("A Region cannot be enlarged. Set Enlarge to No, or erase the Region.")
        return MeasurementOptions(
            blur=self._build_blur(image_file, kernel),
            scale=self.scale,
            missing=rasterise_strokes(self.strokes, "missing", size),
            noise=parse_noise(self.noise) if self.noise else None,
            region=region,
        )

    def to_write_options(self) -> WriteOptions:
        return WriteOptions(self.depth, keep_location=self.keep_location)

    def _build_blur(self, image_file: ImageFile, kernel: Upload | None) -> BlurOption:
        if self.blur == "auto":
            return Auto.AUTO
        if self.blur == "file":
            if kernel is None:
                raise InputError("Choose the kernel file, or select another Blur.")
            return load_kernel(kernel, image_file, self.scale)
        if not self.blur_parameters or self.blur_parameters[0] == 0:
            return BlurEstimate() if self.separate_planes else None
        max_size = KERNEL_FAMILIES[self.blur].max_size / self.scale
        if not MIN_BLUR_SIZE <= self.blur_parameters[0] <= max_size:
            raise InputError(
                f"The size of this Blur must be 0, or from {MIN_BLUR_SIZE} to {max_size:.4g} pixels, "
                f"got {self.blur_parameters[0]:g}."
            )
        blur = BlurEstimate(self.blur, self.blur_parameters)
        return MeasurementOptions(scale=self.scale).with_estimated_blur(blur).blur
