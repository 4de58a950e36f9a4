"""The interface of every estimator, learned or exact. Samplers and losses depend only on it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from firmflow.measurement import Measurement


class Estimate(NamedTuple):
    """E[x₁ | x_t, y], and the per-value standard deviation if the estimator provides it. Both are (B, C, H, W)."""

    mean: Tensor
    std: Tensor | None = None


type Posterior = Callable[[Tensor, Tensor], Estimate]
"""(x_t, t) ↦ `Estimate`, for x_t of (B, C, H, W) and times 0 ≤ t < 1 of (B,)."""


class Estimator(Protocol):
    def given(self, measurement: Measurement) -> Posterior:
        """Condition on `measurement`, precomputing everything that does not depend on x_t or t."""
        ...
