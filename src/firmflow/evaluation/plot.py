"""The figure that `firmflow evaluate --plot` writes."""

from collections.abc import Sequence
from pathlib import Path

from firmflow.evaluation.scorer import CONFIDENCE_LEVELS, ImageScore
from firmflow.evaluation.summary import summarise_scores
from firmflow.files.atomic import open_atomically


def save_score_plot(scores: Sequence[ImageScore], path: Path) -> None:
    """Write a PNG of each region's coverage against the confidence level, and of the sorted PSNR values."""
    from matplotlib.figure import Figure

    figure = Figure((9, 4), layout="constrained")
    coverage_axes, psnr_axes = figure.subplots(1, 2)
    coverage_axes.plot([40, 100], [40, 100], color="0.7", label="exact calibration")
    for region, fractions in summarise_scores(scores)["coverage"].items():
        coverage_axes.plot(
            [100 * level for level in CONFIDENCE_LEVELS],
            [100 * fraction for fraction in fractions.values()],
            marker="o",
            label=region,
        )
    coverage_axes.set(xlabel="confidence level, %", ylabel="coverage, %")
    coverage_axes.legend()
    psnr_axes.plot(range(1, 1 + len(scores)), sorted(score.scalars["psnr"] for score in scores), marker=".")
    psnr_axes.set(xlabel="images, sorted by PSNR", ylabel="PSNR, dB")
    with open_atomically(path) as file:
        figure.savefig(file, format="png")
