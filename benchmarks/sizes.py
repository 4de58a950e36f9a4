"""Seconds for every operator, grey and colour, on crops of a 12 MP phone photograph with 1 % noise.

Each case is timed once: the mean and one sample through the library, and both together through the CLI,
including start-up, file I/O and error bars. A sample's first step is the mean, so with `--steps 2` it costs one
step. MRI and CT are grey only, and their σ is 1 % of the image's range, which is negligible in a sinogram.
CT uses the largest square crop, up to 1024². Other cases that exceed an operator's size limit are skipped.
The default run takes hours, and --json streams the rows.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import firmflow
from benchmarks.case import to_batch
from benchmarks.compare import build_parser, parse_options
from benchmarks.speed import PHOTOGRAPH_PATH, run_python
from benchmarks.table import Row, print_rows
from benchmarks.tasks import crop_centre
from firmflow.files import images, npy
from firmflow.jobs.degrade import degrade_file
from firmflow.jobs.parsing import parse_measurement_options
from firmflow.operators.base import Operator

SIZES = {"128": (128, 128), "509x767": (509, 767), "2048": (2048, 2048), "12MP": (3000, 4000)}
OPTIONS_BY_TASK = {
    "noise": {},
    "blur": {"blur": "motion:21,30"},
    "x2": {"scale": 2},
    "missing": {"missing": "random:70%"},
    "all-three": {"blur": "disk:3", "scale": 2, "missing": "box:20"},
    "ct": {"angles": "60"},
}
LIBRARY_ONLY_TASKS = "matrix", "function"
MAX_PIXELS = {"mri": 2048**2, "ct": 2048**2, "matrix": 128**2, "function": 2048**2}
MAX_CT_SIZE = 1024


def time_library(y: object, operator: Operator, options: argparse.Namespace) -> Row:
    """`progress` is called after each tile's mean and after its sample, which separates their times."""
    timestamps = [time.perf_counter()]
    result = firmflow.restore(
        y,
        operator,
        noise="1%",
        samples=options.samples,
        steps=options.steps,
        model=options.model,
        progress=lambda _: timestamps.append(time.perf_counter()),
    )
    sample_seconds = options.samples * np.diff(timestamps)[1::2].sum()
    mean_seconds = time.perf_counter() - timestamps[0] - sample_seconds
    row = {"mean": mean_seconds, "per_MP": 1e6 * mean_seconds / np.prod(result.mean.shape[-2:])}
    return row | ({"sample": sample_seconds, "steps": result.steps} if options.samples else {})


def time_file_task(task: str, clean: np.ndarray, directory: Path, options: argparse.Namespace) -> Row:
    if task == "mri":
        rows = np.arange(len(clean)) - len(clean) // 2
        sampling_mask = np.broadcast_to(((rows % 4 == 0) | (abs(rows) < 12))[:, None], clean.shape)
        Image.fromarray(sampling_mask).save(mask_path := directory / "mask.png")
    cli_options = ({"kspace": str(mask_path)} if task == "mri" else OPTIONS_BY_TASK[task]) | {"noise": "1%"}
    measurement_options = parse_measurement_options(**cli_options)
    Image.fromarray(clean).save(directory / "x.png", compress_level=1)
    degraded_path = directory / ("y.npy" if measurement_options.is_scan else "y.png")
    degrade_file(directory / "x.png", degraded_path, replace(measurement_options), overwrite=True)
    data = npy.read_array(degraded_path) if task == "mri" else images.read_image(degraded_path).planes
    y = data if task == "mri" else torch.from_numpy(data).movedim(-1, 1)
    row = time_library(
        y, replace(measurement_options).build_data_operator(data), options
    )  # The copy has no cached matrix.
    if options.command:
        arguments = [
            "restore",
            degraded_path,
            *(f"--{name}={value}" for name, value in cli_options.items()),
            "--overwrite",
            "--model",
            directory / "model",
        ]
        arguments += ["--std", directory / "std.tif", "--samples", options.samples]
        arguments += ["--steps", options.steps] if options.steps and options.samples else []
        row["command"] = run_python(options, "-m", "firmflow", *arguments)[0]
    return row


def add_noise(y: torch.Tensor) -> torch.Tensor:
    return y + 2.55 * torch.randn(y.shape, generator=torch.Generator().manual_seed(1))


def time_library_task(task: str, clean: np.ndarray, options: argparse.Namespace) -> Row:
    """Time a dense matrix with one row per 16 pixels, or a function that differences adjacent columns."""
    x = to_batch(clean.astype(np.float32))[0]
    if task == "matrix":
        matrix = torch.randn(x[0].numel() // 16, x.numel(), generator=torch.Generator().manual_seed(0))
        return time_library(add_noise(matrix @ x.flatten()), firmflow.Matrix(matrix, x.shape), options)

    def forward(image: torch.Tensor) -> torch.Tensor:
        return image - 0.9 * image.roll(1, -1)

    return time_library(add_noise(forward(x)), firmflow.Linear(forward, x.shape), options)


def time_all_cases(directory: Path, options: argparse.Namespace) -> Iterator[Row]:
    photograph = np.asarray(Image.open(options.data_directory / PHOTOGRAPH_PATH))
    photograph = photograph if photograph.shape[0] < photograph.shape[1] else photograph.swapaxes(0, 1)
    firmflow.load(options.model).save(directory / "model")
    firmflow.restore(photograph[:128, :128], model=options.model)  # The first call is slower.
    for size, task, kind in product(options.sizes, options.tasks, options.kinds):
        height, width = SIZES[size]
        if height * width > MAX_PIXELS.get(task, np.inf) or (kind == "colour" and task in ("mri", "ct")):
            continue
        crop = crop_centre(photograph, min(height, MAX_CT_SIZE) if task == "ct" else (height, width))
        clean = crop[..., 1 if kind == "grey" else slice(3)]
        times = (
            time_library_task(task, clean, options)
            if task in LIBRARY_ONLY_TASKS
            else time_file_task(task, clean, directory, options)
        )
        yield {"size": "{}x{}".format(*clean.shape), "task": task, "kind": kind} | times


def main() -> None:
    parser = build_parser(
        __doc__, [*OPTIONS_BY_TASK, "mri", *LIBRARY_ONLY_TASKS], exclude=["images", "timed"]
    )
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    parser.add_argument("--kinds", nargs="*", choices=["colour", "grey"], default=["colour", "grey"])
    parser.add_argument("--samples", type=int, choices=[0, 1], default=1)
    parser.add_argument("--steps", type=int, metavar="N", help="(default: chosen by the sampler)")
    parser.add_argument("--command", action=argparse.BooleanOptionalAction, default=True)
    options = parse_options(parser)
    with tempfile.TemporaryDirectory() as directory:
        print_rows(time_all_cases(Path(directory), options), options.json)


if __name__ == "__main__":
    main()
