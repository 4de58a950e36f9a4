"""Restore volumes: the part of `restore` for a 3-D PSF or `Stack`."""

import copy
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from firmflow.calibration.pedestal import subtract_pedestal
from firmflow.calibration.volume_psf import crop_psf, validate_psf_axes
from firmflow.errors import InputError
from firmflow.models.checkpoint import Model, load
from firmflow.models.volume.checkpoint import load_volume_model
from firmflow.models.volume.estimator import VolumeEstimator
from firmflow.operators.volume import VolumeOperator
from firmflow.restoration import arguments
from firmflow.restoration.diagnostics import MISFIT_THRESHOLD, HighMisfit
from firmflow.restoration.flux.observation import Observation
from firmflow.restoration.layout import ArrayLayout
from firmflow.restoration.result import Result
from firmflow.restoration.volume.blending import VolumeProblem, restore_and_blend_volume
from firmflow.restoration.volume.denoising import mix_in_plane_estimates, split_planes
from firmflow.restoration.volume.noise import determine_volume_noise, parse_volume_noise
from firmflow.restoration.volume.tiling import get_max_psf_radii, split_volume

# A smaller loss of the PSF's light by cropping is not reported.
_MIN_REPORTED_LOSS = 0.05


def restore_volumes(
    y: Tensor,
    layout: ArrayLayout,
    operator: VolumeOperator,
    *,
    noise: arguments.NoiseArgument,
    sample_count: int,
    model: str | Path | Model | None,
    device: torch.device,
    max_tile_size: int,
    make_progress_callback: Callable[[int], Callable[[], None]],
) -> Result:
    """Restore each volume of `y`, (…, Z, Y, X). `make_progress_callback` receives the number of steps."""
    _validate_volumes(y, sample_count)
    size, noises = y.shape[-3:], parse_volume_noise(noise, y.shape)
    psf, notices = _prepare_psf(operator, size)
    estimator = _load_estimator(model, device)
    tiles = split_volume(size, psf.shape, max_tile_size)
    step_count = len(tiles) + operator.is_identity * len(split_planes(size))
    on_step_done = make_progress_callback(step_count * len(noises))
    mean, std = (torch.zeros_like(y, dtype=layout.dtype) for _ in range(2))
    fits, noise_models = [], []
    for index, specified_noise in zip(np.ndindex(y.shape[:-3]), noises, strict=True):
        problem = VolumeProblem(
            y[index],
            torch.from_numpy(psf).to(device, torch.float32),
            operator.periodic,
            *determine_volume_noise(y[index], specified_noise, psf),
            is_psf_inexact=specified_noise is None if operator.error is None else operator.error > 0,
        )
        outputs = mean[index], std[index]
        fit = restore_and_blend_volume(problem, tiles, estimator, *outputs, on_step_done)
        if operator.is_identity:
            fit = mix_in_plane_estimates(
                problem, specified_noise is not None, estimator, fit, *outputs, on_step_done
            )
        noise_models.append(problem.noise)
        fits.append(fit)
    noise_std, misfits = torch.tensor([fit[:2] for fit in fits], dtype=torch.float64).T.reshape(
        2, *y.shape[:-3]
    )
    high_misfits = tuple(
        HighMisfit(index, fit.misfit, MISFIT_THRESHOLD, "blur", noises[index] is not None)
        for index, fit in enumerate(fits)
        if fit.is_contradicted
    )
    if high_misfits:
        notices += (
            "The PSF does not explain the data. Check that it has the volume's voxel size and axis order.",
        )

    def convert(values: Tensor) -> Any:
        if values.ndim == 0:
            return values.item()
        return values.numpy() if layout.from_numpy else values.to(layout.device, layout.dtype)

    return Result(
        mean=convert(mean),
        std=convert(std),
        samples=convert(mean.new_empty(0, *y.shape)),
        noise=convert(noise_std),
        misfit=convert(misfits),
        sample_misfit=convert(misfits.new_empty(0, *misfits.shape)),
        steps=0,
        channel_noise=convert(noise_std[..., None]),
        notices=notices,
        _high_misfits=high_misfits,
        _observation=Observation.from_volumes(y, psf, noise_models),
    )


def validate_voxel_count(voxel_count: int) -> None:
    if voxel_count > arguments.MAX_PIXELS:
        raise InputError(
            f"The data have {voxel_count:,} voxels, and the limit is {arguments.MAX_PIXELS:,}. "
            "Restore fewer channels or time points at a time."
        )


def _validate_volumes(y: Tensor, sample_count: int) -> None:
    if sample_count:
        raise InputError(
            f"A volume has a mean and a std but no samples, so `samples` must be 0, not {sample_count}."
        )
    validate_voxel_count(y.numel())
    if y.is_floating_point() and not (math.isfinite(y.max()) and math.isfinite(y.min())):
        raise InputError(
            "The volume contains NaN or infinite values. Missing voxels are not supported: crop or fill them."
        )


def _prepare_psf(operator: VolumeOperator, size: torch.Size) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the PSF that is applied, and a notice for each correction."""
    validate_psf_axes(operator.psf)
    psf, notices = operator.psf, []
    if correction := subtract_pedestal(psf[None]):
        psf, notices = correction[0][0], [correction[1]]
    psf, lost_fraction = crop_psf(psf, get_max_psf_radii(size, psf.shape))
    if lost_fraction < _MIN_REPORTED_LOSS:
        return psf, tuple(notices)
    return psf, (
        *notices,
        f"The PSF was cropped to {'×'.join(map(str, psf.shape))} voxels. The {100 * lost_fraction:.0f} % of its light "
        "that lies outside them remains in the result as background.",
    )


def _load_estimator(model: str | Path | Model | None, device: torch.device) -> VolumeEstimator:
    """The bundled 2-D model stands for the bundled volume model, because the command always passes one."""
    if isinstance(model, Model):
        if model is not load():
            raise InputError(
                "`model` is a model for 2-D images. Omit it for a volume, or pass a volume model's file."
            )
        model = None
    estimator = load_volume_model(model)
    return estimator if device.type == "cpu" else copy.deepcopy(estimator).to(device)
