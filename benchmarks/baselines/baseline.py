"""A baseline method, the search for its best hyperparameter, and the cache of its scores."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks.case import BenchmarkCase

CACHE_DIRECTORY = Path(__file__).parents[2] / "runs" / "baselines"


@dataclass(frozen=True)
class Baseline:
    """`method(case)` returns an estimate, or `method(case, hyperparameter)` if `hyperparameter` is not None."""

    name: str
    method: Callable[..., np.ndarray]
    hyperparameter: float | None = None

    def __call__(self, case: BenchmarkCase) -> np.ndarray:
        return self.method(case) if self.hyperparameter is None else self.method(case, self.hyperparameter)

    @property
    def label(self) -> str:
        return self.name if self.hyperparameter is None else f"{self.name}@{self.hyperparameter:.3g}"

    def compute_scores(self, task: str, cases: Sequence[BenchmarkCase]) -> list[float]:
        """Return each case's PSNR, cached on disk. Delete the baseline's cache files if `method` changes."""
        path = CACHE_DIRECTORY / task / f"{self.label}.jsonl"
        path.parent.mkdir(parents=True, exist_ok=True)
        psnr_by_key = dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}
        keys = [case.cache_key for case in cases]
        for key, case in zip(keys, cases, strict=True):
            if key not in psnr_by_key:
                psnr_by_key[key] = case.compute_psnr(self(case))
                with path.open("a") as file:
                    print(json.dumps([key, psnr_by_key[key]]), file=file)
        return [psnr_by_key[key] for key in keys]

    def tune_hyperparameter(self, task: str, cases: Sequence[BenchmarkCase]) -> Baseline:
        """Scale `hyperparameter` by factors of 2, then of √2, while the mean PSNR improves by 0.005 dB.

        Unlike a grid search, this has no bounds that could exclude the optimum.
        """
        if self.hyperparameter is None:
            return self
        best, best_score = self, fmean(self.compute_scores(task, cases))
        for ratio in (2, 1 / 2, 2**0.5, 2**-0.5):
            while True:
                candidate = replace(best, hyperparameter=best.hyperparameter * ratio)
                if not (candidate_score := fmean(candidate.compute_scores(task, cases))) > best_score + 0.005:
                    break
                best, best_score = candidate, candidate_score
        return best
