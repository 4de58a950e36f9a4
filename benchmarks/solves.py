"""firmflow's solve against deepinv's `prox_l2`, each run to a relative error of 10⁻³. Requires deepinv.

    blur          a 256² colour photograph, 21-pixel linear motion, unknown borders (`use_fft=True`), ρ = 10⁻³
    tomography    a 128² phantom, 30 and 60 views, ρ = 10⁻³·‖A‖²

z is the smoothed image and σ is 1 % of y's RMS. Each library simulates y with its own operator, and its error
is that of δ = x − z against its own converged solve. firmflow gets the largest sufficient tolerance, and
deepinv the smallest sufficient iteration count. "Setup" builds the operator and is excluded from "seconds".
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from deepinv.physics import Blur as DeepinvBlur
from deepinv.physics import LinearPhysics, Tomography
from skimage import data, transform
from torch import Tensor

from benchmarks.compare import time_interleaved
from benchmarks.table import Row, print_rows
from firmflow.numerics.filters import smooth_image
from firmflow.operators import kernels
from firmflow.operators.base import LinearMap
from firmflow.operators.imaging import Blur
from firmflow.operators.radon import Radon

MAX_RELATIVE_ERROR = 1e-3
RHO = 1e-3

# Maps an integer effort to δ. Effort n is a tolerance of 0.9ⁿ for firmflow, and n iterations for deepinv.
type Solve = Callable[[int], Tensor]


def add_noise(y: Tensor) -> Tensor:
    return y + 0.01 * y.square().mean().sqrt() * torch.randn(
        y.shape, generator=torch.Generator().manual_seed(0)
    )


def make_firmflow_solve(operator: LinearMap, x: Tensor, rho: float) -> Solve:
    x = torch.nn.functional.pad(
        x, (0, operator.shape[2] - x.shape[3], 0, operator.shape[1] - x.shape[2]), "replicate"
    )
    z, y = smooth_image(x), add_noise(operator.forward(x))
    return lambda effort: operator.correction(
        y - operator.forward(z), torch.full(x.shape[:2], rho), 0.9**effort
    )


def make_deepinv_solve(physics: LinearPhysics, x: Tensor, rho: float) -> Solve:
    z, y = smooth_image(x), add_noise(physics.A(x))
    return lambda effort: physics.prox_l2(z, y, gamma=1 / rho, max_iter=effort, tol=1e-7) - z


def find_min_effort(solve: Solve, converged_effort: int) -> tuple[int, float]:
    """Bisect for the lowest effort that reaches `MAX_RELATIVE_ERROR`. Return it and its error."""
    exact, low, high = solve(converged_effort), 0, converged_effort // 2

    def compute_error(effort: int) -> float:
        return float((solve(effort) - exact).norm() / exact.norm())

    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if compute_error(middle) <= MAX_RELATIVE_ERROR else (middle, high)
    return high, compute_error(high)


def time_call(build: Callable[[], Any]) -> tuple[Any, float]:
    start_time = time.perf_counter()
    return build(), time.perf_counter() - start_time


def compare_solve_times(
    task: str, x: Tensor, rho: float, repeats: int, build_operator: Callable, build_physics: Callable
) -> list[Row]:
    operators, setup_durations = zip(time_call(build_operator), time_call(build_physics), strict=True)
    solves = make_firmflow_solve(operators[0], x, rho), make_deepinv_solve(operators[1], x, rho)
    efforts, errors = zip(find_min_effort(solves[0], 200), find_min_effort(solves[1], 300), strict=True)
    seconds = time_interleaved([lambda _, i=i: solves[i](efforts[i]) for i in (0, 1)], range(repeats))
    return [
        {"task": task, "method": name, "error": f"{error:.1e}", "setup": setup, "seconds": duration}
        | {"time_ratio": duration / seconds[0]}
        for name, error, setup, duration in zip(
            ["firmflow", "deepinv"], errors, setup_durations, seconds, strict=True
        )
    ]


def benchmark_blur(repeats: int) -> list[Row]:
    x = torch.from_numpy(data.astronaut()[:256, 128:384] / 255).float().movedim(2, 0)[None].contiguous()
    kernel = torch.from_numpy(kernels.make_motion_kernel(21, 30)).float()
    return compare_solve_times(
        "blur",
        x,
        RHO,
        repeats,
        lambda: Blur(kernel).for_image(x),
        lambda: DeepinvBlur(kernel[None, None], padding="valid", use_fft=True),
    )


def benchmark_tomography(view_count: int, repeats: int, image_size: int = 128) -> list[Row]:
    phantom = transform.resize(data.shepp_logan_phantom(), (image_size, image_size))
    x = torch.from_numpy(phantom).float()[None, None]
    angles = np.arange(view_count) * 180 / view_count
    return compare_solve_times(
        f"{view_count} views",
        x,
        RHO * float(Radon(angles, image_size).for_image(x).spectrum.norm) ** 2,
        repeats,
        lambda: Radon(angles, image_size).for_image(x),
        lambda: Tomography(view_count, image_size, normalize=False),
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=5, metavar="N", help="timed repetitions (default: 5)")
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="PyTorch's threads (default: 1)")
    parser.add_argument("--json", action="store_true", help="print one JSON object per row")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    print_rows(
        benchmark_blur(options.repeats)
        + benchmark_tomography(30, options.repeats)
        + benchmark_tomography(60, options.repeats),
        options.json,
    )


if __name__ == "__main__":
    main()
