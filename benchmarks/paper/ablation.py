"""Train each of `benchmarks.paper.variants` from scratch on one CelebA task, for the same duration.

A batch has four 48² crops. Scores are those of the estimate at t = 0, on the validation images. The published
estimator is also scored by its sample at N = 2, as in the paper. With --sampled, each variant's default
sampler also gives a calibration ratio. With --trade-off, each variant is sampled at N = 2, 4, 10 and 25 with
equal steps, and the fused estimator with geometric steps too.
"""

from itertools import product
from pathlib import Path

from benchmarks.compare import build_parser, parse_options
from benchmarks.paper.protocol import DATASETS, TASKS
from benchmarks.paper.scores import add_sampling_arguments, score_mean, score_samples
from benchmarks.paper.train import train_model
from benchmarks.paper.variants import VARIANTS
from benchmarks.table import Row, print_rows

STEP_COUNTS = 2, 4, 10, 25
SAMPLERS_BY_ESTIMATOR = {"published": ["equal"], "fused": ["equal", "geometric"]}
RECIPE = {"crop": 48, "batch": 4, "check_every": 10**6, "check_batches": 2}


def main() -> None:
    parser = build_parser(__doc__, TASKS, exclude=["model", "timed"])
    parser.add_argument("--variants", nargs="*", choices=VARIANTS, default=list(VARIANTS), metavar="NAME")
    parser.add_argument("--minutes", type=float, default=2)
    parser.add_argument("--trade-off", action="store_true")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="RUNS", help="finished runs are reused"
    )
    add_sampling_arguments(parser)
    parser.set_defaults(tasks=["deblur", "random"])
    options, celeba = parse_options(parser), DATASETS["celeba"]
    if options.trade_off and not options.sampled:
        parser.error("--trade-off requires --sampled")
    rows: list[Row] = []
    trade_off_rows: list[Row] = []
    for task in options.tasks:
        cases = celeba.load_cases(task, options.data_directory / "val", options.images)
        sampled_cases = cases[: options.sampled]
        for name in options.variants:
            variant, run_directory = VARIANTS[name], options.output / f"{task}-{name}-{options.minutes:g}min"
            recipe = RECIPE | variant.recipe | {"model": variant.config}
            label = {"task": task, "variant": name}
            with variant.apply_patch():
                model = train_model(
                    celeba, [task], options.data_directory, run_directory, options.minutes, None, 0, **recipe
                )
                row = label | {
                    "steps": model.record[-1]["steps"],
                    "psnr": score_mean(cases, model)["psnr"],
                }
                if model.config.estimator == "published":
                    row["psnr_at_2_steps"] = score_samples(cases, model, 1, steps=2)["sample_psnr"]
                rows.append(row | score_samples(sampled_cases, model, options.samples))
                if options.trade_off:
                    for sampler, steps in product(SAMPLERS_BY_ESTIMATOR[model.config.estimator], STEP_COUNTS):
                        sampling_options = {"sampler": sampler, "steps": steps}
                        trade_off_rows.append(
                            label
                            | sampling_options
                            | score_samples(sampled_cases, model, options.samples, **sampling_options)
                        )
    print_rows(rows, options.json)
    print_rows(trade_off_rows, options.json)


if __name__ == "__main__":
    main()
