"""Blind deblurring with `--blur auto` and no other option.

captures:  Levin et al.'s eight captures.
simulated: 40 CBSD68 photographs with generated kernels of 15 to 51 pixels, real borders, a camera's noise of
           0.5 to 2 % and 8 bits; every other one is a JPEG of quality 90. The reference is the true kernel.
sharp:     100 CBSD68 photographs without shake: clean, noisy, JPEG and with a defocused background.
roll:      A mosaic of CBSD68 under a camera that also rolls, restored with one kernel and with one per region.
shaken:    The photographs in `shaken`, written beside their restorations to --output.
speed:     The estimate alone, on mosaics of 800² and 12 MP. The figures in the docs use --threads 2.

PSNR and coverage exclude a 20-pixel margin, after the best shift to a quarter of a pixel.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from scipy import fft, ndimage, signal

import firmflow
from benchmarks.blind import compress_jpeg
from benchmarks.case import make_rng, to_batch, to_image
from benchmarks.compare import build_parser, parse_options
from benchmarks.table import Row, print_rows
from benchmarks.tasks import list_files, read_image, to_uint8
from firmflow.blind.shake.estimate import ShakeEstimate
from firmflow.files import images
from firmflow.files.image_file import ImageFile
from firmflow.jobs.measured_kernel import MeasuredKernel
from firmflow.jobs.options import Auto, BlurOption, MeasurementOptions, RestoreOptions
from firmflow.jobs.restore import FileRestorationResult, resolve_auto_blur, restore_data
from firmflow.operators.kernels import make_disk_kernel
from firmflow.training.tasks.blurs import sample_motion_kernel
from firmflow.training.tasks.device_noise import sample_camera_noise

INTERIOR = np.s_[20:-20, 20:-20]
MAX_SHARP_LOSS = 0.2


class Score(NamedTuple):
    psnr: float
    coverage: float | None


def find_integer_shift(estimate: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """The translation of the (H, W) `estimate` with the least squared error, up to the margin."""
    interior = truth[INTERIOR].astype(float)
    energy = signal.correlate(np.square(estimate, dtype=float), np.ones_like(interior), "valid", "fft")
    errors = energy - 2 * signal.correlate(estimate.astype(float), interior, "valid", "fft")
    return np.array(errors.shape) // 2 - np.unravel_index(errors.argmin(), errors.shape)


def score_after_shift(estimate: np.ndarray, truth: np.ndarray, std: np.ndarray | None = None) -> Score:
    """Score (H, W, C) in [0, 1] after the translation with the least error."""
    shape = tuple(fft.next_fast_len(length + 32, real=True) for length in truth.shape[:2])
    best_shift = find_integer_shift(estimate.mean(2), truth.mean(2))
    mirrored = np.pad(
        estimate,
        [(0, total - length) for total, length in zip((*shape, truth.shape[2]), truth.shape, strict=True)],
        "symmetric",
    )
    spectrum = fft.rfft2(mirrored.astype(np.float32), axes=(0, 1))

    def compute_error(shift: np.ndarray) -> np.ndarray:
        shifted = fft.irfft2(ndimage.fourier_shift(spectrum, (*shift, 0), shape[1], 1), shape, axes=(0, 1))
        return (shifted[: truth.shape[0], : truth.shape[1]].clip(0, 1) - truth)[INTERIOR]

    for step in 0.5, 0.25:
        candidates = best_shift + step * np.array(list(product((-1, 0, 1), repeat=2)))
        best_shift = min(candidates, key=lambda shift: np.square(compute_error(shift)).mean())
    error, coverage = compute_error(best_shift), None
    if std is not None:
        shifted_std = ndimage.shift(std, (*best_shift, 0), order=1, mode="nearest")[INTERIOR]
        coverage = float((np.abs(error) < 1.645 * shifted_std).mean())
    return Score(float(-10 * np.log10(np.square(error).mean())), coverage)


def make_file(y: np.ndarray, is_jpeg: bool = False) -> ImageFile:
    """An 8-bit file of (H, W, C) in [0, 1]."""
    values = to_uint8(compress_jpeg(y) if is_jpeg else y)
    return replace(ImageFile.from_array(values, "YXS"), compressed=is_jpeg)


def restore_file(file: ImageFile, blur: BlurOption, model: firmflow.Model) -> FileRestorationResult:
    return restore_data(file, MeasurementOptions(blur), RestoreOptions(model), diagnose=False)


def score_result(result: FileRestorationResult, truth: np.ndarray) -> Score:
    return score_after_shift(result.mean[0] / 255, truth, result.std[0] / 255)


def add_camera_noise(image: np.ndarray, std: float, rng: np.random.Generator) -> np.ndarray:
    return image + std * to_image(sample_camera_noise(to_batch(image.astype(np.float32))[0], rng)[None])


def convolve_valid(scene: np.ndarray, kernel: np.ndarray) -> np.ndarray:
    return signal.fftconvolve(scene, kernel[..., None].astype(scene.dtype), "valid", axes=(0, 1))


def build_mosaic(paths: list[Path], height: int, width: int) -> np.ndarray:
    tiles = (read_image(path)[:320, :320] for path in cycle(paths))
    rows = [np.hstack(list(islice(tiles, width // 320 + 1))) for _ in range(height // 320 + 1)]
    return np.vstack(rows)[:height, :width]


def measure_captures(directory: Path, model: firmflow.Model) -> Iterator[Row]:
    rows = []
    for path in list_files(directory / "camera_shake", "*_*.png"):
        file, truth = (
            images.read_image(path),
            read_image(path.with_stem(path.stem.split("_")[0]), "L")[..., None],
        )
        psnr, coverage = score_result(restore_file(file, Auto.AUTO, model), truth)
        input_psnr = score_after_shift(file.planes[0] / 255, truth).psnr
        rows.append({"input_psnr": input_psnr, "psnr": psnr, "coverage": coverage})
        yield {"capture": path.stem} | rows[-1]
    yield {"capture": "mean"} | {key: float(np.mean([row[key] for row in rows])) for key in rows[0]}


def measure_simulated(paths: list[Path], model: firmflow.Model) -> Iterator[Row]:
    rows = []
    for index, path in enumerate(paths):
        rng, scene = make_rng(f"shake {path.stem}"), read_image(path)
        radius = int(rng.integers(7, 26))
        kernel, truth = sample_motion_kernel(2 * radius + 1, rng), scene[radius:-radius, radius:-radius]
        y = add_camera_noise(convolve_valid(scene, kernel), 0.005 * 4 ** rng.random(), rng)
        file = make_file(y, is_jpeg=index % 2 == 1)
        result = restore_file(file, Auto.AUTO, model)
        psnr, coverage = score_result(result, truth)
        true_psnr = score_result(restore_file(file, MeasuredKernel(kernel, "true"), model), truth).psnr
        gain = psnr - score_after_shift(file.planes[0] / 255, truth).psnr
        rows.append(
            {"psnr": psnr, "gain": gain, "loss_to_true_kernel": true_psnr - psnr, "coverage": coverage}
        )
        yield {"image": path.stem, "blur": str(result.measurement_options.blur)} | rows[-1]
    for name, reduce in ("median", np.median), ("mean", np.mean):
        yield {"image": name} | {key: float(reduce([row[key] for row in rows])) for key in rows[0]}


def make_sharp_case(path: Path, index: int) -> tuple[ImageFile, np.ndarray]:
    """The first 68 cases are clean, noisy or JPEG in turn, and the others have a shallow depth of field."""
    rng, truth = make_rng(f"sharp {index}"), read_image(path)
    if index >= 68:
        offsets = np.indices(truth.shape[:2]) - np.array(truth.shape[:2])[:, None, None] / 2
        subject = ndimage.gaussian_filter(1.0 * (np.hypot(*offsets) < rng.uniform(90, 140)), 3)[..., None]
        background = ndimage.convolve(truth, make_disk_kernel(rng.uniform(2, 7))[..., None])
        truth = subject * truth + (1 - subject) * background
    noise_std = (0.004, 0.03, 0.015)[index % 3] if index >= 68 or index % 3 else 0
    return make_file(add_camera_noise(truth, noise_std, rng), is_jpeg=index % 3 == 2), truth


def measure_sharp(paths: list[Path], count: int, model: firmflow.Model) -> Iterator[Row]:
    """Where the estimate is no blur, the result is that of `--blur none`, so the loss is exactly 0."""
    losses = []
    for index, path in enumerate(islice(cycle(paths), count)):
        file, truth = make_sharp_case(path, index)
        options = resolve_auto_blur(file, MeasurementOptions(Auto.AUTO))
        if options.has_blur:
            reference, actual = (
                score_result(restore_file(file, blur, model), truth) for blur in (None, options.blur)
            )
            losses.append(reference.psnr - actual.psnr)
            yield {"case": str(index), "blur": str(options.blur), "loss": losses[-1]}
    yield {"case": f"{sum(loss >= MAX_SHARP_LOSS for loss in losses)} of {count} lose {MAX_SHARP_LOSS} dB"}


def measure_roll(paths: list[Path], model: firmflow.Model) -> Iterator[Row]:
    scene = to_batch(build_mosaic(paths, 560, 1520))
    grid = np.indices(scene.shape[2:]) - (np.array(scene.shape[2:])[:, None, None] - 1) / 2
    points, total = grid[1] + 1j * grid[0], torch.zeros_like(scene)
    times = np.linspace(-1, 1, 48)
    for t in times:
        moved = points * np.exp(1j * np.radians(0.6) * t) + 7 * t + 6j * (t**2 - 1 / 3)
        positions = np.stack([2 * moved.real / scene.shape[3], 2 * moved.imag / scene.shape[2]], -1)
        total += torch.nn.functional.grid_sample(
            scene, torch.from_numpy(positions)[None].float(), align_corners=False
        )
    truth, y = (to_image(image)[40:-40, 40:-40] for image in (scene, total / len(times)))
    file = make_file(add_camera_noise(y, 0.005, make_rng("roll")))
    blur = resolve_auto_blur(file, MeasurementOptions(Auto.AUTO)).blur
    results = {"input": file.planes[0]}
    for variant in (
        blur,
        *([ShakeEstimate(blur.kernel, blur.error)] if isinstance(blur, ShakeEstimate) else []),
    ):
        results[str(variant)] = restore_file(file, variant, model).mean[0]
    for name, image in results.items():
        # A kernel's position is arbitrary, so each sixth of the image has its own shift.
        parts = zip(np.split(image / 255, 6, 1), np.split(truth, 6, 1), strict=True)
        yield {"blur": name, "psnr": float(np.mean([score_after_shift(*part).psnr for part in parts]))}


def write_shaken(directory: Path, output_directory: Path, model: firmflow.Model) -> Iterator[Row]:
    output_directory.mkdir(parents=True, exist_ok=True)
    for path in list_files(directory / "shaken", "*"):
        file = images.read_image(path)
        result = restore_file(file, Auto.AUTO, model)
        output_path = output_directory / f"{path.stem}.png"
        Image.fromarray(to_uint8(np.hstack([file.planes[0], result.mean[0]]) / 255)).save(output_path)
        yield {"output": str(output_path), "blur": str(result.measurement_options.blur)}


def measure_speed(paths: list[Path]) -> Iterator[Row]:
    rng = make_rng("speed")
    kernel = sample_motion_kernel(61, rng)
    for height, width in (800, 800), (3000, 4000):
        y = convolve_valid(build_mosaic(paths, height + 60, width + 60), kernel)
        y = to_uint8(y + 0.01 * rng.standard_normal(y.shape, np.float32))
        start_time, start_cpu_time = time.perf_counter(), time.process_time()
        blur = firmflow.estimate_blur(y)
        seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
        yield {"size": f"{height}×{width}", "blur": str(blur), "seconds": seconds, "cpu_seconds": cpu_seconds}


def main() -> None:
    parser = build_parser(__doc__, ["captures", "simulated", "sharp", "roll", "shaken", "speed"], ["timed"])
    parser.add_argument("--output", type=Path, default=Path("shaken"), help="for the task shaken")
    options = parse_options(parser)
    directory, model = options.data_directory, firmflow.load(options.model)
    paths = list_files(directory / "cbsd68")
    tables = {
        "captures": measure_captures(directory, model),
        "simulated": measure_simulated(paths[: options.images or 40], model),
        "sharp": measure_sharp(paths, options.images or 100, model),
        "roll": measure_roll(paths, model),
        "shaken": write_shaken(directory, options.output, model),
        "speed": measure_speed(paths),
    }
    for task in options.tasks:
        print_rows(tables[task], options.json)


if __name__ == "__main__":
    main()
