"""One plot per check. Matplotlib is imported only when plots are saved."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from firmflow.files.atomic import open_atomically
from firmflow.verification.check import Check
from firmflow.verification.problems import ToyProblem, expand_time, make_grid

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def save_plots(checks: Iterable[Check], output_directory: str | Path) -> list[Path]:
    """Write one PNG per check to `output_directory`, which is created if it does not exist."""
    from matplotlib.figure import Figure

    paths = []
    for number, check in enumerate(checks, 1):
        figure = Figure(figsize=(6.4, 6), layout="constrained")
        axes = figure.subplots()
        check.plot(axes)
        status = "passed" if check.passed else "FAILED"
        figure.suptitle(f"{check.claim}\n{status}: error {check.error:.1e}, tolerance {check.tolerance:.0e}")
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        paths.append(Path(output_directory) / f"{number:02}-{check.name}.png")
        with open_atomically(paths[-1]) as file:
            figure.savefig(file, format="png", dpi=110)
    return paths


def plot_contours(axes: Axes, problem: ToyProblem, t: float, plot_limit: float = 3.0) -> None:
    """Plot the contours of p_t(x | y) on [−plot_limit, plot_limit]²."""
    x = make_grid(plot_limit, 90)
    columns = (values.view(90, 90) for values in (*x.T, problem.compute_density(x, expand_time(t, x))))
    axes.contour(*columns, levels=7, colors="0.3", linewidths=0.8)
    axes.plot([], [], color="0.3", linewidth=0.8, label=f"exact density at t = {t:g}")
    axes.set(
        aspect="equal",
        xlim=(-plot_limit, plot_limit),
        ylim=(-plot_limit, plot_limit),
        xlabel="x[0]",
        ylabel="x[1]",
    )


def plot_comparison(axes: Axes, x: Tensor, expected: Tensor, actual: Tensor, labels: tuple[str, str]) -> None:
    """Plot `expected` as open circles and `actual` as dots, which are concentric where the values agree."""
    axes.plot(x, expected, "o", color="C0", fillstyle="none", markersize=9, label=labels[0])
    axes.plot(x, actual, ".", color="C3", label=labels[1])
