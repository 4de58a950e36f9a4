"""Three deepinv operators that are absent from training, against deepinv's total variation. Requires deepinv.

    varying-blur     four kernels, one in each corner, blended bilinearly across the image
    single-pixel     the first 20 % of the Hadamard patterns in cake-cutting order
    pansharpening    the colour image downsampled by 4, and the grey image at full resolution

The images are 128² centre crops of the first eight of CBSD68, in [0, 1], and σ is 1 %. The baseline is FISTA
with deepinv's TVPrior. Its weight, shown after the "@", is tuned on three of the test crops, which can only
favour the baseline.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import deepinv
import numpy as np
import torch
from deepinv.physics import LinearPhysics, Pansharpen, SinglePixelCamera, SpaceVaryingBlur
from deepinv.utils import TensorList

import firmflow
from benchmarks.baselines.baseline import Baseline
from benchmarks.case import make_rng, to_batch, to_image
from benchmarks.compare import add_baseline_arguments, build_parser, compare_methods, parse_options
from benchmarks.table import print_rows
from benchmarks.tasks import (
    DATASETS,
    PhotographCase,
    crop_centre,
    list_files,
    make_gaussian_kernel,
    read_image,
)
from firmflow.adapters.deepinv import as_vector
from firmflow.operators.base import Operator

IMAGE_SIZE = 128
IMAGE_SHAPE = (3, IMAGE_SIZE, IMAGE_SIZE)
NOISE_STD = 0.01


def build_varying_blur() -> LinearPhysics:
    kernels = [make_gaussian_kernel(0.8), np.full((1, 11), 1 / 11), np.eye(9) / 9, make_gaussian_kernel(2)]
    filters = np.stack([np.pad(k, [((17 - side) // 2,) * 2 for side in k.shape]) for k in kernels])
    ramps = torch.linspace(0, 1, IMAGE_SIZE), torch.linspace(1, 0, IMAGE_SIZE)
    blend_weights = torch.stack(
        [torch.outer(vertical, horizontal) for vertical in ramps for horizontal in ramps]
    )
    return SpaceVaryingBlur(
        torch.tensor(filters).float()[None, None], blend_weights[None, None], "circular", True
    )


PHYSICS_BUILDERS: dict[str, Callable[[], LinearPhysics]] = {
    "varying-blur": build_varying_blur,
    "single-pixel": lambda: SinglePixelCamera(IMAGE_SIZE**2 // 5, IMAGE_SHAPE, ordering="cake_cutting"),
    "pansharpening": lambda: Pansharpen(IMAGE_SHAPE, factor=4),
}


@dataclass(frozen=True, kw_only=True, eq=False)
class DeepinvCase(PhotographCase):
    """`data` is the measurement in deepinv's layout, and `y` has the same values in one unbatched array."""

    physics: LinearPhysics
    data: Any

    @property
    def operator(self) -> Operator:
        return firmflow.from_deepinv(self.physics, IMAGE_SHAPE)


def make_case(name: str, truth: np.ndarray, physics: LinearPhysics) -> DeepinvCase:
    rng, clean = make_rng(name), physics.A(to_batch(truth))
    # The single-pixel camera returns exact zeros for unmeasured patterns. No noise is added to them.
    parts = [
        part + NOISE_STD * (part != 0) * torch.from_numpy(rng.standard_normal(part.shape, np.float32))
        for part in (clean if isinstance(clean, TensorList) else [clean])
    ]
    data = TensorList(parts) if len(parts) > 1 else parts[0]
    return DeepinvCase(
        name=name, truth=truth, y=as_vector(data)[0].numpy(), noise=NOISE_STD, physics=physics, data=data
    )


def solve_total_variation(case: DeepinvCase, weight: float, iterations: int = 100) -> np.ndarray:
    probe = torch.rand(1, *IMAGE_SHAPE, generator=torch.Generator().manual_seed(0))
    step = 1 / float(case.physics.compute_sqnorm(probe, verbose=False))
    # The proximal step resumes from its last dual variable, so a few inner iterations suffice.
    prior = deepinv.optim.TVPrior(n_it_max=5)
    prior.TVModel.tau = 0.3  # With the default of 0.01 it stops up to 1.6 dB before convergence.
    fidelity = deepinv.optim.L2()
    if isinstance(case.data, TensorList):
        fidelity = deepinv.optim.StackedPhysicsDataFidelity([fidelity] * len(case.data))
    fista = deepinv.optim.FISTA(fidelity, prior, weight, step, max_iter=iterations)
    return to_image(fista(case.data, case.physics))


def main() -> None:
    parser = build_parser(__doc__, list(PHYSICS_BUILDERS))
    add_baseline_arguments(parser, ["tv"])
    parser.set_defaults(images=8)
    options = parse_options(parser)
    paths = list_files(options.data_directory / DATASETS["cbsd68"])[: max(options.images, 6)]
    rows = []
    for name in options.tasks:
        physics = PHYSICS_BUILDERS[name]()
        cases = [make_case(path.stem, crop_centre(read_image(path), IMAGE_SIZE), physics) for path in paths]
        baseline = Baseline("tv", solve_total_variation, 0.001)
        rows += compare_methods(name, cases[: options.images], [baseline], options, cases[1:6:2])
    print_rows(rows, options.json)


if __name__ == "__main__":
    main()
