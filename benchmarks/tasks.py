"""The standard tasks on photographs, simulated with NumPy and SciPy, independently of firmflow's operators.

Images are uncropped and in [0, 1], borders are periodic, and σ is 1 % of the range unless the task's name
gives another value. Noise is not clipped. Estimates are rounded to 8 bits, and PSNR is over RGB.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import signal

import firmflow
from benchmarks.case import BenchmarkCase, make_rng
from firmflow.operators.base import Operator

DATASETS = {"cbsd68": "cbsd68", "val": "photos/val"}
MOTION_KERNELS = ("shake1", "shake2", "shake4", "shake5")


@dataclass(frozen=True, kw_only=True, eq=False)
class PhotographCase(BenchmarkCase):
    """A is convolution with `kernel` followed by `[::factor, ::factor]`, or masking by `missing_mask`."""

    kernel: np.ndarray | None = None
    factor: int = 1
    missing_mask: np.ndarray | None = None
    border: str = "periodic"
    clip_range: tuple[float, float] = 0, 1
    round_to_8_bits: bool = True

    @property
    def operator(self) -> Operator | None:
        if self.missing_mask is not None:
            return firmflow.Missing(self.missing_mask)
        if self.kernel is None:
            return None
        if self.factor == 1:
            return firmflow.Blur(self.kernel, border=self.border)
        return firmflow.Downsample(self.factor, self.kernel, border=self.border)


@dataclass(frozen=True)
class Task:
    """A degradation of a photograph.

    Attributes:
        kernels: Names of files in `kernels/`, cycled over the images.
        blur_std: The standard deviation of a Gaussian blur, used if `kernels` is empty.
        missing_fraction: The probability that a pixel is missing.
        hole_size: The side of one randomly positioned missing square. Only this square is scored.
        crop_multiple: The image is cropped to a multiple of this value and of `factor`.
        border_crop: The width of the border that is excluded from the scores.
    """

    noise: float = 0.01
    kernels: Sequence[str] = ()
    blur_std: float = 0
    factor: int = 1
    missing_fraction: float = 0
    hole_size: int = 0
    crop_multiple: int = 1
    border_crop: int = 0

    def load_cases(
        self,
        data_directory: Path,
        dataset: str = "cbsd68",
        image_count: int | None = None,
        crop_size: int | None = None,
    ) -> list[PhotographCase]:
        """Load the first `image_count` images of `dataset`, centre-cropped to `crop_size` if it is given."""
        cases = []
        for index, path in enumerate(list_files(data_directory / DATASETS[dataset])[:image_count]):
            kernel = make_gaussian_kernel(self.blur_std) if self.blur_std else None
            if self.kernels:
                kernel = read_kernel(data_directory, self.kernels[index % len(self.kernels)])
            cases.append(self.make_case(path.stem, crop_centre(read_image(path), crop_size), kernel))
        return cases

    def make_case(self, name: str, image: np.ndarray, kernel: np.ndarray | None = None) -> PhotographCase:
        rng, size_multiple = make_rng(name), math.lcm(self.factor, self.crop_multiple)
        height, width = (length - length % size_multiple for length in image.shape[:2])
        truth = image[:height, :width]
        y = truth if kernel is None else convolve_periodic(truth, kernel)[:: self.factor, :: self.factor]
        y = (y + self.noise * rng.standard_normal(y.shape)).astype(np.float32)
        scored_region = np.s_[
            self.border_crop : height - self.border_crop, self.border_crop : width - self.border_crop
        ]
        missing_mask = rng.random(y.shape[:2]) < self.missing_fraction
        if self.hole_size:
            top, left = (rng.integers(8, length - self.hole_size - 7) for length in missing_mask.shape)
            scored_region = np.s_[top : top + self.hole_size, left : left + self.hole_size]
            missing_mask[scored_region] = True
        y[missing_mask] = 0
        return PhotographCase(
            name=name,
            truth=truth,
            y=y,
            noise=self.noise,
            scored_region=scored_region,
            kernel=kernel,
            factor=self.factor,
            missing_mask=missing_mask if missing_mask.any() else None,
        )


STANDARD_TASKS = {
    "noise25": Task(25 / 255),
    "shake": Task(kernels=MOTION_KERNELS),
    "gaussian": Task(blur_std=1.6),
    "x2": Task(blur_std=1.2, factor=2),
    "scattered": Task(missing_fraction=0.7),
    "hole": Task(hole_size=40),
}
VARIANT_TASKS = {
    "noise15": Task(15 / 255),
    "noise50": Task(50 / 255),
    "shake-3%": Task(0.03, kernels=MOTION_KERNELS),
    "gaussian-3%": Task(0.03, blur_std=1.6),
    "x4": Task(blur_std=2.4, factor=4),
}
USRNET_TASKS = {
    f"usrnet{kernel}-{percent}%": Task(
        percent / 100, [f"usrnet{kernel:02}"], factor=3, crop_multiple=8, border_crop=9
    )
    for percent in (1, 3)
    for kernel in (1, 2, 3, 4, 9)
}
TASKS = STANDARD_TASKS | VARIANT_TASKS | USRNET_TASKS


def list_files(directory: Path, pattern: str = "*.png") -> list[Path]:
    if paths := sorted(directory.glob(pattern)):
        return paths
    raise SystemExit(f"No file matches {pattern!r} in {directory}.")


def read_image(path: Path, mode: str = "RGB") -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert(mode), np.float32) / 255


def to_uint8(image: np.ndarray) -> np.ndarray:
    return np.round(255 * image.clip(0, 1)).astype(np.uint8)


def read_kernel(data_directory: Path, name: str) -> np.ndarray:
    kernel = np.loadtxt(data_directory / "kernels" / f"{name}.txt")
    return kernel / kernel.sum()


def crop_centre(image: np.ndarray, size: int | tuple[int, int] | None) -> np.ndarray:
    if size is None:
        return image
    height, width = np.broadcast_to(size, 2)
    top, left = max(0, image.shape[0] - height) // 2, max(0, image.shape[1] - width) // 2
    return image[top : top + height, left : left + width]


def make_gaussian_kernel(blur_std: float) -> np.ndarray:
    profile = signal.windows.gaussian(2 * math.ceil(4 * blur_std) + 1, blur_std)
    return np.outer(profile, profile) / profile.sum() ** 2


def convolve_periodic(image: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    """Compute `scipy.ndimage.convolve(mode="wrap")` on each channel of (H, W, C), by FFT."""
    margins = [((length - 1) // 2, length // 2) for length in kernel.shape]
    wrapped = np.pad(image.astype(float), [*margins, (0, 0)], mode="wrap")
    return signal.fftconvolve(wrapped, kernel[..., None], mode="valid", axes=(0, 1))
