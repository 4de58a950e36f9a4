"""Figures: images side by side, and PSNR against time."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from PIL import Image

from benchmarks.table import Row
from benchmarks.tasks import to_uint8


def _save_figure(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def save_side_by_side(images: Sequence[np.ndarray], path: Path) -> None:
    """Concatenate [0, 1] `images` horizontally and save them without resampling, so that noise stays visible."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(to_uint8(np.hstack([image.squeeze() for image in images]))).save(path)


def plot_image_grid(rows: Sequence[Mapping[str, np.ndarray]], path: Path) -> None:
    """Plot a grid of titled images, with a display range of [0, 1]."""
    height, width = next(iter(rows[0].values())).shape[:2]
    figure = Figure((4 * len(rows[0]), (4 * height / width + 0.3) * len(rows)), layout="constrained")
    for row, axes in zip(rows, figure.subplots(len(rows), len(rows[0]), squeeze=False), strict=True):
        for (title, image), axis in zip(row.items(), axes, strict=True):
            axis.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
            axis.set_title(title)
            axis.set_axis_off()
    _save_figure(figure, path)


def plot_quality_against_time(rows: Sequence[Row], path: Path) -> None:
    """Plot a point per method and a panel per task. Tasks with no timed baseline are omitted, unless all are."""
    rows = [row for row in rows if row.get("seconds")]
    method_counts = Counter(row["task"] for row in rows)
    rows = [row for row in rows if method_counts[row["task"]] > 1] or rows
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    methods = list(dict.fromkeys(row["method"].split("@")[0] for row in rows))
    row_count = -(-len(tasks) // 3)
    figure = Figure((11, 3 * row_count + 0.5), layout="constrained")
    axes = {task: figure.add_subplot(row_count, min(3, len(tasks)), i) for i, task in enumerate(tasks, 1)}
    points = {}
    for row in rows:
        method, axis = row["method"].split("@")[0], axes[row["task"]]
        index = methods.index(method)
        points[method] = axis.scatter(
            row["seconds"], row["psnr"], 60, f"C{index}", marker="osD^vP"[index % 6]
        )
        axis.set(title=row["task"], xscale="log", xlabel="seconds per image", ylabel="PSNR (dB)")
    seconds = [row["seconds"] for row in rows]
    for axis in axes.values():
        axis.set_xlim(min(seconds) / 3, max(seconds) * 4)
        axis.margins(y=0.15)
        axis.xaxis.set_minor_formatter(NullFormatter())
        axis.grid(alpha=0.3)
    figure.legend(points.values(), points.keys(), loc="outside lower center", ncols=len(points))
    _save_figure(figure, path)
