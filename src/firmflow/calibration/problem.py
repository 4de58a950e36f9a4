"""The input and output of a calibration step."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from firmflow.operators.base import Operator


@dataclass(frozen=True, eq=False)
class Problem:
    """A batch of data and its operator, in the user's units.

    Attributes:
        y: (B, *data_shape), of any real dtype. It may share memory with the user's array, so it is never written.
        is_noise_specified: Whether the user specified the noise.
        notices: One sentence for each step that changed `y` or `operator`.
        preserved_mask: True at missing pixels whose values the output keeps, (B, 1, h, w).
    """

    y: Tensor
    operator: Operator
    is_noise_specified: bool = False
    notices: tuple[str, ...] = ()
    preserved_mask: Tensor | None = None

    def with_correction(
        self, notice: str, *, y: Tensor | None = None, operator: Operator | None = None
    ) -> Self:
        """Return a copy with the given replacements, which `notice` describes."""
        return replace(
            self,
            y=self.y if y is None else y,
            operator=operator or self.operator,
            notices=(*self.notices, notice),
        )
