"""One measurement with a mildly wrong operator, and its score against the trivial answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import firmflow
from firmflow.evaluation.scorer import GroundTruth
from firmflow.operators.chain import Operators

SCORED_MASK = "scored"
"""The key in `region_masks` of the mask that restricts the PSNR and the coverage, if there is one."""


class CaseScore(NamedTuple):
    """`gain` is `psnr` minus the trivial answer's, in dB. `coverage` is that of the 90 % intervals."""

    psnr: float
    gain: float
    coverage: float | None
    notices: tuple[str, ...]


@dataclass(frozen=True, kw_only=True, eq=False)
class WrongOperatorCase(GroundTruth):
    """The arguments that a user would pass to `firmflow.restore`, in its NumPy layouts.

    Attributes:
        kind: The way in which `operator` differs from the true one.
        keywords: Facts about the data that a file would supply, such as `compressed`. The noise is not specified.
        trivial_answer: The input, its bicubic interpolation, zero-filling or back-projection.
    """

    kind: str
    name: str
    y: np.ndarray
    operator: Operators
    trivial_answer: np.ndarray
    keywords: Mapping[str, Any] = field(default_factory=dict)

    def run_firmflow(self, model: firmflow.Model | None = None) -> firmflow.Result:
        return firmflow.restore(self.y, self.operator, model=model, **self.keywords)

    def score_result(self, result: firmflow.Result) -> CaseScore:
        mask = self.region_masks.get(SCORED_MASK)
        psnr = self.compute_psnr(result.mean, mask)
        coverage = None
        if result.std is not None:
            regions = self.compute_coverage(result.mean, result.std)
            coverage = regions["all" if mask is None else SCORED_MASK].get_fraction(0.9)
        return CaseScore(psnr, psnr - self.compute_psnr(self.trivial_answer, mask), coverage, result.notices)
