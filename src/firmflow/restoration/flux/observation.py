"""What a `Result` retains of its input, so that it can measure fluxes later."""

import copy
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from firmflow.errors import InputError
from firmflow.measurement.noise import NoiseModel
from firmflow.measurement.scaling import NoiseLevel
from firmflow.operators.base import Operator
from firmflow.operators.volume import VolumeOperator
from firmflow.restoration.groups import Group
from firmflow.restoration.input_batch import InputBatch
from firmflow.restoration.noise import Noise


class OperatorReference:
    """An operator that never prevents pickling or unpickling, although it may hold a lambda or a user's class."""

    def __init__(self, operator: Operator) -> None:
        self._operator: Operator | bytes | None = operator

    def __getstate__(self) -> dict[str, Any]:
        if not isinstance(self._operator, Operator):
            return self.__dict__
        try:
            return {"_operator": pickle.dumps(self._operator)}
        except pickle.PicklingError, AttributeError, TypeError, RuntimeError:
            return {"_operator": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def load_operator(self) -> Operator:
        if isinstance(self._operator, bytes):
            self._operator = pickle.loads(self._operator)
        if not isinstance(self._operator, Operator):
            raise InputError(
                "This result was pickled without its operator, which cannot be pickled. Call `measure` before "
                "pickling, or define the operator's functions at module level."
            )
        return self._operator


@dataclass(frozen=True, eq=False)
class Observation:
    """The calibrated data, their operator and their noise, in the user's units.

    Attributes:
        y: (B, *data_shape).
        output_shape: The result's (B, C, *size).
        noise_models: Each image's map or `Photons`, as a batch of one. Empty if the noise has no such model.
        white_variance: The variance of any other white noise, (B, C).
        octave_variances: By image and channel, that of any correlated noise in each octave and cell, (octaves, h, w).
        is_noise_estimated: Whether those two come from the 2-D noise estimators.
        clip_limits: (B, 2), or None if y is not clipped.
        device: The device on which the operator was applied.
    """

    y: Tensor
    operator: OperatorReference
    output_shape: tuple[int, ...]
    noise_models: Sequence[NoiseModel]
    white_variance: Tensor
    octave_variances: dict[tuple[int, int], Tensor]
    is_noise_estimated: bool
    clip_limits: Tensor | None
    device: torch.device

    @classmethod
    def from_groups(
        cls,
        batch: InputBatch,
        operator: Operator,
        specified_noise: Sequence[NoiseLevel] | NoiseModel | None,
        groups: Sequence[Group],
        group_noises: Sequence[list[Noise]],
    ) -> Self:
        """y is copied, because the caller may later overwrite it."""
        shape = len(batch.y), 1 if batch.operator.is_complex else batch.operator.shape[0]
        noise_models = []
        if isinstance(specified_noise, NoiseModel):
            noise_model = copy.deepcopy(specified_noise)
            noise_models = [noise_model.select((slice(index, index + 1),)) for index in range(shape[0])]
        if not noise_models:
            white_variance, octave_variances = _collect_variances(shape, groups, group_noises)
        else:
            white_variance, octave_variances = (
                torch.full(shape, 0 if batch.y.is_floating_point() else 1 / 12),
                {},
            )
        clip_limits = None if batch.clip_limits is None else batch.clip_limits.cpu().clone()
        if clip_limits is not None and batch.holds_counts:
            clip_limits[:, 0] = -torch.inf
        return cls(
            batch.y.to("cpu", copy=True),
            OperatorReference(operator),
            (*shape, *batch.operator.output_size),
            noise_models,
            white_variance.double(),
            octave_variances,
            specified_noise is None,
            clip_limits,
            batch.like.device,
        )

    @classmethod
    def from_volumes(cls, y: Tensor, psf: np.ndarray, noise_models: Sequence[NoiseModel]) -> Self:
        """`y` is (…, Z, Y, X), and each of its volumes counts as an image with one channel."""
        y = y.to("cpu", copy=True).reshape(-1, 1, *y.shape[-3:])
        limits = None if y.is_floating_point() else [[-torch.inf, torch.iinfo(y.dtype).max]] * len(y)
        return cls(
            y,
            OperatorReference(VolumeOperator(psf)),
            tuple(y.shape),
            noise_models,
            white_variance=torch.zeros(len(y), 1, dtype=torch.float64),
            octave_variances={},
            is_noise_estimated=False,
            clip_limits=None if limits is None else torch.tensor(limits, dtype=torch.float64),
            device=y.device,
        )


def _collect_variances(
    shape: tuple[int, int], groups: Sequence[Group], group_noises: Sequence[list[Noise]]
) -> tuple[Tensor, dict[tuple[int, int], Tensor]]:
    """Return `white_variance` and `octave_variances`. The four planes of a colour mosaic are averaged."""
    white_variance, octave_variances = (
        torch.zeros(shape, dtype=torch.float64),
        dict[tuple[int, int], Tensor](),
    )
    for group, noises in zip(groups, group_noises, strict=True):
        images, channels = (
            range(length)[part] for length, part in zip(shape, group.output_index, strict=False)
        )
        for image_index, noise in zip(images, noises, strict=True):
            if noise.measured_log_ratio is None:
                white_variance[image_index, channels] += group.weight * noise.std**2
                continue
            band_variance = noise.std**2 * (2 * noise.measured_log_ratio.cpu().double()).exp()
            # A channel has a third of its variance in luminance, and the rest in chroma.
            variance = group.weight * band_variance[::2].lerp(band_variance[1::2], 2 / 3)
            variance = F.interpolate(variance[None], scale_factor=group.y_index[2].step or 1)[0]
            for channel in channels:
                previous = octave_variances.get((image_index, channel))
                octave_variances[image_index, channel] = (
                    variance
                    if previous is None
                    else previous + F.interpolate(variance[None], previous.shape[1:])[0]
                )
    return white_variance, octave_variances
