"""Parametric blurs and their specification strings: `gaussian:1.6`, `disk:3.2`, `motion:12,30` or `none`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from firmflow.errors import InputError
from firmflow.operators import kernels


class KernelFamily(NamedTuple):
    """A shape's kernel function, its parameter names, and the first parameter's maximum in pixels."""

    make_kernel: Callable[..., np.ndarray]
    parameter_names: tuple[str, ...] = ()
    max_size: float = 0


KERNEL_FAMILIES = {
    "gaussian": KernelFamily(kernels.make_gaussian_kernel, ("STD",), 64),
    "disk": KernelFamily(kernels.make_disk_kernel, ("RADIUS",), 128),
    "motion": KernelFamily(kernels.make_motion_kernel, ("LENGTH", "DEGREES"), 512),
    "none": KernelFamily(lambda: np.ones((1, 1))),
}
MIN_BLUR_SIZE = 0.01


@dataclass(frozen=True)
class BlurEstimate:
    """A shape from `KERNEL_FAMILIES` and its parameters. `parse_blur_spec` is the exact inverse of `str`."""

    error: ClassVar[float | None] = None
    """The value for `Blur(kernel, error=...)`. A parametric blur keeps the default."""

    shape: str = "none"
    parameters: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if self.shape not in KERNEL_FAMILIES:
            raise InputError(
                f"Unknown blur shape {self.shape!r}. Use {' or '.join(map(_format_usage, KERNEL_FAMILIES))}."
            )
        _, names, max_size = KERNEL_FAMILIES[self.shape]
        if len(self.parameters) != len(names) or not all(map(math.isfinite, self.parameters)):
            raise InputError(
                f"The blur {self} should be written {_format_usage(self.shape)}, with finite numbers."
            )
        if names and not MIN_BLUR_SIZE <= self.parameters[0] <= max_size:
            raise InputError(
                f"In the blur {self}, {names[0]} must be from {MIN_BLUR_SIZE} to {max_size} pixels."
            )

    @property
    def kernel(self) -> np.ndarray:
        """(h, w), summing to 1; 1×1 for no blur."""
        return KERNEL_FAMILIES[self.shape].make_kernel(*self.parameters)

    def __str__(self) -> str:
        return _format_blur_spec(
            self.shape, [repr(float(number)).removesuffix(".0") for number in self.parameters]
        )


def parse_blur_spec(text: str) -> BlurEstimate:
    """The blur that the specification string `text` describes."""
    shape, _, parameter_text = text.partition(":")
    try:
        parameters = tuple(map(float, parameter_text.split(","))) if parameter_text else ()
    except ValueError:
        raise InputError(
            f"In the blur {text!r}, {parameter_text!r} is not a number or a pair of numbers."
        ) from None
    return BlurEstimate(shape.strip().lower(), parameters)


def _format_usage(shape: str) -> str:
    return _format_blur_spec(shape, list(KERNEL_FAMILIES[shape].parameter_names))


def _format_blur_spec(shape: str, parameter_texts: list[str]) -> str:
    return f"{shape}:{','.join(parameter_texts)}" if parameter_texts else shape
