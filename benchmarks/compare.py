"""Compare firmflow with baselines on one task: the shared options, the scores and the timing.

PSNR is computed on every image, and cached for baselines. Times are never cached. They come from a separate
pass over the first `--timed` images, in which the methods are interleaved after one warm-up call each.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

import firmflow
from benchmarks.baselines.baseline import Baseline
from benchmarks.case import BenchmarkCase
from benchmarks.table import Row
from firmflow.evaluation.summary import compute_mean_coverage, compute_standard_error

FIRMFLOW_LABEL = "firmflow"
_SHARED_OPTIONS: dict[str, dict[str, Any]] = {
    "model": {"type": Path, "help": "a model file, instead of the default weights"},
    "images": {"type": int, "metavar": "N", "help": "use only the first N images"},
    "timed": {"type": int, "default": 3, "metavar": "N", "help": "time N images; 0 skips timing"},
    "threads": {"type": int, "default": 1, "metavar": "N", "help": "PyTorch's threads (default: 1)"},
    "json": {"action": "store_true", "help": "print one JSON object per row"},
}


def build_parser(
    description: str | None, tasks: Sequence[str] = (), exclude: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Return a parser with the shared options, except those named in `exclude`. Scripts can add their own."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data_directory", type=Path, metavar="DATA", help="the data directory")
    parser.set_defaults(model=None)
    for name, argument_options in _SHARED_OPTIONS.items():
        if name not in exclude:
            parser.add_argument(f"--{name}", **argument_options)
    if tasks:
        parser.add_argument("--tasks", nargs="*", choices=tasks, default=tasks, metavar="TASK")
    return parser


def add_baseline_arguments(parser: argparse.ArgumentParser, names: Sequence[str]) -> None:
    parser.add_argument("--baselines", nargs="*", choices=names, default=names, help="(default: all)")
    parser.add_argument("--baselines-only", action="store_true", help="skip firmflow, to fill the cache")


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    options = parser.parse_args()
    if not options.data_directory.is_dir():
        parser.error(f"{options.data_directory} is not a directory")
    torch.set_num_threads(options.threads)
    if options.model:
        options.model = firmflow.load(options.model)  # Loaded here so that it is not timed.
    return options


def time_interleaved(methods: Sequence[Callable[[Any], object]], inputs: Sequence[Any]) -> list[float | None]:
    """Return each method's median seconds per input. Interleaving exposes all methods to the same load."""
    if not inputs:
        return [None] * len(methods)
    seconds = []
    for method_input in [inputs[0], *inputs]:
        for method in methods:
            start_time = time.perf_counter()
            method(method_input)
            seconds.append(time.perf_counter() - start_time)
    return np.median(np.reshape(seconds, (-1, len(methods)))[1:], axis=0).tolist()


def compare_methods(
    task: str,
    cases: Sequence[BenchmarkCase],
    baselines: Sequence[Baseline],
    options: argparse.Namespace,
    tuning_cases: Sequence[BenchmarkCase] = (),
) -> list[Row]:
    """Return firmflow's row, then a row for each baseline in `options.baselines`, tuned on `tuning_cases`.

    A baseline's row has firmflow's PSNR minus its own, that difference's standard error over the images,
    and its time divided by firmflow's.
    """
    baselines = [
        baseline.tune_hyperparameter(task, tuning_cases)
        for baseline in baselines
        if baseline.name in options.baselines
    ]
    baseline_psnrs = [baseline.compute_scores(task, cases) for baseline in baselines]
    rows: list[Row] = [
        {"task": task, "method": baseline.label, "psnr": fmean(psnr)}
        for baseline, psnr in zip(baselines, baseline_psnrs, strict=True)
    ]
    timed_cases = cases[: options.timed]
    if options.baselines_only:
        durations = time_interleaved(baselines, timed_cases)
        return [row | {"seconds": duration} for row, duration in zip(rows, durations, strict=True)]

    *durations, firmflow_duration = time_interleaved(
        [*baselines, lambda case: case.run_firmflow(options.model)], timed_cases
    )
    scores = [case.score_firmflow(options.model)[1] for case in cases]
    firmflow_psnr = [score.scalars["psnr"] for score in scores]
    for row, psnr, duration in zip(rows, baseline_psnrs, durations, strict=True):
        differences = np.subtract(firmflow_psnr, psnr).tolist()
        row |= {
            "psnr_difference": fmean(differences),
            "standard_error": compute_standard_error(differences),
            "seconds": duration,
            "time_ratio": duration and duration / firmflow_duration,
        }
    firmflow_row = {
        "task": task,
        "method": FIRMFLOW_LABEL,
        "psnr": fmean(firmflow_psnr),
        "coverage": compute_mean_coverage(scores),
        "edge_coverage": compute_mean_coverage(scores, "edges"),
        "seconds": firmflow_duration,
    }
    return [firmflow_row, *rows]
