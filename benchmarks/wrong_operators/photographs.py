"""Photographic cases: 8-bit crops of the validation photographs, with unknown borders.

The measurements are simulated with NumPy, SciPy and Pillow. Within a kind, the cases differ in the photograph,
the noise (0.5 to 2 % of the range, and none in half of the downsampled ones) and the size of the error.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import firmflow
from benchmarks.case import make_rng
from benchmarks.tasks import DATASETS, convolve_periodic, crop_centre, list_files, read_image, to_uint8
from benchmarks.wrong_operators.case import SCORED_MASK, WrongOperatorCase
from firmflow.calibration.psf import calibrate_psf
from firmflow.operators.chain import Operators
from firmflow.operators.kernels import make_disk_kernel, make_gaussian_kernel, make_motion_kernel

CASES_PER_KIND = 6
_SIDE = 128
# The scene extends this far past each border, which exceeds every kernel's radius.
_MARGIN = 24
_NOISE_STDS = 0.01, 0.005, 0.02
_FACTORS = 2, 2, 4
_INSIDE = np.s_[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]


class Simulation(NamedTuple):
    """The measurement of a scene, before noise and rounding.

    Attributes:
        overlay: Values that replace y after the noise, (H, W); NaN elsewhere. Those pixels are not scored.
    """

    y: np.ndarray
    operator: Operators
    overlay: np.ndarray | None = None


type Simulator = Callable[[np.ndarray, int, np.random.Generator], Simulation]


def _blur_scene(scene: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return convolve_periodic(scene, kernel / kernel.sum())[_INSIDE]


def _make_kernel(index: int, width_ratio: float = 1.0) -> np.ndarray:
    """A Gaussian, a disc or a motion blur, in two sizes."""
    size = (1.0, 1.4)[index // 3 % 2] * width_ratio
    if index % 3 == 0:
        return make_gaussian_kernel(1.4 * size)
    return make_disk_kernel(2.8 * size) if index % 3 == 1 else make_motion_kernel(8 * size, 25 * index)


def _simulate_wrong_width(scene: np.ndarray, index: int, rng: np.random.Generator, sign: int) -> Simulation:
    width_ratio = 1 + sign * rng.uniform(0.1, 0.2)
    return Simulation(
        _blur_scene(scene, _make_kernel(index)), firmflow.Blur(_make_kernel(index, width_ratio))
    )


def _simulate_rotated_kernel(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    length, degrees = rng.uniform(7, 13), rng.uniform(0, 180)
    specified_kernel = make_motion_kernel(length, degrees + rng.choice([-1, 1]) * rng.uniform(5, 12))
    return Simulation(
        _blur_scene(scene, make_motion_kernel(length, degrees)), firmflow.Blur(specified_kernel)
    )


def _simulate_wrong_shape(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    """A disc and a Gaussian of equal variance are mistaken for each other."""
    radius = rng.uniform(2.5, 4)
    kernels = make_disk_kernel(radius), make_gaussian_kernel(radius / 2)
    return Simulation(_blur_scene(scene, kernels[index % 2]), firmflow.Blur(kernels[1 - index % 2]))


def _simulate_varying_blur(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    """The blur grows from 0.8 to 1.2 times the specified width across the image."""
    narrow, specified, wide = (_make_kernel(index, ratio) for ratio in (0.8, 1, 1.2))
    position = np.linspace(-1, 1, _SIDE)[:, None]
    weights = (-position).clip(0), 1 - abs(position), position.clip(0)
    pairs = zip(weights, (narrow, specified, wide), strict=True)
    return Simulation(
        sum(weight * _blur_scene(scene, kernel) for weight, kernel in pairs), firmflow.Blur(specified)
    )


def _embed_kernel(kernel: np.ndarray, side: int) -> np.ndarray:
    return np.pad(kernel, [((side - length) // 2,) * 2 for length in kernel.shape])


def _simulate_pedestal(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    """The PSF is a camera's image of a bead, with an offset of 0.3 to 30 % of its peak."""
    kernel = _embed_kernel(_make_kernel(index), 31)
    counts = rng.poisson(3000 * kernel / kernel.max()) + rng.normal(10 ** rng.uniform(1, 3), 3, kernel.shape)
    return Simulation(_blur_scene(scene, kernel), firmflow.Blur(counts.round()))


