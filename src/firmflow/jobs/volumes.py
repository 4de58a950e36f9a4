"""Restore a stack as volumes: with a 3-D PSF, or by denoising with the neighbouring planes or frames."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from firmflow.blind.plane_correlation import are_planes_correlated
from firmflow.errors import InputError
from firmflow.files.image_file import ImageFile
from firmflow.files.volumes import UNNAMED_AXES, VolumeLayout, get_voxel_size
from firmflow.jobs.options import MeasurementOptions, NoiseMap, RestoreOptions
from firmflow.jobs.volume_psf import VolumePsf
from firmflow.models.checkpoint import load
from firmflow.operators.base import Operator
from firmflow.operators.imaging import Blur
from firmflow.operators.volume import MIN_SIDE, Stack
from firmflow.restoration import Result, restore
from firmflow.restoration.arguments import NoiseArgument
from firmflow.restoration.diagnostics import Diagnostic
from firmflow.restoration.volume import validate_voxel_count


class RestoredStack(NamedTuple):
    """`mean` and `std` are (P, H, W, C), and `plane_noise` is (P, C). `misfit` is the largest of the volumes'."""

    mean: np.ndarray
    std: np.ndarray
    plane_noise: np.ndarray
    misfit: float
    diagnostics: list[Diagnostic]
    notices: tuple[str, ...]


def find_volume_layout(
    image: ImageFile, options: MeasurementOptions, restore_options: RestoreOptions
) -> VolumeLayout | None:
    """Return the layout of the file's volumes, or None if its planes are to be restored separately."""
    if isinstance(options.blur, VolumePsf):
        if (layout := VolumeLayout.from_image(image)) is None:
            raise InputError(
                f"--blur {options.blur} is a 3-D PSF, but the file has no Z axis: its axes are {image.axes}. If its "
                "frames or channels are slices, correct them in ImageJ's Image > Properties."
            )
        return layout
    layout = VolumeLayout.from_image(image, f"Z{UNNAMED_AXES}T")
    is_denoising = options.blur is None and not options.is_scan and options.scale == 1
    # The volume model has no samples, masks, colour or JPEG artefacts.
    is_supported = (
        options.missing is None
        and options.region is None
        and restore_options.samples == 0
        and restore_options.model is load()
        and image.alpha is None
        and image.planes.shape[-1] == 1
        and not image.compressed
    )
    if layout is None or not is_denoising or not is_supported:
        return None
    volumes = layout.to_volumes(image.planes)
    if min(volumes.shape[-3:]) < MIN_SIDE or not np.isfinite([volumes.min(), volumes.max()]).all():
        return None
    middle_volumes = (channel[tuple(count // 2 for count in channel.shape[:-3])] for channel in volumes)
    return layout if any(map(are_planes_correlated, middle_volumes)) else None


def restore_stack(
    image: ImageFile,
    layout: VolumeLayout,
    options: MeasurementOptions,
    restore_options: RestoreOptions,
    progress: Callable[[float], None] | None,
    on_result: Callable[[tuple[int, ...], Result], None] | None = None,
) -> RestoredStack:
    """Restore each channel with its own PSF and noise. `on_result` receives its index and its result."""
    validate_voxel_count(image.planes.size)
    channels = list(np.ndindex(layout.channel_shape))
    operators, notices = _build_operators(image, options, len(channels))
    volumes = layout.to_volumes(image.planes)
    plane_noise = np.empty((len(image.planes), 1, 1, image.planes.shape[-1]))
    outputs: list[np.ndarray] = []
    diagnostics: list[Diagnostic] = []
    misfits = []
    for count, (channel, operator) in enumerate(zip(channels, operators, strict=True)):
        result = restore(
            volumes[channel],
            operator,
            noise=_select_noise(image, layout, options, channel),
            samples=restore_options.samples,
            model=restore_options.model,
            device=restore_options.device,
            progress=progress and partial(_report_progress, progress, count, len(channels)),
        )
        if on_result is not None:
            on_result(channel, result)
        assert result.std is not None
        if len(channels) == 1:
            # A copy would double the memory of the largest files.
            outputs = [layout.to_planes(x[None, None]) for x in (result.mean, result.std)]
        else:
            outputs = outputs or [np.empty_like(image.planes, result.mean.dtype) for _ in range(2)]
            layout.to_volumes(outputs[0])[channel], layout.to_volumes(outputs[1])[channel] = (
                result.mean,
                result.std,
            )
        layout.to_volumes(plane_noise)[channel] = result.channel_noise[..., None, None]
        misfits.append(np.max(result.misfit))
        diagnostics += result.diagnostics
        notices += result.notices
        del result
    return RestoredStack(
        outputs[0],
        outputs[1],
        plane_noise[:, 0, 0],
        float(max(misfits)),
        diagnostics,
        tuple(dict.fromkeys(notices)),
    )


def _report_progress(progress: Callable[[float], None], index: int, count: int, fraction: float) -> None:
    progress((index + fraction) / count)


def _build_operators(
    image: ImageFile, options: MeasurementOptions, channel_count: int
) -> tuple[list[Operator], tuple[str, ...]]:
    if not isinstance(options.blur, VolumePsf):
        return [Stack()] * channel_count, (
            "Each plane was denoised with the help of its neighbours. To keep the planes independent, add --blur none.",
        )
    psfs, notices = options.blur.build_psfs(get_voxel_size(image.metadata))
    if len(psfs) not in (1, channel_count):
        raise InputError(
            f"--blur {options.blur} has {len(psfs)} channels, but the stack has {channel_count}."
        )
    operators: list[Operator] = [Blur(psf, options.border) for psf in psfs]
    return operators * (channel_count // len(psfs)), notices


def _select_noise(
    image: ImageFile, layout: VolumeLayout, options: MeasurementOptions, channel: tuple[int, ...]
) -> NoiseArgument:
    if not isinstance(options.noise, NoiseMap):
        return options.build_noise()
    try:
        return layout.to_volumes(np.broadcast_to(options.noise.planes, image.planes.shape))[channel]
    except ValueError:
        raise InputError(
            f"The noise map has shape {options.noise.planes.shape}, but the stack has {image.planes.shape} "
            "(planes, height, width, colours). It must have one plane, or as many as the stack."
        ) from None
