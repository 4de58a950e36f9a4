"""Table columns for a model's mean and samples on the paper's cases."""

import argparse
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from benchmarks.paper.protocol import PaperCase
from benchmarks.table import Row
from firmflow.evaluation.summary import compute_calibration_error, summarise_scores
from firmflow.models.checkpoint import Model


def add_sampling_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sampled", type=int, default=0, metavar="N", help="sample the first N images")
    parser.add_argument("--samples", type=int, default=2, metavar="M", help="samples per image (default: 2)")


def score_mean(cases: Sequence[PaperCase], model: Model | None) -> Row:
    summary = summarise_scores([case.score_firmflow(model)[1] for case in cases])
    return {key: summary[key] for key in ("psnr", "psnr_error", "ssim")}


def score_samples(
    cases: Sequence[PaperCase], model: Model | None, sample_count: int, **sampling_options: Any
) -> Row:
    """Return the samples' mean PSNR and, if `sample_count` ≥ 2, the calibration ratio and its standard error.

    The paper's protocol clips samples before computing their PSNR, unlike `firmflow evaluate`.
    """
    sample_psnr, scores = [], []
    for seed, case in enumerate(cases):
        result, score = case.score_firmflow(model, samples=sample_count, seed=seed, **sampling_options)
        sample_psnr += map(case.compute_psnr, result.samples)
        scores.append(score)
    row = {"sample_psnr": fmean(sample_psnr)} if sample_psnr else {}
    if scores and sample_count > 1:
        row["calibration"] = summarise_scores(scores)["calibration"]["all"]
        row["calibration_error"] = compute_calibration_error(scores)
    return row
