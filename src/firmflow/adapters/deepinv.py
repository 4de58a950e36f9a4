"""deepinv's operators in firmflow, and firmflow as one of deepinv's reconstructors.

A is `physics.A`, since calling a physics adds noise. Both libraries hold a complex image as two channels.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import deepinv
import torch
from deepinv.physics import GaussianNoise, LinearPhysics
from deepinv.utils import TensorList
from torch import Tensor

from firmflow.errors import InputError
from firmflow.models.checkpoint import Model, load
from firmflow.operators.arrays import parse_image_shape
from firmflow.operators.linear import SHAPE_MISMATCH_ERRORS, Linear
from firmflow.restoration import restore


def from_deepinv(physics: LinearPhysics, shape: Sequence[int]) -> Linear:
    """The operator of a physics that applies the same A to every image.

    Arguments:
        physics: Any `LinearPhysics`. If it gives a `TensorList`, pass y through `as_vector`.
        shape: The image's (H, W) or (C, H, W).
    """

    def forward(x: Tensor) -> Tensor:
        y = _apply_physics(physics, x)
        if len(y) != len(x):
            raise InputError(
                "The physics differs by image. Use Reconstructor, which restores each image separately."
            )
        return y

    _require_linear(physics)
    shape = _get_real_shape(physics, shape)
    # Autograd replaces an adjoint that is only approximate, or that requires a list or a complex image.
    with suppress(InputError):
        return Linear(forward, shape, physics.A_adjoint)
    return Linear(forward, shape)


def as_vector(y: Tensor | TensorList) -> Tensor:
    """A `TensorList`'s parts concatenated, (B, m). A tensor is returned unchanged."""
    return torch.cat([part.flatten(1) for part in y], 1) if isinstance(y, TensorList) else y


class Reconstructor(deepinv.models.Reconstructor):
    """`Reconstructor()(y, physics)` is the posterior mean, (B, C, H, W). It carries no gradient.

    Arguments:
        model: A model or its file; None for the bundled model.
        noise: σ in y's units. If omitted, it is that of the physics' Gaussian noise, or else estimated.
    """

    def __init__(self, model: str | Path | Model | None = None, noise: float | None = None) -> None:
        super().__init__()
        self.model, self.noise = load(model), noise

    @torch.no_grad()
    def forward(self, y: Tensor | TensorList, physics: LinearPhysics, **_: Any) -> Tensor:
        _require_linear(physics)
        backprojection, data = physics.A_adjoint(y), as_vector(y)
        noise = self.noise
        if noise is None and isinstance(physics.noise_model, GaussianNoise):
            noise = physics.noise_model.sigma
        if _differs_by_image(physics, backprojection):
            noise_stds = (
                [None] * len(data) if noise is None else torch.as_tensor(noise).flatten().expand(len(data))
            )
            operators = [_select_image_operator(physics, backprojection, i) for i in range(len(data))]
            problems = list(zip(data.split(1), operators, noise_stds, strict=True))
        else:
            problems = [(data, from_deepinv(physics, backprojection.shape[1:]), noise)]
        x = torch.cat([restore(y, a, noise=sigma, model=self.model).mean for y, a, sigma in problems])
        return torch.cat([x.real, x.imag], 1) if x.is_complex() and not backprojection.is_complex() else x


def _require_linear(physics: LinearPhysics) -> None:
    if not isinstance(physics, LinearPhysics):
        raise InputError(f"firmflow needs a deepinv LinearPhysics, and {type(physics).__name__} is not one.")


def _has_complex_dtype(physics: LinearPhysics) -> bool:
    """Some physics use a complex dtype instead of two channels."""
    return getattr(physics, "dtype", None) in (torch.complex64, torch.complex128)


def _get_real_shape(physics: LinearPhysics, shape: Sequence[int]) -> Sequence[int]:
    (channels, *size), _ = parse_image_shape(shape)
    if _has_complex_dtype(physics) and channels != 1:
        raise InputError(f"A complex image must have one channel, not {channels}.")
    return (2 if _has_complex_dtype(physics) else channels, *size)


def _apply_physics(physics: LinearPhysics, x: Tensor) -> Tensor:
    return as_vector(physics.A(torch.complex(*x.split(1, 1)) if _has_complex_dtype(physics) else x))


def _differs_by_image(physics: LinearPhysics, backprojection: Tensor) -> bool:
    """Given one image, a physics that holds a batch of masks or kernels either broadcasts it or raises."""
    try:
        return len(backprojection) > 1 and len(as_vector(physics.A(backprojection[:1]))) > 1
    except SHAPE_MISMATCH_ERRORS:
        return True


def _select_image_operator(physics: LinearPhysics, backprojection: Tensor, index: int) -> Linear:
    def forward(x: Tensor) -> Tensor:
        return _apply_physics(physics, x.repeat(len(backprojection), 1, 1, 1))[index : index + 1]

    return Linear(forward, _get_real_shape(physics, backprojection.shape[1:]))
