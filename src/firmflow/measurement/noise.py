"""The noise that a user can specify. Restoration, training, `degrade` and `evaluate` all use these models."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor

from firmflow.errors import InputError
from firmflow.numerics.broadcast import select_broadcast

type Reduction = Callable[[Tensor], Tensor]

# Above this count a Poisson variable is Gaussian to within float32's resolution of its samples.
_MAX_POISSON_RATE = 1e6


class NoiseModel(ABC):
    """The distribution of y given the noiseless signal Ax."""

    @abstractmethod
    def compute_variance(self, signal: Tensor, average: Reduction = lambda values: values) -> Tensor:
        """Return the variance of each value of y, after `average` if one is given.

        The noisy y can replace `signal` if `average` takes means over enough values.
        """

    def validate(self, shape: Sequence[int]) -> None:  # noqa: B027
        """Raise `InputError` unless the model applies to a batch of this shape."""

    def select(self, index: tuple[slice, ...]) -> NoiseModel:
        """Return the model of y[index]."""
        return self

    def sample(self, signal: Tensor, generator: torch.Generator) -> Tensor:
        """Return a sample of y."""
        unit_noise = torch.randn(signal.shape, generator=generator, dtype=signal.dtype, device=signal.device)
        return signal + self.compute_variance(signal).sqrt().to(signal) * unit_noise


@dataclass(frozen=True, eq=False)
class GaussianNoise(NoiseModel):
    """Independent Gaussian noise. `std` is one number, or a map that is broadcastable to y."""

    std: float | Tensor

    def compute_variance(self, signal: Tensor, average: Reduction = lambda values: values) -> Tensor:
        std = self.std if isinstance(self.std, Tensor) else torch.tensor(self.std, dtype=torch.float64)
        return average(std.to(signal.device).square().expand_as(signal))

    def validate(self, shape: Sequence[int]) -> None:
        std = torch.as_tensor(self.std)
        fits = std.shape[2:] == tuple(shape[2:]) and all(
            n in (1, m) for n, m in zip(std.shape[:2], shape, strict=False)
        )
        if std.ndim and not fits:
            raise InputError(
                f"The noise map must have y's shape, {_format_shape(shape)}, but it has {_format_shape(std.shape)}. "
                "A simulated y is smaller than its image after a crop, downsampling or a blur with unknown borders."
            )
        if not (is_valid := std.isfinite() & (std >= 0)).all():
            raise InputError(
                "The noise map must hold finite standard deviations of at least 0, "
                f"but it holds {std[~is_valid].min():g}."
            )

    def select(self, index: tuple[slice, ...]) -> GaussianNoise:
        return GaussianNoise(select_broadcast(self.std, index)) if isinstance(self.std, Tensor) else self


@dataclass(frozen=True)
class Photons(NoiseModel):
    """Photon counts with Gaussian read noise: the variance is gain·(Ax − offset) + read², in y's units.

    Attributes:
        gain: The increase of y for each detected photon.
        read: The standard deviation of y in the dark.
        offset: The mean of y in the dark.
    """

    gain: float
    read: float = 0.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        is_finite = all(isinstance(value, numbers.Real) and math.isfinite(value) for value in astuple(self))
        if not (is_finite and self.gain > 0 and self.read >= 0):
            raise InputError(
                "Photons needs a finite gain > 0, read ≥ 0 and offset, got "
                f"gain={self.gain!r}, read={self.read!r}, offset={self.offset!r}."
            )

    def compute_variance(self, signal: Tensor, average: Reduction = lambda values: values) -> Tensor:
        return self.gain * (average(signal) - self.offset).clamp_min(0) + self.read**2

    def normalise(self, offset: float, scale: float) -> Photons:
        """Return the model of (y − offset)/scale."""
        return Photons(self.gain / scale, self.read / scale, (self.offset - offset) / scale)

    def sample(self, signal: Tensor, generator: torch.Generator) -> Tensor:
        rate = ((signal - self.offset) / self.gain).clamp_min(0)
        poisson_rate = rate.clamp_max(_MAX_POISSON_RATE)
        shot_noise = torch.poisson(poisson_rate, generator) - poisson_rate
        gaussian_std = (self.gain**2 * (rate - poisson_rate) + self.read**2).sqrt()
        return GaussianNoise(gaussian_std).sample(signal + self.gain * shot_noise, generator)


def _format_shape(shape: Sequence[int]) -> str:
    if len(shape) < 3:
        return str(tuple(shape))
    return f"{shape[0]} image(s) of {shape[1]} channel(s) and size {'×'.join(map(str, shape[2:4]))}"
