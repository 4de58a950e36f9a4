"""Real CT scans with default settings, against filtered back-projection, and the time that calibration takes.

    neutron-360 neutron-180    39 raw views of the neutron scan: every 12th of the turn, or every 6th of one half
    tooth                      every 4th raw projection of the tooth's first slice, with its flat and dark frames

Neither scan has a ground truth. The reference is the back-projection of all the views with a Hann window. It shares
the noise of the used views, which favours back-projection. That method is given line integrals, the axis and
interpolated dead detectors, and the better of two filters. PSNR is over the detector's disc, and its peak is the
reference's maximum.
"""

import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tifffile
import torch
from scipy import ndimage
from skimage.transform import iradon

import firmflow
from benchmarks import figures
from benchmarks.compare import FIRMFLOW_LABEL, build_parser, parse_options
from benchmarks.table import Row, print_rows
from firmflow.calibration import Problem, calibrate_problem
from firmflow.files.data_exchange import read_raw_scan
from firmflow.jobs.projections import build_sinograms

VIEWS_BY_TASK = {"neutron-360": np.s_[::12], "neutron-180": np.s_[:229:6], "tooth": np.s_[::4]}
_NEUTRON_DEAD_DETECTORS = 314, 346


class RealScan(NamedTuple):
    """`y` is firmflow's input and `line_integrals` is back-projection's. Both are (detectors, views)."""

    y: np.ndarray
    line_integrals: np.ndarray
    angles: np.ndarray
    centre: float


def load_neutron_scan(directory: Path) -> RealScan:
    counts = tifffile.imread(directory / "neutron.tif").T
    repaired = counts.astype(float)
    for detector in _NEUTRON_DEAD_DETECTORS:
        repaired[detector] = (repaired[detector - 1] + repaired[detector + 1]) / 2
    line_integrals = np.log(np.median([repaired[:30], repaired[-30:]]) / repaired)
    return RealScan(counts, line_integrals, np.linspace(0, 360, counts.shape[1]), 245.0)


def load_tooth_scan(directory: Path) -> RealScan:
    scan = read_raw_scan(directory / "tooth.h5")
    sinogram = build_sinograms(scan.projections, len(scan.angles), scan.flat, scan.dark)[0, ..., 0]
    return RealScan(sinogram, sinogram, scan.angles, 295.9)


def score_scan(task: str, scan: RealScan, model: firmflow.Model | None) -> tuple[Row, dict[str, np.ndarray]]:
    side, views = len(scan.y), VIEWS_BY_TASK[task]
    centred = ndimage.shift(scan.line_integrals, (side // 2 - scan.centre, 0), mode="nearest")
    reference = iradon(centred, scan.angles, filter_name="hann")
    is_scored = np.hypot(*np.indices(reference.shape) - side // 2) < side // 2 - 1

    def compute_psnr(image: np.ndarray) -> float:
        return float(10 * np.log10(reference.max() ** 2 / np.square(image - reference)[is_scored].mean()))

    y, angles = scan.y[:, views], scan.angles[views]
    back_projection = max(
        (iradon(centred[:, views], angles, filter_name=name) for name in ("ramp", "hann")), key=compute_psnr
    )
    start_time = time.perf_counter()
    result = firmflow.restore(y, firmflow.Radon(angles), model=model)
    restored_time = time.perf_counter()
    calibrate_problem(Problem(torch.from_numpy(y)[None, None], firmflow.Radon(angles)))
    row = {
        "task": task,
        "views": len(angles),
        "back_projection": compute_psnr(back_projection),
        "psnr": compute_psnr(result.mean),
        "seconds": restored_time - start_time,
        "calibration_seconds": time.perf_counter() - restored_time,
    }
    images = {"all views": reference, "back-projection": back_projection, FIRMFLOW_LABEL: result.mean}
    return row, {title: image / reference.max() for title, image in images.items()}


def main() -> None:
    parser = build_parser(__doc__, list(VIEWS_BY_TASK), exclude=["timed", "images"])
    parser.add_argument("--picture", type=Path, metavar="FILE", help="plot the tomograms")
    options = parse_options(parser)
    rows, image_rows = [], []
    for task in options.tasks:
        load_scan = load_tooth_scan if task == "tooth" else load_neutron_scan
        row, images = score_scan(task, load_scan(options.data_directory / "instruments"), options.model)
        rows.append(row)
        image_rows.append(images)
    print_rows(rows, options.json)
    if options.picture:
        figures.plot_image_grid(image_rows, options.picture)


if __name__ == "__main__":
    main()
