"""Restore the contents of a file, in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.errors import InputError
from firmflow.files.exif import has_exposure_time
from firmflow.files.image_file import ImageFile
from firmflow.jobs.ignored_pixels import find_ignored_pixels, select_blurred_pixels
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import Auto, MeasurementOptions, RestoreOptions
from firmflow.jobs.region import split_region
from firmflow.jobs.varying_blur import split_into_cells
from firmflow.jobs.volumes import find_volume_layout, restore_stack
from firmflow.operators.chain import combine_operators
from firmflow.operators.imaging import Missing
from firmflow.restoration import restore
from firmflow.restoration.diagnostics import Diagnostic, HighMisfit


@dataclass(frozen=True, eq=False)
class FileRestorationResult:
    """The restoration of a file's planes.

    Attributes:
        mean, std: (P, H, W, C).
        samples: (M, P, H, W, C).
        noise: The median σ over the planes.
        plane_noise: σ for each plane and channel, (P, C).
        misfit: The maximum over the planes.
        measurement_options: The options that were used, with the estimated blur instead of `Auto.AUTO`.
        missing_mask: (H, W) at the input's size; None without a mask.
        diagnostics: `Result.diagnostics`, with only the largest `HighMisfit`.
        notices: The corrections that were applied to the data or the operator.
        measure: `Result.measure` for the planes.
    """

    mean: np.ndarray
    std: np.ndarray | None
    samples: np.ndarray
    noise: float
    plane_noise: np.ndarray
    misfit: float
    measurement_options: MeasurementOptions
    missing_mask: np.ndarray | None
    diagnostics: list[Diagnostic]
    notices: tuple[str, ...]
    measure: Callable[[np.ndarray], np.recarray] | None = None

    @property
    def missing_fraction(self) -> float | None:
        return None if self.missing_mask is None else float(self.missing_mask.mean())

    @property
    def summary_items(self) -> list[str]:
        """One phrase for each estimated or specified parameter."""
        items = []
        if (region := self.measurement_options.region) is not None:
            items.append(f"region of {region.mean():.1%} of pixels")
        if self.missing_fraction is not None:
            items.append(f"{self.missing_fraction:.1%} of pixels inpainted")
        if self.measurement_options.keeps_measured_values:
            return [*items, "other pixels not denoised"]
        if self.measurement_options.blur is not None:
            items.append(f"blur {self.measurement_options.blur}")
        return [*items, f"noise {self.noise:.3g}"]


def get_file_options(image_file: ImageFile) -> dict[str, Any]:
    """Return the keyword arguments of `restore` that the input file determines."""
    return {
        "compressed": image_file.compressed,
        "quantisation_step": image_file.quantisation_step,
        "rgb": image_file.is_rgb,
        # A 16-bit lossless file may be a linear conversion of raw data.
        "from_camera": (image_file.bit_depth == 8 or image_file.compressed)
        and has_exposure_time(image_file.metadata.exif),
    }


def resolve_auto_blur(image_file: ImageFile, options: MeasurementOptions) -> MeasurementOptions:
    """Return `options` with the estimated blur in place of `Auto.AUTO`."""
    if options.blur is not Auto.AUTO:
        return options
    options.check_sizes(image_file.planes.shape[1:3])
    from firmflow.blind.blur_selection import estimate_blur  # Imports SciPy, which denoising does not need.

    pixels = select_blurred_pixels(image_file, options)
    blur = estimate_blur(pixels)
    is_whole_image = options.region is None and pixels.shape == image_file.planes.shape[1:]
    if isinstance(blur, ShakeEstimate) and not is_whole_image:
        blur = ShakeEstimate(blur.kernel, blur.error)
    return options.with_estimated_blur(blur)


def restore_data(
    data: ImageFile | np.ndarray,
    measurement_options: MeasurementOptions,
    restore_options: RestoreOptions,
    progress: Callable[[float], None] | None = None,
    diagnose: bool = True,
) -> FileRestorationResult:
    """Restore the planes of an image file, or a k-space array. `diagnose=False` skips the diagnostics."""
    # An estimated blur needs no check, and with `--blur none` the user has specified that there is none.
    check_blur = measurement_options.is_default or (
        measurement_options.has_blur and measurement_options.blur is not Auto.AUTO
    )
    restore_window = partial(
        _restore_window, restore_options=restore_options, diagnose=diagnose, check_blur=check_blur
    )
    if isinstance(data, ImageFile):
        measurement_options.check_noise_units(data)
        measurement_options.check_sizes(data.planes.shape[1:3])
        if layout := find_volume_layout(data, measurement_options, restore_options):
            stack = restore_stack(data, layout, measurement_options, restore_options, progress)
            return FileRestorationResult(
                **stack._replace(diagnostics=_keep_largest_misfit(stack.diagnostics))._asdict(),
                samples=np.empty((0, *stack.mean.shape), stack.mean.dtype),
                noise=float(np.median(stack.plane_noise)),
                measurement_options=measurement_options,
                missing_mask=None,
            )
        measurement_options = measurement_options.with_adapted_kernel(data, measurement_options.scale)
        measurement_options = resolve_auto_blur(data, measurement_options)
    elif not 2 <= data.ndim <= 4:
        raise InputError(
            f"K-space must have shape (H, W), (coils, H, W) or (slices, coils, H, W), got {data.shape}."
        )
    if isinstance(data, ImageFile) and measurement_options.region is not None:
        return _restore_region(data, measurement_options, restore_window, restore_options.samples, progress)
    blur = measurement_options.blur
    if isinstance(data, ImageFile) and isinstance(blur, ShakeEstimate) and blur.cell_kernels:
        return _restore_cells(
            data, measurement_options, blur, restore_window, restore_options.samples, progress
        )
    return restore_window(data, measurement_options, progress)


def _restore_window(
    data: ImageFile | np.ndarray,
    measurement_options: MeasurementOptions,
    progress: Callable[[float], None] | None,
    excluded_mask: np.ndarray | None = None,
    *,
    restore_options: RestoreOptions,
    diagnose: bool,
    check_blur: bool,
) -> FileRestorationResult:
    """Transparent pixels, and those of the (H, W) `excluded_mask`, are not data, and keep their values."""
    keeps_measured_values = measurement_options.keeps_measured_values
    missing_mask, ignored_mask, file_options = None, None, {}
    if isinstance(data, ImageFile):
        file_options = get_file_options(data)
        if keeps_measured_values:
            file_options["compressed"] = False  # It would impose a minimum noise level.
        missing_mask = measurement_options.make_missing_mask(data.planes.shape[1:3])
        y = torch.from_numpy(data.planes).movedim(-1, 1)
        operator = measurement_options.build_data_operator(data.planes)
        if not measurement_options.is_scan:
            ignored_mask = find_ignored_pixels(data, missing_mask, excluded_mask)
        if ignored_mask is not None:
            operator = combine_operators([operator, Missing(torch.from_numpy(ignored_mask)[:, None])])
    else:
        y = torch.from_numpy(np.array(data, ndmin=4))
        operator = measurement_options.build_data_operator(data)
    result = restore(
        y,
        operator,
        noise=0 if keeps_measured_values else measurement_options.build_noise(),
        samples=restore_options.samples,
        steps=restore_options.steps,
        sampler=restore_options.sampler,
        seed=restore_options.seed,
        model=restore_options.model,
        device=restore_options.device,
        progress=progress,
        **file_options,
    )
    if ignored_mask is not None and measurement_options.scale == 1:
        for image in result.mean, *result.samples:
            np.copyto(image.numpy(), y.numpy(), where=ignored_mask[:, None])
    blur = measurement_options.blur
    # Exact measured values contradict any noise in the image, which the user chose to keep.
    diagnose = diagnose and not keeps_measured_values
    diagnostics = result.compute_diagnostics(check_blur=check_blur) if diagnose else ()
    return FileRestorationResult(
        mean=result.mean.movedim(-3, -1).numpy(),
        std=None if result.std is None else result.std.movedim(-3, -1).numpy(),
        samples=result.samples.movedim(-3, -1).numpy(),
        noise=torch.as_tensor(result.noise).median().item(),
        plane_noise=result.channel_noise.numpy(),
        misfit=torch.as_tensor(result.misfit).max().item(),
        measurement_options=measurement_options,
        missing_mask=missing_mask,
        diagnostics=_keep_largest_misfit(diagnostics),
        notices=(*(blur.notices if isinstance(blur, MeasuredKernel) else ()), *result.notices),
        measure=result.measure,
    )


def _restore_region(
    data: ImageFile,
    measurement_options: MeasurementOptions,
    restore_window: Callable[..., FileRestorationResult],
    sample_count: int,
    progress: Callable[[float], None] | None,
) -> FileRestorationResult:
    """Restore each window of the region. Elsewhere the images are the input, and `std` is 0."""
    region, size = measurement_options.region, data.planes.shape[1:3]
    assert region is not None
    windows = split_region(region, measurement_options.support_size)
    callbacks = _split_progress(progress, [window.mask.size for window in windows])
    images = np.repeat(data.planes[None].astype(np.result_type(data.planes, np.float32)), 1 + sample_count, 0)
    std, results = np.zeros_like(images[0]), []
    for window, callback in zip(windows, callbacks, strict=True):
        crop = data.crop(window.bounds)
        result = restore_window(
            crop,
            measurement_options.crop_to_window(window.bounds, size),
            callback,
            # The surround need not have the region's blur, and its sharp edges would ring.
            ~window.mask if measurement_options.has_blur else None,
        )
        is_missing = ~np.isfinite(crop.planes)
        if result.missing_mask is not None:
            is_missing |= result.missing_mask[..., None]
        window.blend_result(np.stack([result.mean, *result.samples]), images, is_missing)
        if result.std is not None:
            np.copyto(std[:, *window.bounds], result.std, where=window.mask[..., None])
        results.append(result)
    missing_mask = measurement_options.make_missing_mask(size)
    missing_mask = None if missing_mask is None else missing_mask & region
    return _merge_results(results, images, std, measurement_options, missing_mask)


def _restore_cells(
    data: ImageFile,
    measurement_options: MeasurementOptions,
    blur: ShakeEstimate,
    restore_window: Callable[..., FileRestorationResult],
    sample_count: int,
    progress: Callable[[float], None] | None,
) -> FileRestorationResult:
    """Restore each cell of a varying `blur` with its own kernel, and blend the cells."""
    plane_count, height, width, channel_count = data.planes.shape
    size, scale = (height, width), measurement_options.scale
    cells = list(split_into_cells(blur, size))
    callbacks = _split_progress(progress, [cell.weights.size for cell in cells])
    shape = plane_count, scale * height, scale * width, channel_count
    images = np.zeros((1 + sample_count, *shape), np.result_type(data.planes, np.float32))
    std, results = np.zeros_like(images[0]), []
    for cell, callback in zip(cells, callbacks, strict=True):
        options = replace(measurement_options.crop_to_window(cell.bounds, size), blur=cell.blur)
        result = restore_window(data.crop(cell.bounds), options, callback)
        cell.add_weighted(np.stack([result.mean, *result.samples]), images)
        if result.std is not None:
            cell.add_weighted(result.std, std)
        results.append(result)
    return _merge_results(
        results, images, std, measurement_options, measurement_options.make_missing_mask(size)
    )


def _merge_results(
    results: Sequence[FileRestorationResult],
    images: np.ndarray,
    std: np.ndarray,
    measurement_options: MeasurementOptions,
    missing_mask: np.ndarray | None,
) -> FileRestorationResult:
    """Return the whole image's result. `images` holds its mean and then its samples."""
    return replace(
        max(results, key=lambda result: result.mean.size),
        mean=images[0],
        std=None if results[0].std is None else std,
        samples=images[1:],
        misfit=max(result.misfit for result in results),
        measurement_options=measurement_options,
        missing_mask=missing_mask,
        diagnostics=max(results, key=attrgetter("misfit")).diagnostics,
        notices=tuple(dict.fromkeys(notice for result in results for notice in result.notices)),
    )


def _split_progress(
    progress: Callable[[float], None] | None, sizes: Sequence[int]
) -> list[Callable[[float], None] | None]:
    """Return a callback for each consecutive part of the work, whose share is proportional to its size."""
    fractions = np.cumsum([0, *sizes]) / sum(sizes)
    return [progress and partial(_report_progress, progress, *span) for span in pairwise(fractions)]


def _report_progress(progress: Callable[[float], None], start: float, stop: float, fraction: float) -> None:
    progress(start + fraction * (stop - start))


def _keep_largest_misfit(diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """A stack can have one `HighMisfit` per plane, and a file needs only one warning."""
    misfits = [diagnostic for diagnostic in diagnostics if isinstance(diagnostic, HighMisfit)]
    largest = max(misfits, key=attrgetter("misfit"), default=None)
    return [item for item in diagnostics if item is largest or not isinstance(item, HighMisfit)]
