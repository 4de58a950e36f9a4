"""Restore one rectangle of an uploaded image in memory, with the CLI's job."""

from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.errors import InputError
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import Auto, BlurOption, MeasurementOptions, RestoreOptions
from firmflow.jobs.restore import resolve_auto_blur, restore_data
from firmflow.jobs.volume_psf import VolumePsf
from firmflow.operators.base import Region
from firmflow.web import findings
from firmflow.web.kernels import check_kernel
from firmflow.web.layers import LayerRenderer
from firmflow.web.output import Output
from firmflow.web.scheduler import Task
from firmflow.web.settings import Settings
from firmflow.web.uploads import Upload, UploadedImage

# The context that is restored on each side of a preview and then discarded, in the input's pixels.
_MARGIN = 12
_INPAINTING_MARGIN = 64


class PreviewArea(BaseModel, frozen=True):
    """A rectangle of one plane, in the input's pixels. `right` and `bottom` are exclusive."""

    plane_index: NonNegativeInt
    left: NonNegativeInt
    top: NonNegativeInt
    right: int
    bottom: int

    def to_region(self, image: UploadedImage) -> Region:
        plane_count, height, width, _ = image.image_file.planes.shape
        if not (
            self.left < self.right <= width
            and self.top < self.bottom <= height
            and self.plane_index < plane_count
        ):
            raise InputError(f"The preview ({self}) is outside the image.")
        return slice(self.top, self.bottom), slice(self.left, self.right)


class _ResolvedBlur(NamedTuple):
    """`options` has the estimated or specified blur, and `effective_blur` is the result of `check_kernel`."""

    key: object
    options: MeasurementOptions
    effective_blur: BlurOption


class Previewer:
    def __init__(self, restore_options: RestoreOptions) -> None:
        self._restore_options = restore_options
        self._resolved_blurs: WeakKeyDictionary[UploadedImage, _ResolvedBlur] = WeakKeyDictionary()
        self._detected_blurs: WeakKeyDictionary[UploadedImage, BlurOption] = WeakKeyDictionary()

    def restore_area(
        self, image: UploadedImage, kernel: Upload | None, settings: Settings, area: PreviewArea, task: Task
    ) -> Output:
        """The blur is estimated and checked on the whole image, and the noise on `area` and its margin."""
        region = area.to_region(image)
        options = settings.to_measurement_options(image.image_file, kernel)
        if isinstance(options.blur, VolumePsf):
            text = "A 3-D kernel needs the whole stack, so it has no preview. Press Restore."
            return Output({}, [findings.Finding(text)])
        _, options, blur = self._resolve_blur(image, kernel, settings, options)
        if options.region is not None and not options.region[region].any():
            return self._render_unchanged(image.renderer.crop_plane(area.plane_index, region))
        if isinstance(blur, MeasuredKernel) and blur.plane_channels is not None:
            plane_kernel = blur.kernel[blur.plane_channels[area.plane_index]]
            blur = replace(blur, kernel=plane_kernel, per_channel=False, plane_channels=None)
        context = _add_context(region, replace(options, blur=blur))
        if isinstance(blur, ShakeEstimate):
            blur = blur.crop_to_window(context)
        renderer = image.renderer.crop_plane(area.plane_index, context)
        crop_options = replace(
            options.crop_to_window(context, image.size),
            blur=blur,
            region=None if options.region is None else options.region[context],
        )
        result = restore_data(renderer.image_file, crop_options, self._restore_options, diagnose=False)
        warnings = findings.describe_warnings(task.warning_messages)
        output = Output.from_result(
            replace(result, measurement_options=options), renderer, settings, warnings
        )
        rows, columns = (
            slice(inner.start - outer.start, inner.stop - outer.start)
            for inner, outer in zip(region, context, strict=True)
        )
        return output.crop((rows, columns))

    def detect_blur(self, image: UploadedImage) -> Output:
        """Warn of the blur that Auto would remove. A job's own check is faster, but misses camera shake."""
        options = resolve_auto_blur(image.image_file, MeasurementOptions(Auto.AUTO))
        blur = self._detected_blurs[image] = options.blur
        assert not isinstance(blur, Auto | VolumePsf | None)
        return Output({}, [findings.describe_detected_blur(blur, blur.kernel)] if options.has_blur else [])

    def _resolve_blur(
        self, image: UploadedImage, kernel: Upload | None, settings: Settings, options: MeasurementOptions
    ) -> _ResolvedBlur:
        """Cached for the latest settings of `image`. An estimate also survives a change of the noise."""
        cached = self._resolved_blurs.get(image)
        key = kernel, settings.blur, settings.blur_parameters, settings.scale, settings.strokes
        if cached is None or cached.key != key:
            if options.blur is Auto.AUTO and options.scale == 1 and not settings.strokes:
                options = replace(options, blur=self._detected_blurs.get(image, Auto.AUTO))
            options = options.with_adapted_kernel(image.image_file, options.scale)
            options = resolve_auto_blur(image.image_file, options)
        elif cached.options.noise == options.noise:
            return cached
        else:
            options = replace(options, blur=cached.options.blur)
        self._resolved_blurs[image] = _ResolvedBlur(key, options, check_kernel(image.image_file, options))
        return self._resolved_blurs[image]

    def _render_unchanged(self, renderer: LayerRenderer) -> Output:
        planes = renderer.image_file.planes
        layers = {"restored": renderer.render_image(planes)}
        if self._restore_options.model.config.has_std(0):
            layers["error"] = renderer.render_error_map(np.zeros(planes.shape[:3]))
        return Output(layers)


def _add_context(region: Region, options: MeasurementOptions) -> Region:
    kernel_size = options.support_size // options.scale
    # A narrow region at the image's border has context on only one side, and must still exceed the kernel.
    is_narrow = min(span.stop - span.start for span in region) < kernel_size
    context = _expand_region(region, _MARGIN + (kernel_size if is_narrow else kernel_size // 2))
    if not isinstance(options.missing, np.ndarray) or not options.missing[context].any():
        return context
    context = _expand_region(context, _INPAINTING_MARGIN)
    if options.missing[context].all():
        raise InputError("Every pixel of the preview is painted. Move the view to the edge of the paint.")
    return context


def _expand_region(region: Region, margin: int) -> Region:
    rows, columns = (slice(max(0, span.start - margin), span.stop + margin) for span in region)
    return rows, columns
