"""Aggregate the scores of several images."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from firmflow.evaluation.scorer import CONFIDENCE_LEVELS, ImageScore
from firmflow.numerics.metrics import FREQUENCY_BANDS


def summarise_scores(scores: Sequence[ImageScore]) -> dict[str, Any]:
    """Return the object that `firmflow evaluate --json` prints. It does not depend on the order of `scores`.

    Scalars are averaged over the images. Coverage and the calibration ratio are pooled over all values.
    """
    summary: dict[str, Any] = {"images": len(scores)}
    summary |= {key: fmean(score.scalars[key] for score in scores) for key in scores[0].scalars}
    summary["psnr_error"] = compute_standard_error([score.scalars["psnr"] for score in scores])
    summary["coverage"] = _pool_coverage(scores)
    if scores[0].variance_and_bias is not None:
        # Sorting fixes the order of the floating-point sum.
        variance, bias = _stack_variance_and_bias(scores).sort(0).values.sum(0)
        summary["calibration"] = {"all": (variance.sum() / bias.sum()).item()}
        summary["calibration"] |= zip(FREQUENCY_BANDS, (variance / bias).tolist(), strict=True)
    return summary


def compute_standard_error(values: Sequence[float]) -> float | None:
    """Return the standard error of the mean; None for a single value or if any value is not finite."""
    if len(values) < 2 or not all(map(math.isfinite, values)):
        return None
    return stdev(values) / math.sqrt(len(values))


def compute_calibration_error(scores: Sequence[ImageScore]) -> float | None:
    """Return the standard error of the calibration ratio over the images, by the delta method."""
    variance, bias = _stack_variance_and_bias(scores).sum(-1).unbind(1)
    residuals = variance - variance.sum() / bias.sum() * bias
    return compute_standard_error((residuals / bias.mean()).tolist())


def compute_mean_coverage(scores: Sequence[ImageScore], region: str = "all") -> float | None:
    """Return the 90 % interval's coverage, averaged over the images that have `region`; None if none has."""
    fractions = [score.coverage[region].get_fraction(0.9) for score in scores if region in score.coverage]
    return fmean(fractions) if fractions else None


def _pool_coverage(scores: Sequence[ImageScore]) -> dict[str, dict[str, float]]:
    pooled = {}
    for region in dict.fromkeys(region for score in scores for region in score.coverage):
        coverages = [score.coverage[region] for score in scores if region in score.coverage]
        value_count = sum(coverage.value_count for coverage in coverages)
        pooled[region] = {
            f"{level:.0%}": sum(coverage.covered_counts[level] for coverage in coverages) / value_count
            for level in CONFIDENCE_LEVELS
        }
    return pooled


def _stack_variance_and_bias(scores: Sequence[ImageScore]) -> Tensor:
    return torch.stack([score.variance_and_bias for score in scores if score.variance_and_bias is not None])
