"""The linear interpolant between noise and image: x_t = t·x₁ + (1−t)·x₀."""

from torch import Tensor

from firmflow.numerics.broadcast import expand_for_broadcast


def interpolate(x_0: Tensor, x_1: Tensor, t: Tensor) -> Tensor:
    """Return x_t for noise x₀ and image x₁, both (B, …), at times t, (B,)."""
    t = expand_for_broadcast(t, x_1)
    return t * x_1 + (1 - t) * x_0


def compute_precision(t: Tensor) -> Tensor:
    """Return λ = t²/(1−t)², the precision with which x_t measures x₁."""
    return (t / (1 - t)).square()


def compute_velocity(mean: Tensor, x_t: Tensor, t: Tensor) -> Tensor:
    """Return v = (E[x₁ | x_t, y] − x_t)/(1−t)."""
    return (mean - x_t) / expand_for_broadcast(1 - t, x_t)
