"""PSNR, SSIM, calibration ratio and cost on a prepared dataset, followed by the published scores.

The degraded PSNR validates the protocol. The default model is the dataset's, in benchmarks/weights.
"""

from pathlib import Path
from statistics import fmean

from torch.utils.flop_counter import FlopCounterMode

import firmflow
from benchmarks import figures
from benchmarks.compare import build_parser, parse_options, time_interleaved
from benchmarks.paper import published
from benchmarks.paper.protocol import DATASETS, PEAK, TASKS, WEIGHTS_DIRECTORY, PaperCase
from benchmarks.paper.scores import add_sampling_arguments, score_mean, score_samples
from benchmarks.table import print_rows
from firmflow.models.checkpoint import Model


def _make_panels(task: str, case: PaperCase, model: Model) -> dict:
    result = case.run_firmflow(model, samples=1)
    panels = {task: case.y, "mean": result.mean, "sample": result.samples[0], "truth": case.truth}
    return {title: image / PEAK for title, image in panels.items()}


def main() -> None:
    parser = build_parser(__doc__, TASKS)
    parser.add_argument("--set", choices=DATASETS, required=True)
    parser.add_argument("--part", choices=["test", "val"], default="test", help="tune on val only")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="plot one image for each task")
    add_sampling_arguments(parser)
    options = parse_options(parser)
    model = options.model or firmflow.load(WEIGHTS_DIRECTORY / f"{options.set}.safetensors")
    rows, panel_rows = {}, []
    for task in options.tasks:
        cases = DATASETS[options.set].load_cases(task, options.data_directory / options.part, options.images)
        with FlopCounterMode(display=False) as counter:
            cases[0].run_firmflow(model)
        (seconds,) = time_interleaved([lambda case: case.run_firmflow(model)], cases[: options.timed])
        rows[task] = (
            {"task": task, **score_mean(cases, model)}
            | score_samples(cases[: options.sampled], model, options.samples)
            | {"GFLOP": counter.get_total_flops() / 1e9, "seconds": seconds}
            | {"degraded_psnr": fmean(case.degraded_psnr for case in cases)}
            | {"published_degraded_psnr": published.DEGRADED_PSNR[options.set][TASKS.index(task)]}
        )
        if options.picture:
            panel_rows.append(_make_panels(task, cases[len(panel_rows) % len(cases)], model))
    print_rows(list(rows.values()), options.json)

    methods = {
        name: dict(zip(TASKS, row, strict=True))
        for name, row in published.SCORES_BY_METHOD[options.set].items()
    }
    methods["firmflow"] = {task: (row["psnr"], row["ssim"]) for task, row in rows.items()}
    print_rows(
        [
            {"method": name} | {task: "{:.2f} / {:.3f}".format(*scores[task]) for task in rows}
            for name, scores in methods.items()
        ],
        options.json,
    )
    if not options.json:
        print("The published rows use different test images: see docs/paper.md.")
    if options.picture:
        figures.plot_image_grid(panel_rows, options.picture)


if __name__ == "__main__":
    main()
