"""Real motion blur: Levin et al.'s captures of two scenes with four measured kernels.

firmflow receives only the kernel, with unknown borders. DPIR also receives the σ that scores best on these
captures, shown after the "@". The PSNR difference in the row "capture" is the gain from deblurring.

The captures are not registered to the sharp scenes, so each estimate is scored after the best integer shift
of at most 6 pixels, excluding a 16-pixel border. Each kernel is checked to fit its capture better as stored
than rotated by 180°.
"""

from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from scipy import ndimage

from benchmarks.baselines.baseline import Baseline
from benchmarks.baselines.dpir import run_dpir
from benchmarks.compare import add_baseline_arguments, build_parser, compare_methods, parse_options
from benchmarks.table import print_rows
from benchmarks.tasks import PhotographCase, list_files, read_image, read_kernel

MAX_SHIFT = 6


@dataclass(frozen=True, kw_only=True, eq=False)
class Capture(PhotographCase):
    """A photograph whose ground truth is known only up to a shift of at most `MAX_SHIFT` pixels."""

    scored_region: tuple[slice, slice] = np.s_[16:-16, 16:-16]
    border: str = "unknown"

    def align_truth(self, estimate: np.ndarray) -> np.ndarray:
        """Return the shifted `truth` that maximises the PSNR of `estimate`."""
        shifts = product(range(-MAX_SHIFT, MAX_SHIFT + 1), repeat=2)
        candidates = (
            PhotographCase(**vars(self) | {"truth": np.roll(self.truth, shift, (0, 1))}) for shift in shifts
        )
        return max(candidates, key=lambda case: case.compute_psnr(estimate)).truth


def read_capture(data_directory: Path, path: Path) -> Capture:
    scene, kernel_name = path.stem.split("_")
    truth, kernel = read_image(path.with_stem(scene), "L"), read_kernel(data_directory, kernel_name)
    capture = Capture(name=path.stem, truth=truth, y=read_image(path, "L"), noise=None, kernel=kernel)
    stored_psnr, rotated_psnr = (
        replace(capture, truth=ndimage.convolve(truth, k)).compute_psnr(capture.y)
        for k in (kernel, np.flip(kernel))
    )
    if rotated_psnr > stored_psnr:
        raise SystemExit(f"Kernel {kernel_name} fits {path.name} better when rotated by 180°.")
    return capture


def main() -> None:
    parser = build_parser(__doc__)
    add_baseline_arguments(parser, ["capture", "dpir"])
    options = parse_options(parser)
    paths = list_files(options.data_directory / "camera_shake", "*_*.png")[: options.images]
    captures = [read_capture(options.data_directory, path) for path in paths]
    baselines = [
        Baseline("capture", lambda case: case.y),
        Baseline("dpir", partial(run_dpir, options.data_directory), 0.005),
    ]
    print_rows(compare_methods("captures", captures, baselines, options, captures), options.json)


if __name__ == "__main__":
    main()
