"""Restore an image from a linear measurement."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from firmflow.calibration import Problem, calibrate_problem
from firmflow.measurement.noise import Photons
from firmflow.models.checkpoint import Model
from firmflow.numerics.devices import disable_autocast
from firmflow.operators.chain import Operators, bind_operator, combine_operators
from firmflow.operators.imaging import ConvolutionOperator
from firmflow.restoration import arguments
from firmflow.restoration.arguments import NoiseArgument
from firmflow.restoration.blending import (
    OutputBuffers,
    copy_exact_values,
    copy_preserved_pixels,
    restore_and_blend_tiles,
)
from firmflow.restoration.diagnostics import check_misfits, prepare_image_checks
from firmflow.restoration.flux.observation import Observation
from firmflow.restoration.groups import split_into_groups
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.intensity_range import sample_intensities
from firmflow.restoration.layout import ArrayLayout
from firmflow.restoration.linear_light import is_blurred_in_linear_light
from firmflow.restoration.noise import determine_noise
from firmflow.restoration.normalisation import compute_normalisation
from firmflow.restoration.result import Result
from firmflow.restoration.schedule import build_schedule
from firmflow.restoration.tile_restorer import TileRestorer
from firmflow.restoration.volume import restore_volumes

__all__ = ["Result", "restore"]

DEFAULT_TILE_SIZE = 1152


class RestoreKeywords(TypedDict, total=False):
    """The keyword arguments of `restore`."""

    noise: NoiseArgument
    samples: int
    steps: int | None
    sampler: str | None
    seed: int
    model: str | Path | Model | None
    device: str | torch.device | None
    compressed: bool
    quantisation_step: float | None
    rgb: bool | None
    from_camera: bool
    tile: int
    progress: Callable[[float], None] | None


@overload
def restore(y: Tensor, operator: Operators = None, **keywords: Unpack[RestoreKeywords]) -> Result[Tensor]: ...
@overload
def restore(
    y: ArrayLike, operator: Operators = None, **keywords: Unpack[RestoreKeywords]
) -> Result[np.ndarray]: ...
@torch.no_grad()
@disable_autocast()
def restore(
    y: ArrayLike | Tensor,
    operator: Operators = None,
    *,
    noise: NoiseArgument = None,
    samples: int = 0,
    steps: int | None = None,
    sampler: str | None = None,
    seed: int = 0,
    model: str | Path | Model | None = None,
    device: str | torch.device | None = None,
    compressed: bool = False,
    quantisation_step: float | None = None,
    rgb: bool | None = None,
    from_camera: bool = False,
    tile: int = DEFAULT_TILE_SIZE,
    progress: Callable[[float], None] | None = None,
) -> Result:
    """Estimate x from y = Ax + η, with its uncertainty.

    Arguments:
        y: A NumPy image (H, W) or (H, W, C), a tensor (C, H, W) or (B, C, H, W), or data in the operator's
            own layout, such as (Z, Y, X) for a 3-D PSF, in any range. NaN marks a missing value.
        operator: A, or a list to apply in order; None for denoising.
        noise: σ in the units of y's values, one for each image, a percentage of the range such as "1%",
            a map of σ that is laid out as y, or `Photons`. If omitted, a map of it is estimated, and a blur
            kernel is treated as inexact.
        samples: The number of posterior samples.
        steps: Estimator calls for each sample. Few give low distortion, and more give the true variance.
        sampler: "geometric", or "equal" for the paper's. The default depends on the model.
        seed: The same seed gives the same samples.
        model: A model or its file; None for the bundled model.
        device: The default is y's GPU if it is on one, else any CUDA device, else the CPU.
        compressed: Whether y comes from a JPEG or another lossy file.
        quantisation_step: The geometric mean of that JPEG's luminance table, which helps to estimate the noise.
        rgb: Whether three channels are red, green and blue. By default 8-bit ones are, and others are unless
            their edges are unrelated. Other channels are restored separately.
        from_camera: Whether integer y is a camera's sRGB image. A blur then acts on linear light, unless
            the data contradict that.
        tile: Larger images are restored in tiles of about this side length, in pixels.
        progress: Called with the completed fraction of the work.
    """
    arguments.validate_options(samples, steps, sampler, seed, tile, quantisation_step)
    operator = combine_operators(operator)
    data, layout = ArrayLayout.read_input(y, operator)
    if (volume_operator := operator.as_volume()) is not None:
        return restore_volumes(
            data,
            layout,
            volume_operator,
            noise=noise,
            sample_count=samples,
            model=model,
            device=arguments.select_device(device, layout.device),
            max_tile_size=tile,
            make_progress_callback=lambda call_count: _make_progress_callback(progress, call_count),
        )
    specified_noise = arguments.parse_noise(noise, data, operator, layout)
    if isinstance(operator, ConvolutionOperator):
        # Its calibration reads every pixel, so an oversized image is rejected first.
        arguments.validate_output_size(operator.for_data(data), len(data), samples)
    problem = calibrate_problem(Problem(data, operator, specified_noise is not None))
    if problem.y.shape != data.shape:
        specified_noise = arguments.reduce_noise_map(specified_noise, data)
    data, operator = problem.y, problem.operator
    like = torch.empty(0, dtype=torch.float32, device=arguments.select_device(device, layout.device))
    linear_map = bind_operator(operator, data, like)
    arguments.validate_output_size(linear_map, len(data), samples)
    model = arguments.load_model(model, like.device)

    batch = InputBatch(
        data,
        linear_map,
        like,
        max_tile_size=tile,
        network_stride=model.config.stride,
        compressed=compressed and linear_map.has_pixel_data,
        operator_error=arguments.resolve_operator_error(operator, specified_noise is not None),
        is_noise_estimated=specified_noise is None,
        has_photon_noise=isinstance(specified_noise, Photons),
        quantisation_step=quantisation_step,
    )
    groups = list(
        split_into_groups(
            batch,
            arguments.resolve_rgb(rgb, specified_noise),
            single_images=samples > 0 or not isinstance(specified_noise, list),
        )
    )
    on_image_done = _make_progress_callback(
        progress, sum(len(group.batch.tiles) for group in groups) * (1 + samples)
    )
    restorer = TileRestorer(model, samples, seed, on_image_done)
    output = OutputBuffers.allocate(layout, batch, samples)
    step_count, notices = 0, list(problem.notices)
    group_noises = []
    for group in groups:
        notices += group.notices
        intensities = sample_intensities(group.batch)
        group_noise = determine_noise(group, intensities, specified_noise, model)
        normalisation = compute_normalisation(group.batch, intensities, group_noise, model.config.range)
        if from_camera and is_blurred_in_linear_light(group.batch, normalisation, restorer):
            group = group._replace(batch=replace(group.batch, has_srgb_curve=True))
            notices.append("The blur was removed in linear light.")
        schedule = build_schedule(group.batch, normalisation, restorer, sampler, steps)
        notices += restore_and_blend_tiles(group, normalisation, restorer, schedule, output)
        copy_exact_values(group, group_noise, output)
        group_noises.append(group_noise)
        step_count = max(step_count, schedule.steps if samples else 0)
    if (unmeasured_std := linear_map.estimate_unmeasured_std(output.mean)) is not None:
        output.std.hypot_(unmeasured_std)
    if problem.preserved_mask is not None:
        copy_preserved_pixels(batch, problem.preserved_mask, output)

    return Result.from_buffers(
        output.merge_complex_channels() if linear_map.is_complex else output,
        layout,
        has_std=model.config.has_std(samples),
        steps=step_count,
        notices=tuple(dict.fromkeys(notices)),
        high_misfits=check_misfits(output.image_misfits[0], operator, batch),
        image_checks=prepare_image_checks(
            data, operator, linear_map, None if specified_noise is None else output.noise_std
        ),
        observation=Observation.from_groups(batch, operator, specified_noise, groups, group_noises),
    )


def _make_progress_callback(progress: Callable[[float], None] | None, call_count: int) -> Callable[[], None]:
    """A function whose n-th call passes n / `call_count` to `progress`."""
    counter = count(1)
    return lambda: progress(next(counter) / call_count) if progress else None
