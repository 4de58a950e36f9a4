"""PSNR, coverage of the 90 % intervals, and seconds per image on photographs, against the baselines.

The protocol is that of `benchmarks.tasks`. All tasks run unless --tasks selects some:

    noise25 shake gaussian x2 scattered hole           standard
    noise15 noise50 shake-3% gaussian-3% x4            variants
    usrnetK-1% usrnetK-3%, K = 1, 2, 3, 4, 9           USRNet's ×3 table, against its published figures only

FFDNet and DPIR use their published settings. Wiener's balance and Richardson–Lucy's iteration count are tuned
for each task on twelve 256² centre crops of the validation set, and appear after the "@".
"""

from functools import partial
from pathlib import Path

from benchmarks import figures
from benchmarks.baselines.baseline import Baseline
from benchmarks.baselines.classical import BIHARMONIC, RICHARDSON_LUCY, WIENER
from benchmarks.baselines.dpir import run_dpir, run_ffdnet
from benchmarks.compare import add_baseline_arguments, build_parser, compare_methods, parse_options
from benchmarks.table import print_rows
from benchmarks.tasks import DATASETS, TASKS, USRNET_TASKS, Task

# Published PSNR on uncropped CBSD68: DRUNet (Zhang et al., 2021) and USRNet (Zhang et al., 2020).
PUBLISHED_PSNR = {
    "DRUNet": {"noise15": 34.30, "noise25": 31.69, "noise50": 28.51},
    "USRNet": dict(
        zip(USRNET_TASKS, [26.99, 27.40, 27.23, 26.78, 26.90, 26.45, 26.52, 26.10, 25.57, 25.39], strict=True)
    ),
}


def select_baselines(task: Task, data_directory: Path) -> list[Baseline]:
    dpir = Baseline("dpir", partial(run_dpir, data_directory))
    if task in USRNET_TASKS.values():
        return []
    if task.hole_size:
        return [BIHARMONIC]
    if task.missing_fraction:
        return [dpir, BIHARMONIC]
    if task.factor > 1:
        return [dpir]
    if task.kernels or task.blur_std:
        return [dpir, WIENER, RICHARDSON_LUCY]
    return [Baseline("ffdnet", partial(run_ffdnet, data_directory))]


def main() -> None:
    parser = build_parser(__doc__, list(TASKS))
    add_baseline_arguments(parser, ["ffdnet", "dpir", "wiener", "richardson-lucy", "biharmonic"])
    parser.add_argument("--set", choices=DATASETS, default="cbsd68", help="tune on val only")
    parser.add_argument("--crop", type=int, metavar="SIDE", help="use centre crops of this size")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot PSNR against time")
    options = parse_options(parser)
    if options.plot and not options.timed:
        parser.error("--plot requires --timed of at least 1, got 0")

    rows = []
    for name in options.tasks:
        task = TASKS[name]
        cases = task.load_cases(options.data_directory, options.set, options.images, options.crop)
        tuning_cases = task.load_cases(options.data_directory, "val", 12, 256)
        rows += compare_methods(
            name, cases, select_baselines(task, options.data_directory), options, tuning_cases
        )
        if options.set == "cbsd68" and not (options.images or options.crop):
            rows += [
                {"task": name, "method": f"{method} (published)", "psnr": psnr_by_task[name]}
                for method, psnr_by_task in PUBLISHED_PSNR.items()
                if name in psnr_by_task
            ]
    print_rows(rows, options.json)
    if options.plot:
        figures.plot_quality_against_time(rows, options.plot)


if __name__ == "__main__":
    main()
