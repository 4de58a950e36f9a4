"""MRI and CT against tuned classical reconstructions: PSNR, coverage of the 90 % intervals, and seconds.

    mri10 mri20 mri30    30 brain slices at 256², with radial masks that sample that percentage of k-space
    ct30 ct60            8 slices at 256², from that many parallel-beam views over 180°

σ is 1 % of y's RMS, and PSNR's peak is each slice's maximum. Every MRI method estimates a complex image and
is scored by its magnitude; the slices have zero phase unless --phase is given. Each baseline's weight, shown
after the "@", is tuned on three of the test slices, which can only favour the baseline.

--picture plots the real 8-coil k-space, which has no ground truth. firmflow receives only its sampling mask.
"""

import argparse
from pathlib import Path

import numpy as np
import sigpy

import firmflow
from benchmarks import figures, scan_tasks
from benchmarks.baselines import ct, mri
from benchmarks.compare import (
    FIRMFLOW_LABEL,
    add_baseline_arguments,
    build_parser,
    compare_methods,
    parse_options,
)
from benchmarks.table import print_rows

MRI_TASKS = {f"mri{percent}": percent for percent in (10, 20, 30)}
CT_TASKS = {f"ct{view_count}": view_count for view_count in (30, 60)}


def plot_multicoil_example(options: argparse.Namespace) -> None:
    kspace = np.load(options.data_directory / "mri" / "kspace_8coil.npy")
    images = {
        "zero-filled": np.linalg.norm(sigpy.ifft(kspace, axes=(1, 2)), axis=0),
        "SigPy: ESPIRiT, wavelets": np.abs(mri.solve_espirit_wavelet(kspace)),
    }
    if not options.baselines_only:
        result = firmflow.restore(kspace, firmflow.Fourier(kspace.any(0)), model=options.model)
        images[FIRMFLOW_LABEL] = np.abs(result.mean)
    scaled = {title: image[::-1] / np.percentile(image, 99.5) for title, image in images.items()}
    figures.plot_image_grid([scaled], options.picture)


def main() -> None:
    parser = build_parser(__doc__, [*MRI_TASKS, *CT_TASKS])
    add_baseline_arguments(
        parser, list(dict.fromkeys(baseline.name for baseline in mri.BASELINES + ct.BASELINES))
    )
    parser.add_argument("--phase", type=float, default=0, metavar="RADIANS", help="RMS of a smooth phase")
    parser.add_argument("--picture", type=Path, metavar="FILE", help="plot the real 8-coil k-space")
    options = parse_options(parser)

    rows = []
    for name in options.tasks:
        if name in MRI_TASKS:
            cases, baselines = (
                scan_tasks.load_mri_cases(options.data_directory, MRI_TASKS[name], options.phase),
                mri.BASELINES,
            )
        else:
            cases, baselines = scan_tasks.load_ct_cases(options.data_directory, CT_TASKS[name]), ct.BASELINES
        tuning_cases = [cases[sixths * len(cases) // 6] for sixths in (1, 3, 5)]
        rows += compare_methods(name, cases[: options.images], baselines, options, tuning_cases)
    print_rows(rows, options.json)
    if options.picture:
        plot_multicoil_example(options)


if __name__ == "__main__":
    main()
