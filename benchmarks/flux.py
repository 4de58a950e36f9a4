"""The bias and coverage of `Result.measure` on simulated spots, and its time for thousands of regions.

Each image has 144 Gaussian spots (std 1.3) at random sub-pixel offsets on a background of 500, and each region is
a disc of radius 4. A spot's peak, before any blur, is 2, 3, 5 or 10 times the background's σ of 20. Recovered flux
is the mean flux above the background over the true one. Each simulation is paired with one whose deviation from Ax
is negated, if the noise is Gaussian, which cancels most of the sampling error of that mean.
"""

import argparse
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from scipy import ndimage

import firmflow
from benchmarks.table import Row, print_rows
from firmflow.operators.kernels import make_gaussian_kernel

BACKGROUND, SIGMA, SPACING = 500, 20, 20
PEAKS = 2, 3, 5, 10
NOISE_KINDS = "white", "estimated", "map", "photons", "estimated photons"


def make_spots(count_per_side: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the image, its labels and each spot's peak over σ."""
    count = count_per_side**2
    peaks = rng.permutation(np.resize(PEAKS, count))
    centres = SPACING / 2 + rng.uniform(-1, 1, (2, count, 1, 1))
    squared_distance = ((np.indices((SPACING, SPACING))[:, None] - centres) ** 2).sum(0)
    cells = BACKGROUND + SIGMA * peaks[:, None, None] * np.exp(-squared_distance / (2 * 1.3**2))
    labels = (squared_distance <= 4**2) * np.arange(1, count + 1)[:, None, None]
    image, labels = (
        values.reshape(count_per_side, count_per_side, SPACING, SPACING)
        .swapaxes(1, 2)
        .reshape(count_per_side * SPACING, -1)
        for values in (cells, labels)
    )
    return image, labels, peaks


def apply_blur(image: np.ndarray, blur_std: float) -> tuple[np.ndarray, firmflow.Blur | None]:
    if not blur_std:
        return image, None
    kernel = make_gaussian_kernel(blur_std)
    return ndimage.convolve(image, kernel), firmflow.Blur(kernel)


def simulate_noise(
    signal: np.ndarray, kind: str, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, Any]]:
    """Yield two noisy images, each with the `noise` argument."""
    if kind.endswith("photons"):
        # The background is four photons.
        photons = firmflow.Photons(SIGMA / 2, offset=BACKGROUND - 2 * SIGMA)
        for _ in range(2):
            counts = rng.poisson((signal - photons.offset) / photons.gain)
            yield photons.offset + photons.gain * counts, photons if kind == "photons" else None
        return
    std = SIGMA * np.linspace(0.5, 1.5, len(signal)) * np.ones_like(signal) if kind == "map" else SIGMA
    noise = rng.normal(0, std, signal.shape)
    for sign in 1, -1:
        yield signal + sign * noise, None if kind == "estimated" else std


def measure_accuracy(blur_std: float, kind: str, pair_count: int, seed: int) -> Row:
    rng, columns = np.random.default_rng(seed), []
    for _ in range(pair_count):
        image, labels, peaks = make_spots(12, rng)
        signal, operator = apply_blur(image, blur_std)
        for y, noise in simulate_noise(signal, kind, rng):
            result = firmflow.restore(y.astype(np.float32), operator, noise=noise)
            table = result.measure(labels)
            truth, mean_sum = (
                ndimage.sum_labels(values, labels, table.label) for values in (image, result.mean)
            )
            is_covered = (table.low <= truth) & (truth <= table.high)
            columns.append(
                [peaks, is_covered, *(np.array([truth, table.flux, mean_sum]) - BACKGROUND * table.area)]
            )
    peaks, is_covered, truth, flux, mean_sum = np.concatenate(columns, 1)
    row: Row = {"blur": blur_std, "noise": kind}
    for peak in PEAKS:
        row[f"{peak}σ_flux"] = float(flux[peaks == peak].sum() / truth[peaks == peak].sum())
    row["2σ_sum_of_mean"] = float(mean_sum[peaks == 2].sum() / truth[peaks == 2].sum())
    coverages = [float(is_covered[peaks == peak].mean()) for peak in PEAKS]
    return row | {
        "coverage": float(is_covered.mean()),
        "min_coverage": min(coverages),
        "max_coverage": max(coverages),
    }


def measure_time(blur_std: float, count_per_side: int) -> Row:
    rng = np.random.default_rng(0)
    image, labels, _ = make_spots(count_per_side, rng)
    signal, operator = apply_blur(image, blur_std)
    y = rng.normal(signal, SIGMA).astype(np.float32)
    start_time = time.process_time()
    result = firmflow.restore(y, operator, noise=SIGMA)
    restored_time = time.process_time()
    result.measure(labels)
    return {
        "blur": blur_std,
        "size": len(y),
        "regions": count_per_side**2,
        "restore_cpu_seconds": restored_time - start_time,
        "measure_cpu_seconds": time.process_time() - restored_time,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", nargs="*", choices=["accuracy", "time"], default=["accuracy", "time"])
    parser.add_argument(
        "--blurs", nargs="*", type=float, default=[0, 1.6], help="Gaussian standard deviations"
    )
    parser.add_argument("--noises", nargs="*", choices=NOISE_KINDS, default=NOISE_KINDS)
    parser.add_argument("--pairs", type=int, default=8, help="pairs of simulations for each row")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    if "accuracy" in options.tasks:
        print_rows(
            measure_accuracy(blur_std, kind, options.pairs, options.seed)
            for blur_std in options.blurs
            for kind in options.noises
        )
    if "time" in options.tasks:
        print_rows(measure_time(blur_std, count) for blur_std in options.blurs for count in (25, 70))


if __name__ == "__main__":
    main()
