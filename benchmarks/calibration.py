"""Calibration of the samples: the calibration ratio in each frequency band, and the samples' misfit.

Centre crops of the photographs are scored as by `firmflow evaluate`, on the tasks of `benchmarks.tasks`.
A task ending in "-border" has unknown borders, and also reports the coverage within a kernel radius of them.
"""

import argparse
from dataclasses import replace
from typing import Any

import torch

from benchmarks.case import to_batch
from benchmarks.compare import build_parser, parse_options
from benchmarks.table import Row, print_rows
from benchmarks.tasks import DATASETS, TASKS
from firmflow.evaluation import Evaluation
from firmflow.inflation import Inflation
from firmflow.measurement.scaling import NoiseLevel
from firmflow.models.checkpoint import load
from firmflow.operators.chain import combine_operators

PERIODIC_TASKS = ["noise25", "shake", "gaussian", "x2", "x4", "scattered", "hole"]
BORDER_TASKS = ["shake-border", "gaussian-border", "x2-border", "x4-border"]


def build_sampling_parser(description: str | None, tasks: list[str]) -> argparse.ArgumentParser:
    parser = build_parser(description, tasks)
    parser.add_argument("--set", choices=DATASETS, default="cbsd68", help="tune on val only")
    parser.add_argument("--crop", type=int, default=128, metavar="SIDE")
    parser.add_argument("--samples", type=int, default=8, metavar="M")
    return parser


def score_samples(name: str, options: argparse.Namespace, **sampling_options: Any) -> dict[str, Any]:
    evaluation = Evaluation({"model": options.model, "samples": options.samples, **sampling_options})
    for case in TASKS[name.removesuffix("-border")].load_cases(
        options.data_directory, options.set, options.images, options.crop
    ):
        operator = combine_operators(
            (replace(case, border="unknown") if name in BORDER_TASKS else case).operator
        )
        image = (255 * to_batch(case.truth)[0]).round().to(torch.uint8)
        evaluation.add_image(case.name, image, operator, NoiseLevel(255 * (case.noise or 0)))
    return evaluation.compute_summary()


def main() -> None:
    parser = build_sampling_parser(__doc__, PERIODIC_TASKS + BORDER_TASKS)
    parser.add_argument("--steps", type=int, metavar="N", help="(default: chosen by the sampler)")
    parser.add_argument(
        "--inflation",
        type=float,
        nargs=2,
        metavar=("STRENGTH", "PIVOT"),
        help="override the model's inflation",
    )
    parser.set_defaults(tasks=PERIODIC_TASKS)
    options = parse_options(parser)
    if options.inflation:
        options.model = replace(load(options.model), inflation=Inflation(*options.inflation))
    rows: list[Row] = []
    for name in options.tasks:
        summary = score_samples(name, options, steps=options.steps)
        row = {"task": name, "steps": summary.get("steps"), **summary.get("calibration", {})}
        row["sample_misfit"] = summary.get("sample_misfit")
        rows.append(
            row
            | {f"{region}_coverage": fractions["90%"] for region, fractions in summary["coverage"].items()}
        )
    print_rows(rows, options.json)


if __name__ == "__main__":
    main()
