"""The trade-off of `--steps`: a sample's PSNR against its calibration, for the default and published samplers.

The first table uses Gaussian posteriors, whose velocity is exact. It gives the number of equal steps that
match the variance as closely as eight default steps. The second uses the model, on centre crops.
"""

from pathlib import Path

import torch
from matplotlib.figure import Figure

from benchmarks.calibration import PERIODIC_TASKS, build_sampling_parser, score_samples
from benchmarks.compare import parse_options
from benchmarks.table import Row, print_rows
from firmflow import samplers
from firmflow.flow.posterior import Estimate
from firmflow.samplers import Schedule

STEP_COUNTS = {"geometric": (2, 4, 6, 8), "equal": (2, 4, 10, 25, 40)}
# The default schedule's range for a blurred photograph with 1 % noise.
R_MAX = 3.0
R_MIN = 0.004


def compute_variance_fraction(std: float, schedule: Schedule) -> float:
    """Return the samples' variance divided by `std`², for the posterior N(0, `std`²).

    The flow is linear, so integrating from x₀ = 1 gives the samples' standard deviation.
    """

    def estimate_mean(x_t: torch.Tensor, t: torch.Tensor) -> Estimate:
        return Estimate(t * std**2 * x_t / (t**2 * std**2 + (1 - t) ** 2))

    return (samplers.integrate(estimate_mean, torch.ones(1, dtype=torch.float64), schedule).item() / std) ** 2


def compare_schedules(std: float) -> Row:
    default_fraction = compute_variance_fraction(std, Schedule.from_range(R_MAX, R_MIN))
    low, high = 1, 2**13
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (
            (low, middle)
            if 1 - compute_variance_fraction(std, Schedule.from_equal_steps(middle))
            <= abs(1 - default_fraction)
            else (middle, high)
        )
    return {
        "std": std,
        "steps": Schedule.from_range(R_MAX, R_MIN).steps,
        "ratio": default_fraction,
        "equivalent_equal_steps": high,
    }


def plot_trade_off(rows: list[Row], path: Path) -> None:
    figure = Figure((9, 3.6), layout="constrained")
    ratio_axes, psnr_axes = figure.subplots(1, 2)
    for sampler in STEP_COUNTS:
        steps, ratio, psnr = zip(
            *((r["steps"], r["ratio"], r["psnr"]) for r in rows if r["sampler"] == sampler), strict=True
        )
        ratio_axes.plot(steps, ratio, marker="o", label=sampler)
        psnr_axes.plot(ratio, psnr, marker="o")
        for count, *point in zip(steps, ratio, psnr, strict=True):
            psnr_axes.annotate(str(count), point, (4, 4), textcoords="offset points")
    ratio_axes.axhline(1, color="0.7")
    ratio_axes.set(xlabel="steps", ylabel="calibration ratio (ideal: 1)")
    psnr_axes.set(xlabel="calibration ratio", ylabel="PSNR of a sample, dB")
    ratio_axes.legend()
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = build_sampling_parser(__doc__, [])
    parser.add_argument("--task", choices=PERIODIC_TASKS, default="shake")
    parser.add_argument("--plot", type=Path, metavar="FILE")
    options = parse_options(parser)
    print_rows([compare_schedules(std) for std in (0.02, 0.04, 0.07, 0.1)], options.json)
    rows: list[Row] = []
    for sampler, step_counts in STEP_COUNTS.items():
        for steps in step_counts:
            summary = score_samples(options.task, options, sampler=sampler, steps=steps)
            rows.append(
                {
                    "sampler": sampler,
                    "steps": steps,
                    "ratio": summary["calibration"]["all"],
                    "psnr": summary["sample_psnr"],
                }
            )
    print_rows(rows, options.json)
    if options.plot:
        plot_trade_off(rows, options.plot)


if __name__ == "__main__":
    main()
