"""firmflow's time and memory, on crops of a 12 MP phone photograph.

    throughput  the fraction of convolution throughput that denoising 1 MP reaches
    command     the CLI's --help, and restoring a 256² file, against a bare `import torch`
    large       the CLI deblurring 1 MP and 12 MP with error bars: time per pixel, and peak memory
    huge        the library's peak memory excluding its input and outputs at 12 and 100 MP, on a narrow network

Convolution throughput is FLOPs per second, relative to a 96→96 3×3 channels-last convolution at 128².
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch.utils.flop_counter import FlopCounterMode

import firmflow
from benchmarks.compare import build_parser, parse_options, time_interleaved
from benchmarks.table import Row, print_rows
from benchmarks.tasks import crop_centre
from firmflow.models.checkpoint import Model
from firmflow.models.config import ModelConfig
from firmflow.operators import kernels

PHOTOGRAPH_PATH = "formats/phone_12mp.jpg"
BLUR_SPEC = "gaussian:1.5"


def measure_throughput_fraction(workload: Callable[[], object]) -> float:
    """Return the FLOPs per second of `workload`, divided by those of the reference convolution."""
    x, weight = (
        torch.ones(shape).to(memory_format=torch.channels_last)
        for shape in [(1, 96, 128, 128), (96, 96, 3, 3)]
    )

    def run_reference() -> None:
        for _ in range(10):
            torch.nn.functional.conv2d(x, weight, padding=1)

    flops = []
    for function in (workload, run_reference):
        with FlopCounterMode(display=False) as counter:
            function()
        flops.append(counter.get_total_flops())
    workload_seconds, reference_seconds = time_interleaved(
        [lambda _: workload(), lambda _: run_reference()], [None]
    )
    return flops[0] / workload_seconds / (flops[1] / reference_seconds)


def benchmark_throughput(options: argparse.Namespace) -> list[Row]:
    y = crop_centre(np.asarray(Image.open(options.data_directory / PHOTOGRAPH_PATH)), 1000)
    fraction = measure_throughput_fraction(partial(firmflow.restore, y, noise=2.5, model=options.model))
    return [{"workload": "noise, 1 MP", "throughput_fraction": fraction}]


def run_python(options: argparse.Namespace, *arguments: object) -> tuple[float, float, str]:
    """Run Python with `arguments` in a subprocess. Return its seconds, peak memory in GB, and stdout."""
    start_time, environment = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": str(options.threads)}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, env=environment, text=True
    ) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"python {arguments} failed with wait status {status}.")
    return time.perf_counter() - start_time, usage.ru_maxrss / 1e6, output


def benchmark_cli(options: argparse.Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as directory:
        crop = crop_centre(np.asarray(Image.open(options.data_directory / PHOTOGRAPH_PATH)), 256)
        Image.fromarray(crop).save(crop_path := Path(directory, "y.png"))
        restore_arguments = "-m", "firmflow", "restore", crop_path, "--overwrite"
        runs = {
            "firmflow --help": ("-m", "firmflow", "--help"),
            "import torch": ("-c", "import torch"),
            "restore 256², no options": restore_arguments,
            "restore 256², --blur": (*restore_arguments, "--blur", BLUR_SPEC, "--noise", "1%"),
        }
        seconds = time_interleaved(
            [lambda _, arguments=arguments: run_python(options, *arguments) for arguments in runs.values()],
            range(3),
        )
    return [{"workload": name, "seconds": duration} for name, duration in zip(runs, seconds, strict=True)]


def benchmark_large_file(options: argparse.Namespace) -> list[Row]:
    rows = []
    with (
        tempfile.TemporaryDirectory() as directory,
        Image.open(photograph_path := options.data_directory / PHOTOGRAPH_PATH) as image,
    ):
        Image.fromarray(crop_centre(np.asarray(image), 1000)).save(
            crop_path := Path(directory, "y.jpg"), quality=95
        )
        for path, megapixels in [(crop_path, 1), (photograph_path, image.width * image.height / 1e6)]:
            outputs = (
                "-o",
                Path(directory, "x.png"),
                "--std",
                Path(directory, "std.tif"),
                "--overwrite",
                "--json",
            )
            _, peak_gigabytes, report = run_python(
                options, "-m", "firmflow", "restore", path, "--blur", BLUR_SPEC, *outputs
            )
            seconds = json.loads(report)["seconds"]
            rows.append(
                {
                    "workload": f"deblur {megapixels:.0f} MP",
                    "seconds": seconds,
                    "seconds_per_MP": seconds / megapixels,
                    "peak_GB": peak_gigabytes,
                }
            )
    return rows


def _measure_working_memory(image_size: int, threads: int) -> float:
    torch.set_num_threads(threads)
    y = np.random.default_rng(0).integers(1, 255, (image_size, image_size), np.uint8)
    model = Model.from_config(ModelConfig(widths=(8, 8), rounds=1))
    result = firmflow.restore(y, firmflow.Blur(kernels.make_gaussian_kernel(1.5)), noise=20, model=model)
    array_bytes = y.nbytes + result.mean.nbytes + result.std.nbytes
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9 - array_bytes / 1e9


def benchmark_memory(options: argparse.Namespace) -> list[Row]:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        return [
            {
                "workload": f"deblur {image_size**2 / 1e6:.0f} MP",
                "GB_beyond_arrays": pool.submit(
                    _measure_working_memory, image_size, options.threads
                ).result(),
            }
            for image_size in (3464, 10_000)
        ]


def main() -> None:
    # A child inherits its parent's peak memory, so the memory benchmarks run first.
    benchmarks = {
        "huge": benchmark_memory,
        "large": benchmark_large_file,
        "command": benchmark_cli,
        "throughput": benchmark_throughput,
    }
    options = parse_options(build_parser(__doc__, list(benchmarks)))
    for name in options.tasks:
        print_rows(benchmarks[name](options), options.json)


if __name__ == "__main__":
    main()
