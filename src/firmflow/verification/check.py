"""The result of one check."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Check:
    """A claim and its measured error.

    Attributes:
        name: A short identifier, used in the plot's file name.
        plot: Plots the compared quantities on a Matplotlib `Axes`.
    """

    name: str
    claim: str
    error: float
    tolerance: float
    plot: Callable[[Axes], None] = field(repr=False, compare=False)

    @property
    def passed(self) -> bool:
        """Whether `error` is at most `tolerance`. A NaN error fails."""
        return self.error <= self.tolerance


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return max|actual − expected| / max|expected|."""
    return ((actual - expected).abs().max() / expected.abs().max()).item()
