"""Volumes against Richardson–Lucy: python -m benchmarks.volumes {generated,real,denoising,speed,memory}

Richardson–Lucy has the same PSF and borders, is given the true offset, and stops at the iteration that is best
against the truth. Its score is the better of the plain and the accelerated algorithm's.
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, product
from pathlib import Path
from statistics import fmean

import numpy as np
import tifffile
import torch
from scipy import ndimage, signal

import firmflow
from benchmarks.table import Row, print_rows
from benchmarks.volume_scenes import SCENES, Microscope, draw_scene
from firmflow.models.volume.richardson_lucy import iterate_richardson_lucy
from firmflow.operators.volume import VolumeMap

# Each has its PSF's shape and its two photon counts at the brightest voxel.
MICROSCOPES = {
    "widefield": (Microscope(1.3, 0.6, 1.515, 1.44, 4, 0.1, 0.25), (33, 49, 49), (200, 5000)),
    "confocal": (Microscope(1.15, 0.52, 1.33, 1.38, 8, 0.07, 0.2, pinhole=1.0), (19, 21, 21), (20, 300)),
}
SIZE = (32, 64, 64)
GAIN, READ_NOISE, OFFSET = 2.0, 3.0, 100.0
MAX_ITERATIONS = 400


def compute_psnr(estimate: np.ndarray, truth: np.ndarray) -> float:
    return float(10 * np.log10(truth.max() ** 2 / np.mean((estimate - truth) ** 2)))


def simulate_volume(kind: str, microscope_name: str, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the truth, its blurred image with a maximum of 1, and the PSF. The scene extends past every border."""
    microscope, psf_shape, _ = MICROSCOPES[microscope_name]
    psf = microscope.compute_psf(psf_shape)
    size = tuple(side + psf_side - 1 for side, psf_side in zip(SIZE, psf_shape, strict=True))
    scene = draw_scene(
        kind, size, microscope.plane_spacing / microscope.pixel_size, np.random.default_rng(seed)
    )
    blurred = signal.fftconvolve(scene, psf, "valid")
    truth = scene[tuple(slice(side // 2, -(side // 2)) for side in psf_shape)]
    return truth / blurred.max(), blurred / blurred.max(), psf


def add_noise(photons: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    return (
        (GAIN * rng.poisson(photons) + rng.normal(OFFSET, READ_NOISE, photons.shape))
        .round()
        .astype(np.uint16)
    )


def make_richardson_lucy(
    y: np.ndarray, psf: np.ndarray, shift: float, accelerate: bool
) -> Iterator[np.ndarray]:
    operator = VolumeMap(torch.from_numpy(psf / psf.sum()).float(), y.shape)
    iterates = iterate_richardson_lucy(
        operator, torch.from_numpy(y).float()[None, None], shift, accelerate=accelerate
    )
    return (x[operator.output_region][0, 0].numpy() for x in iterates)


def score_richardson_lucy(
    y: np.ndarray, psf: np.ndarray, shift: float, score: Callable[[np.ndarray], float], interval: int = 1
) -> float:
    """Return the best score of every `interval`-th iterate. A run ends at 1.5 times its best iteration plus 10."""
    best_scores = []
    for accelerate in (False, True):
        scores: list[float] = []
        for x in islice(
            make_richardson_lucy(y, psf, shift, accelerate), interval - 1, MAX_ITERATIONS, interval
        ):
            scores.append(score(x))
            if len(scores) > 1.5 * (np.argmax(scores) + 1) + 10 / interval:
                break
        best_scores.append(max(scores))
    return max(best_scores)


def measure_coverage(result: firmflow.Result, truth: np.ndarray) -> Row:
    """The foreground is the tenth of the voxels where the estimate is brightest."""
    is_covered = np.abs(result.mean - truth) <= 1.645 * result.std
    is_foreground = result.mean > np.quantile(result.mean, 0.9)
    return {
        "coverage": float(is_covered.mean()),
        "foreground_coverage": float(is_covered[is_foreground].mean()),
    }


def append_means(rows: list[Row], key: str) -> list[Row]:
    """Return `rows`, then the mean of each group that has the same value of `key`."""
    groups = {
        value: [row for row in rows if row[key] == value] for value in dict.fromkeys(row[key] for row in rows)
    }
    names = [name for name, value in rows[0].items() if isinstance(value, float)]
    means = [
        {key: value, "scene": "mean", **{name: fmean(row[name] for row in group) for name in names}}
        for value, group in groups.items()
    ]
    return rows + means


def run_generated(options: argparse.Namespace) -> list[Row]:
    rows = []
    for name, kind in product(MICROSCOPES, SCENES):
        scene, blurred, psf = simulate_volume(kind, name, options.seed)
        for count in MICROSCOPES[name][2]:
            y, truth = add_noise(count * blurred, options.seed), GAIN * count * scene
            peer = score_richardson_lucy(
                y - OFFSET, psf, READ_NOISE**2 / GAIN, partial(compute_psnr, truth=truth)
            )
            row: Row = {"microscope": name, "scene": kind, "photons": count, "richardson_lucy": peer}
            for label, noise in (("default", None), ("stated", firmflow.Photons(GAIN, READ_NOISE, OFFSET))):
                result = firmflow.restore(y, firmflow.Blur(psf), noise=noise, model=options.model)
                row[f"{label}_gain"] = compute_psnr(result.mean - OFFSET, truth) - peer
                row |= {
                    f"{label}_{key}": value for key, value in measure_coverage(result, truth + OFFSET).items()
                }
            rows.append(row)
    return append_means(rows, "microscope")


def run_denoising(options: argparse.Namespace) -> list[Row]:
    """`Stack()` against the 2-D model on each plane. The truth is the blurred volume."""
    rows = []
    for name, kind in product(MICROSCOPES, SCENES):
        count = MICROSCOPES[name][2][0]
        blurred = simulate_volume(kind, name, options.seed)[1]
        y, truth = add_noise(count * blurred, options.seed), GAIN * count * blurred
        planes = firmflow.restore(torch.from_numpy(y.astype(np.float32))[:, None]).mean[:, 0].numpy()
        result = firmflow.restore(y, firmflow.Stack(), model=options.model)
        estimates = {"input": y, "plane_by_plane": planes, "stack": result.mean}
        scores = {label: compute_psnr(x - OFFSET, truth) for label, x in estimates.items()}
        rows.append({"microscope": name, "scene": kind, **scores, **measure_coverage(result, truth + OFFSET)})
    return append_means(rows, "microscope")


def score_after_registration(estimate: np.ndarray, truth: np.ndarray) -> float:
    """PSNR after the best gain, and the best linearly interpolated shift along each axis, to ⅛ of a voxel."""

    def score(x: np.ndarray) -> float:
        return compute_psnr(x * ((x * truth).sum() / (x * x).sum()), truth)

    for axis in range(3):
        shifted = (
            (1 - abs(step)) * estimate + abs(step) * np.roll(estimate, int(np.sign(step)), axis)
            for step in np.arange(-8, 9) / 8
        )
        estimate = max(shifted, key=score)
    return score(estimate)


def measure_shell(bead: np.ndarray) -> Row:
    """In the plane through the bead's centre: the interior and the exterior, relative to the shell's brightness."""
    centre = ndimage.center_of_mass(bead > 0.3 * bead.max())
    plane = bead[round(centre[0])]
    radius = np.hypot(*(np.indices(plane.shape) - np.reshape(centre[1:], (2, 1, 1)))).round().astype(int)
    profile = np.bincount(radius.ravel(), plane.ravel()) / np.bincount(radius.ravel()).clip(1)
    return {
        "interior": float(plane[radius <= 1].mean() / profile.max()),
        "exterior": float(plane[radius >= profile.argmax() + 4].max() / profile.max()),
    }


def run_real(options: argparse.Namespace) -> list[Row]:
    bars, bars_psf, truth, bead, bead_psf = (
        tifffile.imread(options.data / "volumes" / f"{name}.tif")
        for name in ("bars", "bars_psf", "bars_truth", "bead", "bead_psf")
    )
    score = partial(score_after_registration, truth=truth)
    restored_bars, restored_bead = (
        firmflow.restore(y, firmflow.Blur(psf), model=options.model).mean
        for y, psf in ((bars, bars_psf), (bead, bead_psf))
    )
    peer_bead = next(islice(make_richardson_lucy(bead, bead_psf, 1, accelerate=False), 99, None))
    return [
        {"method": "input", "bars_psnr": score(bars), **measure_shell(bead)},
        {
            "method": "Richardson–Lucy",
            "bars_psnr": score_richardson_lucy(bars, bars_psf, 1, score, interval=5),
            **measure_shell(peer_bead),
        },
        {"method": "firmflow", "bars_psnr": score(restored_bars), **measure_shell(restored_bead)},
    ]


def make_large_volume(side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a uint16 widefield volume of 64×side×side, and a PSF of the largest size that is not cropped."""
    psf = MICROSCOPES["widefield"][0].compute_psf((65, 97, 97))
    scene = np.tile(draw_scene("rings", SIZE, 2.5, np.random.default_rng(0)), (4, 3, 3))[:, :160, :160]
    block = add_noise(3000 * signal.fftconvolve(scene, psf, "valid"), 0)
    return np.pad(block, [(0, 0), (0, side - SIZE[1]), (0, side - SIZE[2])], "wrap"), psf


def time_call(function: Callable[[], object]) -> Row:
    wall, cpu = time.perf_counter(), time.process_time()
    function()
    return {"wall_seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}


def run_speed(options: argparse.Namespace) -> list[Row]:
    """Richardson–Lucy is untiled. Its time for 100 iterations is extrapolated from 5, after one for warm-up."""
    y, psf = make_large_volume(options.side or 512)
    ours = time_call(lambda: firmflow.restore(y, firmflow.Blur(psf), model=options.model))
    iterates = make_richardson_lucy(y - OFFSET, psf, 1, accelerate=False)
    next(iterates)
    peer = {name: 20 * value for name, value in time_call(lambda: next(islice(iterates, 4, None))).items()}
    return [{"method": "firmflow", **ours}, {"method": "100 Richardson–Lucy iterations", **peer}]


def run_memory(options: argparse.Namespace) -> list[Row]:
    """The peak resident memory of this process, which includes the input, the mean and the std.

    All three are resident before the first tile, so `--fraction` can end the run early.
    """
    y, psf = make_large_volume(options.side or 2048)

    def stop_early(fraction: float) -> None:
        if options.fraction <= fraction < 1:
            raise InterruptedError

    with suppress(InterruptedError):
        firmflow.restore(y, firmflow.Blur(psf), model=options.model, progress=stop_early)
    peak_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return [{"shape": y.shape, "fraction": options.fraction, "peak_gigabytes": peak_bytes / 1e9}]


BENCHMARKS = {
    "generated": run_generated,
    "real": run_real,
    "denoising": run_denoising,
    "speed": run_speed,
    "memory": run_memory,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    parser.add_argument("data", type=Path, nargs="?", help="the data directory, for `real`")
    parser.add_argument("--model", help="a volume model's file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--side", type=int, help="the width and height, for `speed` and `memory`")
    parser.add_argument(
        "--fraction", type=float, default=1.0, help="the fraction of the tiles that `memory` runs"
    )
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if options.benchmark == "real" and options.data is None:
        parser.error("`real` requires the data directory.")
    print_rows(BENCHMARKS[options.benchmark](options), options.json)


if __name__ == "__main__":
    main()