def _simulate_noisy_psf(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    """The offset of a dim bead's image was subtracted, and the negative values were set to zero."""
    kernel = _embed_kernel(_make_kernel(index), 25)
    counts = rng.poisson(300 * kernel / kernel.max()) + rng.normal(0, 3, kernel.shape)
    return Simulation(_blur_scene(scene, kernel), firmflow.Blur(counts.clip(0)))


def _simulate_off_centre_psf(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    """A spot is cropped off centre. `Blur` keeps a kernel's origin, so it is prepared as the command does."""
    kernel = _embed_kernel(_make_kernel((0, 1, 3, 4)[index % 4]), 27)
    offset = rng.choice([-1, 1], 2) * rng.uniform(0.7, 3, 2)
    (psf,), _ = calibrate_psf(ndimage.shift(kernel, offset).clip(0)[None])
    return Simulation(_blur_scene(scene, kernel), firmflow.Blur(psf))


def _simulate_linear_light(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    """The scene is blurred before the sRGB transfer curve, as in a camera."""
    kernel = _make_kernel(index)
    linear = _blur_scene(np.where(scene < 0.04045, scene / 12.92, ((scene + 0.055) / 1.055) ** 2.4), kernel)
    encoded = np.where(linear < 0.0031308, 12.92 * linear, 1.055 * linear.clip(0) ** (1 / 2.4) - 0.055)
    return Simulation(encoded, firmflow.Blur(kernel))


def _simulate_overlay(
    scene: np.ndarray,
    index: int,
    rng: np.random.Generator,
    make_overlay: Callable[[np.random.Generator], np.ndarray],
) -> Simulation:
    kernel = _make_kernel(index)
    return Simulation(_blur_scene(scene, kernel), firmflow.Blur(kernel), make_overlay(rng))


def _make_stuck_pixels(rng: np.random.Generator) -> np.ndarray:
    is_stuck = rng.random((_SIDE, _SIDE)) < rng.uniform(0.002, 0.01)
    return np.where(is_stuck, rng.integers(2, size=is_stuck.shape), np.nan)


def _make_dead_pixels(rng: np.random.Generator) -> np.ndarray:
    return np.where(rng.random((_SIDE, _SIDE)) < rng.uniform(0.001, 0.005), 0, np.nan)


def _make_dead_column(rng: np.random.Generator) -> np.ndarray:
    return np.where(np.indices((_SIDE, _SIDE))[1] == rng.integers(10, _SIDE - 10), 0, np.nan)


def _make_caption(rng: np.random.Generator) -> np.ndarray:
    layer = Image.new("1", (_SIDE, _SIDE))
    font = ImageFont.load_default(int(rng.integers(11, 18)))
    ImageDraw.Draw(layer).text((rng.integers(4, 30), rng.integers(70, 105)), "12:47 CAM 3", 1, font)
    return np.where(layer, 1, np.nan)


def _make_black_margin(rng: np.random.Generator) -> np.ndarray:
    rows, columns = np.indices((_SIDE, _SIDE))
    is_margin = columns + rng.choice([0, 0.15]) * rows < rng.integers(10, 30)
    return np.where(np.rot90(is_margin, rng.integers(4)), 0, np.nan)


def _resize_image(image: np.ndarray, side: int, resampling: Image.Resampling) -> np.ndarray:
    planes = (Image.fromarray(plane.astype(np.float32)) for plane in np.moveaxis(image, -1, 0))
    return np.dstack([plane.resize((side, side), resampling) for plane in planes])


def _simulate_downsampling(
    scene: np.ndarray, index: int, rng: np.random.Generator, resampling: Image.Resampling | None
) -> Simulation:
    """None is bilinear interpolation without antialiasing, the default of OpenCV and PyTorch."""
    factor, truth = _FACTORS[index % 3], scene[_INSIDE]
    if resampling is None:
        y = ndimage.zoom(truth, (1 / factor, 1 / factor, 1), order=1, mode="nearest", grid_mode=True)
    else:
        y = _resize_image(truth, _SIDE // factor, resampling)
    return Simulation(y, firmflow.Downsample(factor))


def _simulate_slicing(scene: np.ndarray, index: int, rng: np.random.Generator) -> Simulation:
    """The first pixel of each block is kept, as by OpenCV's and PyTorch's nearest neighbour."""
    factor = _FACTORS[index % 3]
    return Simulation(scene[_INSIDE][::factor, ::factor], firmflow.Downsample(factor))


_SIMULATORS: dict[str, Simulator] = {
    "kernel-too-wide": partial(_simulate_wrong_width, sign=1),
    "kernel-too-narrow": partial(_simulate_wrong_width, sign=-1),
    "kernel-rotated": _simulate_rotated_kernel,
    "kernel-shape": _simulate_wrong_shape,
    "varying-blur": _simulate_varying_blur,
    "psf-pedestal": _simulate_pedestal,
    "psf-noise": _simulate_noisy_psf,
    "psf-off-centre": _simulate_off_centre_psf,
    "linear-light": _simulate_linear_light,
    "stuck-pixels": partial(_simulate_overlay, make_overlay=_make_stuck_pixels),
    "dead-pixels": partial(_simulate_overlay, make_overlay=_make_dead_pixels),
    "dead-column": partial(_simulate_overlay, make_overlay=_make_dead_column),
    "caption": partial(_simulate_overlay, make_overlay=_make_caption),
    "black-margin": partial(_simulate_overlay, make_overlay=_make_black_margin),
    "filter-nearest": partial(_simulate_downsampling, resampling=Image.Resampling.NEAREST),
    "filter-slicing": _simulate_slicing,
    "filter-interpolation": partial(_simulate_downsampling, resampling=None),
    "filter-box": partial(_simulate_downsampling, resampling=Image.Resampling.BOX),
    "filter-bilinear": partial(_simulate_downsampling, resampling=Image.Resampling.BILINEAR),
    "filter-lanczos": partial(_simulate_downsampling, resampling=Image.Resampling.LANCZOS),
}
KINDS = tuple(_SIMULATORS)


def generate_cases(data_directory: Path, kind: str) -> Iterator[WrongOperatorCase]:
    paths = list_files(data_directory / DATASETS["val"])
    rng = make_rng(kind)
    for index, path_index in enumerate(rng.permutation(len(paths))[:CASES_PER_KIND]):
        scene = crop_centre(read_image(paths[path_index]), _SIDE + 2 * _MARGIN)
        y, operator, overlay = _SIMULATORS[kind](scene, index, rng)
        is_downsampled = len(y) < _SIDE
        noise_std = 0 if is_downsampled and index % 2 else _NOISE_STDS[index // 2]
        y, region_masks = y + noise_std * rng.standard_normal(y.shape), {}
        if overlay is not None:
            region_masks[SCORED_MASK] = np.isnan(overlay)
            y = np.where(np.isnan(overlay)[..., None], y, overlay[..., None])
        y = to_uint8(y)
        yield WrongOperatorCase(
            kind=kind,
            name=paths[path_index].stem,
            y=y,
            operator=operator,
            trivial_answer=_resize_image(y, _SIDE, Image.Resampling.BICUBIC) if is_downsampled else y,
            keywords={"from_camera": kind == "linear-light"},
            truth=255 * scene[_INSIDE],
            peak=255,
            clip_range=(0, 255),
            region_masks=region_masks,
        )
